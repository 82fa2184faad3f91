//! The same operators on an NPU. `fused_moe` is `permute`, two grouped products and `unpermute`.

use opwright_core::npu::{BLOCK, Cut, Launch, Memory, REDUCTION_BYTES, Schedule, Temporary, VectorWork};
use opwright_core::{DType, Layout, Result, ensure, expect};
use opwright_gemm::WeightShape;
use opwright_gemm::ascend::{Layer, Product};

use super::sort::Bins;
use crate::kernel::ascend::params::{COMBINE_TILES, ROUTE_TILES};
use crate::{FusedMoe, Permute, Route, Unpermute};

pub(crate) fn route(args: &Route<Layout>, outputs: &[Layout], schedule: &mut Schedule) -> Result<Launch> {
    expect::only_on_cpu(&[("eps", args.eps != 0.0)], "NPU")?;
    schedule.expect_vector("logits", &args.logits)?;
    let written = VectorWork::writing(&outputs[0], Cut::Never("logits"), ROUTE_TILES);
    let work = VectorWork { columns: args.logits.width(), spare: REDUCTION_BYTES, ..written };
    schedule.vector(["choose", "route"], Some(args.logits.dtype()), work)
}

/// The sort, and the copying of rows that follows it.
pub(crate) struct SpreadTiling {
    pub(crate) bins: Bins,
    pub(crate) filled: Temporary,
    pub(crate) sort: Launch,
    pub(crate) scatter: Launch,
}

impl SpreadTiling {
    fn new(x: &Layout, ids: &Layout, bins: Bins, schedule: &mut Schedule) -> Result<Self> {
        schedule.expect_vector("x", x)?;
        ensure!(i32::try_from(ids.len()).is_ok(), Shape, "ids", "fewer than 2^31 slots", ids);
        // Two counts for each expert take up to half of UB.
        let (experts, most) = (bins.kept.len(), schedule.npu.room(Memory::Ub) / 4 / size_of::<i32>());
        let expected = || format!("at most {most} local ones, on {}", schedule.npu.soc);
        ensure!(experts <= most, Unsupported, "experts", expected(), experts);
        let sort = VectorWork {
            rows: if ids.is_empty() { 1 } else { ids.rows() },
            columns: if ids.is_empty() { 1 } else { ids.width() },
            cut: Cut::Anywhere,
            bytes: [0, size_of::<i32>(), 0],
            spare: 2 * ((experts + 1) * size_of::<i32>()).next_multiple_of(BLOCK as usize),
            whole_blocks: false,
            most_cores: 1,
        };
        Ok(Self {
            bins,
            filled: schedule.reserve(DType::I32, &[experts])?,
            sort: schedule.vector(["sort the slots", "sort"], None, sort)?,
            scatter: schedule.vector(["copy the rows", "scatter"], None, VectorWork::moving(x))?,
        })
    }
}

pub(crate) fn permute(
    args: &Permute<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<(SpreadTiling, Launch)> {
    let spread = SpreadTiling::new(&args.x, &args.ids, super::permute::bins(args, outputs), schedule)?;
    let bytes = [0, args.x.dtype().size(), 0];
    let clear = VectorWork { bytes, ..VectorWork::writing(&outputs[0], Cut::EachRow, 0) };
    Ok((spread, schedule.vector(["zero the other rows", "clear"], None, clear)?))
}

pub(crate) fn unpermute(
    args: &Unpermute<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<Launch> {
    schedule.expect_vector("rows", &args.rows)?;
    combine(&outputs[0], schedule)
}

fn combine(out: &Layout, schedule: &mut Schedule) -> Result<Launch> {
    let work = VectorWork::writing(out, Cut::EachRow, COMBINE_TILES);
    schedule.vector(["add up the rows", "combine"], Some(out.dtype()), work)
}

pub(crate) struct FusedMoeTiling {
    /// The outputs of `permute`, and the gated rows.
    pub(crate) temporaries: [Temporary; 4],
    pub(crate) spread: SpreadTiling,
    pub(crate) up: Layer,
    pub(crate) down: Product,
    pub(crate) combine: Launch,
}

pub(crate) fn fused_moe(
    args: &FusedMoe<Layout>,
    outputs: &[Layout],
    schedule: &mut Schedule,
) -> Result<FusedMoeTiling> {
    args.expect_basic("NPU")?;
    WeightShape::expect_unmixed(&args.x, &[("gate_up", &args.gate_up), ("down", &args.down)], "NPU")?;
    let (x, slots, down) = (&args.x, args.ids.len(), WeightShape::new("down", &args.down)?);
    let temporaries @ [.., hidden] = [
        schedule.reserve(x.dtype(), &[slots, x.width()])?,
        schedule.reserve(DType::I32, args.ids.shape())?,
        schedule.reserve(DType::I32, &[down.groups])?,
        schedule.reserve(x.dtype(), &[slots, down.inner])?,
    ];
    Ok(FusedMoeTiling {
        temporaries,
        spread: SpreadTiling::new(x, &args.ids, Bins::experts(down.groups), schedule)?,
        up: Layer::new(["gate and up", "gate_up"], &args.gate_up, &hidden.layout, schedule)?,
        down: Product::new(["project down", "down"], slots, &args.down, schedule)?,
        combine: combine(&outputs[0], schedule)?,
    })
}

/// Adds the launches that sort the rows of `x` by expert.
pub fn spread([x, ids]: [&Layout; 2], experts: usize, schedule: &mut Schedule) -> Result<()> {
    SpreadTiling::new(x, ids, Bins::experts(experts), schedule).map(drop)
}
