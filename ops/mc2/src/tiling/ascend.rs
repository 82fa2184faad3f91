//! What each rank computes on its NPU. There are no kernels for these plans yet.
//!
//! As on a GPU, a chunk is one rank's rows: it would travel while the next is multiplied.

use opwright_core::npu::{Cut, Schedule, VectorWork};
use opwright_core::{DType, Handle, Layout, Result};
use opwright_gemm::ascend::{Layer, Product};

use super::cuda::chunks;
use crate::host::world_size;
use crate::{
    AllGatherMatmul, MatmulAllReduce, MatmulAllReduceAddRmsNorm, MatmulReduceScatter, MoeCombine, MoeDispatch,
};

pub(crate) fn all_reduce(
    args: &MatmulAllReduce<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<()> {
    reduce([&args.x, &args.weight, &outputs[0]], &args.group, schedule)
}

pub(crate) fn reduce_scatter(
    args: &MatmulReduceScatter<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<()> {
    reduce([&args.x, &args.weight, &outputs[0]], &args.group, schedule)
}

pub(crate) fn all_reduce_norm(
    args: &MatmulAllReduceAddRmsNorm<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<()> {
    reduce([&args.x, &args.weight, &outputs[0]], &args.group, schedule)?;
    add::variants::norm_on_npu(&outputs[0], schedule).map(drop)
}

/// A rank multiplies all its rows, and adds up every rank's `f32` products for its share of them.
fn reduce([x, weight, out]: [&Layout; 3], group: &Handle, schedule: &mut Schedule) -> Result<()> {
    let (rows, ranks) = (x.rows(), world_size(group)?);
    let chunks = chunks(rows, ranks);
    for _ in 0..chunks {
        Product::new(["multiply", "weight"], rows / chunks, weight, schedule)?;
    }
    let share = Layout::new(out.dtype(), &[rows.div_ceil(ranks), out.width()])?;
    schedule.reserve(DType::F32, &[ranks, share.len()])?;
    sum("sum in rank order", &share, Cut::Anywhere, schedule)
}

fn sum(name: &'static str, out: &Layout, cut: Cut, schedule: &mut Schedule) -> Result<()> {
    schedule.vector([name, "sum"], Some(out.dtype()), VectorWork::writing(out, cut, 2)).map(drop)
}

pub(crate) fn all_gather(
    args: &AllGatherMatmul<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<()> {
    let (out, rows) = (&outputs[0], outputs[0].rows());
    let chunks = chunks(rows, world_size(&args.group)?);
    schedule.reserve(out.dtype(), &[rows, args.x.width()])?;
    let chunk = Layout::new(out.dtype(), &[rows / chunks, out.width()])?;
    (0..chunks).try_for_each(|_| Layer::new(["multiply", "weight"], &args.weight, &chunk, schedule).map(drop))
}

pub(crate) fn dispatch(
    args: &MoeDispatch<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<()> {
    schedule.reserve(args.x.dtype(), &[args.ids.len(), args.x.width()])?;
    moe::variants::spread_on_npu([&args.x, &args.ids], args.experts, schedule)?;
    schedule.vector(["place the rows that arrive", "place"], None, VectorWork::moving(&outputs[0])).map(drop)
}

pub(crate) fn combine(args: &MoeCombine<Layout>, outputs: &[Layout], schedule: &mut Schedule) -> Result<()> {
    schedule.expect_vector("rows", &args.rows)?;
    schedule.reserve(args.rows.dtype(), &[args.rows.rows() + args.weights.len(), args.rows.width()])?;
    schedule.vector(["order the rows by sender", "place"], None, VectorWork::moving(&args.rows))?;
    sum("add up the rows", &outputs[0], Cut::EachRow, schedule)
}
