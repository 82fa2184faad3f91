//! The launches of this folder's kernels.

mod batch;
pub(crate) mod params;

use opwright_core::gpu::Launcher;
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::{ConvParams, DeltaRuleParams, Mamba2Params, ScanParams, Strided};
use crate::host::batch::Batch;
use crate::tiling::cuda::RecurrentTiling;
use crate::{CausalConv, GatedDeltaRule, Mamba2Scan};

impl From<View<'_>> for Strided {
    fn from(view: View) -> Self {
        let mut tensor = Self {
            data: view.as_ptr().expose_provenance() as u64,
            dtype: view.dtype() as u32,
            ..Self::default()
        };
        for (bytes, &stride) in tensor.strides.iter_mut().zip(view.strides()) {
            // An axis of one may have any stride, which is never followed.
            *bytes = (stride as i64).wrapping_mul(view.dtype().size() as i64);
        }
        tensor
    }
}

impl From<Option<View<'_>>> for Strided {
    fn from(view: Option<View>) -> Self {
        view.map(Self::from).unwrap_or_default()
    }
}

pub(crate) fn causal_conv(
    args: &CausalConv<View>,
    outputs: &mut [ViewMut],
    tiling: &RecurrentTiling,
    launcher: &Launcher,
) -> Result<()> {
    let params = ConvParams {
        batch: args.batch().check_on_gpu(args.x.shape()[0], &args.states, tiling, launcher)?,
        x: args.x.into(),
        weight: args.weight.into(),
        bias: args.bias.into(),
        states: args.states.into(),
        out: outputs[0].view().into(),
        channels: args.x.width() as u32,
        taps: args.weight.width() as i32,
        history: args.states.width() as i32,
        activation: args.activation.map_or(0, |activation| activation as u32 + 1),
    };
    // SAFETY: `host` has checked the shapes, and that a state reaches back as far as the taps. The kernel takes tokens
    // and slots only from checked sequences.
    unsafe { launcher.launch(kernel!(causal_conv), args.x.dtype(), tiling.grid, &params) }
}

/// `keys` is `[T, groups, depth]`, and `values` has the output's shape.
fn scan(
    batch: Batch<View>,
    [keys, values, states]: [View; 3],
    out: &ViewMut,
    tiling: &RecurrentTiling,
    launcher: &Launcher,
) -> Result<ScanParams> {
    let &[tokens, heads, features] = values.shape() else { unreachable!("`infer` has checked the axes") };
    Ok(ScanParams {
        batch: batch.check_on_gpu(tokens, &states, tiling, launcher)?,
        states: states.into(),
        values: values.into(),
        out: out.view().into(),
        heads: heads as u32,
        heads_of_group: (heads / keys.shape()[1]) as u32,
        features: features as i32,
        depth: keys.width() as i32,
    })
}

pub(crate) fn gated_delta_rule(
    args: &GatedDeltaRule<View>,
    outputs: &mut [ViewMut],
    tiling: &RecurrentTiling,
    launcher: &Launcher,
) -> Result<()> {
    let params = DeltaRuleParams {
        scan: scan(args.batch(), [args.k, args.v, args.states], &outputs[0], tiling, launcher)?,
        q: args.q.into(),
        k: args.k.into(),
        g: args.g.into(),
        beta: args.beta.into(),
        // With no features, q is all padding, which an infinite scale would turn into NaN.
        scale: args.scale.unwrap_or(1.0 / (args.q.width().max(1) as f64).sqrt()) as f32,
        normalize: args.normalize,
        decays_by_row: args.g.rank() == 3,
    };
    // SAFETY: `host` has checked the shapes. The kernel takes tokens and slots only from checked sequences.
    unsafe { launcher.launch(kernel!(gated_delta_rule), args.q.dtype(), tiling.grid, &params) }
}

pub(crate) fn mamba2_scan(
    args: &Mamba2Scan<View>,
    outputs: &mut [ViewMut],
    tiling: &RecurrentTiling,
    launcher: &Launcher,
) -> Result<()> {
    let params = Mamba2Params {
        scan: scan(args.batch(), [args.b, args.x, args.states], &outputs[0], tiling, launcher)?,
        dt: args.dt.into(),
        a_log: args.a_log.into(),
        b: args.b.into(),
        c: args.c.into(),
        d: args.d.into(),
        dt_bias: args.dt_bias.into(),
        dt_min: args.dt_min as f32,
        dt_max: args.dt_max.unwrap_or(f64::INFINITY) as f32,
    };
    // SAFETY: `host` has checked the shapes. The kernel takes tokens and slots only from checked sequences.
    unsafe { launcher.launch(kernel!(mamba2_scan), args.x.dtype(), tiling.grid, &params) }
}
