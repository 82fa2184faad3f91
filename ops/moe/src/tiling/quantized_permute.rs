use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, WorkspaceLayout};

use super::sort::{Bins, SortTiling};
use crate::QuantizedPermute;

/// The tiling of [`quantized_permute`](crate::quantized_permute()).
pub struct QuantizedPermuteTiling {
    pub(crate) sort: SortTiling,
    /// Over tokens, so that each is read from memory and rounded once.
    pub(crate) round: Split,
    /// Over rows, unless those that no slot has are left alone.
    pub(crate) clear: Option<Split>,
    workspace: WorkspaceLayout,
}

pub(crate) fn quantized_permute(
    args: &QuantizedPermute<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<QuantizedPermuteTiling> {
    let [codes, _, _, ends] = outputs else { unreachable!("the definition has four outputs") };
    let bins = Bins::local(&args.permute(), ends.len());
    QuantizedPermuteTiling::with_bins([&args.x, &args.ids, codes], bins, hardware)
}

impl QuantizedPermuteTiling {
    /// As [`PermuteTiling::new`](super::permute::PermuteTiling::new).
    pub fn new(
        tensors: [&Layout; 3],
        experts: usize,
        capacity: Option<usize>,
        hardware: &Hardware,
    ) -> Result<Self> {
        Self::with_bins(tensors, Bins::padded(experts, capacity), hardware)
    }

    /// Whether rows that no slot has are cleared, as they are by default.
    #[must_use]
    pub fn clearing(self, clears: bool) -> Self {
        Self { clear: self.clear.filter(|_| clears), ..self }
    }

    fn with_bins([x, ids, codes]: [&Layout; 3], bins: Bins, hardware: &Hardware) -> Result<Self> {
        let mut workspace = WorkspaceLayout::default();
        let sort = SortTiling::new(ids, bins, &mut workspace)?;
        let tokens = if ids.is_empty() { 0 } else { ids.rows() };
        Ok(Self {
            sort,
            round: Split::even(tokens, Work::bytes(x.bytes().saturating_add(codes.bytes())), hardware),
            clear: Some(Split::even(codes.rows(), Work::bytes(codes.bytes()), hardware)),
            workspace,
        })
    }
}

impl Tiling for QuantizedPermuteTiling {
    fn workspace(&self) -> usize {
        self.workspace.size()
    }

    fn phases(&self) -> Vec<Phase> {
        let mut phases = vec![self.sort.phase(), Phase::new("quantise rows", "scatter", self.round)];
        phases.extend(self.clear.map(|split| Phase::new("clear unused rows", "rows", split)));
        phases
    }
}
