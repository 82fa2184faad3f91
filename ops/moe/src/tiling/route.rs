use opwright_core::{
    Hardware, Layout, Phase, Region, Result, SlotsRegion, Split, Tiling, Work, WorkspaceLayout,
};
use opwright_simd::LANES;

use crate::Route;

/// One number for each token of a tile.
pub(crate) type Lanes = [f32; LANES];

/// A search costs the same for one token as for a whole tile. Past this many searches for each token in the tile,
/// it is cheaper to select each token's experts by themselves, in linear time.
pub(crate) const MOST_SEARCHES: usize = 16;

/// The tiling of [`route`](crate::route()).
pub struct RouteTiling {
    /// Over tiles of [`LANES`] tokens.
    pub(crate) split: Split,
    pub(crate) slots: SlotsRegion,
    /// In a slot, by expert: what is ranked. Padded to whole transposed squares.
    pub(crate) keys: Region<Lanes>,
    /// In a slot, by expert.
    pub(crate) scores: Region<Lanes>,
    /// In a slot, by group. Padded as the keys are.
    pub(crate) ratings: Region<Lanes>,
    /// In a slot, if `k` is large: the key and the index of each expert, for one token.
    pub(crate) ranked: Region<[f32; 2]>,
    workspace: WorkspaceLayout,
}

pub(crate) fn route(args: &Route<Layout>, _: &[Layout], hardware: &Hardware) -> Result<RouteTiling> {
    Ok(RouteTiling::new(&args.logits, args.k, args.groups, hardware))
}

impl RouteTiling {
    /// For these logits, and the `k` and `groups` of the call.
    pub fn new(logits: &Layout, k: usize, groups: usize, hardware: &Hardware) -> Self {
        // Scoring a logit takes about twenty operations, and each of the k searches three more.
        let flops = logits.len() as f64 * (20 + 3 * k) as f64;
        let work = Work { flops, ..Work::bytes(logits.bytes()) };
        let split = Split::even(logits.rows().div_ceil(LANES), work, hardware);

        let (mut slot, mut workspace) = (WorkspaceLayout::default(), WorkspaceLayout::default());
        let keys = slot.reserve(&[logits.width().next_multiple_of(LANES)]);
        let scores = slot.reserve(&[logits.width()]);
        let ratings = slot.reserve(&[groups.next_multiple_of(LANES)]);
        let ranked = slot.reserve(&[if k > MOST_SEARCHES { logits.width() } else { 0 }]);
        let slots = workspace.reserve_slots(split.workers, slot);
        Self { split, slots, keys, scores, ratings, ranked, workspace }
    }
}

impl Tiling for RouteTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("score and choose", "token_lanes", self.split).block("tokens", LANES)]
    }
}
