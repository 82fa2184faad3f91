//! A rank's hold on its place in a named group.
//!
//! If two jobs use one name, nothing says which ranks belong together, so both must fail. The claim is a
//! listening socket. A rival finds its address taken and connects to it, which tells the holder.

use std::time::{Duration, Instant};

use opwright_core::{Error, ErrorKind, Result};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix};

use super::name::Name;
use super::socket::Socket;
use crate::interrupt;
use crate::transport::unable;

/// How long a holder that does not answer may take to go. It may have been killed a moment ago.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(5);
const MOST_RIVALS: usize = 16;

pub(super) struct Claim {
    listener: Socket,
    /// For when a rival has called.
    error: Error,
}

impl Claim {
    /// Claims `rank`, and opens the socket on which the other ranks call it.
    pub(super) fn take(name: &Name, rank: usize, size: usize, timeout: Duration) -> Result<(Self, Socket)> {
        let address = name.address(rank, "claim")?;
        let meeting_address = name.address(rank, "meet")?;
        let deadline = Instant::now() + timeout.min(PATIENCE);
        let cannot_listen = |error| unable("listen for the other ranks", error);
        let error = |kind| {
            let expected = format!("one that nobody else is joining {:?} with", name.given);
            let got = format!("{rank}, as did another job or rank; give each job a name of its own");
            Error::new(kind, "rank", expected, got)
        };

        // A process may join a name again while it still has the last group of that name.
        let mut claim = Socket::share_listener(&address).map_err(cannot_listen)?;
        let mut call = None;
        loop {
            let attempt = match claim.take().map_or_else(|| Socket::listen(&address, MOST_RIVALS), Ok) {
                Ok(listener) => Socket::listen(&meeting_address, size).map(|meeting| (listener, meeting)),
                Err(error) => Err(error),
            };
            // A holder that has answered lets go, but its other ranks may still be about.
            if call.as_ref().is_some_and(is_answered) {
                return Err(error(ErrorKind::Value));
            }
            match attempt {
                Ok((listener, meeting)) => {
                    return Ok((Self { listener, error: error(ErrorKind::Communication) }, meeting));
                }
                Err(Errno::ADDRINUSE) => call = call.or_else(|| connect(&address)),
                Err(error) => return Err(cannot_listen(error)),
            }
            if Instant::now() > deadline {
                return Err(error(ErrorKind::Value));
            }
            interrupt::check()?;
            std::thread::sleep(RETRY);
        }
    }

    /// Fails if a rival has called, and lets it know that this rank was alive.
    pub(super) fn check(&self) -> Result<()> {
        let mut outcome = Ok(());
        while let Ok(rival) = self.listener.accept() {
            if rival.leads_to_own_user() {
                _ = net::send(&rival, &[1], SendFlags::NOSIGNAL);
                outcome = Err(self.error.clone());
            }
        }
        outcome
    }
}

fn connect(address: &SocketAddrUnix) -> Option<Socket> {
    Socket::new().ok().filter(|socket| net::connect(socket, address).is_ok())
}

fn is_answered(call: &Socket) -> bool {
    net::recv(call, &mut [0; 1], RecvFlags::empty()).is_ok_and(|(_, bytes)| bytes > 0)
}
