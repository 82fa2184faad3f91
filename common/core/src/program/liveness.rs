//! Places buffers in one workspace, so that those which are never needed at the same time share memory.

use std::ops::{Range, RangeInclusive};

use opwright_simd::CACHE_LINE;

/// A buffer's size, and the calls from its first use to its last.
pub(super) struct Lifetime {
    pub(super) bytes: usize,
    pub(super) calls: RangeInclusive<usize>,
}

/// The offset of each buffer, on a cache line, and the bytes that all take together.
///
/// Each gets the lowest gap that is free at its first use. So a model's layers keep to the same few lines of the cache.
pub(super) fn place(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| buffers[index].calls.start());

    let mut offsets = vec![0; buffers.len()];
    let mut total = 0;
    // The bytes of each live buffer and its last call, by offset.
    let mut live: Vec<(Range<usize>, usize)> = Vec::new();
    for index in order {
        let Lifetime { bytes, calls } = &buffers[index];
        let size = bytes.next_multiple_of(CACHE_LINE);
        live.retain(|(_, last)| last >= calls.start());
        let end_of = |count: usize| count.checked_sub(1).map_or(0, |before| live[before].0.end);
        let position = (0..live.len()).find(|&next| end_of(next) + size <= live[next].0.start);
        let position = position.unwrap_or(live.len());
        let start = end_of(position);
        live.insert(position, (start..start + size, *calls.end()));
        offsets[index] = start;
        total = total.max(start + size);
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_takes_two_buffers() {
        let chain: Vec<_> = (0..100).map(|call| Lifetime { bytes: 1000, calls: call..=call + 1 }).collect();
        assert_eq!(place(&chain).1, 2 * 1024);
    }

    #[test]
    fn buffers_that_are_live_together_lie_apart() {
        let scrambled = |index: usize, salt: usize| (index + salt).wrapping_mul(0x9e37_79b9) >> 7;
        let buffers: Vec<_> = (0..300)
            .map(|index| {
                let first = scrambled(index, 1) % 90;
                Lifetime {
                    bytes: scrambled(index, 500) % 700,
                    calls: first..=first + scrambled(index, 900) % 9,
                }
            })
            .collect();
        let (offsets, total) = place(&buffers);
        let placed = || buffers.iter().zip(&offsets).enumerate();
        for (index, (one, &start)) in placed() {
            assert!(start.is_multiple_of(CACHE_LINE) && start + one.bytes <= total);
            for (_, (other, &other_start)) in placed().take(index) {
                let together =
                    one.calls.start() <= other.calls.end() && other.calls.start() <= one.calls.end();
                let apart = start + one.bytes <= other_start || other_start + other.bytes <= start;
                assert!(apart || !together);
            }
        }
    }
}
