//! How attention is cut up on an NPU.
//!
//! A tile is some query rows of one KV head of one sequence, and an AI core takes it a block of keys at a time. Its
//! cube core multiplies, and its vector cores share the rows of the online softmax. What passes between them goes
//! through the workspace, which therefore grows with the cores and not with any length.

use opwright_core::npu::{
    BLOCK, Buffers, FRACTAL, Launch, MOST_CORES, Memory, Npu, Schedule, Temporary, Tiles,
};
use opwright_core::{DType, Error, ErrorKind, Layout, Result, ensure};
use opwright_gemm::ascend::CubeTile;

use super::geometry::Extents;
use crate::WriteCache;
use crate::host::spec::Lower;
use crate::kernel::ascend::params::{KEY_BLOCK, ROW_STATISTICS, SOFTMAX_TILES, STAGES};

/// The query rows of a tile that are tried. With 128, two tiles of scores fill the smallest L0C.
const HEIGHTS: [usize; 12] = [128, 112, 96, 80, 64, 48, 32, 16, 8, 4, 2, 1];
/// The most queries or keys of a sequence. It is well within the distance at which `reach` stops counting.
const LONGEST: usize = 1 << 38;
/// The most rows of one move.
const MOST_ROWS: usize = 4095;
const KEYS: usize = KEY_BLOCK as usize;
/// Floats in a block of UB.
const LANES: usize = BLOCK as usize / size_of::<f32>();

pub(crate) struct ForwardTiling {
    pub(crate) extents: Extents,
    pub(crate) launch: Launch,
    /// Both products take turns in it.
    pub(crate) cube: CubeTile,
    /// The query rows of a tile that one vector core has, at most.
    pub(crate) vector_rows: usize,
    /// Each AI core's scores, probabilities and partial outputs.
    pub(crate) stages: [Temporary; 3],
}

