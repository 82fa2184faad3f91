//! How attention is cut up on an NPU. There are no kernels for these plans yet.
//!
//! A row of the tiles is a query of one of the heads that share a key head. A column is a key head of a
//! sequence or, when decoding, a chunk of its keys. A cube core multiplies for a tile, a block of keys at a
//! time, and its vector cores keep the online softmax. Scores pass between them through the workspace.

use opwright_core::npu::{BLOCK, Buffers, Cut, FRACTAL, Launch, Memory, Schedule, Tiles, VectorWork};
use opwright_core::{DType, Layout, Result, ensure};
use opwright_gemm::ascend::CubeTile;

use super::geometry::Extents;
use crate::WriteCache;
use crate::host::spec::Lower;

/// The sides that are tried, of a tile and of a block of keys.
const SIDES: [usize; 4] = [128, 64, 32, 16];
/// Keys in a chunk. It is fixed, so that a sequence's result does not depend on the rest of its batch.
const CHUNK: usize = 1024;

pub(crate) fn forward(args: &impl Lower<Layout>, _: &[Layout], schedule: &mut Schedule) -> Result<()> {
    let (spec, npu) = (args.spec(), schedule.npu);
    super::expect_portable(&spec, "NPU")?;
    schedule.expect_cube("q", &spec.q)?;
    let Extents { sequences, kv_heads, group, size, value_size, longest, typical, .. } = Extents::new(&spec);
    let (dtype, units) = (spec.q.dtype(), sequences.saturating_mul(kv_heads));
    let whole = |extent: usize| extent.max(1).next_multiple_of(FRACTAL as usize);
    let (queries, value_size) = (typical.queries.saturating_mul(group), whole(value_size));
    let helpers = usize::from(npu.vector_cores / npu.cube_cores).max(1);

    let fitting = |[rows, keys]: [usize; 2]| {
        let [rows, keys] = [whole(rows.min(queries)), whole(keys.min(longest.keys))];
        // Both products take turns in the cube's buffers, and are cut again if they must be.
        let [scores, values] = [[rows, keys, size], [rows, value_size, keys]]
            .map(|shape| CubeTile::new(&npu, dtype, shape, npu.cube_cores.into()).buffers);
        let (own, widest) = (rows.div_ceil(helpers), keys.max(value_size));
        let bytes = |bytes: usize| u32::try_from(bytes).ok().filter(|&bytes| bytes < 1 << 30);
        let buffers = Buffers {
            input: bytes(own * widest * size_of::<f32>())?,
            output: bytes(own * widest * dtype.size())?.max(scores.output).max(values.output),
            // The result so far, and a block each for a row's greatest score, its sum and its correction.
            scratch: bytes(own * (value_size * size_of::<f32>() + 3 * BLOCK as usize))?,
            left_l1: scores.left_l1.max(values.left_l1),
            right_l1: scores.right_l1.max(values.right_l1),
            left: scores.left.max(values.left),
            right: scores.right.max(values.right),
            sums: scores.sums.max(values.sums),
        };
        let fits = Memory::ALL.iter().all(|&memory| buffers.bytes(memory) <= npu.room(memory));
        fits.then_some((rows, keys, buffers))
    };
    let found = SIDES.iter().flat_map(|&rows| SIDES.map(|keys| [rows, keys])).filter_map(fitting);
    let found = found.max_by_key(|&(rows, keys, _)| (rows * keys, keys));
    ensure!(found.is_some(), Unsupported, "v", format!("heads that fit the UB of {}", npu.soc), spec.v);
    let (rows, keys, buffers) = found.unwrap_or_default();

    // With so few queries, only cutting the keys gives every core work.
    let columns = longest.queries.saturating_mul(group);
    let chunks = if columns <= group.max(FRACTAL as usize) { longest.keys.div_ceil(CHUNK).max(1) } else { 1 };
    let mut tiles = Tiles {
        rows: columns as u64,
        columns: units.saturating_mul(chunks) as u64,
        tile_columns: 1,
        tile_rows: rows as u32,
        pitch: keys as u32,
        cores: 0,
        buffers,
    };
    tiles.cores = tiles.count().min(npu.cube_cores.into()) as u32;
    // Each core has two each of scores, probabilities and a block's values.
    schedule.reserve(DType::F32, &[tiles.cores as usize, 2, rows, 2 * keys + value_size])?;
    schedule.add(Launch { name: "attend", kernel: "attention", key: Some(dtype), tiles });
    if chunks > 1 {
        let merged = Layout::new(dtype, &[units, columns, spec.v.width()])?;
        // A chunk's result is followed by a block with its log-sum-exp.
        schedule
            .reserve(DType::F32, &[chunks, merged.rows(), value_size + BLOCK as usize / size_of::<f32>()])?;
        schedule.vector(
            ["merge the chunks", "merge"],
            Some(dtype),
            VectorWork::writing(&merged, Cut::Never("v"), 2),
        )?;
    }
    Ok(())
}

pub(crate) fn write_cache(args: &WriteCache<Layout>, _: &[Layout], schedule: &mut Schedule) -> Result<()> {
    super::expect_unmixed(&args.k, &args.k_cache, "NPU")?;
    for (names, rows) in [(["k", "store the keys"], &args.k), (["v", "store the values"], &args.v)] {
        schedule.expect_vector(names[0], rows)?;
        let work = if args.k_cache.dtype() == DType::I8 {
            // A head's scale is a few bytes, and needs its whole row and that row's magnitudes.
            VectorWork { whole_blocks: false, ..VectorWork::writing(rows, Cut::Never(names[0]), 2) }
        } else {
            VectorWork::moving(rows)
        };
        schedule.vector([names[1], "write_cache"], Some(rows.dtype()), work)?;
    }
    Ok(())
}
