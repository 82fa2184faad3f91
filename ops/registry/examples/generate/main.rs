//! Continues a text with a Llama or Granite MoE checkpoint, using nothing but opwright's operators.
//!
//! ```sh
//! cargo run --release -p opwright --example generate -- MODEL_DIR "The capital of France is"
//! ```
//!
//! `model.rs` is the tutorial: it loads the weights and runs the layers. `decoding.rs` picks the tokens.

#[path = "../checkpoint/mod.rs"]
mod checkpoint;
mod decoding;
mod model;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use opwright::DType;
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::Config;
use crate::decoding::Greedy;
use crate::model::Model;

/// Continues a text, always with the most likely token.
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
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.dtype.is_float(), "--dtype: expected f32, f16 or bf16, got {}", args.dtype);
    let config = Config::read(&args.model_dir)?;
    let greedy = Greedy::read(&args.model_dir)?;
    if greedy.asks_for_sampling {
        eprintln!("note: the checkpoint sets do_sample, but this example always takes the most likely token");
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
    let mut model = Model::load(&config, &checkpoint, args.dtype, capacity)?;

    let start = Instant::now();
    let mut text = prompt.clone();
    text.push(greedy.pick(model.forward(&prompt)?, &text)?);
    let prefill = start.elapsed();
    while text.len() < capacity && !greedy.stop_ids.contains(&text[text.len() - 1]) {
        text.push(greedy.pick(model.forward(&text[text.len() - 1..])?, &text)?);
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
