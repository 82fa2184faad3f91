//! The communicator.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

use opwright_core::{Error, ErrorKind, Handle, Result, ensure};

use crate::local::Local;
use crate::messages::{Messages, Messenger, Nobody};
use crate::session::{Link, Session};
use crate::transport::Transport;

/// One rank's membership of a group. Clones share it, and the rank leaves when the last is dropped.
///
/// All ranks must make the same calls in the same order, one at a time. A rank that waits longer than
/// the group's timeout for another gets an error that names it, and the group is then closed.
#[derive(Clone)]
pub struct Group(Arc<Member>);

struct Member {
    rank: usize,
    size: usize,
    transport: &'static str,
    process: u32,
    link: Mutex<Link>,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Group {
    /// What other languages use when they are given no timeout.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// Joins the processes or threads of this machine and this user that give the same `name`, through
    /// shared memory. It returns once all `world_size` ranks have joined, and the name is then free again.
    pub fn local(name: &str, rank: usize, world_size: usize, timeout: Duration) -> Result<Self> {
        check(rank, world_size, timeout)?;
        ensure!(!name.is_empty(), Value, "name", "a name for the group", "an empty one");
        Ok(Self::new("shared memory", rank, world_size, Local::join(name, rank, world_size, timeout)?))
    }

    /// Every rank of a new group over shared memory, for the threads of this process.
    pub fn in_process(world_size: usize, timeout: Duration) -> Result<Vec<Self>> {
        check(0, world_size, timeout)?;
        let ranks = Local::all(world_size, timeout)?.into_iter().enumerate();
        Ok(ranks.map(|(rank, local)| Self::new("shared memory", rank, world_size, local)).collect())
    }

    /// Joins the ranks that `mpirun` started, and initialises MPI unless the program has.
    /// Without the cargo feature `mpi`, it returns an error that says so.
    pub fn mpi(timeout: Duration) -> Result<Self> {
        check(0, 1, timeout)?;
        #[cfg(feature = "mpi")]
        return crate::mpi::join(timeout);
        #[cfg(not(feature = "mpi"))]
        Err(Error::new(
            ErrorKind::Unsupported,
            "group",
            "a build with the cargo feature `mpi`",
            "one without it",
        ))
    }

    /// Joins ranks that the host can already send messages between.
    pub fn over<M: Messenger>(
        messenger: M,
        rank: usize,
        world_size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        check(rank, world_size, timeout)?;
        Ok(Self::new(M::NAME, rank, world_size, Messages::new(messenger, rank, world_size, timeout)?))
    }

    /// A group of this rank alone.
    pub fn alone() -> Result<Self> {
        Self::over(Nobody, 0, 1, Self::DEFAULT_TIMEOUT)
    }

    fn new(name: &'static str, rank: usize, size: usize, transport: impl Transport + 'static) -> Self {
        let link = Mutex::new(Link::new(Box::new(transport), rank, size));
        Self(Arc::new(Member {
            rank,
            size,
            transport: name,
            process: std::process::id(),
            link,
            attachment: OnceLock::new(),
        }))
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn world_size(&self) -> usize {
        self.0.size
    }

    /// Leaves the group now, whatever clones and plans still hold it. Fails while a call is running.
    pub fn close(&self) -> Result<()> {
        self.lock()?.close("it was closed");
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Link>> {
        let expected = "one that this process joined";
        ensure!(std::process::id() == self.0.process, Value, "group", expected, "one inherited through fork");
        match self.0.link.try_lock() {
            Ok(link) => Ok(link),
            // The session that panicked has closed the link.
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => Err(Error::new(
                ErrorKind::Value,
                "group",
                "one call at a time",
                "a call from another thread too",
            )),
        }
    }
}

// For kernels, and for the bindings to other languages.
#[doc(hidden)]
impl Group {
    /// A timeout as other languages give it. Infinity waits for ever.
    pub fn timeout_from_seconds(seconds: f64) -> Result<Duration> {
        ensure!(seconds > 0.0, Value, "timeout", "more than 0 seconds", seconds);
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// The group behind an operator's argument.
    pub fn from_handle(handle: &Handle) -> Result<Self> {
        let other = |_| Error::new(ErrorKind::Type, "group", "a Group", "another kind of handle");
        handle.0.clone().downcast().map(Self).map_err(other)
    }

    /// What a device keeps for as long as the group lasts, such as its own communicator. `make` is called
    /// until it has succeeded once. Panics if an earlier call gave another type.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        if self.0.attachment.get().is_none() {
            _ = self.0.attachment.set(Box::new(make()?));
        }
        Ok(self
            .0
            .attachment
            .get()
            .and_then(|kept| kept.downcast_ref())
            .expect("a group has one kind of device"))
    }

    /// Starts a collective. Every rank must give the same `terms`, which say in words all that the
    /// sizes of its rounds depend on. `note` is one number that the others can read.
    pub fn begin(&self, terms: fmt::Arguments, note: u64) -> Result<Session<'_>> {
        Session::begin(self.lock()?, Ok(terms), note)
    }

    /// Passes on the outcome of this rank's checks of a collective's arguments. An error takes the
    /// place of its session, so that the others fail at once, and the group stays usable.
    pub fn announce<T>(&self, checked: Result<T>) -> Result<T> {
        checked.inspect_err(|error| {
            // Whatever the others make of it, this rank's own error is the one to report here.
            _ = self.lock().and_then(|link| Session::begin(link, Err(error), 0)?.finish());
        })
    }
}

fn check(rank: usize, size: usize, timeout: Duration) -> Result<()> {
    ensure!((1..=1 << 16).contains(&size), Value, "world_size", "1 to 65536", size);
    ensure!(rank < size, Value, "rank", format!("0 to {}", size - 1), rank);
    ensure!(!timeout.is_zero(), Value, "timeout", "more than 0 seconds", 0);
    Ok(())
}

impl From<&Group> for Handle {
    fn from(group: &Group) -> Self {
        Self(group.0.clone())
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} over {}", self.0.rank, self.0.size, self.0.transport)
    }
}
