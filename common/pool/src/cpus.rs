//! The CPUs that the process may use.
//!
//! Linux has an affinity mask only for each thread, and a new thread inherits its creator's. A caller that
//! is pinned to one core would so have a pool of one thread, or of many on that core.

use std::num::NonZero;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

use libc::cpu_set_t;

use crate::openmp;

#[derive(Clone, Copy)]
pub(crate) struct Cpus(cpu_set_t);

impl Cpus {
    const CAPACITY: usize = 8 * size_of::<cpu_set_t>();

    /// Those of this thread and of the main one. Where OpenMP has bound the main thread to its first place,
    /// those of every place: it made them from the mask that the process started with.
    pub(crate) fn of_process() -> Option<Self> {
        let main = Self::of_thread(std::process::id() as libc::pid_t)?;
        let mut places = openmp::places();
        if !places.first().is_some_and(|first| main.iter().all(|cpu| first.contains(&cpu))) {
            places.clear();
        }
        let mut cpus = Self::of_thread(0)?;
        for cpu in main.iter().chain(places.into_iter().flatten()).filter(|&cpu| cpu < Self::CAPACITY) {
            // SAFETY: the set has room for this number.
            unsafe { libc::CPU_SET(cpu, &mut cpus.0) };
        }
        Some(cpus)
    }

    /// Lets `thread` run on all of them. If Linux refuses, it stays where its creator runs.
    pub(crate) fn bind(&self, thread: &JoinHandle<()>) {
        // SAFETY: a thread that has its handle has not been joined, and the call reads one set.
        unsafe { libc::pthread_setaffinity_np(thread.as_pthread_t() as _, size_of::<cpu_set_t>(), &self.0) };
    }

    /// `None` on a machine with more CPUs than a set holds.
    fn of_thread(id: libc::pid_t) -> Option<Self> {
        // SAFETY: zeros are the empty set, and the call writes no more than the size that it is given.
        unsafe {
            let mut set = std::mem::zeroed();
            (libc::sched_getaffinity(id, size_of::<cpu_set_t>(), &mut set) == 0).then_some(Self(set))
        }
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        // SAFETY: the set has room for each of these numbers.
        (0..Self::CAPACITY).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &self.0) })
    }

    fn bind_caller(&self) {
        // SAFETY: it reads one set.
        unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &self.0) };
    }
}

/// How much of the machine the process may use.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    /// How many threads can run without pause.
    pub(crate) threads: usize,
    /// Whether it is the cgroup's quota that sets that number, and not the CPUs.
    pub(crate) is_quota: bool,
}

impl Allowance {
    pub(crate) fn of_process() -> Self {
        let available = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let Some((own, all)) = Cpus::of_thread(0).zip(Cpus::of_process()) else {
            return Self { threads: available(), is_quota: false };
        };
        let cpus = all.iter().count();
        let threads = if own.iter().count() == cpus {
            available()
        } else {
            // The standard library reads the quota, but caps it by this thread's mask.
            all.bind_caller();
            let threads = available();
            own.bind_caller();
            threads
        };
        Self { threads, is_quota: threads < cpus }
    }
}
