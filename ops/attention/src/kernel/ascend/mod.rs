//! The launches of `attention.asc` and `write_cache.asc`.

pub(crate) mod params;

use opwright_core::gpu::Rows;
use opwright_core::npu::{Launch, Launcher};
use opwright_core::{Result, View, ViewMut};

use self::params::{AttentionParams, Sequences, WriteCacheParams};
use super::cuda::reach;
use crate::WriteCache;
use crate::host::spec::{Batch, Lower, Paged, Spec};
use crate::tiling::ascend::ForwardTiling;

pub(crate) fn forward<'a>(
    args: &impl Lower<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &ForwardTiling,
    launcher: &Launcher,
) -> Result<()> {
    let spec = args.spec();
    let Spec { q, k, v, options, .. } = spec;
    let extents = &tiling.extents;
    let is_dense = matches!(spec.batch, Batch::Dense { .. });
    let rows_of_q = &q.shape()[..q.rank() - 1];

    let by_query_row = |tensor: Option<View>, width: usize| -> Result<Rows> {
        let Some(tensor) = tensor.filter(|tensor| !tensor.is_empty()) else { return Ok(Rows::default()) };
        let (kv_heads, group) = (extents.kv_heads, extents.group);
        // Both become `[kv_heads, tokens.., group, width]`.
        let sorted = if is_dense {
            let split = tensor.reshape(&[rows_of_q[0], kv_heads, group, rows_of_q[2], width])?;
            split.transpose(2, 3)?.transpose(0, 1)?
        } else {
            tensor.reshape(&[rows_of_q[0], kv_heads, group, width])?.transpose(0, 1)?
        };
        Ok(Rows::from(&sorted))
    };
    let by_key = |tensor: View| -> Result<Rows> {
        let tensor = if matches!(spec.batch, Batch::Paged(_)) { tensor.transpose(1, 2)? } else { tensor };
        Ok(Rows::from(&tensor.transpose(0, 1)?))
    };
    let keys = extents.longest.keys;
    let mask = spec.mask().map(|mask| mask.broadcast_to(&[q.shape()[0], q.shape()[1], q.shape()[2], keys]));
    let [scores, probabilities, partial_out] =
        tiling.stages.each_ref().map(|stage| Rows::from(&launcher.tensor(stage)));
    let params = AttentionParams {
        q: by_query_row(Some(q), extents.size)?,
        k: by_key(k)?,
        v: by_key(v)?,
        out: by_query_row(Some(outputs[0].view()), extents.value_size)?,
        lse: by_query_row(outputs.get(1).map(ViewMut::view), 1)?,
        mask: by_query_row(mask.transpose()?, keys)?,
        sinks: (&options.sinks).into(),
        sequences: sequences(&spec, tiling, launcher),
        scores: if extents.size == 0 { Rows::default() } else { scores },
        probabilities,
        partial_out,
        key_rows: (k.rows() / extents.kv_heads) as u64,
        reach: reach(&options),
        group: extents.group as u64,
        head_size: extents.size as u64,
        value_size: extents.value_size as u32,
        vector_rows: tiling.vector_rows as u32,
        cube_columns: tiling.cube.columns as u32,
        depth: tiling.cube.depth as u32,
        step: tiling.cube.step as u32,
        scale: options.scale.unwrap_or(1.0 / (extents.size.max(1) as f64).sqrt()) as f32,
        softcap: options.softcap.unwrap_or(0.0) as f32,
        from_end: options.causal_offset.is_none(),
    };
    // SAFETY: `host` has checked the shapes, and the kernel checks each end, length and page before it uses it.
    unsafe { launcher.launch(&tiling.launch, &params) }
}

fn sequences(spec: &Spec<View>, tiling: &ForwardTiling, launcher: &Launcher) -> Sequences {
    let alike = Sequences {
        q_ends: Rows::default(),
        kv_ends: Rows::default(),
        lengths: Rows::default(),
        block_table: Rows::default(),
        bad_q_end: launcher.report(&["q_ends", "cumulative row counts"]),
        bad_kv_end: launcher.report(&["kv_ends", "cumulative row counts"]),
        bad_length: launcher.report(&["lengths", "a length that the block table covers"]),
        bad_page: launcher.report(&["block_table", "a page of the caches"]),
        count: tiling.extents.sequences as u64,
        queries: tiling.extents.longest.queries as i64,
        keys: tiling.extents.longest.keys as i64,
        pages: 0,
        page_size: 0,
    };
    match &spec.batch {
        Batch::Dense { .. } => alike,
        Batch::Packed { q_ends, kv_ends } => {
            Sequences { q_ends: q_ends.into(), kv_ends: kv_ends.into(), ..alike }
        }
        Batch::Paged(Paged { table, lengths, q_ends, .. }) => Sequences {
            q_ends: q_ends.into(),
            lengths: lengths.into(),
            block_table: table.into(),
            pages: spec.k.shape()[0] as u64,
            page_size: spec.k.shape()[1] as u64,
            ..alike
        },
        Batch::Ragged(_) => unreachable!("no definition with an NPU kernel has it"),
    }
}

pub(crate) fn write_cache(
    args: &WriteCache<View>,
    _: &mut [ViewMut],
    launches: &[Launch; 2],
    launcher: &Launcher,
) -> Result<()> {
    let &[pages, page_size, heads, _] = args.k_cache.shape() else {
        unreachable!("`host` has checked the axes")
    };
    for ((fresh, cache), launch) in [(args.k, args.k_cache), (args.v, args.v_cache)].iter().zip(launches) {
        let params = WriteCacheParams {
            fresh: fresh.into(),
            cache: cache.into(),
            slots: (&args.slots).into(),
            bad_slot: launcher.report(&["slots", "a slot of the caches, or -1"]),
            capacity: pages.saturating_mul(page_size) as u64,
            page_size: page_size as u64,
            heads: heads as u64,
        };
        // SAFETY: `host` has checked the shapes, and the kernel checks each slot.
        unsafe { launcher.launch(launch, &params) }?;
    }
    Ok(())
}
