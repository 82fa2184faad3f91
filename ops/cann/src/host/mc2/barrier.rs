//! A wait for all ranks.

use opwright_core::Result;

use super::check_size;
use crate::host::ANY;
use crate::lowering::Steps;
use crate::reference;

entry_points! {
    /// Ends once every rank of the group has begun it.
    struct Barrier, BarrierValues;
    formula: "wait for all ranks",
    versions {
        DISTRIBUTE_BARRIER = "aclnnDistributeBarrier" in "aclnn_distribute_barrier.h";
    }
    parameters {
        /// Any tensor that could be written. It gives the barrier a place in a graph, and is left as it is.
        x "xRef": updated(ANY) => Ignored,
        /// The ranks.
        group "group": group(),
        /// The size of that group.
        size "worldSize": value(usize),
    }
    lower: distribute_barrier,
    reference: reference::collectives::barrier,
    samples: reference::collectives::barrier_samples,
}

fn distribute_barrier<'a>(Barrier { group, size, .. }: &Barrier<'a>, steps: &mut Steps<'a>) -> Result<()> {
    check_size("size", group, *size)?;
    steps.call(&mc2::BARRIER, args![group], &[])
}