pub(crate) fn forward(
    args: &impl Lower<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<ForwardTiling> {
    let spec = args.spec();
    let npu = schedule.npu;
    super::expect_portable(&spec, "NPU")?;
    expect_floats(&spec.k)?;
    schedule.expect_cube("q", &spec.q)?;
    let extents @ Extents { sequences, kv_heads, group, value_size, longest, typical, .. } =
        Extents::new(&spec);
    let length = longest.queries.max(longest.keys);
    ensure!(length <= LONGEST, Unsupported, "q", "sequences of at most 2^38 tokens, on an NPU", length);

    let dtype = spec.q.dtype();
    let vectors = usize::from(npu.soc.vectors_per_core());
    // A SoC that moves only whole blocks ends other rows through the scalar cache, whose lines no two cores may share.
    let is_ragged = outputs.len() > 1 || !has_whole_blocks(&outputs[0]);
    let ai_cores = usize::from(npu.cube_cores).min(MOST_CORES as usize / vectors).max(1);
    let ai_cores = if is_ragged && !npu.soc.moves_bytes() { 1 } else { ai_cores };

    // A tile need be no higher than a sequence, and is lower where KV heads alone would leave cores idle.
    let wanted = match ai_cores.div_ceil(sequences.saturating_mul(kv_heads).max(1)) {
        1 => longest.queries.saturating_mul(group),
        cores_per_head => typical.queries.saturating_mul(group).div_ceil(cores_per_head),
    };
    let wanted = wanted.clamp(1, HEIGHTS[0]).next_multiple_of(FRACTAL as usize);
    let mut heights = HEIGHTS.into_iter().filter(|&rows| rows <= wanted);
    let Some((tile_rows, (cube, buffers))) =
        heights.find_map(|rows| Some((rows, fit(&npu, dtype, rows, &extents)?)))
    else {
        let expected = format!("heads that fit the UB of {}", npu.soc);
        return Err(Error::new(ErrorKind::Unsupported, "v", expected, spec.v));
    };

    let mut tiles = Tiles {
        rows: extents.queries.saturating_mul(group) as u64,
        columns: kv_heads as u64,
        tile_columns: 1,
        tile_rows: tile_rows as u32,
        pitch: KEY_BLOCK,
        cores: 0,
        buffers,
    };
    // Each sequence but the first may start a tile early.
    let most = tiles.count().saturating_add(sequences.saturating_sub(1).saturating_mul(kv_heads));
    tiles.cores = most.min(ai_cores) as u32;
    let mut stage =
        |dtype, width| schedule.reserve(dtype, &[tiles.cores as usize, STAGES as usize, tile_rows, width]);
    let stages = [
        stage(DType::F32, KEYS)?,
        stage(dtype, KEYS)?,
        stage(DType::F32, value_size.next_multiple_of(FRACTAL as usize))?,
    ];
    let launch = schedule.add(Launch { name: "attend", kernel: "attention", key: Some(dtype), tiles });
    Ok(ForwardTiling { extents, launch, cube, vector_rows: tile_rows.div_ceil(vectors), stages })
}

/// The buffers of an AI core for tiles of so many query rows, if they fit.
fn fit(npu: &Npu, dtype: DType, rows: usize, extents: &Extents) -> Option<(CubeTile, Buffers)> {
    // With a copy for every core, the engine does not cut the columns to share them out.
    let cube = CubeTile::new(npu, dtype, [rows, KEYS, extents.size.max(KEYS)], npu.cube_cores.into());
    // In UB every tile is one block of keys wide, and the output has as many as its features need.
    let vector_rows = rows.div_ceil(npu.soc.vectors_per_core().into());
    let tile_bytes = vector_rows * KEYS * size_of::<f32>();
    let tiles = SOFTMAX_TILES as usize + extents.value_size.div_ceil(KEYS);
    // Beside its statistics, a row has two blocks for reducing and broadcasting them.
    let row_bytes = ROW_STATISTICS as usize * size_of::<f32>() + 2 * BLOCK as usize;
    let scratch = tiles.checked_mul(tile_bytes).filter(|&bytes| bytes <= npu.room(Memory::Ub))?;
    let buffers = Buffers {
        input: tile_bytes as u32,
        output: tile_bytes as u32,
        scratch: (scratch + vector_rows.next_multiple_of(LANES) * row_bytes) as u32,
        ..cube.buffers
    };
    let fits = Memory::ALL.iter().all(|&memory| buffers.bytes(memory) <= npu.room(memory));
    (fits && cube.rows >= rows).then_some((cube, buffers))
}

pub(crate) fn write_cache(
    args: &WriteCache<Layout>,
    _: &[Layout],
    schedule: &mut Schedule,
) -> Result<[Launch; 2]> {
    super::expect_unmixed(&args.k, &args.k_cache, "NPU")?;
    expect_floats(&args.k_cache)?;
    schedule.expect_vector("k", &args.k)?;
    let npu = schedule.npu;
    Ok([("store the keys", &args.k), ("store the values", &args.v)].map(|(name, fresh)| {
        schedule.add(Launch { name, kernel: "write_cache", key: None, tiles: token_tiles(&npu, fresh) })
    }))
}

/// A tile is a token's heads, or as much of them as UB holds. It goes to the core that owns the token's slot.
fn token_tiles(npu: &Npu, fresh: &Layout) -> Tiles {
    let (tokens, heads) = (fresh.shape()[0], fresh.shape()[1]);
    let size = fresh.dtype().size();
    let grain = BLOCK as usize;
    let room = (npu.room(Memory::Ub) / 2 / size / grain).max(1) * grain;
    let pitch = fresh.width().clamp(1, room).next_multiple_of(grain);
    let tile_rows = heads.min(room / pitch).clamp(1, MOST_ROWS);
    let shares = has_whole_blocks(fresh) || npu.soc.moves_bytes();
    let cores = if shares { u32::from(npu.vector_cores).clamp(1, MOST_CORES) } else { 1 };
    Tiles {
        rows: fresh.rows() as u64,
        columns: fresh.width() as u64,
        tile_columns: pitch as u64,
        tile_rows: tile_rows as u32,
        pitch: pitch as u32,
        cores: tokens.min(cores as usize) as u32,
        buffers: Buffers { input: (tile_rows * pitch * size) as u32, ..Buffers::default() },
    }
}

fn has_whole_blocks(tensor: &Layout) -> bool {
    (tensor.width() * tensor.dtype().size()).is_multiple_of(BLOCK as usize)
}

fn expect_floats(cache: &Layout) -> Result<()> {
    let expected = "floats, as the NPU has no kernel for an i8 cache";
    ensure!(cache.dtype().is_float(), Unsupported, "k_cache", expected, cache);
    Ok(())
}
