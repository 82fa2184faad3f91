//! How ranks find each other, and hand over their segments.
//!
//! Each rank listens on a Unix socket in the abstract namespace, which is no file and goes with its
//! process. It calls every lower rank and is called by every higher one, so whoever is missing can be
//! named. Abstract sockets have no permissions, so both ends ask the kernel who the other is.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use opwright_core::{Error, ErrorKind, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::transport::{fingerprint, silent, unable};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The pause before calling a rank again that was not there yet.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 3_000_000 };

pub(super) struct Peer {
    pub(super) socket: OwnedFd,
    pub(super) segment: OwnedFd,
}

/// A rank and its idea of the world's size. It travels with that rank's segment.
type Hello = [u32; 2];

/// Returns every rank but this one, in its place.
pub(super) fn meet(
    name: &str,
    rank: usize,
    size: usize,
    segment: &OwnedFd,
    timeout: Duration,
) -> Result<Vec<Option<Peer>>> {
    let (start, hello) = (Instant::now(), [rank as u32, size as u32]);
    let listener = listen(name, rank, size, timeout)?;
    let mut peers: Vec<Option<Peer>> = (0..size).map(|_| None).collect();
    // Connections that have not said hello yet, with the rank that was called if this one called.
    let mut waiting: Vec<(OwnedFd, Option<usize>)> = Vec::new();
    loop {
        for lower in (0..rank).filter(|&lower| peers[lower].is_none()) {
            if waiting.iter().all(|(_, called)| *called != Some(lower)) {
                let socket = socket()?;
                if net::connect(&socket, &address(name, lower)?).is_ok()
                    && is_own_user(&socket)
                    && greet(&socket, hello, segment)
                {
                    waiting.push((socket, Some(lower)));
                }
            }
        }
        loop {
            match net::accept_with(&listener, FLAGS) {
                Ok(socket) => waiting.extend(is_own_user(&socket).then_some((socket, None))),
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
            return Err(silent(absent, timeout));
        }
        let sockets = waiting.iter().map(|(socket, _)| socket).chain([&listener]);
        _ = poll(
            &mut sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect::<Vec<_>>(),
            Some(&RETRY),
        );
    }
}

fn address(name: &str, rank: usize) -> Result<SocketAddrUnix> {
    let text = format!("opwright/1/{}/{:016x}/{rank}", geteuid().as_raw(), fingerprint(name.as_bytes()));
    SocketAddrUnix::new_abstract_name(text.as_bytes()).map_err(|error| unable("name a socket", error))
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(|error| unable("open a socket", error))
}

fn listen(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<OwnedFd> {
    let (start, listener) = (Instant::now(), socket()?);
    loop {
        match net::bind(&listener, &address(name, rank)?).and_then(|()| net::listen(&listener, size as i32)) {
            Ok(()) => return Ok(listener),
            // A process that was killed a moment ago may not have been taken down yet.
            Err(Errno::ADDRINUSE) if start.elapsed() < timeout.min(Duration::from_secs(1)) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(Errno::ADDRINUSE) => {
                let expected = format!("one that nobody else is joining {name:?} with");
                return Err(Error::new(ErrorKind::Value, "rank", expected, rank));
            }
            Err(error) => return Err(unable("listen for the other ranks", error)),
        }
    }
}

fn is_own_user(socket: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|credentials| credentials.uid == geteuid())
}

fn greet(socket: &OwnedFd, hello: Hello, segment: &OwnedFd) -> bool {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [segment.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(bytemuck::bytes_of(&hello))], &mut control, SendFlags::NOSIGNAL)
        .is_ok()
}

/// `None` if the other end has hung up.
fn hear(socket: &OwnedFd) -> Result<Option<(Hello, OwnedFd)>, Errno> {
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
