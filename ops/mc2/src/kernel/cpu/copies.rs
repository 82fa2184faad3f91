//! The plain collectives that only move elements. A round is filled while the one before it travels, and what a rank
//! sends to itself is copied once, outside the rounds.

use std::ops::Range;

use opwright_comm::{Group, Session};
use opwright_core::{Arena, Context, Error, ErrorKind, Result, View, ViewMut};

use super::streams::Streams;
use crate::host::axis_of;
use crate::tiling::collectives::{AllToAllTiling, BarrierTiling, StreamTiling};
use crate::{AllGather, AllToAll, Barrier};

/// To agree on the terms of a call, each rank has to hear from every other.
pub(crate) fn barrier(
    args: &Barrier<View>,
    _: &mut [ViewMut],
    _: &BarrierTiling,
    _: &Context,
    _: Arena,
) -> Result<()> {
    Group::from_handle(&args.group)?.begin(format_args!("barrier"), 0)?.finish()
}

pub(crate) fn all_gather(
    args: &AllGather<View>,
    outputs: &mut [ViewMut],
    tiling: &StreamTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let x = args.x;
    let out = &mut outputs[0];
    let axis = axis_of(&x, args.axis)?;
    let group = Group::from_handle(&args.group)?;
    let streams = Streams { tiling, context };
    let mut session = group.begin(format_args!("all_gather along axis {axis} of {}", *x), 0)?;

    let block = |rank: usize| rank * x.shape()[axis]..(rank + 1) * x.shape()[axis];
    let rounds = if tiling.ranks == 1 { 0 } else { tiling.rounds(x.len()) };
    for round in 0..=rounds {
        if round < rounds {
            let chunk = tiling.elements(x.len(), round);
            streams.pack(x, chunk.clone(), session.outbox()?)?;
            session.post(|from, to| tiling.part(0, if from == to { 0 } else { chunk.len() }))?;
        }
        let Some(round) = round.checked_sub(1) else {
            // Nothing is written until the ranks agree.
            session.notes()?;
            streams.copy(x, 0..x.len(), &mut out.reborrow().slice(axis, block(group.rank()))?, 0)?;
            continue;
        };
        let first = tiling.elements(x.len(), round).start;
        for (from, part) in session.receive()?.parts().enumerate() {
            streams.unpack(part, &mut out.reborrow().slice(axis, block(from))?, first)?;
        }
    }
    session.finish()
}

/// The kernel of [`all_to_all`](crate::all_to_all()). It reads the counts from the tiling.
pub fn all_to_all(
    args: &AllToAll<View>,
    outputs: &mut [ViewMut],
    tiling: &AllToAllTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let AllToAllTiling { stream, sent, received, .. } = tiling;
    let x = args.x;
    let out = &mut outputs[0];
    let group = Group::from_handle(&args.group)?;
    let (rank, ranks) = (group.rank(), stream.ranks);
    let streams = Streams { tiling: stream, context };

    let row_shape = &x.shape()[1..];
    let mut traffic = tiling.traffic.map(|region| workspace.take(region));
    let mut session = match traffic {
        Some(_) => {
            let counts = sent.0.len();
            group.begin(
                format_args!("all_to_all with {counts} counts of rows of {}{row_shape:?}", x.dtype()),
                0,
            )?
        }
        None => group.begin(format_args!("all_to_all with an x of {}", *x), 0)?,
    };
    if let Some(traffic) = &mut traffic {
        compare_counts(&mut session, tiling, traffic)?;
    }

    let row_len = row_shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent));
    let len = |from: usize, to: usize| match &traffic {
        _ if from == to => 0,
        Some(traffic) => traffic[from * ranks + to] * row_len,
        None => x.len() / ranks,
    };
    let longest = (0..ranks)
        .flat_map(|from| (0..ranks).map(move |to| (from, to)))
        .map(|(from, to)| len(from, to))
        .max();
    let rounds = stream.rounds(longest.unwrap_or(0));
    let chunk = |from, to, round| stream.elements(len(from, to), round);
    let size = x.dtype().size();
    for round in 0..=rounds {
        if round < rounds {
            let outbox = session.outbox()?;
            for to in 0..ranks {
                let part = &mut outbox[stream.part(to, stream.chunk)];
                for (elements, at) in locate(sent.of(to, ranks), row_len, chunk(rank, to, round)) {
                    streams.pack(x, elements, &mut part[at * size..])?;
                }
            }
            session.post(|from, to| stream.part(to, chunk(from, to, round).len()))?;
        }
        let Some(round) = round.checked_sub(1) else {
            // Nothing is written until the ranks agree.
            session.notes()?;
            for (from, to) in sent.of(rank, ranks).iter().zip(received.of(rank, ranks)) {
                streams.copy(x, from.start * row_len..from.end * row_len, out, to.start * row_len)?;
            }
            continue;
        };
        for (from, part) in session.receive()?.parts().enumerate() {
            for (elements, at) in locate(received.of(from, ranks), row_len, chunk(from, rank, round)) {
                streams.unpack(&part[at * size..][..elements.len() * size], out, elements.start)?;
            }
        }
    }
    session.finish()
}

/// Finds a chunk of the stream that joins some segments of rows. Yields the elements of the tensor that it has from each
/// segment, with their offset in the chunk.
fn locate(
    segments: &[Range<usize>],
    row_len: usize,
    chunk: Range<usize>,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let mut end = 0;
    segments.iter().filter_map(move |rows| {
        let start = end;
        end += rows.len() * row_len;
        let shared = start.max(chunk.start)..end.min(chunk.end);
        (!shared.is_empty()).then(|| {
            let first = rows.start * row_len + shared.start - start;
            (first..first + shared.len(), shared.start - chunk.start)
        })
    })
}

/// Every rank reads every rank's counts, so all find a mismatch alike. Fills in the rows that each sends to each.
fn compare_counts(session: &mut Session, tiling: &AllToAllTiling, traffic: &mut [usize]) -> Result<()> {
    let ranks = tiling.stream.ranks;
    let entries = tiling.sent.0.len();
    let each = entries / ranks;
    let bytes = 2 * entries * size_of::<usize>();
    let own: &mut [usize] = bytemuck::cast_slice_mut(&mut session.outbox()?[..bytes]);
    for (count, rows) in own.iter_mut().zip(tiling.sent.0.iter().chain(&tiling.received.0)) {
        *count = rows.len();
    }
    session.post(|_, _| 0..bytes)?;

    let inbox = session.receive()?;
    let counts =
        |rank: usize, first: usize| &bytemuck::cast_slice::<u8, usize>(inbox.from(rank))[first..][..each];
    for (pair, rows) in traffic.iter_mut().enumerate() {
        let (from, to) = (pair / ranks, pair % ranks);
        let sent = counts(from, to * each);
        let expected = counts(to, entries + from * each);
        if let Some(segment) = (0..each).find(|&segment| sent[segment] != expected[segment]) {
            let entry = from * each + segment;
            let wanted =
                format!("{} at index {entry} on rank {to}, the rows that rank {from} sends", sent[segment]);
            let error = Error::new(ErrorKind::Value, "recv_counts", wanted, expected[segment]);
            return Err(session.settle(error));
        }
        *rows = sent.iter().sum();
    }
    Ok(())
}
