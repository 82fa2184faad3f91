use std::ops::Range;

use opwright_core::{Layout, Phase, Region, Result, Split, WorkspaceLayout, ensure};

use crate::Permute;

/// What slots are sorted into: experts, or for a backward pass rows.
pub(crate) struct Bins {
    /// The argument that has each slot's bin, and what errors call a bin.
    pub(crate) argument: &'static str,
    pub(crate) noun: &'static str,
    pub(crate) count: usize,
    /// Slots are dropped unless their bin is one of these, and has room.
    pub(crate) kept: Range<usize>,
    pub(crate) capacity: usize,
    /// Whether each bin takes its whole capacity, full or not.
    pub(crate) pad: bool,
}

impl Bins {
    pub(crate) fn experts(count: usize) -> Self {
        Self { argument: "ids", noun: "an expert", count, kept: 0..count, capacity: usize::MAX, pad: false }
    }

    /// With every expert padded to `capacity`, if there is one.
    pub(crate) fn padded(experts: usize, capacity: Option<usize>) -> Self {
        Self { capacity: capacity.unwrap_or(usize::MAX), pad: capacity.is_some(), ..Self::experts(experts) }
    }

    /// For a call that has so many local experts.
    pub(crate) fn local(args: &Permute<Layout>, local: usize) -> Self {
        Self {
            kept: args.first_expert..args.first_expert + local,
            capacity: args.capacity.unwrap_or(usize::MAX),
            pad: args.pad,
            ..Self::experts(args.experts)
        }
    }
}

/// A sort of slots. The kernel takes the regions in this order.
pub(crate) struct SortTiling {
    pub(crate) bins: Bins,
    pub(crate) ends: Region<usize>,
    pub(crate) counts: Region<usize>,
    pub(crate) row_of_slot: Region<i32>,
}

impl SortTiling {
    pub(crate) fn new(ids: &Layout, bins: Bins, workspace: &mut WorkspaceLayout) -> Result<Self> {
        ensure!(i32::try_from(ids.len()).is_ok(), Shape, bins.argument, "fewer than 2^31 slots", ids);
        let [ends, counts] = [(); 2].map(|()| workspace.reserve(&[bins.kept.len()]));
        Ok(Self { bins, ends, counts, row_of_slot: workspace.reserve(&[ids.len()]) })
    }

    /// One thread sorts: a slot takes a few cycles, and moving its row takes hundreds.
    pub(crate) fn phase(&self) -> Phase {
        Phase::new("sort the slots", "counting_sort", Split::each(1, 1))
    }
}
