use opwright_core::{Hardware, Layout, Phase, Region, Result, Split, Tiling, Work, WorkspaceLayout};

use crate::PermuteByMap;

pub(crate) struct PermuteByMapTiling {
    /// For each expert, the row of its next marked token.
    pub(crate) next_marked: Region<i32>,
    /// For each expert, the row of its next unmarked token. Such rows pad it.
    pub(crate) next_unmarked: Region<i32>,
    /// Over tokens, so that `x` is read from memory once.
    pub(crate) copy: Split,
    /// Over rows.
    pub(crate) clear: Split,
    workspace: WorkspaceLayout,
}

pub(crate) fn permute_by_map(
    PermuteByMap { x, routing_map, .. }: &PermuteByMap<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<PermuteByMapTiling> {
    let rows = &outputs[0];
    let tokens = if routing_map.is_empty() { 0 } else { routing_map.rows() };
    let mut workspace = WorkspaceLayout::default();
    Ok(PermuteByMapTiling {
        next_marked: workspace.reserve(&[routing_map.width()]),
        next_unmarked: workspace.reserve(&[routing_map.width()]),
        copy: Split::even(tokens, Work::bytes(x.bytes().saturating_add(rows.bytes())), hardware),
        clear: Split::even(rows.rows(), Work::bytes(rows.bytes()), hardware),
        workspace,
    })
}

impl Tiling for PermuteByMapTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        vec![
            Phase::new("number the marks", "counting_sort", Split::each(1, 1)),
            Phase::new("copy rows", "scatter", self.copy),
            Phase::new("clear unused rows", "rows", self.clear),
        ]
    }
}
