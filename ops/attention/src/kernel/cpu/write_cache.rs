//! Copying, rounding or quantising each new row into its slot.

use opwright_core::{
    Arena, Context, DType, Element, Result, StridedRowMut, View, ViewMut, bf16, ensure, f16, with_float,
};
use opwright_simd::{Float, LANES, Simd, Span, SpanMut, dispatch, math};

use crate::WriteCache;
use crate::tiling::WriteCacheTiling;

/// Slots go to the tasks in runs of this many, so that few cache lines are shared.
const RUN: usize = 16;

pub(crate) fn write_cache(
    args: &WriteCache<View>,
    _: &mut [ViewMut],
    WriteCacheTiling(split): &WriteCacheTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let (slots, heads) = (args.slots.indices(0), args.k.shape()[1]);
    let capacity = args.k_cache.shape()[0].saturating_mul(args.k_cache.shape()[1]);
    for (token, slot) in slots.iter().enumerate() {
        let valid = slot == -1 || usize::try_from(slot).is_ok_and(|slot| slot < capacity);
        ensure!(
            valid,
            Index,
            "slots",
            format!("a slot below {capacity}, or -1"),
            format!("{slot} at [{token}]")
        );
    }
    // SAFETY: this is the kernel that was given these arguments, and it takes each once.
    let sides = [(args.k, args.k_cache, args.k_scales), (args.v, args.v_cache, args.v_scales)]
        .map(|(new, cache, scales)| unsafe { (new, cache.updated(), scales.map(|scales| scales.updated())) });

    context.for_each(*split, |tasks| {
        let slots = slots_of(&args.slots).filter(|(_, slot)| tasks.contains(&(slot / RUN % split.items)));
        for ((token, slot), (new, cache, scales)) in
            slots.flat_map(|pair| sides.iter().map(move |side| (pair, side)))
        {
            // SAFETY: the slot is this task's alone.
            with_float!(new.dtype(), T => dispatch!(context.token(), |simd| for head in 0..heads { unsafe {
                let (from, row) = (new.row::<T>(token * heads + head), slot * heads + head);
                match scales {
                    None if cache.dtype() == new.dtype() => cache.claim_strided_row::<T>(row).write(0, from),
                    None if cache.dtype() == DType::F16 => store_rounded::<_, T, f16>(simd, from, cache.claim_strided_row(row)),
                    None => store_rounded::<_, T, bf16>(simd, from, cache.claim_strided_row(row)),
                    Some(scales) => {
                        let scale = store_codes(simd, from, cache.claim_strided_row(row));
                        scales.claim_strided_row(slot).write(head, Span::from(&[scale][..]));
                    }
                }
            }}));
        }
    });
    Ok(())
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

/// Returns the scale.
#[inline(always)]
fn store_codes<S: Simd, T: Float>(simd: S, from: Span<T>, to: StridedRowMut<i8>) -> f32 {
    let scale = math::byte_scale(simd, from);
    for at in (0..from.len()).step_by(LANES) {
        let (mut bytes, count) = ([0i8; LANES], LANES.min(from.len() - at));
        for (byte, code) in
            bytes.iter_mut().zip(math::round_to_integers(simd, from.load(simd, at) / simd.splat(scale)))
        {
            *byte = code as i8;
        }
        to.write(at, Span::from(&bytes[..count]));
    }
    scale
}
