//! Rounds over shared memory, between threads that drift apart. The suite `sanitize` runs this under ThreadSanitizer.

use std::thread;
use std::time::Duration;

use opwright_comm::{DEPTH, Group};

const RANKS: usize = 3;
const ROUNDS: usize = 3 * DEPTH + 1;
const PART: usize = 200;

fn byte(collective: usize, round: usize, from: usize, to: usize) -> u8 {
    (collective * 31 + round * 11 + from * RANKS + to) as u8
}

/// Keeps `ahead` rounds on their way, so that outboxes are reused while others may still be reading.
fn exchange(group: &Group, collective: usize, ahead: usize) {
    let rank = group.rank();
    let mut session = group.begin(format_args!("collective {collective}"), rank as u64).unwrap();
    for step in 0..ROUNDS + ahead {
        if step < ROUNDS {
            for (to, part) in session.outbox().unwrap().chunks_mut(PART).take(RANKS).enumerate() {
                part.fill(byte(collective, step, rank, to));
            }
            session.post(|_, to| to * PART..(to + 1) * PART).unwrap();
        }
        let Some(round) = step.checked_sub(ahead) else { continue };
        let inbox = session.receive().unwrap();
        // Long enough for the others to stop spinning and sleep.
        if (collective + round) % 17 == rank {
            thread::sleep(Duration::from_millis(1));
        }
        for (from, part) in inbox.parts().enumerate() {
            assert_eq!(part, [byte(collective, round, from, rank); PART]);
        }
    }
    assert_eq!(session.notes().unwrap(), [0, 1, 2]);
    session.finish().unwrap();
}

#[test]
fn every_part_arrives_whole_while_outboxes_are_reused() {
    let groups = Group::in_process(RANKS, Duration::from_secs(120)).unwrap();
    let ranks = groups.into_iter().map(|group| {
        thread::spawn(move || {
            (0..60).for_each(|collective| exchange(&group, collective, collective % (DEPTH - 1)));
            group
        })
    });
    // This thread closes the groups: closing takes a `Mutex`, and ThreadSanitizer cannot see a wait for one.
    for rank in ranks.collect::<Vec<_>>() {
        drop(rank.join().unwrap());
    }
}
