//! How attention is cut up.
//!
//! The work is shared by KV heads, each of one sequence. The *query rows* of one are all the queries that read it,
//! position by position and within a position head by head, so its keys are loaded once for the whole group.
//! Lengths may be inside tensors, so a plan holds bounds, and the rules by which each sequence is cut when it runs.

pub(crate) mod ascend;
pub(crate) mod backward;
pub(crate) mod block_sparse;
pub(crate) mod cuda;
pub(crate) mod forward;
pub(crate) mod geometry;
pub(crate) mod latent;
pub(crate) mod prologue;
pub(crate) mod scratch;
pub(crate) mod top_blocks;
pub(crate) mod top_keys;
pub(crate) mod window_pool;

use opwright_core::{Error, ErrorKind, Hardware, Layout, Phase, Result, Split, Tiling, Work, ensure};

pub(crate) use self::backward::backward;
pub(crate) use self::forward::forward;
pub(crate) use self::latent::latent_attention;
pub(crate) use self::prologue::mla_prologue;
pub(crate) use self::top_keys::top_keys;
use crate::WriteCache;
use crate::host::spec::Spec;

/// Each task writes the slots that are its own, which keeps two tokens with one slot in order.
pub(crate) struct WriteCacheTiling(pub(crate) Split);

pub(crate) fn write_cache(
    args: &WriteCache<Layout>,
    _: &[Layout],
    hardware: &Hardware,
) -> Result<WriteCacheTiling> {
    Ok(WriteCacheTiling::new(args.k.bytes().saturating_add(args.v.bytes()), hardware))
}

impl WriteCacheTiling {
    pub(crate) fn new(bytes: usize, hardware: &Hardware) -> Self {
        let workers = hardware.workers(Work::bytes(bytes.saturating_mul(2)));
        Self(Split::each(workers, workers))
    }
}

impl Tiling for WriteCacheTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("store", "scatter", self.0)]
    }
}

/// Refuses the calls that only the CPU takes.
fn expect_portable(spec: &Spec<Layout>, device: &str) -> Result<()> {
    let options = [
        ("indices", spec.indices().copied()),
        ("gate", spec.gate),
        ("relative_bias", spec.options.relative_bias),
        ("alibi_slopes", spec.options.alibi_slopes),
    ];
    opwright_core::expect::only_on_cpu(&[("dropout", spec.options.dropout.is_some())], device)?;
    match options.into_iter().find_map(|(name, tensor)| Some((name, tensor?))) {
        Some((name, tensor)) => {
            let expected = format!("none, as the {device} has no kernel for it");
            Err(Error::new(ErrorKind::Unsupported, name, expected, tensor))
        }
        None => expect_unmixed(&spec.q, &spec.k, device),
    }
}

/// Refuses `rows` of codes, and a 16-bit cache with rows of f32, for a `device` whose kernels would read both as one type.
fn expect_unmixed(rows: &Layout, cache: &Layout, device: &str) -> Result<()> {
    ensure!(
        rows.dtype().is_float(),
        Unsupported,
        "k",
        format!("floats, as the {device} has no kernel for codes"),
        rows
    );
    let is_mixed = cache.dtype().is_float() && cache.dtype() != rows.dtype();
    let expected = || format!("f32, as the {device} has no kernel for a 16-bit cache with f32 rows");
    ensure!(!is_mixed, Unsupported, "k_cache", expected(), cache);
    Ok(())
}
