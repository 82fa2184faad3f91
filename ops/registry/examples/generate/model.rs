//! A decoder-only transformer. Three habits make it fast:
//!
//! - a step, from the embedding to the next token, is recorded once as a `Program`;
//! - positions and lengths are inputs, and the cache is paged, so nothing is planned again as the text grows;
//! - heads are views with strides, so nothing is ever transposed in memory.

use anyhow::{Result, anyhow};
use opwright::DType::{F32, I32};
use opwright::{
    Bindings, Context, DType, Layout, Program, Recorder, RopeScaling, Slot, Tensor, View, ViewMut, Workspace,
    add, embedding, fused_moe, gated_ffn, linear, paged_attention, rms_norm, rope_in_place, rope_tables,
    route, write_cache,
};

use crate::checkpoint::config::{Config, Rope};
use crate::decoding::Sampling;
use crate::weights::{Layer, Weights};

/// Tokens in a page of the cache.
const PAGE_SIZE: usize = 32;

pub struct Model<'a> {
    pub config: &'a Config,
    pub weights: &'a Weights<'a>,
    pub dtype: DType,
    /// The most tokens that the cache holds.
    pub capacity: usize,
    pub sampling: Sampling,
}

/// Where a step's tokens are, which every layer needs.
struct Placement {
    cos: Slot,
    sin: Slot,
    cache_slots: Slot,
    block_table: Slot,
    length: Slot,
    query_count: Slot,
}

impl<'a> Model<'a> {
    fn pages(&self) -> usize {
        self.capacity.div_ceil(PAGE_SIZE)
    }

    /// Of one layer's keys, or of its values.
    fn cache_shape(&self) -> [usize; 4] {
        [self.pages(), PAGE_SIZE, self.config.kv_heads, self.config.head_size]
    }

    /// A step of `count` tokens. Slots stand for the tensors that [`Sequence::run`] passes, in the same order.
    pub fn record(&self, cpu: &Context, count: usize) -> Result<Program<'a>> {
        let Self { config, weights, .. } = *self;
        let mut recorder = Recorder::new(&cpu.hardware())?;
        let r = &mut recorder;
        let ids = r.input(&Layout::new(I32, &[count])?)?;
        let positions = r.input(&Layout::new(I32, &[count, 1])?)?;
        let (cos, sin) = self.rotation(r, positions)?;
        let placement = Placement {
            cos,
            sin,
            cache_slots: r.input(&Layout::new(I32, &[count])?)?,
            block_table: r.input(&Layout::new(I32, &[1, self.pages()])?)?,
            length: r.input(&Layout::new(I32, &[1])?)?,
            query_count: r.input(&Layout::new(I32, &[1])?)?,
        };
        let random = r.input(&Layout::new(F32, &[1])?)?;

        let mut x = embedding(ids, weights.embedding).dtype(self.dtype).record(r)?;
        if let Some(factor) = config.embedding_scale {
            x = add(x, x).alpha(factor - 1.0).record(r)?;
        }
        let residual_scale = config.residual_scale.unwrap_or(1.0);
        for layer in &weights.layers {
            let normed = rms_norm(x, &layer.attention_norm).eps(config.eps).record(r)?;
            x = add(x, self.attend(r, layer, normed, &placement)?).alpha(residual_scale).record(r)?;
            let normed = rms_norm(x, &layer.ffn_norm).eps(config.eps).record(r)?;
            x = add(x, self.feed_forward(r, layer, normed)?).alpha(residual_scale).record(r)?;
        }
        let last = rms_norm(x.slice(0, count - 1..count)?, &weights.norm).eps(config.eps).record(r)?;
        let logits = linear(last, &weights.head).dtype(F32).record(r)?;
        let token = self.sampling.call(logits.view(), random.view()).record(r)?;
        Ok(recorder.finish(&[logits, token])?)
    }

    /// The cosines and sines, `[count, 1, head_size]` in f32 whatever the model's type.
    fn rotation(&self, r: &mut Recorder<'a>, positions: Slot) -> Result<(Slot, Slot)> {
        let Rope { theta, factor, llama3 } = &self.config.rope;
        let tables = rope_tables(positions, self.config.head_size).theta(*theta).factor(*factor);
        let tables = match llama3 {
            Some(llama3) => tables
                .scaling(RopeScaling::Llama3)
                .original_max_position_embeddings(llama3.original_context)
                .low_freq_factor(llama3.low_freq_factor)
                .high_freq_factor(llama3.high_freq_factor),
            None if factor.is_some() => tables.scaling(RopeScaling::Linear),
            None => tables,
        };
        Ok(tables.record(r)?)
    }

    fn attend(&self, r: &mut Recorder<'a>, layer: &'a Layer, x: Slot, at: &Placement) -> Result<Slot> {
        let Config { heads, kv_heads, head_size, attention_scale, .. } = *self.config;
        let cache = Layout::new(self.dtype, &self.cache_shape())?;
        let [keys, values] = [r.updated(&cache)?, r.updated(&cache)?];

        let qkv = linear(x, &layer.qkv).record(r)?.reshape(&[x.rows(), heads + 2 * kv_heads, head_size])?;
        let q = qkv.slice(1, 0..heads)?;
        let k = qkv.slice(1, heads..heads + kv_heads)?;
        let v = qkv.slice(1, heads + kv_heads..heads + 2 * kv_heads)?;
        rope_in_place(q, k, at.cos, at.sin).record(r)?;
        write_cache(k, v, keys, values, at.cache_slots).record(r)?;
        // `causal` lines the last query up with the last key, which suits prefill and decoding alike.
        let mixed = paged_attention(q, keys, values, at.block_table, at.length)
            .q_ends(at.query_count)
            .causal(true)
            .scale(attention_scale)
            .record(r)?;
        Ok(linear(mixed.reshape(&[x.rows(), heads * head_size])?, &layer.output).record(r)?)
    }

    fn feed_forward(&self, r: &mut Recorder<'a>, layer: &'a Layer, x: Slot) -> Result<Slot> {
        let Layer { router, gate_up, down, .. } = layer;
        let activation = self.config.activation;
        let (Some(router), Some(k)) = (router, self.config.top_k) else {
            return Ok(gated_ffn(x, gate_up, down).activation(activation).record(r)?);
        };
        let (weights, ids) = route(linear(x, router).record(r)?, k).renormalize(true).record(r)?;
        Ok(fused_moe(x, gate_up, down, ids, weights).activation(activation).record(r)?)
    }
}

