//! The products on a GPU, over NCCL.
//!
//! The ranks' hosts first agree on the call through the group, as on the CPU, so a mismatch is an error
//! and not a hang. No host waits for a device.

pub(crate) mod params;

use std::any::Any;
use std::iter::once;
use std::ops::Range;

use opwright_comm::Group;
use opwright_core::gpu::Launcher;
use opwright_core::{Attempt, DType, Handle, Layout, Result, Value, View, ViewMut, ensure, kernel};
use opwright_device::{Channel, ChannelId, Parcel, Stream};
use opwright_gemm::cuda::Operands;

use self::params::SumParams;
use super::check_biases;
use crate::tiling::cuda::{Buffer, CollectiveTiling};
use crate::{AllGatherMatmul, MatmulAllReduce, MatmulAllReduceAddRmsNorm, MatmulReduceScatter};

pub(crate) fn all_reduce(
    args: &MatmulAllReduce<View>,
    outputs: &mut [ViewMut],
    tiling: &CollectiveTiling,
    launcher: &Launcher,
) -> Result<()> {
    let operands = Operands { bias: args.bias, ..Operands::new(args.x, args.weight) };
    Collective::run("matmul_all_reduce", &args.group, &operands, tiling, launcher, |call| {
        call.filling(&outputs[0], |out| call.all_reduce(out))
    })
}

pub(crate) fn reduce_scatter(
    args: &MatmulReduceScatter<View>,
    outputs: &mut [ViewMut],
    tiling: &CollectiveTiling,
    launcher: &Launcher,
) -> Result<()> {
    let operands = Operands { bias: args.bias, ..Operands::new(args.x, args.weight) };
    Collective::run("matmul_reduce_scatter", &args.group, &operands, tiling, launcher, |call| {
        call.filling(&outputs[0], |out| call.reduce(address(&out.view(), 0)))
    })
}

pub(crate) fn all_reduce_norm(
    args: &MatmulAllReduceAddRmsNorm<View>,
    outputs: &mut [ViewMut],
    tiling: &CollectiveTiling,
    launcher: &Launcher,
) -> Result<()> {
    let (operands, reduced) = (
        Operands { bias: args.bias, ..Operands::new(args.x, args.weight) },
        launcher.tensor(tiling.result.0, *outputs[0]),
    );
    Collective::run("matmul_all_reduce_add_rms_norm", &args.group, &operands, tiling, launcher, |call| {
        call.all_reduce(&reduced)
    })?;
    let (norm, no_workspace) = (
        tiling.norm.as_ref().expect("this operator's tiling has one"),
        launcher.tensor(tiling.result.0, Layout::new(DType::U8, &[0])?),
    );
    // SAFETY: all are memory of this call.
    unsafe { norm.enqueue(launcher.queue(), &args.norm_of(reduced.view()), outputs, no_workspace) }
}

pub(crate) fn all_gather(
    args: &AllGatherMatmul<View>,
    outputs: &mut [ViewMut],
    tiling: &CollectiveTiling,
    launcher: &Launcher,
) -> Result<()> {
    let operands = Operands { bias: args.bias, ..Operands::new(args.x, args.weight) };
    Collective::run("all_gather_matmul", &args.group, &operands, tiling, launcher, |call| {
        call.gather(&mut outputs[0])
    })
}

struct Collective<'a> {
    rank: usize,
    operands: &'a Operands<'a>,
    tiling: &'a CollectiveTiling,
    launcher: &'a Launcher<'a>,
    stream: &'a Stream,
    channel: &'a Channel,
}

fn address(dense: &View, element: usize) -> u64 {
    (dense.as_ptr().expose_provenance() + element * dense.dtype().size()) as u64
}

fn parcel(peer: usize, dense: &View, elements: Range<usize>) -> Parcel {
    Parcel { peer, address: address(dense, elements.start), bytes: elements.len() * dense.dtype().size() }
}

