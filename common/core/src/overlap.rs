//! Whether tensors share memory. An exact answer is an integer program, so these err towards yes.

use crate::layout::{Layout, MAX_RANK};
use crate::view::View;

/// The extent and the stride in bytes of each axis that moves.
fn moving_axes(layout: &Layout) -> impl Iterator<Item = (usize, usize)> {
    let axes = layout.shape().iter().zip(layout.strides()).filter(|(extent, _)| **extent > 1);
    axes.map(|(&extent, stride)| (extent, stride.unsigned_abs() * layout.dtype().size()))
}

/// Whether two elements might share memory: no, if each axis steps over all the finer ones.
pub(crate) fn with_itself(layout: &Layout) -> bool {
    if layout.is_dense() {
        return false;
    }
    let mut axes = [(1, usize::MAX); MAX_RANK];
    axes.iter_mut().zip(moving_axes(layout)).for_each(|(slot, axis)| *slot = axis);
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let mut covered = layout.dtype().size();
    axes.iter().any(|&(extent, stride)| {
        let collides = stride < covered;
        covered += (extent - 1) * stride;
        collides
    })
}

/// Whether two tensors might share memory.
pub(crate) fn between(a: &View, b: &View) -> bool {
    let bounds = |view: &View| {
        let (origin, reach) = (view.as_ptr().addr(), view.reach());
        (origin.wrapping_add_signed(reach.start), origin.wrapping_add_signed(reach.end))
    };
    let ((a_low, a_high), (b_low, b_high)) = (bounds(a), bounds(b));
    if a.is_empty() || b.is_empty() || a_high <= b_low || b_high <= a_low {
        return false;
    }
    // Slices of one buffer, such as Q and K of a fused projection, interleave without touching:
    // modulo some stride, each keeps to an interval of its own.
    !moving_axes(a).filter(|&(_, period)| period > 0).any(|(_, period)| {
        let footprint = |view: &View| {
            let within = moving_axes(view).filter(|(_, stride)| stride % period != 0);
            within.map(|(extent, stride)| (extent - 1) * stride).sum::<usize>() + view.dtype().size()
        };
        let gap = (b_low % period + period - a_low % period) % period;
        footprint(a) <= gap && gap + footprint(b) <= period
    })
}
