//! How attention is cut up.
//!
//! The work is shared by KV heads, each of one sequence. The *query rows* of one are all the queries that read it,
//! position by position and within a position head by head, so its keys are loaded once for the whole group.
//! Lengths may be inside tensors, so a plan holds bounds, and the rules by which each sequence is cut when it runs.

pub(crate) mod ascend;
pub(crate) mod backward;
pub(crate) mod cuda;
pub(crate) mod forward;
pub(crate) mod geometry;
pub(crate) mod scratch;

use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work, ensure};

pub(crate) use self::backward::backward;
pub(crate) use self::forward::forward;
use crate::WriteCache;

/// Each task writes the slots that are its own, which keeps two tokens with one slot in order.
pub(crate) struct WriteCacheTiling(pub(crate) Split);

pub(crate) fn write_cache(
    args: &WriteCache<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<WriteCacheTiling> {
    let workers =
        hardware.workers(Work::bytes(args.k.bytes().saturating_add(args.v.bytes()).saturating_mul(2)));
    Ok(WriteCacheTiling(Split::each(workers, workers)))
}

impl Tiling for WriteCacheTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("store", "scatter", self.0)]
    }
}

/// Refuses a 16-bit cache with `rows` of f32, for a `device` whose kernels would read both as one type.
fn expect_unmixed(rows: &Layout, cache: &Layout, device: &str) -> Result<()> {
    let is_mixed = cache.dtype().is_float() && cache.dtype() != rows.dtype();
    let expected = || format!("f32, as the {device} has no kernel for a 16-bit cache with f32 rows");
    ensure!(!is_mixed, Unsupported, "k_cache", expected(), cache);
    Ok(())
}
