//! The collectives that have no product. Each sees its tensors as streams of elements in row-major order, and sends a
//! chunk of each stream in a round. So rows may be of any width.

use std::ops::Range;

use opwright_comm::OUTBOX;
use opwright_core::{
    Handle, Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout, ensure,
};

use super::ROUND_BYTES;
use super::reduce::{BLOCK, SMALL};
use crate::host::world_size;
use crate::{AllGather, AllReduce, AllToAll, Barrier, ReduceScatter};

/// How a stream is cut into rounds.
pub(crate) struct StreamTiling {
    pub(crate) ranks: usize,
    /// The most elements of one stream in a round.
    pub(crate) chunk: usize,
    element_bytes: usize,
    hardware: Hardware,
}

impl StreamTiling {
    /// For an outbox that holds a chunk of each of `streams`.
    fn new(x: &Layout, ranks: usize, streams: usize, hardware: &Hardware) -> Self {
        let element_bytes = x.dtype().size();
        let chunk = (ROUND_BYTES / (streams * element_bytes)).max(1);
        Self { ranks, chunk, element_bytes, hardware: *hardware }
    }

    pub(crate) fn rounds(&self, len: usize) -> usize {
        len.div_ceil(self.chunk)
    }

    /// The part of a stream of `len` elements that travels in a round.
    pub(crate) fn elements(&self, len: usize, round: usize) -> Range<usize> {
        len.min(round * self.chunk)..len.min((round + 1) * self.chunk)
    }

    /// Where `len` elements of a stream lie in the outbox.
    pub(crate) fn part(&self, stream: usize, len: usize) -> Range<usize> {
        stream * self.chunk * self.element_bytes..(stream * self.chunk + len) * self.element_bytes
    }

    /// Shares the blocks of `elements` that are each made from `terms` others.
    pub(crate) fn split(&self, elements: usize, terms: usize) -> Split {
        let work = Work::bytes(elements.saturating_mul((terms + 1) * self.element_bytes));
        Split::even(elements.div_ceil(BLOCK), work, &self.hardware)
    }
}

impl Tiling for StreamTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![
            Phase::new("exchange a chunk", "streams", self.split(self.chunk, 1))
                .block("elements", self.chunk),
        ]
    }
}

pub(crate) fn all_gather(
    args: &AllGather<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<StreamTiling> {
    Ok(StreamTiling::new(&args.x, world_size(&args.group)?, 1, hardware))
}

pub(crate) fn reduce_scatter(
    args: &ReduceScatter<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<StreamTiling> {
    let ranks = world_size(&args.group)?;
    Ok(StreamTiling::new(&args.x, ranks, ranks, hardware))
}

pub(crate) struct AllReduceTiling {
    pub(crate) stream: StreamTiling,
    /// As [`Scheme::Relayed`](super::reduce::Scheme::Relayed): each rank sums a share, and sends it round.
    pub(crate) is_relayed: bool,
}

pub(crate) fn all_reduce(
    args: &AllReduce<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<AllReduceTiling> {
    let ranks = world_size(&args.group)?;
    let stream = StreamTiling::new(&args.x, ranks, 1, hardware);
    Ok(AllReduceTiling { stream, is_relayed: ranks > 2 && args.x.len() > SMALL })
}

impl Tiling for AllReduceTiling {
    fn phases(&self) -> Vec<Phase> {
        let StreamTiling { chunk, ranks, .. } = self.stream;
        let kernel = if self.is_relayed { "two_rounds" } else { "one_round" };
        let share = if self.is_relayed { chunk.div_ceil(ranks) } else { chunk };
        vec![Phase::new("sum a chunk", kernel, self.stream.split(share, ranks)).block("elements", chunk)]
    }
}

pub(crate) struct BarrierTiling;

pub(crate) fn barrier(_: &Barrier<Layout>, _: &[Layout], _: &Hardware) -> Result<BarrierTiling> {
    Ok(BarrierTiling)
}

impl Tiling for BarrierTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("wait for the ranks", "barrier", Split::each(1, 1))]
    }
}

/// How the segments of an uneven all-to-all lie in a tensor. Each rank has equally many, such as one for each expert.
#[derive(Clone, Copy)]
pub enum Order {
    /// All of one rank's, and then the next rank's.
    RankMajor,
    /// Every rank's first, and then every rank's second.
    SegmentMajor,
}

/// One side of an all-to-all: the rows of each segment. Segment s of rank r is entry `r * S + s`.
pub struct Segments(pub(crate) Vec<Range<usize>>);

impl Segments {
    /// For counts that [`total_rows`](crate::variants::total_rows) has taken, and whose number `ranks` divides.
    pub fn new(counts: &[i64], ranks: usize, order: Order) -> Self {
        let mut rows = vec![0..0; counts.len()];
        let mut end = 0;
        for place in 0..counts.len() {
            let entry = match order {
                Order::RankMajor => place,
                Order::SegmentMajor => place % ranks * (counts.len() / ranks) + place / ranks,
            };
            rows[entry] = end..end + counts[entry] as usize;
            end = rows[entry].end;
        }
        Self(rows)
    }

    fn equal(rows: usize, ranks: usize) -> Self {
        Self((0..ranks).map(|rank| rank * (rows / ranks)..(rank + 1) * (rows / ranks)).collect())
    }

    /// Those of one rank.
    pub(crate) fn of(&self, rank: usize, ranks: usize) -> &[Range<usize>] {
        let each = self.0.len() / ranks;
        &self.0[rank * each..][..each]
    }
}

/// The tiling of [`all_to_all`](crate::all_to_all()).
pub struct AllToAllTiling {
    pub(crate) stream: StreamTiling,
    pub(crate) sent: Segments,
    pub(crate) received: Segments,
    /// The rows that each rank sends to each, unless the blocks are equal.
    pub(crate) traffic: Option<Region<usize>>,
    workspace: WorkspaceLayout,
}

pub(crate) fn all_to_all(
    args: &AllToAll<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<AllToAllTiling> {
    let ranks = world_size(&args.group)?;
    if let (Some(send_counts), Some(recv_counts)) = (&args.send_counts, &args.recv_counts) {
        let sent = Segments::new(send_counts, ranks, Order::RankMajor);
        let received = Segments::new(recv_counts, ranks, Order::RankMajor);
        return AllToAllTiling::uneven(&args.x, sent, received, &args.group, hardware);
    }
    Ok(AllToAllTiling {
        stream: StreamTiling::new(&args.x, ranks, ranks, hardware),
        sent: Segments::equal(args.x.shape()[0], ranks),
        received: Segments::equal(args.x.shape()[0], ranks),
        traffic: None,
        workspace: WorkspaceLayout::default(),
    })
}

impl AllToAllTiling {
    /// For equally many segments on both sides, whose sizes the ranks compare before any row is sent.
    pub fn uneven(
        x: &Layout,
        sent: Segments,
        received: Segments,
        group: &Handle,
        hardware: &Hardware,
    ) -> Result<Self> {
        let most = OUTBOX / size_of::<[usize; 2]>();
        ensure!(
            sent.0.len() <= most,
            Unsupported,
            "send_counts",
            format!("at most {most} counts"),
            sent.0.len()
        );
        let ranks = world_size(group)?;
        let mut workspace = WorkspaceLayout::default();
        let traffic = Some(workspace.reserve(&[ranks, ranks]));
        Ok(Self { stream: StreamTiling::new(x, ranks, ranks, hardware), sent, received, traffic, workspace })
    }
}

impl Tiling for AllToAllTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        self.stream.phases()
    }
}
