//! When to keep away from a team whose barrier stalls. It reads no clock, so it can be tested on any history.
//!
//! The numbers were chosen by decoding SmolLM2-135M on two Zen 5 cores, idle and shared.

use std::time::{Duration, Instant};

/// Waking a thread on an idle core takes under 0.1 ms. One that waits for a core loses a time slice.
const SHORTEST_STALL: Duration = Duration::from_micros(500);
/// No stall counts for more, so one hiccup of the machine decides nothing.
const LONGEST_STALL: Duration = Duration::from_millis(4);
/// Stalls may take one part in so many of the time...
const TOLERATED_SHARE: u32 = 16;
/// ...and this much besides.
const TOLERATED_BURST: Duration = Duration::from_millis(10);

/// Finding that the team still stalls costs about 20 ms, so the pause doubles each time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// What the team's threads do between their start and the barrier.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// They claim tasks, and each leaves when it finds none.
    Loop,
    /// They run the loops of a program, and all leave at its end.
    Region,
}

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) work: Work,
    pub(crate) start: Instant,
    /// When the first thread found no task left.
    pub(crate) drained: Instant,
    /// When the last thread had reached the barrier.
    pub(crate) end: Instant,
}

impl Timing {
    fn stall(&self) -> Duration {
        let wait = self.end - self.drained;
        match self.work {
            // Threads that are running have a task each to finish, which takes no longer than the loop had so far.
            Work::Loop => wait.saturating_sub(self.drained - self.start),
            Work::Region => wait,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Backoff {
    /// The time lost to stalls beyond their tolerated share, as of the last one.
    lost: Option<(Duration, Instant)>,
    /// The length and the end of the latest pause.
    pause: Option<(Duration, Instant)>,
}

impl Backoff {
    pub(crate) fn is_paused(&self, now: Instant) -> bool {
        self.pause.is_some_and(|(_, end)| now < end)
    }

    /// Notes a loop that ran on the team, and tells whether it is time to pause.
    pub(crate) fn record(&mut self, timing: Timing) -> bool {
        let stall = timing.stall();
        if stall < SHORTEST_STALL {
            return false;
        }
        let left = |(lost, then): (Duration, Instant)| {
            lost.saturating_sub((timing.drained - then) / TOLERATED_SHARE)
        };
        let lost = self.lost.map_or(Duration::ZERO, left) + stall.min(LONGEST_STALL);
        self.lost = Some((lost, timing.end));
        lost > TOLERATED_BURST
    }

    /// Starts a pause, and gives its end.
    pub(crate) fn pause(&mut self, now: Instant) -> Instant {
        let length = match self.pause {
            Some((length, end)) if now < end + length => (2 * length).min(LONGEST_PAUSE),
            _ => SHORTEST_PAUSE,
        };
        *self = Self { lost: None, pause: Some((length, now + length)) };
        now + length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A program whose loops have a given outcome on the team, and take 50 µs elsewhere.
    struct Simulation {
        backoff: Backoff,
        now: Instant,
        work: Work,
    }

    impl Simulation {
        fn new() -> Self {
            Self { backoff: Backoff::default(), now: Instant::now(), work: Work::Loop }
        }

        /// The share of the next `seconds` that goes to the team. `team` gives the microseconds of work and
        /// of waiting in each of its loops.
        fn share_on_team(&mut self, seconds: u64, team: impl Fn(u64) -> (u64, u64)) -> f64 {
            let begin = self.now;
            let mut on_team = Duration::ZERO;
            for index in 0.. {
                let start = self.now;
                if start - begin >= Duration::from_secs(seconds) {
                    break;
                }
                if self.backoff.is_paused(start) {
                    self.now += Duration::from_micros(50);
                    continue;
                }
                let (work, wait) = team(index);
                let drained = start + Duration::from_micros(work);
                self.now = drained + Duration::from_micros(wait);
                on_team += self.now - start;
                if self.backoff.record(Timing { work: self.work, start, drained, end: self.now }) {
                    self.backoff.pause(self.now);
                }
            }
            on_team.div_duration_f64(self.now - begin)
        }
    }

    #[test]
    fn an_idle_machine_never_leaves_the_team() {
        let histories: [fn(u64) -> (u64, u64); 5] = [
            |_| (50, 5),
            // Threads that have to be woken.
            |_| (10, 150),
            // Three long tasks for two threads.
            |index| (50_000, 45_000 + index % 3 * 4000),
            // A daemon takes a core ten times a second.
            |index| (50, if index % 2000 == 0 { 3000 } else { 5 }),
            // The whole machine is suspended now and then.
            |index| (50, if index % 10_000 == 0 { 2_000_000 } else { 5 }),
        ];
        for history in histories {
            assert_eq!(Simulation::new().share_on_team(20, history), 1.0);
        }
    }

    #[test]
    fn a_team_that_stalls_gets_next_to_none_of_the_time() {
        let histories: [fn(u64) -> (u64, u64); 3] = [
            |_| (50, 4000),
            // One thread shares its core with a busy loop.
            |index| (50, if index % 60 == 0 { 3000 } else { 5 }),
            |_| (2000, 8000),
        ];
        for history in histories {
            assert!(Simulation::new().share_on_team(30, history) < 0.01);
        }
    }

    #[test]
    fn any_wait_after_a_region_is_a_stall() {
        let regions = || Simulation { work: Work::Region, ..Simulation::new() };
        assert!(regions().share_on_team(120, |_| (20_000, 4000)) < 0.02);
        // A daemon has a core at the end of every tenth.
        assert_eq!(regions().share_on_team(20, |index| (5000, if index % 10 == 0 { 3000 } else { 5 })), 1.0);
    }

    #[test]
    fn the_team_is_used_again_once_the_machine_is_idle() {
        let mut simulation = Simulation::new();
        simulation.share_on_team(60, |_| (50, 4000));
        simulation.share_on_team(LONGEST_PAUSE.as_secs(), |_| (50, 5));
        assert_eq!(simulation.share_on_team(20, |_| (50, 5)), 1.0);
        assert_eq!(simulation.backoff.pause(simulation.now), simulation.now + SHORTEST_PAUSE);
    }
}
