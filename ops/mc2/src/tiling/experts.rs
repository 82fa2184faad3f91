//! A dispatch is `permute` with the copying done between ranks, and a combine is that copying in reverse
//! and then `unpermute`. Both run those operators' own plans.

use opwright_core::{
    DType, Handle, Hardware, Layout, Phase, Plan, Region, Result, Split, Tiling, Value, Work, WorkspaceLayout,
};

use super::rows_in_outbox;
use crate::host::receipt::Receipt;
use crate::host::world_size;
use crate::{MoeCombine, MoeDispatch};

/// Bytes that a rank sends in one round: few enough to still be in a cache when they are read.
const ROUND_BYTES: usize = 1 << 20;

/// The tiling of a dispatch or a combine. The fields are in the order of their regions.
pub struct ExpertsTiling {
    pub(crate) receipt: Receipt,
    /// An aligned copy of the handle.
    pub(crate) handle: Region<i32>,
    /// Where each rank's rows start among `arrivals`, and last where they end.
    pub(crate) starts: Region<usize>,
    /// The place in `rows` of each row that arrives, by sender and in the order of sending.
    pub(crate) arrivals: Region<u32>,
    /// For a dispatch: the token of each row that is sent.
    pub(crate) tokens: Region<u32>,
    /// For a combine: the results that have come back, in the order in which their rows were sent.
    pub(crate) returned: Region<u8>,
    pub(crate) local_workspace: Region<u8>,
    /// `permute` of rows with no columns, which only sorts, or `unpermute`.
    pub(crate) local: Plan,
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
    let sort = moe::PERMUTE.with_defaults(sort)?;
    ExpertsTiling::new(receipt, &outputs[0], Plan::new(&moe::PERMUTE, sort, None, hardware)?, hardware)
}

pub(crate) fn combine(
    args: &MoeCombine<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<ExpertsTiling> {
    let returned = Layout::new(args.rows.dtype(), &[args.weights.len(), args.rows.width()])?;
    let sum = [returned, Layout::new(DType::I32, args.weights.shape())?, args.weights].map(Value::Tensor);
    let sum = Plan::new(&moe::UNPERMUTE, sum.into(), Some(outputs), hardware)?;
    ExpertsTiling::new(args.receipt()?, &args.rows, sum, hardware)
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

    fn new(receipt: Receipt, rows: &Layout, local: Plan, hardware: &Hardware) -> Result<Self> {
        let (row_bytes, mut workspace) = (rows.width() * rows.dtype().size(), WorkspaceLayout::default());
        let for_all = row_bytes.saturating_mul(receipt.ranks);
        let (slots, sends) = (receipt.slots().len(), std::ptr::eq(local.definition(), &moe::PERMUTE));
        Ok(Self {
            receipt,
            handle: workspace.reserve(&[receipt.len()]),
            starts: workspace.reserve(&[receipt.ranks + 1]),
            arrivals: workspace.reserve(&[rows.rows()]),
            tokens: workspace.reserve(&[usize::from(sends), slots]),
            returned: workspace.reserve(&[usize::from(!sends), slots, row_bytes]),
            local_workspace: workspace.reserve(&[local.workspace_size()]),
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
        let mut phases = self.local.phases();
        if std::ptr::eq(self.local.definition(), &moe::PERMUTE) {
            // Its copying has nothing to do.
            phases[1] = exchange;
        } else {
            phases.insert(0, exchange);
        }
        phases
    }
}
