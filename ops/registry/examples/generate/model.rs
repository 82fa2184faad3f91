//! A decoder-only transformer. Three habits make it fast:
//!
//! - every matrix is packed once, and those that share an input are stacked first;
//! - heads are views with strides, so nothing is ever transposed in memory;
//! - results that belong in a larger tensor, such as the cache, are written there by `run_into`.

use anyhow::{Context as _, Result, ensure};
use opwright::{
    Context, DType, Tensor, View, Workspace, add, attention, fused_moe, gated_ffn, linear, pack, rms_norm,
    rope, route,
};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Config;

struct Layer {
    attention_norm: Tensor,
    qkv: Tensor,
    output: Tensor,
    ffn_norm: Tensor,
    /// Present in a mixture of experts, whose two weights then have an axis of experts.
    router: Option<Tensor>,
    gate_up: Tensor,
    down: Tensor,
    /// The cache: `[kv_heads, capacity, head_size]` each.
    keys: Tensor,
    values: Tensor,
}

pub struct Model<'a> {
    cpu: Context<'static>,
    workspace: Workspace,
    config: &'a Config,
    dtype: DType,
    embedding: View<'a>,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Tensor,
    /// `[capacity, head_size]`, in f32 whatever the model's type.
    cos: Tensor,
    sin: Tensor,
    /// How many tokens are in the cache.
    length: usize,
}

impl<'a> Model<'a> {
    pub fn load(
        config: &'a Config,
        checkpoint: &'a Checkpoint,
        dtype: DType,
        capacity: usize,
    ) -> Result<Self> {
        let Config { heads, kv_heads, head_size, .. } = *config;
        let cpu = opwright::context()?;
        let layer = |index: usize| -> Result<Layer> {
            let weight = |name: &str| checkpoint.weight(&format!("model.layers.{index}.{name}"));
            let packed = |names: &[&str]| -> Result<Tensor> {
                let parts = names.iter().map(|name| weight(name)).collect::<Result<Vec<_>>>()?;
                Ok(pack(&stack(&parts, dtype)?).run(&cpu)?)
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
                keys: Tensor::zeros(dtype, &[kv_heads, capacity, head_size])?,
                values: Tensor::zeros(dtype, &[kv_heads, capacity, head_size])?,
            })
        };
        let table = |of: fn(f64) -> f64| {
            let angle = |position: usize, feature: usize| {
                position as f64 * config.rope_frequencies[feature % (head_size / 2)]
            };
            Tensor::from_fn(DType::F32, &[capacity, head_size], |i| of(angle(i / head_size, i % head_size)))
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
            head: pack(&head.cast(dtype)?).run(&cpu)?,
            cos: table(f64::cos)?,
            sin: table(f64::sin)?,
            cpu,
            workspace: Workspace::new(),
            config,
            dtype,
            embedding,
            length: 0,
        })
    }

    /// Adds `tokens` to the cache, and returns the logits of the one that follows them.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Vec<f64>> {
        let (cpu, eps) = (self.cpu, self.config.eps);
        let rows = tokens.iter().map(|&token| self.embedding.slice(0, token as usize..token as usize + 1));
        let mut x = stack(&rows.collect::<Result<Vec<_>, _>>()?, self.dtype)?;
        if let Some(factor) = self.config.embedding_scale {
            x = add(&x, &x).alpha(factor - 1.0).run(&cpu)?;
        }
        let residual = self.config.residual_scale.unwrap_or(1.0);
        for layer in 0..self.layers.len() {
            let normed = rms_norm(&x, &self.layers[layer].attention_norm).eps(eps).run(&cpu)?;
            x = add(&x, &self.attend(layer, &normed)?).alpha(residual).run(&cpu)?;
            let normed = rms_norm(&x, &self.layers[layer].ffn_norm).eps(eps).run(&cpu)?;
            x = add(&x, &self.feed_forward(layer, &normed)?).alpha(residual).run(&cpu)?;
        }
        self.length += tokens.len();

        let last =
            rms_norm(x.view().slice(0, tokens.len() - 1..tokens.len())?, &self.norm).eps(eps).run(&cpu)?;
        Ok(linear(&last, &self.head).run(&cpu)?.to_f64())
    }

    fn attend(&mut self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let Self { cpu, workspace, config, layers, cos, sin, length, .. } = self;
        let Layer { qkv, output, keys, values, .. } = &mut layers[layer];
        let (heads, kv_heads, size) = (config.heads, config.kv_heads, keys.width());
        let (count, new) = (x.rows(), *length..*length + x.rows());

        let qkv = linear(x, &*qkv).run(cpu)?;
        let qkv = qkv.view().reshape(&[count, heads + 2 * kv_heads, size])?.transpose(0, 1)?;
        let (q, k) = (qkv.slice(0, 0..heads)?, qkv.slice(0, heads..heads + kv_heads)?);
        let (cos, sin) = (cos.view().slice(0, new.clone())?, sin.view().slice(0, new.clone())?);
        let q = rope(q, cos, sin).run(cpu)?;
        rope(k, cos, sin).run_into(cpu, [keys.view_mut().slice(1, new.clone())?], workspace)?;
        values
            .view_mut()
            .slice(1, new.clone())?
            .copy_from(qkv.slice(0, heads + kv_heads..heads + 2 * kv_heads)?)?;

        // `causal` lines the last query up with the last key, which suits prefill and decoding alike.
        let [k, v] = [keys, values]
            .map(|cache| cache.view().slice(1, 0..new.end)?.reshape(&[1, kv_heads, new.end, size]));
        let mut mixed = Tensor::zeros(x.dtype(), &[count, heads * size])?;
        let by_head = mixed.view_mut().reshape(&[1, count, heads, size])?.transpose(1, 2)?;
        attention(q.view().reshape(&[1, heads, count, size])?, k?, v?)
            .causal(true)
            .scale(config.attention_scale)
            .run_into(cpu, [by_head], workspace)?;
        Ok(linear(&mixed, &*output).run(cpu)?)
    }

    fn feed_forward(&mut self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let (cpu, Layer { router, gate_up, down, .. }) = (&self.cpu, &self.layers[layer]);
        let mut out = Tensor::zeros(x.dtype(), x.shape())?;
        let activation = self.config.activation;
        if let (Some(router), Some(k)) = (router, self.config.top_k) {
            let (weights, ids) = route(&linear(x, router).run(cpu)?, k).renormalize(true).run(cpu)?;
            let experts = fused_moe(x, gate_up, down, &ids, &weights).activation(activation);
            experts.run_into(cpu, [out.view_mut()], &mut self.workspace)?;
        } else {
            gated_ffn(x, gate_up, down).activation(activation).run_into(
                cpu,
                [out.view_mut()],
                &mut self.workspace,
            )?;
        }
        Ok(out)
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
