//! Operators over a group of W ranks. Where there are experts, P ranks have L of them each.

pub(crate) mod all_to_allv;
pub(crate) mod barrier;
pub(crate) mod batched;
pub(crate) mod combine;
pub(crate) mod dispatch;
pub(crate) mod product_norm;
pub(crate) mod products;
mod routes;
mod rstd;
pub(crate) mod update_expert;

use mc2::Group;
use opwright_core::{Attempt, Handle, Result, Value, ensure};

use crate::host::present;
use crate::lowering::Steps;

operators! {
    mc2/matmul_all_reduce: EntryPoints(&[&products::MATMUL_ALL_REDUCE]),
    mc2/all_gather_matmul: EntryPoints(&[&products::ALL_GATHER_MATMUL]),
    mc2/matmul_reduce_scatter: EntryPoints(&[&products::MATMUL_REDUCE_SCATTER]),
    mc2/matmul_all_reduce_add_rms_norm: EntryPoints(&[&product_norm::MATMUL_ALL_REDUCE_ADD_RMS_NORM]),
    mc2/inplace_matmul_all_reduce_add_rms_norm:
        EntryPoints(&[&product_norm::INPLACE_MATMUL_ALL_REDUCE_ADD_RMS_NORM]),
    mc2/moe_distribute_dispatch: EntryPoints(&[&dispatch::MOE_DISTRIBUTE_DISPATCH]),
    mc2/moe_distribute_dispatch_v2: EntryPoints(&[&dispatch::MOE_DISTRIBUTE_DISPATCH_V2]),
    mc2/moe_distribute_combine: EntryPoints(&[&combine::MOE_DISTRIBUTE_COMBINE]),
    mc2/moe_distribute_combine_v2: EntryPoints(&[&combine::MOE_DISTRIBUTE_COMBINE_V2]),
    mc2/moe_distribute_combine_add_rms_norm: EntryPoints(&[&combine::MOE_DISTRIBUTE_COMBINE_ADD_RMS_NORM]),
    mc2/moe_update_expert: EntryPoints(&[&update_expert::MOE_UPDATE_EXPERT]),
    mc2/allto_allv_grouped_mat_mul: EntryPoints(&[&all_to_allv::ALLTO_ALLV_GROUPED_MAT_MUL]),
    mc2/grouped_mat_mul_allto_allv: EntryPoints(&[&all_to_allv::GROUPED_MAT_MUL_ALLTO_ALLV]),
    mc2/allto_all_all_gather_batch_mat_mul: EntryPoints(&[&batched::ALLTO_ALL_ALL_GATHER_BATCH_MAT_MUL]),
    mc2/batch_mat_mul_reduce_scatter_allto_all: EntryPoints(&[&batched::BATCH_MAT_MUL_REDUCE_SCATTER_ALLTO_ALL]),
    mc2/distribute_barrier: EntryPoints(&[&barrier::DISTRIBUTE_BARRIER]),
    mc2/elastic_receivable_info_collect: Housekeeping,
    mc2/elastic_receivable_test: Housekeeping,
    mc2/moe_distribute_buffer_reset: Housekeeping,
}

fn check_size(argument: &str, group: &Handle, given: usize) -> Result<()> {
    let size = Group::from_handle(group)?.world_size();
    ensure!(size == given, Value, argument, format!("{size}, as the group has"), given);
    Ok(())
}

/// `groupTp`, if it has several ranks. Otherwise callers pass any name for it, such as that of `groupEp`.
fn tensor_parallel<'g>(tp: Option<&'g Handle>, size: usize, ep: &Handle) -> Result<Option<&'g Handle>> {
    if size <= 1 {
        return Ok(None);
    }
    let tp = present("tp", tp, "that names a live communicator")?;
    check_size("tp_size", tp, size)?;
    ensure!(tp != ep, Value, "tp", "another group than groupEp", "the same");
    Ok(Some(tp))
}

/// Runs steps that lead to the next collective on `group`. If they fail before it has begun, the other
/// ranks are told, who would otherwise take this rank's next call for it.
fn leading_to<'a, T>(
    group: Option<&Handle>,
    steps: &mut Steps<'a>,
    stage: impl FnOnce(&mut Steps<'a>) -> Result<T>,
) -> Result<T> {
    let group = group.filter(|_| steps.is_running()).cloned().map(Value::<()>::Handle);
    Attempt::call(group.as_slice()).run(|| stage(steps))
}
