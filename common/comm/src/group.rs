//! The communicator.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opwright_core::{Error, ErrorKind, Handle, Membership, Result, ensure};

use crate::interrupt;
use crate::local::Local;
use crate::member::Member;
use crate::messages::{Messages, Messenger, Nobody};
use crate::session::Session;
use crate::transport::Transport;

/// One rank's membership of a group. Clones share it, and the rank leaves when the last is dropped.
///
/// All ranks must make the same calls in the same order, one at a time. A call that fails on one rank
/// fails on all. A rank that waits longer than the group's timeout for another gets an error that names
/// it, and the group is then closed.
#[derive(Clone)]
pub struct Group(Arc<Membership>);

impl Group {
    /// What other languages use when they are given no timeout.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

    /// Joins the processes or threads of this machine, this user and this job that give the same `name`,
    /// through shared memory. It returns once all `world_size` ranks have joined. If two processes take
    /// the same rank of one name, both fail.
    pub fn local(name: &str, rank: usize, world_size: usize, timeout: Duration) -> Result<Self> {
        check(rank, world_size, timeout)?;
        ensure!(!name.is_empty(), Value, "name", "a name for the group", "an empty one");
        Ok(Self::new(
            "shared memory",
            rank,
            world_size,
            timeout,
            Local::join(name, rank, world_size, timeout)?,
        ))
    }

    /// Every rank of a new group over shared memory, for the threads of this process.
    pub fn in_process(world_size: usize, timeout: Duration) -> Result<Vec<Self>> {
        check(0, world_size, timeout)?;
        let ranks = Local::all(world_size, timeout)?.into_iter().enumerate();
        Ok(ranks.map(|(rank, local)| Self::new("shared memory", rank, world_size, timeout, local)).collect())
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
        Ok(Self::new(
            M::NAME,
            rank,
            world_size,
            timeout,
            Messages::new(messenger, rank, world_size, timeout)?,
        ))
    }

    /// A group of this rank alone.
    pub fn alone() -> Result<Self> {
        Self::over(Nobody, 0, 1, Self::DEFAULT_TIMEOUT)
    }

    fn new(
        name: &'static str,
        rank: usize,
        size: usize,
        timeout: Duration,
        transport: impl Transport + 'static,
    ) -> Self {
        Self(Arc::new(Membership(Box::new(Member::new(name, rank, size, timeout, Box::new(transport))))))
    }

    fn member(&self) -> &Member {
        (&*self.0.0 as &dyn Any).downcast_ref().expect("only this crate makes a membership")
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.member().rank
    }

    /// How many ranks there are.
    pub fn world_size(&self) -> usize {
        self.member().size
    }

    /// Leaves the group now, whatever clones and plans still hold it. Fails while a call is running.
    pub fn close(&self) -> Result<()> {
        self.member().close()
    }
}

// For kernels, and for the bindings to other languages.
#[doc(hidden)]
impl Group {
    /// How long a rank waits for another.
    pub fn timeout(&self) -> Duration {
        self.member().timeout
    }

    /// A timeout as other languages give it. Infinity waits for ever.
    pub fn timeout_from_seconds(seconds: f64) -> Result<Duration> {
        ensure!(seconds > 0.0, Value, "timeout", "more than 0 seconds", seconds);
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// Has every wait of the process call `is_interrupted` now and then, and fail once it returns true.
    /// Only the first call counts.
    pub fn interrupt_waits_when(is_interrupted: fn() -> bool) {
        _ = interrupt::IS_INTERRUPTED.set(is_interrupted);
    }

    /// The group behind an operator's argument.
    pub fn from_handle(handle: &Handle) -> Result<Self> {
        let other = |_| Error::new(ErrorKind::Type, "group", "a Group", "another kind of handle");
        handle.0.clone().downcast().map(Self).map_err(other)
    }

    /// What a device keeps for as long as the group lasts, such as its own communicator. `make` is called
    /// until it has succeeded once. Panics if an earlier call gave another type.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let attachment = &self.member().attachment;
        if attachment.get().is_none() {
            _ = attachment.set(Box::new(make()?));
        }
        Ok(attachment.get().and_then(|kept| kept.downcast_ref()).expect("a group has one kind of device"))
    }

    /// Starts a collective. Every rank must give the same `terms`, which say in words all that the
    /// sizes of its rounds depend on. `note` is one number that the others can read.
    pub fn begin(&self, terms: fmt::Arguments, note: u64) -> Result<Session<'_>> {
        self.member().begin(terms, note)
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
        let Member { rank, size, transport, .. } = self.member();
        write!(f, "rank {rank} of {size} over {transport}")
    }
}
