//! How attention is cut up on a GPU.
//!
//! Each sequence goes to the narrow kernel or the wide one by its own shape. Where shapes are inside
//! tensors both kernels are launched, on grids that are bounds, and each leaves the other's sequences alone.

use std::ops::Range;

use opwright_core::gpu::{Gpu, Grid, LANES, OneLaunch, VECTOR};
use opwright_core::{
    DType, Error, ErrorKind, Layout, Phase, Region, Result, Tiling, WorkspaceLayout, ensure,
};

use super::geometry::Extents;
use crate::WriteCache;
use crate::host::spec::{Batch, Lower};
use crate::kernel::cuda::params::{
    AttentionTile, FIRST_HOPPER_TILE, LONG_CHUNK, LOOKING_TILES, MERGE_THREADS, MOST_CHUNKS, NARROW_TILES,
    PLAIN_TILES, SHORT_CHUNK, TENSOR_TILES, USUAL_CHUNKS, WRITE_THREADS,
};

/// Kernels count queries, keys and pages in 32 bits, with room for a tile past the last.
pub(crate) const MOST: usize = 1 << 30;

pub(crate) struct ForwardTiling {
    pub(crate) extents: Extents,
    pub(crate) narrow_columns: usize,
    pub(crate) most_chunks: usize,
    pub(crate) partials: Region<f32>,
    pub(crate) narrow: Launch,
    /// Whether the narrow kernel reads the block table a tile early.
    pub(crate) looks_ahead: bool,
    pub(crate) merge: Grid,
    /// The first serves if the call is plain, which depends on addresses too.
    pub(crate) wide: [Launch; 2],
    /// In place of the first of those, if bulk copies can reach the keys and the values.
    pub(crate) hopper: Option<Launch>,
    workspace: WorkspaceLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub(crate) grid: Grid,
    pub(crate) pieces: usize,
    pub(crate) slices: usize,
    pub(crate) tile: AttentionTile,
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

    let dtype = spec.q.dtype();
    let on_tensor_cores = gpu.tensor_cores && dtype != DType::F32;
    let tiles: &[_] = if on_tensor_cores { &TENSOR_TILES } else { &PLAIN_TILES };
    let narrow_tiles = 0..NARROW_TILES as usize;
    let wide_tiles = narrow_tiles.end..if on_tensor_cores { FIRST_HOPPER_TILE as usize } else { tiles.len() };
    // `blocks` gives a tile's pieces, and the blocks for one slice of one key head.
    let launch = |among: Range<usize>, plain: bool, blocks: &dyn Fn(usize) -> [usize; 2]| {
        let mut usable = among
            .map(|variant| (variant, tiles[variant]))
            .filter(|(_, tile)| (plain || !tile.plain) && tile.shared_memory(dtype) <= gpu.shared_memory);
        let widest = usable.clone().map(|(_, tile)| tile.size).max().unwrap_or(0);
        let (variant, tile) = usable.find(|(_, tile)| tile.size as usize >= size).ok_or_else(|| {
            let expected = format!("heads of at most {widest} features, on this GPU");
            Error::new(ErrorKind::Unsupported, "q", expected, spec.q)
        })?;
        let [pieces, blocks] = blocks(tile.columns as usize);
        let slices = value_size.div_ceil(tile.value_size as usize).max(1);
        let grid =
            Grid::new(blocks.saturating_mul(kv_heads).saturating_mul(slices), tile.teams as usize * LANES);
        Result::Ok(Launch { grid: grid.variant(variant), pieces, slices, tile })
    };

    // One query is always narrow, however many heads share its keys.
    let limit = group.max(16);
    let (narrow_columns, any_wide) = (
        if dense && columns > limit { 0 } else { columns.min(limit) },
        !one_each && (!dense || columns > limit),
    );
    let reach = spec.options.window.map_or(usize::MAX, |window| window.saturating_add(limit));
    let most_chunks = most_chunks(longest.keys.min(reach));
    let narrow = launch(narrow_tiles, false, &|tile| {
        // A bound on the length may be far too high, so past a full device each block takes several chunks.
        let tiles = sequences * narrow_columns.div_ceil(tile);
        let pieces =
            most_chunks.min((16 * gpu.multiprocessors / tiles.saturating_mul(kv_heads).max(1)).max(8));
        [pieces, tiles.saturating_mul(pieces)]
    })?;
    let looks_ahead =
        gpu.experimental && on_tensor_cores && paged && narrow.grid.variant < LOOKING_TILES as usize;
    let wide_blocks = |tile: usize| match (any_wide, dense) {
        (false, _) => [0, 0],
        (true, true) => [columns.div_ceil(tile), columns.div_ceil(tile) * sequences],
        // Each wide sequence, and the queries after the last, may end in a part of a tile.
        (true, false) => [0, columns / tile + sequences.min(columns / limit) + 1],
    };
    let wide =
        [launch(wide_tiles.clone(), true, &wide_blocks)?, launch(wide_tiles.clone(), false, &wide_blocks)?];
    let hopper = launch(wide_tiles.end..tiles.len(), true, &wide_blocks).ok().filter(|launch| {
        let has_tiles = (1..=MOST).contains(&launch.grid.blocks);
        // A bulk copy's destination starts on a multiple of eight rows.
        let pages_suit = !paged || spec.k.shape()[1].is_multiple_of(8);
        gpu.warpgroups && gpu.experimental && pages_suit && launch.slices == 1 && has_tiles
    });
    let hopper = hopper.map(|mut launch| {
        // Blocks stay for one tile after another, and each has a warpgroup that only fetches.
        launch.grid.blocks = launch.grid.blocks.min(gpu.multiprocessors);
        launch.grid.threads += 4 * LANES;
        launch
    });

    let merged = if most_chunks > 1 { (sequences * narrow_columns).saturating_mul(kv_heads) } else { 0 };
    let mut workspace = WorkspaceLayout::default();
    let partials = workspace.reserve(&[merged, most_chunks, 4 + value_size.next_multiple_of(4)]);
    let merge = Grid::new(merged, MERGE_THREADS as usize);
    Ok(ForwardTiling {
        extents,
        narrow_columns,
        most_chunks,
        partials,
        narrow,
        looks_ahead,
        merge,
        wide,
        hopper,
        workspace,
    })
}

impl AttentionTile {
    /// A bound on the bytes that a block with this tile declares.
    fn shared_memory(&self, dtype: DType) -> usize {
        /// For the places of keys, barriers and the like.
        const BOOKKEEPING: usize = 3 << 10;
        let rows = |count: u32, width: u32| count as usize * (width as usize * dtype.size() + VECTOR);
        let keys = self.stages * self.keys;
        rows(self.columns + keys, self.size) + rows(keys, self.value_size) + BOOKKEEPING
    }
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
            match &self.hopper {
                Some(hopper) => phase(hopper, "attend", "hopper"),
                None => phase(&self.wide[0], "attend", "wide"),
            },
            phase(&self.narrow, "attend", if self.looks_ahead { "narrow_looking_ahead" } else { "narrow" }),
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
