//! The launches of the norms.

use opwright_core::gpu::{Launcher, Rows, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use super::params::{GatedNormParams, LayerNormParams, NormParams};
use crate::tiling::cuda::NormTiling;
use crate::{AddLayerNorm, AddRmsNorm, GatedRmsNorm, LayerNorm, NormGate, RmsNorm};

pub(crate) fn rms_norm(
    args: &RmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let RmsNorm { x, weight, eps } = *args;
    Norm { x, residual: None, weight: Some(weight), eps, outputs, tiling }.launch_rms(launcher)
}

pub(crate) fn add_rms_norm(
    args: &AddRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let AddRmsNorm { x, residual, weight, eps } = *args;
    Norm { x, residual: Some(residual), weight: Some(weight), eps, outputs, tiling }.launch_rms(launcher)
}

pub(crate) fn layer_norm(
    args: &LayerNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let LayerNorm { x, weight, bias, eps } = *args;
    Norm { x, residual: None, weight, eps, outputs, tiling }.launch_layer(bias, launcher)
}

pub(crate) fn add_layer_norm(
    args: &AddLayerNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let AddLayerNorm { x, residual, weight, bias, eps, .. } = *args;
    Norm { x, residual: Some(residual), weight, eps, outputs, tiling }.launch_layer(bias, launcher)
}

/// What a call of an RMS norm and one of a LayerNorm have in common.
struct Norm<'a, 'out> {
    x: View<'a>,
    residual: Option<View<'a>>,
    weight: Option<View<'a>>,
    eps: f64,
    /// The normalised rows, and the sum if that is wanted.
    outputs: &'a [ViewMut<'out>],
    tiling: &'a NormTiling,
}

impl Norm<'_, '_> {
    /// Also returns whether all rows are whole vectors, the bias included.
    fn params(&self, bias: Rows) -> (NormParams, bool) {
        let params = NormParams {
            x: (&self.x).into(),
            residual: (&self.residual).into(),
            weight: (&self.weight).into(),
            normed: (&self.outputs[0]).into(),
            summed: self.outputs.get(1).map(Rows::from).unwrap_or_default(),
            rows: self.x.rows() as u64,
            width: self.x.width() as i64,
            sharing: self.tiling.threads_of_row.ilog2(),
            eps: self.eps as f32,
        };
        let tensors = [params.x, params.residual, params.weight, params.normed, params.summed, bias];
        (params, whole_vectors(self.x.dtype(), self.x.width(), &tensors))
    }

    fn launch_rms(&self, launcher: &Launcher) -> Result<()> {
        let (params, whole) = self.params(Rows::default());
        let variant = 2 * usize::from(self.residual.is_some()) + usize::from(whole);
        // SAFETY: the weight is one such row, the other tensors have x's shape, and absent ones are not read.
        unsafe { launcher.launch(kernel!(norm), self.x.dtype(), self.tiling.grid.variant(variant), &params) }
    }

    fn launch_layer(&self, bias: Option<View>, launcher: &Launcher) -> Result<()> {
        let bias = Rows::from(&bias);
        let (norm, whole) = self.params(bias);
        let grid = self.tiling.grid.variant(whole.into());
        // SAFETY: the weight and the bias are one such row, the other tensors have x's shape, and absent ones are not read.
        unsafe { launcher.launch(kernel!(layer_norm), self.x.dtype(), grid, &LayerNormParams { norm, bias }) }
    }
}

pub(crate) fn gated_rms_norm(
    args: &GatedRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &NormTiling,
    launcher: &Launcher,
) -> Result<()> {
    let x = &args.x;
    let group_size = args.group_size.unwrap_or(x.width());
    let params = GatedNormParams {
        x: x.into(),
        gate: (&args.gate).into(),
        weight: (&args.weight).into(),
        out: (&outputs[0]).into(),
        groups: (x.len() / group_size) as u64,
        groups_of_row: (x.width() / group_size) as u64,
        group_size: group_size as i64,
        sharing: tiling.threads_of_row.ilog2(),
        eps: args.eps as f32,
        gate_first: args.gate_first,
        silu: args.activation == NormGate::Silu,
    };
    let whole = whole_vectors(x.dtype(), group_size, &[params.x, params.gate, params.weight, params.out]);
    // SAFETY: the groups divide each row, the weight is one such row, and the other tensors have x's shape.
    unsafe { launcher.launch(kernel!(gated_norm), x.dtype(), tiling.grid.variant(whole.into()), &params) }
}
