//! The launches of this folder's kernels.

pub(crate) mod params;

use opwright_core::gpu::{Launcher, OneLaunch, Rows, whole_vectors};
use opwright_core::{Result, View, ViewMut, kernel};

use self::params::{AttentionParams, CacheSide, DENSE, Heads, HopperParams, PACKED, PAGED, WriteCacheParams};
use crate::WriteCache;
use crate::host::spec::{Batch, Lower, Options, Paged, Spec};
use crate::tiling::cuda::{ForwardTiling, Launch, MOST};

/// Which axes of a tensor are a [`Heads`]' outer one, its tokens and its heads.
#[derive(Clone, Copy)]
enum Axes {
    Dense,
    Packed,
    Paged,
}

impl Axes {
    fn of<'a>(self, tensor: impl Into<Option<View<'a>>>) -> Heads {
        let Some(tensor) = tensor.into() else { return Heads::default() };
        let stride = |axis: usize| tensor.strides()[axis] as i64;
        let [outer, token, head] = match self {
            Self::Dense => [stride(0), stride(2), stride(1)],
            Self::Packed => [0, stride(0), stride(1)],
            Self::Paged => [stride(0), stride(1), stride(2)],
        };
        Heads { data: Rows::from(&tensor).data, outer, token, head }
    }
}

pub(crate) fn forward<'a>(
    args: &impl Lower<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &ForwardTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (spec, extents) = (args.spec(), &tiling.extents);
    let Spec { q, k, v, options, .. } = spec;
    let (batch, [of_q, of_k], [q_ends, key_counts, table], scales) = match spec.batch {
        Batch::Dense { .. } => (DENSE, [Axes::Dense; 2], [None; 3], None),
        Batch::Packed { q_ends, kv_ends } => {
            (PACKED, [Axes::Packed; 2], [Some(q_ends), Some(kv_ends), None], None)
        }
        Batch::Paged(Paged { table, lengths, q_ends, scales, .. }) => {
            (PAGED, [Axes::Packed, Axes::Paged], [q_ends, Some(lengths), Some(table)], scales)
        }
        Batch::Ragged(_) => unreachable!("no definition with a GPU kernel has it"),
    };
    let mask = spec
        .mask()
        .map(|mask| mask.broadcast_to(&[q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[2]]))
        .transpose()?;
    let (out, lse) = (outputs[0].view(), outputs.get(1).map(ViewMut::view));
    let whole = [q, k, v, out].iter().all(|view| whole_vectors(view.dtype(), view.width(), &[view.into()]));
    let params = AttentionParams {
        q: of_q.of(q),
        k: of_k.of(k),
        v: of_k.of(v),
        out: of_q.of(out),
        lse: of_q.of(lse),
        k_scales: of_k.of(scales.map(|scales| scales[0])),
        v_scales: of_k.of(scales.map(|scales| scales[1])),
        mask: of_q.of(mask),
        sinks: (&options.sinks).into(),
        q_ends: (&q_ends).into(),
        key_counts: (&key_counts).into(),
        table: (&table).into(),
        bad_q_end: launcher.report(&["q_ends", "cumulative row counts"]),
        bad_key_count: launcher.report(if batch == PAGED {
            &["lengths", "a length that the block table covers"]
        } else {
            &["kv_ends", "cumulative row counts"]
        }),
        bad_page: launcher.report(&["block_table", "a page of the caches"]),
        partials: launcher.address(tiling.partials),
        mask_step: mask.map_or(0, |mask| mask.strides()[3] as i64),
        reach: reach(&options),
        pages: k.shape()[0] as u64,
        queries: extents.longest.queries as i32,
        keys: extents.longest.keys.min(MOST) as i32,
        sequences: extents.sequences as u32,
        kv_heads: extents.kv_heads as u32,
        group: extents.group as u32,
        size: extents.size as i32,
        value_size: extents.value_size as i32,
        page_size: k.shape()[1] as u32,
        narrow_columns: tiling.narrow_columns as u32,
        most_chunks: tiling.most_chunks as u32,
        pieces: 0,
        slices: 0,
        batch,
        mask_dtype: Rows::from(&mask).dtype,
        scale: options.scale.unwrap_or(1.0 / (extents.size.max(1) as f64).sqrt()) as f32,
        softcap: options.softcap.unwrap_or(0.0) as f32,
        from_end: options.causal_offset.is_none(),
        whole,
    };
    let plain =
        whole && params.scale > 0.0 && mask.is_none() && options.softcap.is_none() && scales.is_none();
    let with = |launch: &Launch| AttentionParams {
        pieces: launch.pieces as u32,
        slices: launch.slices as u32,
        ..params
    };
    let wide = &tiling.wide[usize::from(!plain)];
    let hopper = match tiling.hopper.filter(|_| plain) {
        Some(launch) => {
            hopper_params([k, v], with(&launch), &launch, launcher)?.map(|params| (launch.grid, params))
        }
        None => None,
    };
    let narrow = if tiling.looks_ahead { kernel!(narrow_looking_ahead) } else { kernel!(narrow) };
    // SAFETY: `host` has checked the shapes, and the kernels check each end, length and page before they use it.
    unsafe {
        match &hopper {
            Some((grid, params)) => launcher.launch(kernel!(hopper), q.dtype(), *grid, params)?,
            None => launcher.launch(kernel!(wide), q.dtype(), wide.grid, &with(wide))?,
        }
        launcher.launch(narrow, q.dtype(), tiling.narrow.grid, &with(&tiling.narrow))?;
        launcher.launch(kernel!(merge), q.dtype(), tiling.merge, &params)
    }
}

