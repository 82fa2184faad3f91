//! The engine on an NPU: `product.asc` on the cube cores, and then `finish.asc` on the vector cores.

mod params;
#[forbid(unsafe_code)]
mod tiling;

use opwright_core::gpu::Rows;
use opwright_core::npu::Launcher;
use opwright_core::{Result, View, ViewMut};

use self::params::{FinishParams, Groups, ProductParams};
pub use self::tiling::{CubeTile, Layer, Product};
pub use crate::cuda::Operands;

impl Product {
    /// Queues the product, without bias or activation. Returns its sums, unless they are over nothing.
    /// Those of rows past the last group are not written. Panics unless the tensors are as planned.
    pub fn run<'a>(&self, launcher: &Launcher<'a>, operands: &Operands) -> Result<Option<View<'a>>> {
        let (Operands { x, weight, .. }, shape, sums) = (operands, self.weight, launcher.tensor(&self.sums));
        if sums.is_empty() {
            return Ok(None);
        }
        assert!(weight.dense() == shape.plain()?.on(weight.device()) && weight.has_dense_rows());
        assert!(
            [x.rows(), x.width()] == [sums.rows(), shape.inner]
                && x.dtype() == shape.dtype
                && x.has_dense_rows()
        );
        let params = ProductParams {
            x: x.into(),
            weight: weight.into(),
            groups: self.groups(launcher, operands),
            sums: Rows::from(&sums).data,
            inner: shape.inner as u64,
            stride: sums.width() as u32,
            depth: self.tile.depth as u32,
            step: self.tile.step as u32,
        };
        // SAFETY: the shapes are checked above, and the kernel checks the ends.
        unsafe { launcher.launch(&self.launch, &params) }?;
        Ok(Some(sums.into()))
    }

    fn groups(&self, launcher: &Launcher, Operands { groups: ends, .. }: &Operands) -> Groups {
        assert!(ends.map_or(1, |ends| ends.len()) == self.weight.groups);
        let bad_end = launcher.report(&["ends", "cumulative row counts"]);
        Groups { ends: ends.into(), bad_end, count: self.weight.groups as u64 }
    }
}

impl Layer {
    /// Queues both launches. Panics unless the tensors are as planned.
    pub fn run(&self, launcher: &Launcher, operands: &Operands, out: &ViewMut) -> Result<()> {
        let (tiles, shape) = (&self.finish.tiles, self.product.weight);
        assert!(
            [out.rows() as u64, out.width() as u64] == [tiles.rows, tiles.columns]
                && out.dtype() == shape.dtype
        );
        assert!(operands.bias.is_none_or(|bias| [bias.rows(), bias.width()] == [shape.groups, out.width()]));
        let params = FinishParams {
            sums: (&self.product.run(launcher, operands)?).into(),
            bias: (&operands.bias).into(),
            out: out.into(),
            groups: self.product.groups(launcher, operands),
            activation: operands.activation.map_or(0, |activation| activation as u32 + 1),
            gated: self.gated,
        };
        // SAFETY: there are sums for each element of `out`, a bias for each group, and the kernel checks the ends.
        unsafe { launcher.launch(&self.finish, &params) }
    }
}
