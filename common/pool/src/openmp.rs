//! The OpenMP runtime that the process has loaded, if it has one. Nothing links to it.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, RwLock};
use std::thread;
use std::time::{Duration, Instant};

type Body = extern "C" fn(*mut c_void);
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);

/// # Safety
/// `F` must be the type of a pointer to the function of this name.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string. The caller answers for the type, and null is `None`.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

/// The CPUs of each place that it binds threads to. There are none unless `OMP_PROC_BIND` or the like is set.
pub(crate) fn places() -> Vec<Vec<usize>> {
    // SAFETY: the types are the standard's, and each place is given room for as many ids as it has.
    let read = || unsafe {
        let count = function::<unsafe extern "C" fn() -> c_int>(c"omp_get_num_places")?;
        let size = function::<unsafe extern "C" fn(c_int) -> c_int>(c"omp_get_place_num_procs")?;
        let fill = function::<unsafe extern "C" fn(c_int, *mut c_int)>(c"omp_get_place_proc_ids")?;
        let place = |place| {
            let mut ids = vec![0; size(place) as usize];
            fill(place, ids.as_mut_ptr());
            ids.into_iter().map(|id| id as usize).collect()
        };
        Some((0..count()).map(place).collect())
    };
    read().unwrap_or_default()
}

/// Makes the runtime's threads sleep at their barriers, where they would spin for milliseconds.
///
/// `OMP_WAIT_POLICY` is read only when the runtime loads. But libgomp also stops spinning whenever it
/// manages more threads than there are CPUs (see `GOMP_SPINCOUNT` in its manual). So this keeps a second
/// team, which does nothing and is just large enough.
#[derive(Clone, Copy)]
pub(crate) struct SpinBrake {
    parallel: Parallel,
    cpus: usize,
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// When the second team ends, in milliseconds from [`EPOCH`]. It is 0 while there is none.
static DEADLINE: AtomicU64 = AtomicU64::new(0);

impl SpinBrake {
    /// Call it early: the runtime counted the CPUs when it loaded, and the affinity may change.
    pub(crate) fn find() -> Option<Self> {
        LazyLock::force(&EPOCH);
        // SAFETY: the types are those of the standard and of libgomp's ABI.
        unsafe {
            let cpus = function::<unsafe extern "C" fn() -> c_int>(c"omp_get_num_procs")?() as usize;
            Some(Self { parallel: function(c"GOMP_parallel")?, cpus })
        }
    }

    /// Stops a team of `threads` from spinning until `deadline`. It returns at once.
    pub(crate) fn hold(self, threads: usize, deadline: Instant) {
        let Some(extra) = (self.cpus + 1).checked_sub(threads).filter(|&extra| extra > 0) else { return };
        let deadline = deadline.saturating_duration_since(*EPOCH).as_millis() as u64 + 1;
        if DEADLINE.fetch_max(deadline, Relaxed) == 0 {
            let leader = thread::Builder::new().name("opwright-omp".into()).spawn(move || self.lead(extra));
            if leader.is_err() {
                DEADLINE.store(0, Relaxed);
            }
        }
    }

    /// The runtime keeps a team's threads until the one that leads it ends.
    fn lead(self, extra: usize) {
        extern "C" fn nothing(_: *mut c_void) {}
        if can_start(extra) {
            // SAFETY: the body reads no data.
            unsafe { (self.parallel)(nothing, std::ptr::null_mut(), extra as c_uint + 1, 0) };
        }
        let mut deadline = DEADLINE.load(Relaxed);
        loop {
            thread::sleep(Duration::from_millis(deadline).saturating_sub(EPOCH.elapsed()));
            match DEADLINE.compare_exchange(deadline, 0, Relaxed, Relaxed) {
                Ok(_) => return,
                Err(later) => deadline = later,
            }
        }
    }
}

/// Tries it with twice as many, because libgomp ends the process if the system refuses it a thread.
fn can_start(threads: usize) -> bool {
    /// What glibc gives a thread under the usual `ulimit -s`.
    const STACK: usize = 8 << 20;
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let _closed = gate.write();
        let start = || thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || drop(gate.read()));
        (0..2 * threads).all(|_| start().is_ok())
    })
}
