//! A row is one thread's work. What it needs of the workspace depends on the filters.

use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_simd::LANES;

use crate::Sample;

/// The first pass over a row finds the greatest of each block of so many logits. Later ones skip blocks by it.
pub(crate) const BLOCK: usize = 4 * LANES;

/// How a token is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Method {
    /// The first of the greatest logits.
    Greedy,
    /// A block is drawn by its share of the probability, and then a token within it.
    Blocks,
    /// Tokens that `top_k` or `top_p` may keep are listed, and cut down by selection. Nothing is sorted.
    Selection,
}

pub(crate) struct SampleTiling {
    pub(crate) method: Method,
    /// Unless it keeps every token.
    pub(crate) top_k: Option<usize>,
    /// Over the rows.
    pub(crate) split: Split,
    /// The ids wait here until every row is known to be valid.
    pub(crate) chosen: Region<i32>,
    pub(crate) slots: SlotsRegion,
    /// In a slot, by block.
    pub(crate) maxima: Region<f32>,
    pub(crate) masses: Region<f32>,
    pub(crate) candidates: CandidateRegions,
    workspace: WorkspaceLayout,
}

/// In a slot, with room for the most tokens that can be listed.
pub(crate) struct CandidateRegions {
    pub(crate) ids: Region<u32>,
    pub(crate) logits: Region<f32>,
    pub(crate) weights: Region<f32>,
    pub(crate) ranks: Region<u64>,
}

pub(crate) fn plan(args: &Sample<Layout>, _: &[Layout], hardware: &Hardware) -> Result<SampleTiling> {
    let vocabulary = args.logits.width();
    let top_k = Some(args.top_k).filter(|k| (1..vocabulary).contains(k));
    let (method, listed) = if args.is_greedy() {
        (Method::Greedy, 0)
    } else if top_k.is_some() || args.top_p < 1.0 {
        (Method::Selection, vocabulary)
    } else {
        (Method::Blocks, BLOCK)
    };
    let split = Split::even(args.logits.rows(), Work::bytes(args.logits.bytes()), hardware);

    let blocks = vocabulary.div_ceil(BLOCK);
    let mut slot = WorkspaceLayout::default();
    let maxima = slot.reserve(&[blocks]);
    let masses = slot.reserve(&[blocks]);
    let candidates = CandidateRegions {
        ids: slot.reserve(&[listed]),
        logits: slot.reserve(&[listed]),
        weights: slot.reserve(&[listed]),
        ranks: slot.reserve(&[if args.top_p < 1.0 { listed } else { 0 }]),
    };
    let mut workspace = WorkspaceLayout::default();
    let chosen = workspace.reserve(&[args.logits.rows()]);
    let slots = workspace.reserve_slots(split.workers, slot);
    Ok(SampleTiling { method, top_k, split, chosen, slots, maxima, masses, candidates, workspace })
}

impl Tiling for SampleTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let kernel = match self.method {
            Method::Greedy => "greedy",
            Method::Blocks => "blocks",
            Method::Selection => "selection",
        };
        vec![Phase::new("choose", kernel, self.split).block("logits", BLOCK)]
    }
}
