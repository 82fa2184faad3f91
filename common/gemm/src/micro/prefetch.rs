//! Fetching the next block of the weight while this one is multiplied.

use opwright_simd::prefetch_far;

use super::MAX_PANELS;
use crate::format::LINE;

/// Lines that a lone tile fetches ahead of itself. On Zen 4, 16 to 64 do equally well.
const LEAD: usize = 32;

/// A walk over the memory of a block: streams that advance together, a line for each step.
#[derive(Clone, Copy)]
pub struct Walk {
    /// Where each stream starts. They need not be valid addresses.
    pub starts: [*const u8; Self::STREAMS],
    /// The bytes from each line to the next.
    pub step: isize,
    /// After this many lines, and again after each as many, the streams also move by `jump` bytes.
    pub run: usize,
    /// See `run`.
    pub jump: isize,
    /// How many steps of arithmetic a line stands for, where it is not one.
    pub pace: usize,
    /// How many lines a step stands for. Only a matrix unit fetches more than one.
    pub lines_in_step: usize,
}

impl Walk {
    /// One for each panel that a kernel can take.
    pub const STREAMS: usize = MAX_PANELS;

    const NOWHERE: Self = Self {
        starts: [std::ptr::null(); Self::STREAMS],
        step: 0,
        run: usize::MAX,
        jump: 0,
        pace: 1,
        lines_in_step: 1,
    };

    /// Streams that never jump.
    pub fn straight(starts: [*const u8; Self::STREAMS], step: isize) -> Self {
        Self { starts, step, run: usize::MAX, jump: 0, pace: 1, lines_in_step: 1 }
    }

    /// Streams that each pass along a row of a matrix, and then along those below it.
    #[inline]
    pub fn along_rows(starts: [*const u8; Self::STREAMS], row_bytes: usize, row_stride: isize) -> Self {
        let (straight, run) = (Self::straight(starts, LINE as isize), row_bytes.div_ceil(LINE).max(1));
        match row_stride == row_bytes as isize {
            true => straight,
            false => Self { run, jump: row_stride.wrapping_sub((run * LINE) as isize), ..straight },
        }
    }

    /// Over panels that lie in the rows of a plain `[K, N]` matrix, `depth` rows to a step. Two
    /// 16-bit panels share a line, so each takes one of the step's rows.
    pub(crate) fn down_rows(mut starts: [*const u8; Self::STREAMS], row_stride: isize, depth: usize) -> Self {
        for odd in starts.iter_mut().skip(1).step_by(2) {
            *odd = odd.wrapping_offset((depth as isize - 1) * row_stride);
        }
        Self::straight(starts, depth as isize * row_stride)
    }
}

/// A [`Walk`] in progress. It is spread evenly over all the tiles that use the current block, so
/// that memory is busy all the time and never holds up the arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    walk: Walk,
    offset: isize,
    until_jump: usize,
    /// Steps from one line to the next.
    period: usize,
    until_line: usize,
}

impl Prefetch {
    pub(super) fn spread(next: Option<Walk>, tiles: usize) -> Self {
        let walk = next.unwrap_or(Walk::NOWHERE);
        Self {
            walk,
            offset: 0,
            until_jump: walk.run,
            until_line: 0,
            period: if next.is_some() { tiles * walk.pace } else { usize::MAX },
        }
    }

    /// For a block that one tile streams through: a little ahead within it, and then on into the next.
    pub(super) fn ahead(this: Walk, steps: usize, next: Option<Walk>) -> Self {
        if steps <= LEAD {
            return Self::spread(next, 1);
        }
        // The last block runs on into its own start, which is cached, and not into unknown memory.
        let to_next =
            next.map_or(0, |next| next.starts[0].addr().wrapping_sub(this.starts[0].addr()) as isize);
        let walk = Walk { run: usize::MAX, jump: to_next.wrapping_sub(steps as isize * this.step), ..this };
        Self { walk, offset: LEAD as isize * this.step, until_jump: steps - LEAD, period: 1, until_line: 0 }
    }

    /// Calls `step` that many times, and prefetches along the way.
    #[inline(always)]
    pub(super) fn during(&mut self, mut steps: usize, mut step: impl FnMut()) {
        while steps > 0 {
            // Each inner loop keeps only what it needs in registers.
            if self.period == 1 {
                let lines = self.until_jump.min(steps);
                for _ in 0..lines {
                    self.fetch_line();
                    step();
                }
                (steps, self.until_jump) = (steps - lines, self.until_jump - lines);
            } else {
                if self.until_line == 0 {
                    self.fetch_line();
                    (self.until_line, self.until_jump) = (self.period, self.until_jump - 1);
                }
                let run = self.until_line.min(steps);
                for _ in 0..run {
                    step();
                }
                (steps, self.until_line) = (steps - run, self.until_line - run);
            }
            if self.until_jump == 0 {
                (self.offset, self.until_jump) = (self.offset.wrapping_add(self.walk.jump), self.walk.run);
            }
        }
    }

    #[inline(always)]
    fn fetch_line(&mut self) {
        for start in self.walk.starts {
            prefetch_far(start.wrapping_offset(self.offset));
        }
        self.offset = self.offset.wrapping_add(self.walk.step);
    }
}

/// A [`Walk`] for a kernel whose steps are long: after each, it fetches a burst of lines.
#[derive(Clone, Copy)]
pub(super) struct BurstPrefetch {
    walk: Walk,
    offset: isize,
    until_jump: usize,
    burst: usize,
    remaining: usize,
}

impl BurstPrefetch {
    /// Shares `lines` of each stream among so many `bursts`.
    pub(super) fn new(walk: Option<Walk>, lines: usize, bursts: usize) -> Self {
        let remaining = if walk.is_some() { lines } else { 0 };
        let walk = walk.unwrap_or(Walk::NOWHERE);
        Self { walk, offset: 0, until_jump: walk.run, burst: remaining.div_ceil(bursts.max(1)), remaining }
    }

    /// Fetches the next burst of the first `STREAMS` streams.
    #[inline(always)]
    pub(super) fn fetch<const STREAMS: usize>(&mut self) {
        let lines = self.burst.min(self.remaining);
        self.remaining -= lines;
        for _ in 0..lines {
            for start in &self.walk.starts[..STREAMS] {
                prefetch_far(start.wrapping_offset(self.offset));
            }
            self.offset = self.offset.wrapping_add(self.walk.step);
            self.until_jump -= 1;
            if self.until_jump == 0 {
                (self.offset, self.until_jump) = (self.offset.wrapping_add(self.walk.jump), self.walk.run);
            }
        }
    }
}