/// The group's channel. The first call on a GPU makes it, from an id of rank 0's.
fn channel<'a>(group: &'a Group, stream: &Stream) -> Result<&'a Channel> {
    // Once the id has been shared, the other ranks go on to the call itself, and must hear of a failure there.
    let handle = [Value::<()>::Handle(group.into())];
    let channel = group.attachment(|| {
        let id = Channel::prepare(stream.card(), group.rank())?;
        let mut session = group.begin(format_args!("the first call on a GPU"), 0)?;
        let outbox = session.outbox()?;
        if let Some(id) = id {
            outbox[..id.len()].copy_from_slice(&id);
        }
        session.post(|from, _| 0..if from == 0 { size_of::<ChannelId>() } else { 0 })?;
        let id = session.receive()?.from(0).try_into().expect("rank 0 has sent an id");
        session.finish()?;
        Attempt::call(&handle)
            .run(|| Channel::join(stream.card(), id, group.rank(), group.world_size(), group.timeout()))
    })?;
    channel.check()?;
    let [first, now] = [channel.stream(), stream].map(|stream| stream.card().gpu.device);
    ensure!(first == now, Value, "group", format!("tensors on {first}, as in its first call"), now);
    Ok(channel)
}

impl Collective<'_> {
    fn run(
        name: &str,
        group: &Handle,
        operands: &Operands,
        tiling: &CollectiveTiling,
        launcher: &Launcher,
        queue: impl FnOnce(&Collective) -> Result<()>,
    ) -> Result<()> {
        let stream = (launcher.queue() as &dyn Any).downcast_ref().expect("every queue is a stream");
        let (group, sums) = (Group::from_handle(group)?, !tiling.gathers);
        let (channel, shared) =
            (channel(&group, stream)?, if sums { tiling.result.1 } else { tiling.input.1 });
        let mut session =
            group.begin(format_args!("{name} on GPUs, sharing {shared}"), operands.bias.is_some().into())?;
        if sums { check_biases(&mut session) } else { session.notes().map(drop) }?;
        // The session keeps other threads from the channel.
        let call = Collective { rank: group.rank(), operands, tiling, launcher, stream, channel };
        // After an error too, the caller's stream must not reuse memory that a transfer still has.
        queue(&call).inspect_err(|_| _ = call.await_transfers())?;
        session.finish()
    }

    fn buffer(&self, (region, layout): Buffer) -> ViewMut<'_> {
        self.launcher.tensor(region, layout)
    }

    /// Starts transfers once the work queued so far is done.
    fn exchange(
        &self,
        sends: impl Iterator<Item = Parcel>,
        receives: impl Iterator<Item = Parcel>,
    ) -> Result<()> {
        // SAFETY: they are memory of the call, whose stream awaits them before it touches that again.
        unsafe { self.channel.exchange(self.stream, sends, receives) }
    }

    fn await_transfers(&self) -> Result<()> {
        self.stream.follow(self.channel.stream())
    }

    /// The ranks that this one sends to, and receives from, at one step of a ring.
    fn neighbours(&self, step: usize) -> [usize; 2] {
        [self.rank + step, self.rank + self.tiling.ranks - step].map(|peer| peer % self.tiling.ranks)
    }

    /// Has `fill` write dense memory: `out` itself if it is so.
    fn filling(&self, out: &ViewMut, fill: impl FnOnce(&ViewMut) -> Result<()>) -> Result<()> {
        if out.is_dense() {
            return fill(out);
        }
        let dense = self.launcher.tensor(self.tiling.result.0, **out);
        fill(&dense)?;
        // SAFETY: both are memory of the call.
        unsafe { self.launcher.queue().copy(out, &dense.view()) }
    }

    /// Leaves the rounded sum of this rank's share at `out`.
    fn reduce(&self, out: u64) -> Result<()> {
        let (Self { rank, tiling, launcher, .. }, Operands { x, bias, .. }) = (self, self.operands);
        let (ranks, len, parts) = (tiling.ranks, tiling.share(*rank).len(), launcher.address(tiling.parts));
        let (mut products, operands) =
            (self.buffer(tiling.products), Operands { bias: bias.filter(|_| *rank == 0), ..*self.operands });
        let send = |to| parcel(to, &self.buffer(tiling.products).view(), tiling.share(to));
        let receive = |peer: usize| Parcel {
            peer,
            address: parts + (peer * len * size_of::<f32>()) as u64,
            bytes: len * size_of::<f32>(),
        };
        if tiling.chunks == 1 {
            tiling.product.run(launcher, &operands, &products)?;
            self.exchange((0..ranks).map(send), (0..ranks).map(receive))?;
        } else {
            let x = x.reshape(tiling.input.1.shape()).or_else(|_| self.copy_input(0..x.rows()))?;
            // This rank's own rows come last, as they have no way to go.
            for [to, from] in (1..=ranks).map(|step| self.neighbours(step)) {
                let rows = to * (x.rows() / ranks)..(to + 1) * (x.rows() / ranks);
                let operands = Operands { x: x.slice(0, rows.clone())?, ..operands };
                tiling.product.run(launcher, &operands, &products.reborrow().slice(0, rows)?)?;
                self.exchange(once(send(to)), once(receive(from)))?;
            }
        }
        self.await_transfers()?;
        let params = SumParams { parts, out, len: len as u64, ranks: ranks as u32 };
        // SAFETY: each rank's part has this length, and so has what the callers give as `out`.
        unsafe { launcher.launch(kernel!(sum_of_ranks), x.dtype(), tiling.sum(*rank), &params) }
    }

    fn all_reduce(&self, out: &ViewMut) -> Result<()> {
        let (out, own) = (&out.view(), self.tiling.share(self.rank));
        self.reduce(address(out, own.start))?;
        let others = || (0..self.tiling.ranks).filter(|&peer| peer != self.rank);
        self.exchange(
            others().map(|to| parcel(to, out, own.clone())),
            others().map(|from| parcel(from, out, self.tiling.share(from))),
        )?;
        self.await_transfers()
    }

    /// Copies x to these rows of the input buffer, and returns them.
    fn copy_input(&self, rows: Range<usize>) -> Result<View<'_>> {
        let to = self.buffer(self.tiling.input).slice(0, rows.clone())?.reshape(self.operands.x.shape())?;
        // SAFETY: both are memory of the call.
        unsafe { self.launcher.queue().copy(&to, &self.operands.x) }?;
        View::from(self.buffer(self.tiling.input)).slice(0, rows)
    }

    fn gather(&self, out: &mut ViewMut) -> Result<()> {
        let (Self { tiling, launcher, .. }, x) = (self, self.operands.x);
        let (all, rows) =
            (View::from(self.buffer(tiling.input)), |rank: usize| rank * x.rows()..(rank + 1) * x.rows());
        let of = |owner: usize, peer| parcel(peer, &all, owner * x.len()..(owner + 1) * x.len());
        self.copy_input(rows(self.rank))?;
        if tiling.chunks == 1 {
            let others = || (0..tiling.ranks).filter(|&peer| peer != self.rank);
            self.exchange(others().map(|to| of(self.rank, to)), others().map(|from| of(from, from)))?;
            self.await_transfers()?;
            return tiling.product.run(launcher, &Operands { x: all, ..*self.operands }, out);
        }
        for step in 1..=tiling.ranks {
            let ([to, from], [_, here]) = (self.neighbours(step), self.neighbours(step - 1));
            if step < tiling.ranks {
                self.exchange(once(of(self.rank, to)), once(of(from, from)))?;
            }
            let operands = Operands { x: all.slice(0, rows(here))?, ..*self.operands };
            tiling.product.run(launcher, &operands, &out.reborrow().slice(0, rows(here))?)?;
            if step < tiling.ranks {
                self.await_transfers()?;
            }
        }
        Ok(())
    }
}
