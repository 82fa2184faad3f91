//! Rows of a plain or packed weight as floats.

use opwright_core::gpu::{Grid, LANES, Launcher, VECTOR, whole_vectors};
use opwright_core::{Layout, Phase, Result, Tiling, View, ViewMut, kernel};

use super::NamedWeight;
use super::params::{ELEMENT_THREADS, LookupParams, PackedFormat};
use crate::blocks::SUPERBLOCK;
use crate::format::{self, PANEL};
use crate::shape::{Form, WeightShape};

/// The plan of `embedding` or of `unpack`.
pub struct Lookup {
    weight: NamedWeight,
    /// Those that ids name, if there are ids.
    picked_rows: Option<usize>,
}

impl Lookup {
    /// For the rows of a weight `[N, K]` that so many ids name, or without them for all the rows of a packed one.
    pub fn new(argument: &'static str, weight: &Layout, picked_rows: Option<usize>) -> Result<Self> {
        let weight = NamedWeight::new(argument, weight)?;
        let shape = weight.shape;
        assert!(if picked_rows.is_some() { !shape.grouped } else { shape.form == Form::Packed });
        Ok(Self { weight, picked_rows })
    }

    fn rows(&self) -> usize {
        self.picked_rows.unwrap_or(self.weight.shape.groups * self.weight.shape.columns)
    }

    /// A thread copies `run` floats. Codes have a block for each superblock of a picked row, or else of a panel.
    fn grid(&self, run: usize) -> Grid {
        let shape = self.weight.shape;
        let threads = ELEMENT_THREADS as usize;
        let (items, values, threads) = match shape.coding {
            None => (self.rows(), threads * run, threads),
            Some(_) => (self.picked_rows.unwrap_or(shape.groups * shape.panels()), SUPERBLOCK, LANES),
        };
        Grid::new(items.saturating_mul(shape.inner.div_ceil(values).max(1)), threads)
    }

    /// Queues it. Panics unless the tensors are as planned.
    pub fn run(&self, launcher: &Launcher, ids: Option<View>, weight: &View, out: &ViewMut) -> Result<()> {
        let shape = self.weight.shape;
        assert!(ids.map(|ids| ids.len()) == self.picked_rows);
        assert!([out.rows(), out.width()] == [self.rows(), shape.inner] && out.has_dense_rows());
        let [panel_stride, channel_stride, pair_stride, odd_stride] = float_strides(&shape, weight);
        let params = LookupParams {
            ids: (&ids).into(),
            out: out.into(),
            bad_id: launcher.report(&["ids", "a row of the weight"]),
            header: self.weight.header(launcher, Some(weight)),
            format: shape.coding.map(|coding| PackedFormat::new(coding, shape.inner)).unwrap_or_default(),
            weight: self.weight.address(weight),
            order: self.weight.order(weight),
            panel_stride,
            channel_stride,
            pair_stride,
            odd_stride,
            ids_width: ids.map_or(0, |ids| ids.width()) as u64,
            columns: shape.columns as u64,
            inner: shape.inner as i64,
            dtype: shape.dtype as u32,
        };
        let dtype = out.dtype();
        let whole = shape.form == Form::InnerDense
            && shape.dtype == dtype
            && whole_vectors(dtype, shape.inner, &[weight.into(), out.into()]);
        let grid = self.grid(if whole { VECTOR / dtype.size() } else { 1 }).variant(whole.into());
        let kernel = if shape.coding.is_some() { kernel!(look_up_codes) } else { kernel!(look_up_floats) };
        // SAFETY: the shapes are checked above, and the kernel checks the ids and bounds the permutation.
        unsafe { launcher.launch(kernel, dtype, grid, &params) }
    }
}

/// Those of [`LookupParams`].
fn float_strides(shape: &WeightShape, weight: &View) -> [i64; 4] {
    let size = shape.dtype.size() as i64;
    if shape.form != Form::Packed {
        let &[channel, k] = weight.strides() else { unreachable!("a plain table has two axes") };
        return [(PANEL, channel), (1, channel), (2, k), (1, k)]
            .map(|(count, stride)| (stride as i64).wrapping_mul(count as i64 * size));
    }
    let at = |channel, k| format::position(shape.dtype, channel, k) as i64 * size;
    [shape.panel_bytes() as i64, at(1, 0), at(0, 2), at(0, 1)]
}

impl Tiling for Lookup {
    fn phases(&self) -> Vec<Phase> {
        let kernel = if self.weight.shape.coding.is_some() { "team_of_superblock" } else { "elements" };
        vec![self.grid(1).phase("look up the rows", kernel)]
    }
}
