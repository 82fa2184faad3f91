//! The launches of a product with a quantised weight. The headers in this folder are the parts of its kernels.

#[forbid(unsafe_code)]
mod tiling;

use opwright_core::gpu::{Launcher, whole_vectors};
use opwright_core::{DType, Result, ViewMut, kernel};

pub(super) use self::tiling::QuantisedProduct;
use super::params::{QuantisedInput, QuantisedParams, SCALE_BY_BLOCK, SCALE_BY_ROW, SCALE_BY_SUPERBLOCK};
use super::{BAD_END, LayerProblem, Operands, Routing};
use crate::blocks::Scaling;
use crate::format::PANEL;

/// The values of a row that a lane loads at once.
const LANE_VALUES: usize = 8;

impl QuantisedProduct {
    /// Queues the product. Panics unless the tensors are as planned.
    ///
    /// # Safety
    /// As for [`Product::run_routed`](super::Product::run_routed).
    pub(super) unsafe fn run(
        &self,
        launcher: &Launcher,
        layer: &LayerProblem,
        operands: &Operands,
        routing: Routing,
        out: &ViewMut,
    ) -> Result<()> {
        let Operands { x, weight, up, bias, groups, .. } = operands;
        let shape = self.problem.weight;
        let grouping = self.problem.check(operands, out);
        let mut dtypes = [Some(out.dtype()), bias.map(|bias| bias.dtype())].into_iter().flatten();
        let narrow_dtype = dtypes.clone().find(|&dtype| dtype != DType::F32).unwrap_or(DType::F32);
        assert!(dtypes.all(|dtype| [narrow_dtype, DType::F32].contains(&dtype)));
        assert!(self.values == DType::I8 || [self.values, DType::F32].contains(&narrow_dtype));
        assert!(layer.up.is_some() == up.is_some());

        let order = layer.weight.order(weight);
        let input = QuantisedInput {
            x: x.into(),
            groups: groups.into(),
            bad_end: launcher.report(&BAD_END),
            slots: routing.slots,
            slots_of_token: routing.gathers.unwrap_or(0) as u64,
            choices: groups.map_or(0, |groups| groups.width()) as u64,
            rows: self.problem.rows as i64,
            inner: shape.inner as i64,
            group_count: shape.groups as i64,
            prepared: self.prepare.map_or(0, |(prepared, _)| launcher.address(prepared)),
            order,
            grouping,
            scaling: match shape.blocks().map(|coding| coding.scheme().scaling) {
                Some(Scaling::Floats) => SCALE_BY_BLOCK,
                Some(Scaling::TwoLevel) => SCALE_BY_SUPERBLOCK,
                None => SCALE_BY_ROW,
            },
            codes: self.format.codes,
            even_first: self.format.even_first,
            whole: order == 0
                && shape.inner.is_multiple_of(LANE_VALUES)
                && whole_vectors(x.dtype(), shape.inner, &[x.into()]),
        };
        if let Some((_, grid)) = self.prepare {
            // SAFETY: the shapes are checked above, the kernel checks the groups and bounds the permutation, the
            // workspace has room for every row, and the caller answers for the slots.
            unsafe { launcher.launch(kernel!(prepare_rows), self.values, grid, &input) }?;
        }

        // Only an empty stack can be so large that this wraps, and nothing of that is read.
        let bytes_before =
            |channel: usize| self.format.layout.panel_bytes.wrapping_mul((channel / PANEL) as u64);
        let first_panel = layer.weight.address(weight).wrapping_add(bytes_before(layer.channels.start));
        let params = QuantisedParams {
            input,
            epilogue: self.problem.epilogue(operands, out),
            format: self.format,
            teams: self.teams,
            header: layer.weight.header(launcher, Some(weight)),
            up_header: layer.up.unwrap_or(layer.weight).header(launcher, up.as_ref()),
            weight: first_panel,
            up_weight: match layer.up.zip(up.as_ref()) {
                Some((named, up)) => named.address(up),
                None => first_panel.wrapping_add(bytes_before(self.problem.columns())),
            },
            group_bytes: bytes_before(layer.weight.shape.panels() * PANEL),
            column_tiles: self.column_tiles as u32,
            narrow_dtype: narrow_dtype as u32,
            scatters: routing.scatters,
        };
        // SAFETY: likewise. The weights have the planned shapes, which alone say where their panels lie, and the grid
        // has the shared memory that `teams` lays out.
        unsafe { launcher.launch(kernel!(quantised_product), self.values, self.grid, &params) }
    }
}
