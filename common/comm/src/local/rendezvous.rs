//! How ranks find each other, and hand over their segments.
//!
//! Each rank listens on a Unix socket. It calls every lower rank and is called by every higher one, so
//! whoever is missing can be named.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use opwright_core::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use super::claim::Claim;
use super::name::Name;
use super::socket::Socket;
use crate::interrupt;
use crate::transport::{missing, no_answer, unable};

/// How long ranks in several processes look out for rivals before they trust each other. If two jobs of one
/// name start together, the first ranks to arrive may be of different jobs.
const PROBATION: Duration = Duration::from_millis(500);
/// The pause before calling a rank again that was not there yet.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 3_000_000 };

pub(super) struct Peer {
    pub(super) socket: Socket,
    pub(super) segment: OwnedFd,
}

pub(super) struct Meeting {
    /// Every rank but this one, in its place.
    pub(super) peers: Vec<Option<Peer>>,
    /// To be held for as long as the group lasts, unless that is all within this process.
    pub(super) claim: Option<Claim>,
}

/// A rank and its idea of the world's size. It travels with that rank's segment.
type Hello = [u32; 2];

pub(super) fn meet(
    name: &Name,
    rank: usize,
    size: usize,
    segment: &OwnedFd,
    timeout: Duration,
) -> Result<Meeting> {
    let (claim, listener) = Claim::take(name, rank, size, timeout)?;
    let check = || claim.check().and_then(|()| interrupt::check());
    let peers = gather(name, [rank, size], segment, listener, timeout, check)?;
    if peers.iter().flatten().all(|peer| peer.socket.leads_to_own_process()) {
        return Ok(Meeting { peers, claim: None });
    }
    let start = Instant::now();
    while start.elapsed() < PROBATION.min(timeout) {
        std::thread::sleep(interrupt::PERIOD);
        check()?;
    }
    Ok(Meeting { peers, claim: Some(claim) })
}

/// Exchanges segments with every other rank, unless `check` fails meanwhile.
fn gather(
    name: &Name,
    [rank, size]: [usize; 2],
    segment: &OwnedFd,
    listener: Socket,
    timeout: Duration,
    check: impl Fn() -> Result<()>,
) -> Result<Vec<Option<Peer>>> {
    let start = Instant::now();
    let hello = [rank as u32, size as u32];
    let mut peers: Vec<Option<Peer>> = (0..size).map(|_| None).collect();
    // Connections that have not said hello yet, with the rank that was called if this one called.
    let mut waiting: Vec<(Socket, Option<usize>)> = Vec::new();
    loop {
        check()?;
        for lower in (0..rank).filter(|&lower| peers[lower].is_none()) {
            if waiting.iter().all(|(_, called)| *called != Some(lower)) {
                let socket = Socket::new().map_err(|error| unable("open a socket", error))?;
                if net::connect(&socket, &name.address(lower, "meet")?).is_ok()
                    && socket.leads_to_own_user()
                    && greet(&socket, hello, segment)
                {
                    waiting.push((socket, Some(lower)));
                }
            }
        }
        loop {
            match listener.accept() {
                Ok(socket) => waiting.extend(socket.leads_to_own_user().then_some((socket, None))),
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                Err(error) => return Err(unable("accept another rank", error)),
            }
        }

        for (socket, called) in std::mem::take(&mut waiting) {
            let ([other, other_size], theirs) = match hear(&socket) {
                Ok(Some(heard)) => heard,
                Err(Errno::AGAIN | Errno::INTR) => {
                    waiting.push((socket, called));
                    continue;
                }
                // Whoever hung up may call again.
                _ => continue,
            };
            // A rank that calls twice has moved on to the next group of this name. It will try again.
            let known = peers.get(other as usize).is_some_and(Option::is_some);
            if known || called.is_none() && !greet(&socket, hello, segment) {
                continue;
            }
            let got = || format!("{size} here, but {other_size} on rank {other}");
            ensure!(
                other_size == hello[1] && other < other_size,
                Value,
                "world_size",
                "the same on every rank",
                got()
            );
            peers[other as usize] = Some(Peer { socket, segment: theirs });
        }

        let mut absent = (0..size).filter(|&other| other != rank && peers[other].is_none()).peekable();
        if absent.peek().is_none() {
            return Ok(peers);
        }
        if start.elapsed() > timeout {
            let job =
                if name.job.is_empty() { String::new() } else { format!(" in the job of {}", name.job) };
            return Err(missing(absent, no_answer(timeout) + &job));
        }
        let sockets = waiting.iter().map(|(socket, _)| socket).chain([&listener]);
        _ = poll(
            &mut sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect::<Vec<_>>(),
            Some(&RETRY),
        );
    }
}

fn greet(socket: &Socket, hello: Hello, segment: &OwnedFd) -> bool {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [segment.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(bytemuck::bytes_of(&hello))], &mut control, SendFlags::NOSIGNAL)
        .is_ok()
}

/// `None` if the other end has hung up.
fn hear(socket: &Socket) -> Result<Option<(Hello, OwnedFd)>, Errno> {
    let (mut space, mut hello) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], Hello::default());
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut hello))];
    let whole =
        net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == size_of::<Hello>();
    let segment = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok(segment.filter(|_| whole).map(|segment| (hello, segment)))
}
