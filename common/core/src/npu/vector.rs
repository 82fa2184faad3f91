//! Cutting the work of a vector kernel into tiles that fit UB.

use super::{BLOCK, Buffers, Launch, MOST_CORES, Memory, Npu, Schedule, Tiles};
use crate::dtype::DType;
use crate::ensure;
use crate::error::Result;
use crate::layout::Layout;

/// A pitch of this many elements starts each row on a block, whatever the dtype.
const PITCH: usize = BLOCK as usize;
/// The fewest columns that are worth cutting off for another core.
const GRAIN: usize = 1024;
/// The most rows of one move.
const MOST_ROWS: usize = 4095;

/// Scratch that is enough for the partial results of reducing any row that fits UB.
pub const REDUCTION_BYTES: usize = 2048;

/// Where a row may be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Between any columns, and among cores.
    Anywhere,
    /// Likewise, and a tile has only one row.
    EachRow,
    /// One core has a whole row, and takes it in pieces if it must.
    Pieces,
    /// A row is in UB at once. The argument of this name is refused if it is too wide for that.
    Never(&'static str),
}

/// What a vector kernel has to do, and what it needs of UB.
#[derive(Clone, Copy, Debug)]
pub struct VectorWork {
    /// Its rows.
    pub rows: usize,
    /// Its columns.
    pub columns: usize,
    /// Where a row may be cut.
    pub cut: Cut,
    /// Bytes for each element of a tile in the buffers for input, output and scratch.
    pub bytes: [usize; 3],
    /// Further bytes of scratch, whatever the size of a tile.
    pub spare: usize,
    /// Whether the rows that it writes are whole blocks.
    pub whole_blocks: bool,
    /// The most cores that can share it.
    pub most_cores: usize,
}

impl VectorWork {
    /// Writing the rows of `out`, with this many tiles of `f32` in hand. Any operand may be `f32` too.
    pub fn writing(out: &Layout, cut: Cut, floats: u32) -> Self {
        Self {
            rows: out.rows(),
            columns: out.width(),
            cut,
            bytes: [4, 4, 4 * floats as usize],
            spare: 0,
            whole_blocks: (out.width() * out.dtype().size()).is_multiple_of(BLOCK as usize),
            most_cores: MOST_CORES as usize,
        }
    }

    /// Moving the rows of `out` through the input buffers, untouched.
    pub fn moving(out: &Layout) -> Self {
        Self { bytes: [out.dtype().size(), 0, 0], ..Self::writing(out, Cut::Anywhere, 0) }
    }

    fn tiles(&self, npu: &Npu) -> Result<Tiles> {
        let Self { rows, columns, cut, bytes: [input, output, scratch], .. } = *self;
        let spare = self.spare.next_multiple_of(BLOCK as usize);
        let room =
            npu.room(Memory::Ub).saturating_sub(spare) / (2 * (input + output) + scratch) / PITCH * PITCH;
        let (argument, needed) =
            if let Cut::Never(name) = cut { (name, columns.max(1)) } else { ("arguments", 1) };
        let expected =
            || format!("rows of at most {room} elements, which is what the UB of {} holds", npu.soc);
        ensure!(needed <= room, Unsupported, argument, expected(), needed);

        // Otherwise the ends of rows are written through the scalar cache, whose lines no two cores may share.
        let shares = self.whole_blocks || npu.soc.moves_bytes();
        let cores = if shares { self.most_cores.min(npu.vector_cores.into()).max(1) } else { 1 };
        // Tiles are equal, and there are as many as give each core the same number.
        let mut across = columns.div_ceil(room).max(1);
        if matches!(cut, Cut::Anywhere | Cut::EachRow) && (1..cores).contains(&rows) {
            across = across.next_multiple_of(cores / rows).min(columns / GRAIN).max(across);
        }
        let pitch = columns.div_ceil(across).max(1).next_multiple_of(PITCH);
        let tallest = if cut == Cut::EachRow || pitch < columns { 1 } else { (room / pitch).min(MOST_ROWS) };
        // A few more turns of lower tiles may leave the busiest core with less.
        let turns = rows.div_ceil(tallest * cores).max(1);
        let heights = (turns..turns + 4).map(|turns| rows.div_ceil(turns.saturating_mul(cores)).max(1));
        let tile_rows = heights.min_by_key(|height| rows.div_ceil(height * cores) * height).unwrap_or(1);

        let [input, output, scratch] = self.bytes.map(|bytes| (tile_rows * pitch * bytes) as u32);
        let tiles = Tiles {
            rows: rows as u64,
            columns: columns as u64,
            tile_columns: if cut == Cut::Pieces { columns } else { pitch.min(columns) }.max(1) as u64,
            tile_rows: tile_rows as u32,
            pitch: pitch as u32,
            cores: 0,
            buffers: Buffers { input, output, scratch: scratch + spare as u32, ..Buffers::default() },
        };
        Ok(Tiles { cores: cores.min(tiles.count()) as u32, ..tiles })
    }
}

impl Schedule {
    /// Adds a launch on the vector cores, given what it does and the name of its kernel.
    pub fn vector(
        &mut self,
        [name, kernel]: [&'static str; 2],
        key: Option<DType>,
        work: VectorWork,
    ) -> Result<Launch> {
        Ok(self.add(Launch { name, kernel, key, tiles: work.tiles(&self.npu)? }))
    }
}

impl Launch {
    /// The copy between two tensors of one shape and dtype, with any strides.
    pub fn copy(npu: &Npu, to: &Layout, from: &Layout) -> Result<Self> {
        let mut work = VectorWork::moving(to);
        if !to.has_dense_rows() || !from.has_dense_rows() {
            // Each element is then moved as a row of its own, and takes a block.
            work =
                VectorWork { cut: Cut::EachRow, bytes: [BLOCK as usize, 0, 0], whole_blocks: false, ..work };
        }
        Ok(Self { name: "copy", kernel: "copy", key: None, tiles: work.tiles(npu)? })
    }
}