/// `None` if bulk copies cannot reach the keys and the values.
fn hopper_params(
    caches: [View; 2],
    attention: AttentionParams,
    launch: &Launch,
    launcher: &Launcher,
) -> Result<Option<HopperParams>> {
    let in_page = if attention.batch == PAGED { attention.page_size.trailing_zeros() } else { u32::MAX };
    let box_rows = 1 << launch.tile.keys.trailing_zeros().min(in_page);
    let [keys, values] = caches.map(|cache| {
        let by_head = match *cache.shape() {
            [tokens, heads, width] => cache.transpose(0, 1)?.broadcast_to(&[1, heads, tokens, width])?,
            _ if attention.batch == PAGED => cache.transpose(1, 2)?,
            _ => cache,
        };
        launcher.queue().tensor_map(&by_head, box_rows as usize)
    });
    let blocks = launch.grid.blocks as u32;
    Ok(keys?.zip(values?).map(|(keys, values)| HopperParams { keys, values, attention, blocks, box_rows }))
}

/// See [`AttentionParams::reach`]. Past any length, a greater distance changes nothing.
pub(super) fn reach(options: &Options<View>) -> [i64; 2] {
    const FAR: i128 = 1 << 40;
    let end = if options.causal { i128::from(options.causal_offset.unwrap_or(0)) + 1 } else { FAR };
    [options.window.map_or(-FAR, |window| end - window as i128), end]
        .map(|reach| reach.clamp(-FAR, FAR) as i64)
}

pub(crate) fn write_cache(
    args: &WriteCache<View>,
    _: &mut [ViewMut],
    tiling: &OneLaunch,
    launcher: &Launcher,
) -> Result<()> {
    let sides = [(args.k, args.k_cache, args.k_scales), (args.v, args.v_cache, args.v_scales)];
    let whole = sides
        .iter()
        .all(|(fresh, cache, _)| whole_vectors(fresh.dtype(), fresh.width(), &[fresh.into(), cache.into()]));
    let &[pages, page_size, heads, _] = args.k_cache.shape() else {
        unreachable!("`host` has checked the axes")
    };
    let params = WriteCacheParams {
        sides: sides.map(|(fresh, cache, scales)| CacheSide {
            fresh: Axes::Packed.of(fresh),
            cache: Axes::Paged.of(cache),
            scales: Axes::Paged.of(scales),
            width: fresh.width() as i64,
        }),
        slots: (&args.slots).into(),
        bad_slot: launcher.report(&["slots", "a slot of the caches, or -1"]),
        capacity: pages.saturating_mul(page_size) as u64,
        page_size: page_size as u64,
        tokens: args.slots.len() as i64,
        heads: heads as i64,
    };
    // SAFETY: `host` has checked the shapes, and the kernel checks each slot.
    unsafe {
        launcher.launch(kernel!(write_cache), args.k.dtype(), tiling.grid.variant(whole.into()), &params)
    }
}
