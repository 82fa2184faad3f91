//! On a GPU, a team summarises each segment of a row, and then a block chooses each row's token.

use opwright_core::gpu::{Gpu, Grid, LANES};
use opwright_core::{Layout, Phase, Region, Result, Tiling, WorkspaceLayout, ensure};

use crate::Sample;
use crate::kernel::cuda::params::{CHOOSE_THREADS, MOST_SEGMENTS, SEGMENT, SUMMARISE_THREADS, SUMMARY_WORDS};

pub(crate) struct SampleTiling {
    /// Those of one row.
    pub(crate) segments: usize,
    pub(crate) summaries: Region<u32>,
    pub(crate) summarise: Grid,
    pub(crate) choose: Grid,
    method: &'static str,
    workspace: WorkspaceLayout,
}

pub(crate) fn sample(args: &Sample<Layout>, _: &[Layout], _: &Gpu) -> Result<SampleTiling> {
    let rows = args.logits.rows();
    let segments = args.logits.width().div_ceil(SEGMENT as usize);
    let expected = || format!("at most {} logits in a row, on a GPU", MOST_SEGMENTS * SEGMENT);
    ensure!(segments <= MOST_SEGMENTS as usize, Unsupported, "logits", expected(), args.logits);

    // A greedy choice reads only the summaries, so a thread serves a segment. A draw needs a team for that.
    let (method, teams) =
        if args.is_greedy() { ("greedy", segments.div_ceil(LANES)) } else { ("radix_selection", segments) };
    let mut workspace = WorkspaceLayout::default();
    Ok(SampleTiling {
        segments,
        summaries: workspace.reserve(&[rows, segments, SUMMARY_WORDS as usize]),
        summarise: Grid::covering(rows.saturating_mul(segments * LANES), SUMMARISE_THREADS),
        choose: Grid::new(rows, (teams * LANES).min(CHOOSE_THREADS as usize)),
        method,
        workspace,
    })
}

impl Tiling for SampleTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let summarise =
            self.summarise.phase("summarise", "team_of_segment").block("logits", SEGMENT as usize);
        vec![summarise, self.choose.phase("choose", self.method)]
    }
}
