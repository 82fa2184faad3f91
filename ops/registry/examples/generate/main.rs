//! Continues a text with a Llama or Granite MoE checkpoint, using nothing but opwright's operators.
//!
//! ```sh
//! cargo run --release -p opwright --example generate -- MODEL_DIR "The capital of France is"
//! ```
//!
//! `model.rs` is the tutorial: it loads the weights and runs the layers. This file picks the tokens.

#[path = "../checkpoint/mod.rs"]
mod checkpoint;
mod model;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use opwright::DType;
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;
use crate::model::{Config, Model};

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
    let config: Config = checkpoint::config(&args.model_dir)?;
    let checkpoint = Checkpoint::open(&args.model_dir)?;
    let path = args.model_dir.join("tokenizer.json");
    let failed = |error| anyhow!("{}: {error}", path.display());
    let tokenizer = Tokenizer::from_file(&path).map_err(failed)?;
    let prompt = tokenizer.encode(&args.prompt[..], true).map_err(failed)?.get_ids().to_vec();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let mut model = Model::load(&config, &checkpoint, args.dtype, prompt.len() + args.tokens as usize)?;

    let start = Instant::now();
    let mut tokens = vec![model.next_token(&prompt)?];
    let prefill = start.elapsed();
    while tokens.len() < args.tokens as usize && !config.ends_text(tokens[tokens.len() - 1]) {
        tokens.push(model.next_token(&tokens[tokens.len() - 1..])?);
    }
    let decode = start.elapsed() - prefill;

    if args.ids {
        println!("{tokens:?}");
    } else {
        println!("{}{}", args.prompt, tokenizer.decode(&tokens, true).map_err(failed)?);
    }
    for (phase, count, time) in [("prefill", prompt.len(), prefill), ("decode", tokens.len() - 1, decode)] {
        eprintln!("{phase}: {count} tokens, {:.1} tokens/s", count as f64 / time.as_secs_f64().max(1e-9));
    }
    Ok(())
}
