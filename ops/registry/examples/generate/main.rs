//! Continues a text with a Llama or Granite MoE checkpoint, using nothing but opwright's operators.
//!
//! ```sh
//! cargo run --release -p opwright --example generate -- MODEL_DIR "The capital of France is"
//! ```
//!
//! `model.rs` is the tutorial: it records a step of the model as a program, and runs that on a paged cache.
//! `weights.rs` packs the weights, and `decoding.rs` has the options by which tokens are picked.

#[path = "../checkpoint/mod.rs"]
mod checkpoint;
mod decoding;
mod model;
mod weights;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use opwright::{DType, View};
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Config;
use crate::decoding::{Generation, Sampling};
use crate::model::{Model, Sequence};
use crate::weights::Weights;

/// The most tokens of the prompt in one step, which bounds the workspace.
const MAX_CHUNK: usize = 512;

/// Continues a text, by default with the most likely token each time.
#[derive(Parser)]
struct Args {
    /// A folder with config.json, tokenizer.json and .safetensors files
    model_dir: PathBuf,
    /// The text to continue, as it is: no chat template is applied
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The type to compute in: f32, f16 or bf16
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Print the new tokens' ids instead of their text
    #[arg(long)]
    ids: bool,
    #[command(flatten)]
    sampling: Sampling,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.dtype.is_float(), "--dtype: expected f32, f16 or bf16, got {}", args.dtype);
    let config = Config::read(&args.model_dir)?;
    let generation = Generation::read(&args.model_dir)?;
    if generation.asks_for_sampling && args.sampling.temperature == 0.0 {
        eprintln!(
            "note: the checkpoint sets do_sample, but without --temperature the most likely token is taken"
        );
    }
    let checkpoint = Checkpoint::open(&args.model_dir)?;
    let path = args.model_dir.join("tokenizer.json");
    let failed = |error| anyhow!("{}: {error}", path.display());
    let mut tokenizer = Tokenizer::from_file(&path).map_err(failed)?;
    // The file keeps the truncation and the padding of the last call before it was saved.
    tokenizer.with_padding(None).with_truncation(None).map_err(failed)?;
    let prompt = tokenizer.encode(&args.prompt[..], true).map_err(failed)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let capacity = prompt.len() + args.tokens as usize;

    let cpu = opwright::context()?;
    let weights = Weights::load(&cpu, &config, &checkpoint, args.dtype)?;
    let mut sampling = args.sampling;
    sampling.temperature *= config.logits_divisor.unwrap_or(1.0);
    let model = Model { config: &config, weights: &weights, dtype: args.dtype, capacity, sampling };
    // Equal chunks leave over fewer tokens than there are chunks, and those go one at a time.
    let chunk = prompt.len() / prompt.len().div_ceil(MAX_CHUNK);
    let prefill_step = model.record(&cpu, chunk)?;
    let decode_step = model.record(&cpu, 1)?;
    let mut sequence = Sequence::new(&model)?;

    let mut next_token = |text: &[u32]| -> Result<u32> {
        let random = [sampling.random(text.len())];
        while sequence.length < text.len() {
            let new = &text[sequence.length..];
            let (step, count) = if new.len() >= chunk { (&prefill_step, chunk) } else { (&decode_step, 1) };
            sequence.run(&cpu, step, &new[..count], &random)?;
        }
        if generation.repetition_penalty == 1.0 {
            return Ok(sequence.token[0] as u32);
        }
        // No operator applies the penalty, so the token is picked again.
        generation.penalise(&mut sequence.logits, text);
        let logits = View::new(&sequence.logits, &[1, sequence.logits.len()])?;
        Ok(sampling.call(logits, View::new(&random, &[1])?).run(&cpu)?.as_slice::<i32>()?[0] as u32)
    };

    let start = Instant::now();
    let mut text = prompt.clone();
    text.push(next_token(&text)?);
    let prefill = start.elapsed();
    while text.len() < capacity && !generation.stop_ids.contains(&text[text.len() - 1]) {
        text.push(next_token(&text)?);
    }
    let decode = start.elapsed() - prefill;

    let tokens = &text[prompt.len()..];
    if args.ids {
        println!("{tokens:?}");
    } else {
        // Decoded without the prompt, the first new token could lose the space before it.
        let [before, after, alone] =
            [&prompt, &text, tokens].map(|ids| tokenizer.decode(ids, true).map_err(failed));
        println!("{}{}", args.prompt, after?.strip_prefix(&before?).unwrap_or(&alone?));
    }
    for (phase, count, time) in [("prefill", prompt.len(), prefill), ("decode", tokens.len() - 1, decode)] {
        eprintln!("{phase}: {count} tokens, {:.1} tokens/s", count as f64 / time.as_secs_f64().max(1e-9));
    }
    Ok(())
}
