use std::sync::Arc;

use opwright_core::{
    DType, Draw, Error, ErrorKind, Layout, Output, Result, Tensor, ensure, expect, operator,
};

use super::{ANY, SAMPLE_SHAPES, alone, equal_share, total_rows, with_extent, world_size};
use crate::{kernel, tiling};

operator! {
    /// Cuts x into a block of rows for each rank, and joins the blocks that this rank is sent, in rank order.
    ///
    /// A row is an index of the first axis. Without counts the blocks are equal. With them, a rank may send
    /// and receive any number of rows, or none. If one rank expects another number than it is sent, every rank
    /// gets an error, and nothing is written.
    pub fn all_to_all -> AllToAll, ALL_TO_ALL;
    formula: "out = concat(split(x[r], send_counts[r])[rank] for r in ranks)",
    required {
        /// `[M, ...]`, with the same dtype and the same other axes on every rank. Without counts, M is the same
        /// too, and a multiple of W.
        x: tensor(ANY),
        /// The ranks.
        group: handle("Group"),
    }
    optional {
        /// The rows that go to each rank. They add up to M.
        send_counts: value(Arc<[i64]>),
        /// The rows that come from each rank. Both lists are given, or neither.
        recv_counts: value(Arc<[i64]>),
    }
    outputs {
        /// `[sum(recv_counts), ...]`, or like x.
        out: Output::new("x", ""),
    }
    infer: infer,
    tiling: tiling::collectives::all_to_all,
    cpu: kernel::cpu::copies::all_to_all,
    reference: kernel::reference::all_to_all,
    samples: samples,
}

fn infer(AllToAll { x, group, send_counts, recv_counts }: &AllToAll<Layout>) -> Result<[Layout; 1]> {
    let ranks = world_size(group)?;
    expect::width("x", x)?;
    let missing =
        |name, other| Err(Error::new(ErrorKind::Missing, name, format!("a list, like {other}"), "none"));
    match (send_counts, recv_counts) {
        (None, None) => equal_share(x, 0, ranks).map(|_| [x.dense()]),
        (None, Some(_)) => missing("send_counts", "recv_counts"),
        (Some(_), None) => missing("recv_counts", "send_counts"),
        (Some(send_counts), Some(recv_counts)) => {
            let rows = x.shape()[0];
            let sent = total_rows("send_counts", send_counts, ranks)?;
            ensure!(sent == rows, Value, "send_counts", format!("a sum of {rows}, the rows of x"), sent);
            let out = with_extent(x, 0, total_rows("recv_counts", recv_counts, ranks)?);
            Ok([out.map_err(|error| error.of_argument("recv_counts"))?])
        }
    }
}

fn samples(draw: &mut Draw) -> Vec<AllToAll<Tensor>> {
    let group = alone();
    let mut cases = vec![AllToAll::new(draw.integers(DType::I8, &[3, 5], -9..9), group.clone())];
    for (index, shape) in SAMPLE_SHAPES.into_iter().enumerate() {
        let counts = index.is_multiple_of(2).then(|| Arc::from([shape[0] as i64]));
        let call = AllToAll::new(draw.floats(shape), group.clone());
        cases.push(call.send_counts(counts.clone()).recv_counts(counts));
    }
    cases
}
