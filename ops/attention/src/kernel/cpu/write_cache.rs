//! Copying, rounding or quantising each new row into its slot.

use opwright_core::{
    Arena, Context, DType, Element, Layout, Result, StridedRowMut, View, ViewMut, bf16, ensure, f16,
    with_float,
};
use opwright_simd::{Float, IntSimd, LANES, Simd, Span, SpanMut, dispatch, math};

use crate::WriteCache;
use crate::tiling::WriteCacheTiling;

/// Slots go to the tasks in runs of this many, so that few cache lines are shared.
const RUN: usize = 16;

/// New rows, and where they go.
pub(super) struct Store<'a> {
    /// `[T, heads, D]`.
    pub(super) rows: View<'a>,
    /// `[pages, page_size, heads, D]`. If it is of i8 and has no scales, floats are rounded as they are, and saturate.
    pub(super) cache: &'a ViewMut<'a>,
    pub(super) scales: Option<&'a ViewMut<'a>>,
}

pub(crate) fn write_cache(
    args: &WriteCache<View>,
    _: &mut [ViewMut],
    tiling: &WriteCacheTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    check_slots(&args.slots, &args.k_cache)?;
    // SAFETY: this is the kernel that was given these arguments, and it takes each once.
    let [k_cache, v_cache] = [args.k_cache, args.v_cache].map(|cache| unsafe { cache.updated() });
    // SAFETY: likewise.
    let [k_scales, v_scales] =
        [args.k_scales, args.v_scales].map(|scales| Some(unsafe { scales?.updated() }));
    let keys = Store { rows: args.k, cache: &k_cache, scales: k_scales.as_ref() };
    let values = Store { rows: args.v, cache: &v_cache, scales: v_scales.as_ref() };
    // SAFETY: nothing else has the caches and their scales.
    unsafe { store(context, tiling, &args.slots, &[keys, values]) };
    Ok(())
}

pub(super) fn check_slots(slots: &View, cache: &Layout) -> Result<()> {
    let capacity = cache.shape()[0].saturating_mul(cache.shape()[1]);
    for (token, slot) in slots.indices(0).iter().enumerate() {
        let is_valid = slot == -1 || usize::try_from(slot).is_ok_and(|slot| slot < capacity);
        let expected = || format!("a slot below {capacity}, or -1");
        ensure!(is_valid, Index, "slots", expected(), format!("{slot} at [{token}]"));
    }
    Ok(())
}

/// # Safety
/// No other thread may touch the caches and their scales meanwhile.
pub(super) unsafe fn store(
    context: &Context,
    WriteCacheTiling(split): &WriteCacheTiling,
    slots: &View,
    stores: &[Store],
) {
    context.for_each(*split, |tasks| {
        let own = slots_of(slots).filter(|(_, slot)| tasks.contains(&(slot / RUN % split.items)));
        for ((token, slot), Store { rows, cache, scales }) in own.flat_map(|pair| stores.iter().map(move |store| (pair, store))) {
            let heads = rows.shape()[1];
            // SAFETY: the slot is this task's alone.
            with_float!(rows.dtype(), T => dispatch!(context.token(), |simd| for head in 0..heads { unsafe {
                let (from, row) = (rows.row::<T>(token * heads + head), slot * heads + head);
                match (cache.dtype(), scales) {
                    (dtype, _) if dtype == rows.dtype() => cache.claim_strided_row::<T>(row).write(0, from),
                    (DType::F16, _) => store_rounded::<_, T, f16>(simd, from, cache.claim_strided_row(row)),
                    (DType::Bf16, _) => store_rounded::<_, T, bf16>(simd, from, cache.claim_strided_row(row)),
                    (_, scales) => {
                        let scale = if scales.is_some() { math::byte_scale(simd, from) } else { 1.0 };
                        store_codes(simd, from, scale, cache.claim_strided_row(row));
                        if let Some(scales) = scales {
                            scales.claim_strided_row(slot).write(head, Span::from(&[scale][..]));
                        }
                    }
                }
            }}), _ => for head in 0..heads {
                // SAFETY: likewise.
                unsafe { cache.claim_strided_row::<i8>(slot * heads + head) }.write(0, rows.row(token * heads + head));
            });
        }
    });
}

/// The tokens that are not skipped, with their slots.
fn slots_of(slots: &View) -> impl Iterator<Item = (usize, usize)> {
    slots.indices(0).iter().enumerate().filter_map(|(token, slot)| Some((token, slot.try_into().ok()?)))
}

#[inline(always)]
pub(super) fn store_rounded<S: Simd, T: Float, U: Float + Element>(
    simd: S,
    from: Span<T>,
    to: StridedRowMut<U>,
) {
    for at in (0..from.len()).step_by(LANES) {
        let mut lanes = [U::zeroed(); LANES];
        SpanMut::from(&mut lanes[..]).store(simd, 0, from.load(simd, at));
        to.write(at, Span::from(&lanes[..LANES.min(from.len() - at)]));
    }
}

#[inline(always)]
fn store_codes<S: IntSimd, T: Float>(simd: S, from: Span<T>, scale: f32, to: StridedRowMut<u8>) {
    let whole = from.len() - from.len() % LANES;
    for at in (0..whole).step_by(LANES) {
        to.write(at, Span::from(&math::round_to_bytes(simd, from.load(simd, at) / simd.splat(scale))[..]));
    }
    if whole < from.len() {
        let codes = math::round_to_bytes(simd, from.load(simd, whole) / simd.splat(scale));
        to.write(whole, Span::from(&codes[..from.len() - whole]));
    }
}
