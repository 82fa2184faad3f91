//! The tiling of a product whose weight is in a block format. A step is a superblock.

use opwright_core::{Hardware, Split, Work, WorkspaceLayout};

use super::tasks::TaskShape;
use super::{Problem, Product, Scratch};
use crate::blocks::Blocks;
use crate::format::PANEL;
use crate::micro::Microkernel;
use crate::micro::blocks::Expanded;
use crate::micro::blocks::rows::QuantisedRow;

impl Product {
    pub(super) fn of_blocks(
        problem: Problem,
        coding: &Blocks,
        hardware: &Hardware,
        workspace: &mut WorkspaceLayout,
    ) -> Self {
        let Problem { rows, weight, .. } = problem;
        let vector = Microkernel::blocks(hardware.isa);
        let few_rows = if coding.scheme().bits == 8 { usize::MAX } else { knob("FEW", 2 * vector.mr) };
        let kc = knob("KC", vector.max_kc);
        let tasks = TaskShape::new(&problem, &vector, None, hardware);

        let mut slot = WorkspaceLayout::default();
        let superblocks = problem.widest_block(&vector).1 / PANEL * kc.min(weight.steps());
        let scratch = Scratch {
            combined: slot.reserve(&[problem.combined_rows.unwrap_or(0), tasks.columns]),
            sums: slot.reserve(&[tasks.sums(&problem, &vector)]),
            block: slot.reserve(&[usize::from(rows > few_rows), superblocks, size_of::<Expanded>()]),
            scales: slot.reserve(&[superblocks]),
            widened: slot.reserve(&[0]),
            widened_stride: 0,
        };
        let quantising = Work::bytes(rows.saturating_mul(weight.inner).saturating_mul(8));
        Self {
            problem,
            isa: hardware.isa,
            vector,
            matrix: None,
            few_rows,
            growth: 1,
            kc,
            tasks,
            block_ends: workspace.reserve(&[weight.groups]),
            packed_left: workspace.reserve(&[rows, weight.steps(), size_of::<QuantisedRow>()]),
            packing: Split::even(rows, quantising, hardware),
            slots: workspace.reserve_slots(tasks.workers, slot),
            scratch,
        }
    }
}

pub(crate) fn knob(name: &str, default: usize) -> usize {
    if let Ok(v) = std::env::var(name) {
        return v.parse().unwrap();
    }
    default
}
