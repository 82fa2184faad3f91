//! Operators over a group of W ranks.

pub(crate) mod experts;
pub(crate) mod products;
mod routes;

operators! {
    mc2/matmul_all_reduce: EntryPoints(&[&products::MATMUL_ALL_REDUCE]),
    mc2/all_gather_matmul: EntryPoints(&[&products::ALL_GATHER_MATMUL]),
    mc2/matmul_reduce_scatter: EntryPoints(&[&products::MATMUL_REDUCE_SCATTER]),
    mc2/matmul_all_reduce_add_rms_norm: EntryPoints(&[&products::MATMUL_ALL_REDUCE_ADD_RMS_NORM]),
    mc2/moe_distribute_dispatch_v2: EntryPoints(&[&experts::MOE_DISTRIBUTE_DISPATCH_V2]),
    mc2/moe_distribute_combine_v2: EntryPoints(&[&experts::MOE_DISTRIBUTE_COMBINE_V2]),
    mc2/elastic_receivable_info_collect: Housekeeping,
    mc2/elastic_receivable_test: Housekeeping,
    mc2/moe_distribute_buffer_reset: Housekeeping,
}
