//! The plain collectives that add. Terms travel in their own dtype, and a chunk is summed while the next travels.

use opwright_comm::Group;
use opwright_core::{Arena, Context, Result, View, ViewMut};

use super::streams::{Streams, outgoing};
use crate::host::axis_of;
use crate::tiling::collectives::{AllReduceTiling, StreamTiling};
use crate::tiling::reduce::relayed_share;
use crate::{AllReduce, ReduceScatter};

/// A chunk is in the outbox before its sum is written, so the output may be x.
pub(crate) fn all_reduce(
    args: &AllReduce<View>,
    outputs: &mut [ViewMut],
    &AllReduceTiling { stream: ref tiling, is_relayed }: &AllReduceTiling,
    context: &Context,
    _: Arena,
) -> Result<()> {
    let x = args.x;
    let out = &mut outputs[0];
    let group = Group::from_handle(&args.group)?;
    let streams = Streams { tiling, context };
    let mut session = group.begin(format_args!("all_reduce with an x of {}", *x), 0)?;

    let size = x.dtype().size();
    let chunks = tiling.rounds(x.len());
    // The elements of a chunk of `len` that `rank` sums.
    let share = |len, rank| if is_relayed { relayed_share(len, rank, tiling.ranks) } else { 0..len };
    for step in 0..chunks + 2 {
        let behind = |steps: usize| {
            step.checked_sub(steps)
                .filter(|&chunk| chunk < chunks)
                .map(|chunk| tiling.elements(x.len(), chunk))
        };
        if let Some(chunk) = behind(0) {
            streams.pack(x, chunk.clone(), session.outbox()?)?;
            session.post(|_, to| {
                let share = share(chunk.len(), to);
                share.start * size..share.end * size
            })?;
        }
        match behind(1) {
            Some(chunk) if is_relayed => {
                let len = share(chunk.len(), group.rank()).len();
                let (inbox, outbox) = session.receive_with_outbox()?;
                streams.sum(inbox, &mut outgoing(outbox, x.dtype(), len)?, 0..len)?;
                session.post(|from, _| 0..share(chunk.len(), from).len() * size)?;
            }
            Some(chunk) => streams.sum(session.receive()?, out, chunk)?,
            None => {}
        }
        if let Some(chunk) = behind(2).filter(|_| is_relayed) {
            for (from, part) in session.receive()?.parts().enumerate() {
                streams.unpack(part, out, chunk.start + share(chunk.len(), from).start)?;
            }
        }
    }
    session.finish()
}

pub(crate) fn reduce_scatter(
    args: &ReduceScatter<View>,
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
    let mut session = group.begin(format_args!("reduce_scatter along axis {axis} of {}", *x), 0)?;

    let extent = out.shape()[axis];
    let rounds = tiling.rounds(out.len());
    for round in 0..=rounds {
        if round < rounds {
            let chunk = tiling.elements(out.len(), round);
            let outbox = session.outbox()?;
            for to in 0..tiling.ranks {
                let block = x.slice(axis, to * extent..(to + 1) * extent)?;
                streams.pack(block, chunk.clone(), &mut outbox[tiling.part(to, chunk.len())])?;
            }
            session.post(|_, to| tiling.part(to, chunk.len()))?;
        }
        if let Some(round) = round.checked_sub(1) {
            let chunk = tiling.elements(out.len(), round);
            streams.sum(session.receive()?, out, chunk)?;
        }
    }
    session.finish()
}
