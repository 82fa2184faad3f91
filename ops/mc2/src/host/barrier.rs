use opwright_core::{Draw, Layout, Result, Tensor, operator};

use super::{alone, world_size};
use crate::{kernel, tiling};

operator! {
    /// Returns once every rank has called it.
    ///
    /// The other collectives need none between them. It is for what the ranks share outside the group, such as
    /// files or a clock.
    pub fn barrier -> Barrier, BARRIER;
    formula: "wait for all ranks",
    phantom: no_tensors,
    required {
        /// The ranks.
        group: handle("Group"),
    }
    optional {}
    outputs {}
    infer: infer,
    tiling: tiling::collectives::barrier,
    cpu: kernel::cpu::copies::barrier,
    reference: kernel::reference::barrier,
    samples: samples,
}

fn infer(args: &Barrier<Layout>) -> Result<[Layout; 0]> {
    world_size(&args.group).map(|_| [])
}

fn samples(_: &mut Draw) -> Vec<Barrier<Tensor>> {
    vec![Barrier::new(alone())]
}
