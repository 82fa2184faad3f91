//! Ranks as threads of the test.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use opwright::Group;

/// A name that no other group of this machine has.
pub fn fresh_name() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    format!("opwright test {} {}", std::process::id(), COUNT.fetch_add(1, Relaxed))
}

/// Runs `body` on a thread for each of `count` ranks, and returns the results in rank order.
pub fn on_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|rank| scope.spawn(move || body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// As [`on_threads`], with the ranks joined through shared memory. The timeout outlasts any busy machine.
pub fn in_group<T: Send>(size: usize, body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let name = fresh_name();
    on_threads(size, |rank| body(Group::local(&name, rank, size, Duration::from_secs(120)).unwrap()))
}
