//! A checkpoint's weights. Every matrix is packed once, and those that share an input are stacked first.

use anyhow::{Context as _, Result, ensure};
use opwright::{Context, DType, Tensor, View, pack};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Config;

pub struct Layer {
    pub attention_norm: Tensor,
    pub qkv: Tensor,
    pub output: Tensor,
    pub ffn_norm: Tensor,
    /// Present in a mixture of experts, whose two weights then have an axis of experts.
    pub router: Option<Tensor>,
    pub gate_up: Tensor,
    pub down: Tensor,
}

pub struct Weights<'a> {
    /// It stays in the mapped file, as a step reads only a few rows.
    pub embedding: View<'a>,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    pub head: Tensor,
}

impl<'a> Weights<'a> {
    pub fn load(cpu: &Context, config: &Config, checkpoint: &'a Checkpoint, dtype: DType) -> Result<Self> {
        let Config { heads, kv_heads, head_size, .. } = *config;
        let layer = |index: usize| -> Result<Layer> {
            let weight = |name: &str| checkpoint.weight(&format!("model.layers.{index}.{name}"));
            let packed = |names: &[&str]| -> Result<Tensor> {
                let parts = names.iter().map(|name| weight(name)).collect::<Result<Vec<_>>>()?;
                Ok(pack(&stack(&parts, dtype)?).run(cpu)?)
            };
            for (name, heads) in [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)] {
                let rows = weight(&format!("self_attn.{name}"))?.rows();
                ensure!(
                    rows == heads * head_size,
                    "{name} has {rows} rows, not config.json's {heads} heads of {head_size}"
                );
            }
            let (router, gate_up, down) = match config.top_k {
                Some(_) => (
                    Some(packed(&["block_sparse_moe.router.layer"])?),
                    packed(&["block_sparse_moe.input_linear"])?,
                    packed(&["block_sparse_moe.output_linear"])?,
                ),
                None => (None, packed(&["mlp.gate_proj", "mlp.up_proj"])?, packed(&["mlp.down_proj"])?),
            };
            Ok(Layer {
                attention_norm: weight("input_layernorm")?.cast(DType::F32)?,
                qkv: packed(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])?,
                output: packed(&["self_attn.o_proj"])?,
                ffn_norm: weight("post_attention_layernorm")?.cast(DType::F32)?,
                router,
                gate_up,
                down,
            })
        };
        // Tied weights are saved once, under either name. Where both are there, each is itself.
        let tied = |own, other| if config.tied_embeddings && !checkpoint.has(own) { other } else { own };
        let embedding = checkpoint.weight(tied("model.embed_tokens", "lm_head"))?;
        let head = checkpoint.weight(tied("lm_head", "model.embed_tokens"))?;
        ensure!(
            head.shape() == embedding.shape(),
            "lm_head is {}, but the embedding is {}",
            *head,
            *embedding
        );
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: checkpoint.weight("model.norm")?.cast(DType::F32)?,
            head: pack(&head.cast(dtype)?).run(cpu)?,
            embedding,
        })
    }
}

/// Joins tensors along their first axis, in `dtype`.
fn stack(parts: &[View], dtype: DType) -> Result<Tensor> {
    let first_extent = |part: &View| part.shape().first().copied().context("a weight has no axes");
    let mut shape = parts[0].shape().to_vec();
    shape[0] = parts.iter().map(first_extent).sum::<Result<_>>()?;
    let (mut whole, mut start) = (Tensor::zeros(parts[0].dtype(), &shape)?, 0);
    for part in parts {
        whole.view_mut().slice(0, start..start + part.shape()[0])?.copy_from(*part)?;
        start += part.shape()[0];
    }
    Ok(if whole.dtype() == dtype { whole } else { whole.cast(dtype)? })
}
