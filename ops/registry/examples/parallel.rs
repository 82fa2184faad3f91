//! One tensor-parallel FFN and one expert-parallel MoE layer of a Granite checkpoint, against one rank.
//!
//! ```sh
//! cargo run --release -p opwright --example parallel -- MODEL_DIR
//! ```
//!
//! The ranks are threads here. As processes they would run the very same code.

#[allow(dead_code, reason = "one layer needs little of the configuration")]
mod checkpoint;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow, ensure};
use clap::Parser;
use opwright::DType::F32;
use opwright::{
    Activation, Context, Group, Serial, Tensor, View, Workspace, fused_moe, gated_ffn, linear,
    matmul_all_reduce, moe_combine, moe_dispatch, pack, rms_norm, route,
};

use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Config;

/// How many tokens the layers get, from the middle of the vocabulary.
const TOKENS: usize = 301;

#[derive(Parser)]
struct Args {
    /// A folder with the config.json and .safetensors files of a Granite MoE model
    model_dir: PathBuf,
    /// How many ranks there are; it must divide the number of experts
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    ranks: u8,
}

/// The first MoE layer, and some tokens for it.
struct Layer {
    x: Tensor,
    router: Tensor,
    k: usize,
    activation: Activation,
    /// `[E, 2I, H]`.
    gate_up: Tensor,
    /// `[E, H, I]`.
    down: Tensor,
}

/// This rank's part of `0..len`.
fn share(group: &Group, len: usize) -> Range<usize> {
    len * group.rank() / group.world_size()..len * (group.rank() + 1) / group.world_size()
}

fn expert(stack: &Tensor, index: usize) -> Result<View<'_>> {
    Ok(stack.view().slice(0, index..index + 1)?.reshape(&stack.shape()[1..])?)
}

/// Granite has no dense FFN, so its first expert serves as one. Each rank holds a slice of the
/// intermediate features, and the ranks meet once, in the last product.
fn tensor_parallel_ffn(layer: &Layer, group: &Group, cpu: &Context) -> Result<Tensor> {
    let (gate_up, width) = (expert(&layer.gate_up, 0)?, layer.down.width());
    let own = share(group, width);
    let gate = pack(gate_up.slice(0, own.clone())?).run(cpu)?;
    let up = pack(gate_up.slice(0, width + own.start..width + own.end)?).run(cpu)?;
    let down = pack(expert(&layer.down, 0)?.slice(1, own)?).run(cpu)?;

    let gates = linear(&layer.x, &gate).activation(layer.activation).run(cpu)?;
    let ups = linear(&layer.x, &up).run(cpu)?;
    let gated: Vec<f32> =
        gates.as_slice::<f32>()?.iter().zip(ups.as_slice::<f32>()?).map(|(a, b)| a * b).collect();
    Ok(matmul_all_reduce(View::new(&gated, gates.shape())?, &down, group).run(cpu)?)
}

/// Each rank holds some of the experts and some of the tokens, and gets back the rows of its tokens.
fn expert_parallel_moe(layer: &Layer, group: &Group, cpu: &Context) -> Result<Tensor> {
    let (x, experts) = (layer.x.view().slice(0, share(group, layer.x.rows()))?, layer.router.rows());
    let (weights, ids) = route(&linear(x, &layer.router).run(cpu)?, layer.k).renormalize(true).run(cpu)?;
    let dispatch = moe_dispatch(x, &ids, experts, group).capacity(layer.x.rows() * layer.k);
    let (rows, ends, handle) = dispatch.run(cpu)?;

    let (mut results, mut workspace, mut start) = (Tensor::zeros(F32, rows.shape())?, Workspace::new(), 0);
    for (index, &end) in share(group, experts).zip(ends.as_slice::<i32>()?) {
        let own = std::mem::replace(&mut start, end as usize)..end as usize;
        gated_ffn(
            rows.view().slice(0, own.clone())?,
            expert(&layer.gate_up, index)?,
            expert(&layer.down, index)?,
        )
        .activation(layer.activation)
        .run_into(cpu, [results.view_mut().slice(0, own)?], &mut workspace)?;
    }
    Ok(moe_combine(&results, &handle, &weights, group).run(cpu)?)
}

/// The largest difference, as a share of the largest expected value.
fn difference(got: &Tensor, expected: View) -> f64 {
    let largest = |values: Vec<f64>| values.into_iter().map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0);
    largest(got.to_f64().iter().zip(expected.to_f64()).map(|(a, b)| a - b).collect())
        / largest(expected.to_f64())
}

fn main() -> Result<()> {
    let (args, cpu) = (Args::parse(), Context::new(&Serial)?);
    let config = Config::read(&args.model_dir)?;
    let checkpoint = Checkpoint::open(&args.model_dir)?;
    let weight = |name: &str| anyhow::Ok(checkpoint.weight(&format!("model.layers.0.{name}"))?.cast(F32)?);
    let embedding = checkpoint.weight("model.embed_tokens")?;
    let count = embedding.rows().min(TOKENS);
    let first = (embedding.rows() - count) / 2;
    let tokens = embedding.slice(0, first..first + count)?.cast(F32)?;
    let layer = Layer {
        x: rms_norm(&tokens, &weight("post_attention_layernorm")?).eps(config.eps).run(&cpu)?,
        router: weight("block_sparse_moe.router.layer")?,
        k: config.top_k.context("model_type: expected granitemoe, got llama")?,
        activation: config.activation,
        gate_up: weight("block_sparse_moe.input_linear")?,
        down: weight("block_sparse_moe.output_linear")?,
    };

    let ffn = gated_ffn(&layer.x, expert(&layer.gate_up, 0)?, expert(&layer.down, 0)?)
        .activation(layer.activation)
        .run(&cpu)?;
    let (weights, ids) =
        route(&linear(&layer.x, &layer.router).run(&cpu)?, layer.k).renormalize(true).run(&cpu)?;
    let moe = fused_moe(&layer.x, &layer.gate_up, &layer.down, &ids, &weights)
        .activation(layer.activation)
        .run(&cpu)?;

    let (name, ranks) = (format!("parallel example {}", std::process::id()), args.ranks.into());
    let rank = |rank: usize| -> Result<()> {
        let group = Group::local(&name, rank, ranks, Group::DEFAULT_TIMEOUT)?;
        let own_tokens = moe.view().slice(0, share(&group, moe.rows()))?;
        for (what, difference) in [
            ("tensor-parallel FFN", difference(&tensor_parallel_ffn(&layer, &group, &cpu)?, ffn.view())),
            ("expert-parallel MoE", difference(&expert_parallel_moe(&layer, &group, &cpu)?, own_tokens)),
        ] {
            println!("rank {rank}: the {what} differs from one rank's by {difference:.1e}");
            ensure!(difference < 1e-5, "that is more than rounding in f32 explains");
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|index| scope.spawn(move || rank(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a rank has panicked"))?)
    })
}
