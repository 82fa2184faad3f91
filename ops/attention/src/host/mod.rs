//! Definitions, argument checks and sample cases.

pub(crate) mod attention;
pub(crate) mod attention_backward;
pub(crate) mod block_sparse;
pub(crate) mod latent_attention;
pub(crate) mod mla_prologue;
pub(crate) mod paged_attention;
mod samples;
pub(crate) mod spec;
pub(crate) mod top_blocks;
pub(crate) mod top_keys;
pub(crate) mod varlen_attention;
pub(crate) mod varlen_attention_backward;
pub(crate) mod window_pool;
pub(crate) mod write_cache;
