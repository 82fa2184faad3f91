//! Sockets that a child of `fork` does not keep.
//!
//! A socket stands for a living rank: its peers watch for it to hang up, and its address is that rank's
//! claim to a name. A copy in a child, such as a data loader's worker, would outlive the rank.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::{Result, fcntl_dupfd_cloexec};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{geteuid, getpid};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Table = MutexGuard<'static, Vec<RawFd>>;

/// Every socket of this process. It is locked while one opens or closes, and across a `fork`.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_FOR_FORK: Cell<Option<ManuallyDrop<Table>>> = const { Cell::new(None) };
}

fn lock() -> Table {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn table() -> Table {
    extern "C" fn before_fork() {
        HELD_FOR_FORK.set(Some(ManuallyDrop::new(lock())));
    }
    extern "C" fn in_parent() {
        drop(HELD_FOR_FORK.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        if let Some(mut table) = HELD_FOR_FORK.take().map(ManuallyDrop::into_inner) {
            // SAFETY: they are open. Groups refuse calls in a child, and a `Socket` is not closed there again.
            table.drain(..).for_each(|fd| unsafe { rustix::io::close(fd) });
        }
    }
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handlers are plain functions that neither unwind nor allocate.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    lock()
}

/// A Unix socket that keeps message boundaries and never blocks.
pub(super) struct Socket {
    fd: ManuallyDrop<OwnedFd>,
    process: u32,
}

impl Socket {
    fn enter(table: &mut Table, fd: OwnedFd) -> Self {
        table.push(fd.as_raw_fd());
        Self { fd: ManuallyDrop::new(fd), process: std::process::id() }
    }

    pub(super) fn new() -> Result<Self> {
        let mut table = table();
        let fd = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok(Self::enter(&mut table, fd))
    }

    pub(super) fn pair() -> Result<[Self; 2]> {
        let mut table = table();
        let (first, second) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok([first, second].map(|fd| Self::enter(&mut table, fd)))
    }

    pub(super) fn listen(address: &SocketAddrUnix, backlog: usize) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, address)?;
        net::listen(&socket, backlog as i32)?;
        Ok(socket)
    }

    /// Another reference to this process's listener on `address`, if it has one.
    pub(super) fn share_listener(address: &SocketAddrUnix) -> Result<Option<Self>> {
        let mut table = table();
        // SAFETY: a descriptor stays open while it is in the table, which is locked.
        let mut sockets = table.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let listener = sockets.find(|socket| {
            let own = net::getsockname(socket).ok().and_then(|own| SocketAddrUnix::try_from(own).ok());
            own.as_ref() == Some(address) && net::sockopt::socket_acceptconn(socket) == Ok(true)
        });
        let copy = listener.map(|listener| fcntl_dupfd_cloexec(listener, 0)).transpose()?;
        Ok(copy.map(|fd| Self::enter(&mut table, fd)))
    }

    pub(super) fn accept(&self) -> Result<Self> {
        let mut table = table();
        let fd = net::accept_with(self, FLAGS)?;
        Ok(Self::enter(&mut table, fd))
    }

    /// Abstract sockets have no permissions, so each end asks the kernel who the other is.
    pub(super) fn leads_to_own_user(&self) -> bool {
        net::sockopt::socket_peercred(self).is_ok_and(|credentials| credentials.uid == geteuid())
    }

    pub(super) fn leads_to_own_process(&self) -> bool {
        net::sockopt::socket_peercred(self).is_ok_and(|credentials| credentials.pid == getpid())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let mut table = lock();
            table.retain(|&fd| fd != self.fd.as_raw_fd());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) }
        }
    }
}