/// All that a run writes. Threads could share the programs, each with a sequence of its own.
pub struct Sequence {
    /// Each layer's keys, and then its values.
    caches: Vec<Tensor>,
    /// Its pages, in order. A server would deal them out to its sequences as they grow.
    pages: Vec<i32>,
    workspace: Workspace,
    /// How many tokens are in the cache.
    pub length: usize,
    /// The results of the last step.
    pub logits: Vec<f32>,
    pub token: [i32; 1],
}

impl Sequence {
    pub fn new(model: &Model) -> Result<Self> {
        let cache = |_| Tensor::zeros(model.dtype, &model.cache_shape());
        Ok(Self {
            caches: (0..2 * model.config.layers).map(cache).collect::<Result<_, _>>()?,
            pages: (0..model.pages() as i32).collect(),
            workspace: Workspace::new(),
            length: 0,
            logits: vec![0.0; model.weights.embedding.rows()],
            token: [0],
        })
    }

    /// Adds `tokens` to the cache, and picks the one that follows them.
    pub fn run(&mut self, cpu: &Context, step: &Program, tokens: &[u32], random: &[f32]) -> Result<()> {
        let count = tokens.len();
        let new = self.length..self.length + count;
        let ids: Vec<_> = tokens.iter().map(|&token| token as i32).collect();
        let positions: Vec<_> = new.clone().map(|position| position as i32).collect();
        let cache_slot = |at: usize| self.pages[at / PAGE_SIZE] * PAGE_SIZE as i32 + (at % PAGE_SIZE) as i32;
        let cache_slots: Vec<_> = new.clone().map(cache_slot).collect();
        let length = [new.end as i32];
        let query_count = [count as i32];
        let vocabulary = self.logits.len();
        let bindings = Bindings {
            inputs: &[
                View::new(&ids, &[count])?,
                View::new(&positions, &[count, 1])?,
                View::new(&cache_slots, &[count])?,
                View::new(&self.pages, &[1, self.pages.len()])?,
                View::new(&length, &[1])?,
                View::new(&query_count, &[1])?,
                View::new(random, &[1])?,
            ],
            updated: &mut Vec::from_iter(self.caches.iter_mut().map(Tensor::view_mut)),
            outputs: &mut [
                ViewMut::new(&mut self.logits, &[1, vocabulary])?,
                ViewMut::new(&mut self.token, &[1])?,
            ],
        };
        step.run(cpu, bindings, self.workspace.reserve(step.workspace_size())?).map_err(explain)?;
        self.length = new.end;
        Ok(())
    }
}

fn explain(error: opwright::Error) -> anyhow::Error {
    match error.operator() {
        Some("sample") => {
            anyhow!("the logits are not finite: a weight is not, or --dtype is too narrow for this model")
        }
        _ => error.into(),
    }
}
