//! How attention is cut up on a GPU.
//!
//! Each sequence goes to the narrow kernel or the wide one by its own shape. Where shapes are inside
//! tensors both kernels are launched, on grids that are bounds, and each leaves the other's sequences alone.

use opwright_core::gpu::{Gpu, Grid, LANES, OneLaunch};
use opwright_core::{DType, Layout, Phase, Region, Result, Tiling, WorkspaceLayout, ensure};

use super::geometry::Extents;
use crate::WriteCache;
use crate::host::spec::{Batch, Lower};
use crate::kernel::cuda::params::{
    AttentionTile, LONG_CHUNK, MERGE_THREADS, MOST_CHUNKS, NARROW_TILES, PLAIN_TILES, SHORT_CHUNK,
    TENSOR_TILES, USUAL_CHUNKS, WRITE_THREADS,
};

/// Kernels count queries, keys and pages in 32 bits, with room for a tile past the last.
pub(crate) const MOST: usize = 1 << 30;

pub(crate) struct ForwardTiling {
    pub(crate) extents: Extents,
    pub(crate) narrow_columns: usize,
    pub(crate) most_chunks: usize,
    pub(crate) partials: Region<f32>,
    pub(crate) narrow: Launch,
    pub(crate) merge: Grid,
    /// The first serves if the call is plain, which depends on addresses too.
    pub(crate) wide: [Launch; 2],
    workspace: WorkspaceLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(crate) grid: Grid,
    pub(crate) pieces: usize,
    pub(crate) slices: usize,
    tile: AttentionTile,
}

pub(crate) fn forward(args: &impl Lower<Layout>, _: &[Layout], gpu: &Gpu) -> Result<ForwardTiling> {
    let spec = args.spec();
    super::expect_portable(&spec, "GPU")?;
    let extents @ Extents { sequences, kv_heads, group, size, value_size, longest, .. } = Extents::new(&spec);
    let (paged, one_each) = match spec.batch {
        Batch::Paged(paged) => (true, paged.q_ends.is_none()),
        _ => (false, false),
    };
    let dense = matches!(spec.batch, Batch::Dense { .. });
    let columns = longest.queries.saturating_mul(group);
    ensure!(
        columns.max(sequences).max(value_size) <= MOST,
        Unsupported,
        "q",
        "at most 2^30 queries for a key head, on the GPU",
        spec.q
    );
    let keys = if paged { spec.k.shape()[0].max(spec.k.shape()[1]) } else { longest.keys };
    ensure!(keys <= MOST, Unsupported, "k", "at most 2^30 keys or pages, on the GPU", spec.k);

    let tiles: &[_] =
        if gpu.tensor_cores && spec.q.dtype() != DType::F32 { &TENSOR_TILES } else { &PLAIN_TILES };
    let widest = tiles[tiles.len() - 1].size;
    ensure!(
        size <= widest as usize,
        Unsupported,
        "q",
        format!("heads of at most {widest} features, on the GPU"),
        spec.q
    );
    // `blocks` gives a tile's pieces, and the blocks for one slice of one key head.
    let launch = |skipped: usize, plain: bool, blocks: &dyn Fn(usize) -> [usize; 2]| {
        let suits = |tile: &AttentionTile| tile.size as usize >= size && (plain || !tile.plain);
        let variant =
            skipped + tiles[skipped..].iter().position(suits).expect("the last tile of each kind suits");
        let tile = tiles[variant];
        let ([pieces, blocks], slices) =
            (blocks(tile.columns as usize), value_size.div_ceil(tile.value_size as usize).max(1));
        let grid =
            Grid::new(blocks.saturating_mul(kv_heads).saturating_mul(slices), tile.teams as usize * LANES);
        Launch { grid: grid.variant(variant), pieces, slices, tile }
    };

    // One query is always narrow, however many heads share its keys.
    let limit = group.max(16);
    let (narrow_columns, any_wide) = (
        if dense && columns > limit { 0 } else { columns.min(limit) },
        !one_each && (!dense || columns > limit),
    );
    let reach = spec.options.window.map_or(usize::MAX, |window| window.saturating_add(limit));
    let most_chunks = most_chunks(longest.keys.min(reach));
    let narrow = launch(0, false, &|tile| {
        // A bound on the length may be far too high, so past a full device each block takes several chunks.
        let tiles = sequences * narrow_columns.div_ceil(tile);
        let pieces =
            most_chunks.min((16 * gpu.multiprocessors / tiles.saturating_mul(kv_heads).max(1)).max(8));
        [pieces, tiles.saturating_mul(pieces)]
    });
    let wide = [true, false].map(|plain| {
        launch(NARROW_TILES as usize, plain, &|tile| match (any_wide, dense) {
            (false, _) => [0, 0],
            (true, true) => [columns.div_ceil(tile), columns.div_ceil(tile) * sequences],
            // Each wide sequence, and the queries after the last, may end in a part of a tile.
            (true, false) => [0, columns / tile + sequences.min(columns / limit) + 1],
        })
    });

    let merged = if most_chunks > 1 { (sequences * narrow_columns).saturating_mul(kv_heads) } else { 0 };
    let mut workspace = WorkspaceLayout::default();
    let partials = workspace.reserve(&[merged, most_chunks, 4 + value_size.next_multiple_of(4)]);
    let merge = Grid::new(merged, MERGE_THREADS as usize);
    Ok(ForwardTiling { extents, narrow_columns, most_chunks, partials, narrow, merge, wide, workspace })
}

/// The most chunks that up to this many keys are cut into.
fn most_chunks(keys: usize) -> usize {
    let [usual, short, long, most] =
        [USUAL_CHUNKS, SHORT_CHUNK, LONG_CHUNK, MOST_CHUNKS].map(|count| count as usize);
    usual.clamp(keys.div_ceil(long), keys.div_ceil(short)).clamp(1, most)
}

impl Tiling for ForwardTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let phase = |Launch { grid, tile, .. }: &Launch, name, kernel| {
            let sizes = [
                ("columns", tile.columns),
                ("keys", tile.keys),
                ("features", tile.size),
                ("stages", tile.stages),
            ];
            sizes
                .into_iter()
                .fold(grid.phase(name, kernel), |phase, (name, size)| phase.block(name, size as usize))
        };
        let phases = [
            phase(&self.wide[0], "attend", "wide"),
            phase(&self.narrow, "attend", "narrow"),
            self.merge.phase("merge the chunks", "log_sum_exp"),
        ];
        phases.into_iter().filter(|phase| phase.split.tasks > 0).collect()
    }
}

pub(crate) fn write_cache(args: &WriteCache<Layout>, _: &[Layout], _: &Gpu) -> Result<OneLaunch> {
    super::expect_unmixed(&args.k, &args.k_cache, "GPU")?;
    Ok(OneLaunch {
        grid: Grid::new(args.slots.len(), WRITE_THREADS as usize),
        names: ["store", "block_of_token"],
    })
}
