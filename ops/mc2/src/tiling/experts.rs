//! A dispatch is `permute` with the copying done between ranks, and a combine is that copying in reverse
//! and then `unpermute`. Both run those operators' own plans.

use opwright_core::{
    DType, Handle, Hardware, Layout, Phase, Plan, Region, Result, Split, Tiling, Value, Work, WorkspaceLayout,
};

use super::{ROUND_BYTES, rows_in_outbox};
use crate::host::receipt::Receipt;
use crate::host::world_size;
use crate::{MoeCombine, MoeDispatch};

/// The work that stays on this rank.
pub(crate) enum Local {
    /// Before a dispatch: `permute` of rows with no columns, which only sorts.
    Sort(Plan),
    /// After a combine: `unpermute`.
    Sum(Plan),
    /// The caller sums the results that have come back.
    Nothing,
}

/// The tiling of a dispatch or a combine. The fields are in the order of their regions.
pub struct ExpertsTiling {
    pub(crate) receipt: Receipt,
    /// For a combine: the results that have come back, in the order in which their rows were sent.
    pub(crate) returned: Region<u8>,
    /// An aligned copy of the handle.
    pub(crate) handle: Region<i32>,
    /// Where each rank's rows start among `arrivals`, and last where they end.
    pub(crate) starts: Region<usize>,
    /// The place in `rows` of each row that arrives, by sender and in the order of sending.
    pub(crate) arrivals: Region<u32>,
    /// For a dispatch: the token of each row that is sent.
    pub(crate) tokens: Region<u32>,
    pub(crate) local_workspace: Region<u8>,
    pub(crate) local: Local,
    /// The most rows that go to each rank in one round.
    pub(crate) step: usize,
    pub(crate) row_bytes: usize,
    /// Whether a dispatch clears the rows after those that arrive.
    pub(crate) clears: bool,
    hardware: Hardware,
    workspace: WorkspaceLayout,
}

pub(crate) fn dispatch(
    args: &MoeDispatch<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<ExpertsTiling> {
    let (tokens, k) = (args.ids.rows(), args.ids.width());
    let receipt = Receipt { ranks: world_size(&args.group)?, experts: args.experts, tokens, k };
    let sort =
        vec![Value::Tensor(args.x.with_width(0)?), Value::Tensor(args.ids), Value::Int(args.experts as i64)];
    let sort = Plan::new(&moe::PERMUTE, moe::PERMUTE.with_defaults(sort)?, None, hardware)?;
    ExpertsTiling::new(receipt, &outputs[0], Local::Sort(sort), hardware)
}

pub(crate) fn combine(
    args: &MoeCombine<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<ExpertsTiling> {
    let returned = Layout::new(args.rows.dtype(), &[args.weights.len(), args.rows.width()])?;
    let sum = [returned, Layout::new(DType::I32, args.weights.shape())?, args.weights].map(Value::Tensor);
    let sum = Plan::new(&moe::UNPERMUTE, sum.into(), Some(outputs), hardware)?;
    ExpertsTiling::new(args.receipt()?, &args.rows, Local::Sum(sum), hardware)
}

impl ExpertsTiling {
    /// For a dispatch of `[x, ids]` that writes only the `rows` which arrive.
    pub fn sparing(
        [x, ids, rows]: [Layout; 3],
        experts: usize,
        group: Handle,
        hardware: &Hardware,
    ) -> Result<Self> {
        Ok(Self { clears: false, ..dispatch(&MoeDispatch::new(x, ids, experts, group), &[rows], hardware)? })
    }

    /// For [`send_back`](crate::variants::send_back) of `rows`, after a dispatch of ids of this shape.
    pub fn sending_back(
        rows: &Layout,
        [tokens, k]: [usize; 2],
        experts: usize,
        group: &Handle,
        hardware: &Hardware,
    ) -> Result<Self> {
        Self::new(Receipt { ranks: world_size(group)?, experts, tokens, k }, rows, Local::Nothing, hardware)
    }

    fn new(receipt: Receipt, rows: &Layout, local: Local, hardware: &Hardware) -> Result<Self> {
        let (row_bytes, mut workspace) = (rows.width() * rows.dtype().size(), WorkspaceLayout::default());
        let for_all = row_bytes.saturating_mul(receipt.ranks);
        let slots = receipt.slots().len();
        let (sent, returned, local_workspace) = match &local {
            Local::Sort(plan) => (slots, 0, plan.workspace_size()),
            Local::Sum(plan) => (0, slots, plan.workspace_size()),
            Local::Nothing => (0, 0, 0),
        };
        Ok(Self {
            receipt,
            returned: workspace.reserve(&[returned, row_bytes]),
            handle: workspace.reserve(&[receipt.len()]),
            starts: workspace.reserve(&[receipt.ranks + 1]),
            arrivals: workspace.reserve(&[rows.rows()]),
            tokens: workspace.reserve(&[sent]),
            local_workspace: workspace.reserve(&[local_workspace]),
            local,
            step: (ROUND_BYTES / for_all.max(1)).clamp(1, rows_in_outbox(for_all)?),
            row_bytes,
            clears: true,
            hardware: *hardware,
            workspace,
        })
    }

    /// Shares the copying of some rows.
    pub(crate) fn split(&self, rows: usize) -> Split {
        Split::even(rows, Work::bytes(rows.saturating_mul(2 * self.row_bytes)), &self.hardware)
    }
}

impl Tiling for ExpertsTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let exchange =
            Phase::new("exchange rows", "all_to_all", self.split(self.step)).block("rows", self.step);
        match &self.local {
            Local::Sort(plan) => {
                let mut phases = plan.phases();
                // Its copying has nothing to do.
                phases[1] = exchange;
                phases
            }
            Local::Sum(plan) => [vec![exchange], plan.phases()].concat(),
            Local::Nothing => vec![exchange],
        }
    }
}
