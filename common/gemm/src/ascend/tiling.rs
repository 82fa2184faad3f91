//! Cutting a product into tiles that fit L1 and L0 twice over.

use opwright_core::npu::{
    BLOCK, Buffers, Cut, FRACTAL, Launch, MOST_CORES, Memory, Npu, Schedule, Temporary, Tiles, VectorWork,
};
use opwright_core::{DType, Layout, Result, ensure};

use super::params::FINISH_TILES;
use crate::{Form, WeightShape};

const SIDE: usize = FRACTAL as usize;
/// The 310P counts the gap between rows of sums in 16 bits, of blocks.
const MOST_COLUMNS: usize = u16::MAX as usize * BLOCK as usize / size_of::<f32>() / SIDE * SIDE;

/// What one cube core holds of a product.
#[derive(Clone, Copy, Debug)]
pub struct CubeTile {
    /// Its rows, in whole fractals.
    pub rows: usize,
    /// Its columns, likewise.
    pub columns: usize,
    /// How much of K is in L1 at once.
    pub depth: usize,
    /// How much of that is in L0.
    pub step: usize,
    /// The sizes of its buffers.
    pub buffers: Buffers,
}

impl CubeTile {
    /// The largest tile that fits, for `copies` products of this shape, unless that would leave cores idle.
    pub fn new(npu: &Npu, dtype: DType, [rows, columns, inner]: [usize; 3], copies: usize) -> Self {
        let (size, half) = (dtype.size(), |memory| npu.room(memory) / 2);
        // The longest side, in whole fractals and at most `most`, that cuts `extent` evenly.
        let side = |extent: usize, most: usize| {
            let pieces = extent.div_ceil((most / SIDE).max(1) * SIDE).max(1);
            extent.div_ceil(pieces).max(1).next_multiple_of(SIDE)
        };
        // Without a Fixpipe, sums leave through UB.
        let through_ub = !npu.soc.moves_bytes();
        let sums =
            half(Memory::L0c).min(if through_ub { half(Memory::Ub) } else { usize::MAX }) / size_of::<f32>();
        let longest = half(Memory::L0a).min(half(Memory::L0b)) / size / SIDE;

        let tile_rows = side(rows, sums.isqrt().min(longest));
        let down = rows.div_ceil(tile_rows).saturating_mul(copies).max(1);
        let mut across = columns.div_ceil(side(columns, (sums / tile_rows).min(longest).min(256))).max(1);
        if down < npu.cube_cores.into() {
            across = across.next_multiple_of(usize::from(npu.cube_cores) / down);
        }
        let tile_columns = columns.div_ceil(across).max(1).next_multiple_of(SIDE);

        let step = side(inner, (half(Memory::L0a) / tile_rows).min(half(Memory::L0b) / tile_columns) / size);
        let steps = (half(Memory::L1) / ((tile_rows + tile_columns) * step * size)).min(4);
        let depth = step * steps.min(inner.div_ceil(step)).max(1);
        let bytes = |lines: usize, length: usize| (lines * length * size) as u32;
        let sums = (tile_rows * tile_columns * size_of::<f32>()) as u32;
        let buffers = Buffers {
            left_l1: bytes(tile_rows, depth),
            right_l1: bytes(tile_columns, depth),
            left: bytes(tile_rows, step),
            right: bytes(tile_columns, step),
            sums,
            drain: if through_ub { sums } else { 0 },
            ..Buffers::default()
        };
        Self { rows: tile_rows, columns: tile_columns, depth, step, buffers }
    }
}

/// The plan of `x @ weight^T`, into `f32` sums in the workspace.
#[derive(Clone, Copy)]
pub struct Product {
    pub(super) weight: WeightShape,
    pub(super) tile: CubeTile,
    pub(super) launch: Launch,
    /// Its rows are padded to whole fractals, which is how they leave L0C.
    pub(super) sums: Temporary,
}

/// A product, and the launch that turns its sums into a result.
#[derive(Clone, Copy)]
pub struct Layer {
    pub(super) product: Product,
    pub(super) finish: Launch,
    pub(super) gated: bool,
}

impl Product {
    /// Adds the launch `name`, for the weight that is this argument. Packed weights are refused.
    pub fn new(
        [name, argument]: [&'static str; 2],
        rows: usize,
        layout: &Layout,
        schedule: &mut Schedule,
    ) -> Result<Self> {
        let weight @ WeightShape { dtype, groups, columns, inner, .. } = WeightShape::new(argument, layout)?;
        let expected = "a plain weight, as the NPU has no kernel for packed ones";
        ensure!(weight.form != Form::Packed, Unsupported, argument, expected, weight);
        schedule.expect_cube(argument, layout)?;
        ensure!(
            columns <= MOST_COLUMNS,
            Unsupported,
            argument,
            format!("an N of at most {MOST_COLUMNS}, on an NPU"),
            weight
        );

        // Groups are uneven, so a tile should hold half as much again as the mean.
        let busy = groups.min(rows).max(1);
        let typical = rows.saturating_add(rows / 2).div_ceil(busy).min(rows);
        let tile = CubeTile::new(&schedule.npu, dtype, [typical, columns, inner], busy);
        let mut tiles = Tiles {
            rows: if inner == 0 { 0 } else { rows as u64 },
            columns: columns as u64,
            tile_columns: tile.columns as u64,
            tile_rows: tile.rows as u32,
            pitch: tile.columns as u32,
            cores: 0,
            buffers: tile.buffers,
        };
        // Each group but the first may start a row of tiles early.
        let most = tiles.count().saturating_add((busy - 1).saturating_mul(columns.div_ceil(tile.columns)));
        tiles.cores = most.min(u32::from(schedule.npu.cube_cores).clamp(1, MOST_CORES) as usize) as u32;
        let sums = schedule.reserve(DType::F32, &[tiles.rows as usize, columns.next_multiple_of(SIDE)])?;
        Ok(Self {
            weight,
            tile,
            launch: schedule.add(Launch { name, kernel: "product", key: Some(dtype), tiles }),
            sums,
        })
    }
}

impl Layer {
    /// As [`Product::new`], for the rows of `out`. If those are half as wide as the sums, they are gated.
    pub fn new(
        names: [&'static str; 2],
        weight: &Layout,
        out: &Layout,
        schedule: &mut Schedule,
    ) -> Result<Self> {
        let product = Product::new(names, out.rows(), weight, schedule)?;
        let work = VectorWork::writing(out, Cut::Anywhere, FINISH_TILES);
        let finish = schedule.vector(["finish the sums", "finish"], Some(out.dtype()), work)?;
        Ok(Self { product, finish, gated: out.width() < product.weight.columns })
    }
}
