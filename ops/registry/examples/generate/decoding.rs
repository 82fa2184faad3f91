//! How tokens are picked: the options of the command line, and the checkpoint's own settings.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use opwright::{Sample, View, sample};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::config::Settings;

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// Divides the logits before a token is drawn. At 0 the most likely one is taken
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f64,
    /// Draws from only this many of the most likely tokens; 0 is all
    #[arg(long, default_value_t = 0, requires = "temperature")]
    top_k: usize,
    /// Draws from the fewest of the most likely tokens that have this probability together
    #[arg(long, default_value_t = 1.0, requires = "temperature")]
    top_p: f64,
    /// Leaves out tokens with less than this share of the greatest probability
    #[arg(long, default_value_t = 0.0, requires = "temperature")]
    min_p: f64,
    /// The same seed gives the same text
    #[arg(long, default_value_t = 0, requires = "temperature")]
    seed: u64,
}

impl Sampling {
    /// The call that picks a token. It can be recorded or run.
    pub fn call<'a>(&self, logits: View<'a>, random: View<'a>) -> Sample<View<'a>> {
        let call = sample(logits).random(random).temperature(self.temperature);
        call.top_k(self.top_k).top_p(self.top_p).min_p(self.min_p)
    }

    /// A uniform number from 0 and below 1 for each position, by the generator SplitMix64.
    pub fn random(&self, position: usize) -> f32 {
        let mut bits = self.seed.wrapping_add((position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 40) as f32 / (1 << 24) as f32
    }
}

/// What transformers' `generate` takes from the checkpoint, but for its options of sampling.
pub struct Generation {
    pub stop_ids: Vec<u32>,
    /// Whether transformers would draw tokens at random, unless told not to.
    pub asks_for_sampling: bool,
    pub repetition_penalty: f32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's id, or a list of them")]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

impl Generation {
    /// `config.json` counts only where there is no `generation_config.json`.
    pub fn read(folder: &Path) -> Result<Self> {
        let own = folder.join("generation_config.json");
        let path = if own.symlink_metadata().is_ok() { own } else { folder.join("config.json") };
        Self::new(&Settings::read(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn new(settings: &Settings) -> Result<Self> {
        for (name, neutral) in [
            ("num_beams", json!(1)),
            ("min_length", json!(0)),
            ("min_new_tokens", json!(0)),
            ("no_repeat_ngram_size", json!(0)),
            ("encoder_no_repeat_ngram_size", json!(0)),
            ("encoder_repetition_penalty", json!(1)),
            ("guidance_scale", json!(1)),
            ("penalty_alpha", json!(0)),
            ("token_healing", json!(false)),
            ("bad_words_ids", json!([])),
            ("force_words_ids", json!([])),
            ("suppress_tokens", json!([])),
            ("begin_suppress_tokens", json!([])),
            ("sequence_bias", json!([])),
            ("stop_strings", json!([])),
            ("forced_bos_token_id", Value::Null),
            ("forced_eos_token_id", Value::Null),
            ("exponential_decay_length_penalty", Value::Null),
            ("watermarking_config", Value::Null),
            ("dola_layers", Value::Null),
            ("max_time", Value::Null),
        ] {
            settings.refuse_unless(name, neutral)?;
        }
        let repetition_penalty = settings.get("repetition_penalty")?.unwrap_or(1.0);
        ensure!(
            repetition_penalty > 0.0,
            "repetition_penalty: expected more than 0, got {repetition_penalty}"
        );
        Ok(Self {
            stop_ids: match settings.get("eos_token_id")? {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Several(ids)) => ids,
                None => Vec::new(),
            },
            asks_for_sampling: settings.get("do_sample")?.unwrap_or(false),
            repetition_penalty,
        })
    }

    /// Makes each token of `text` less likely, once however often it is there.
    pub fn penalise(&self, logits: &mut [f32], text: &[u32]) {
        for &token in HashSet::<_>::from_iter(text) {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 {
                *logit * self.repetition_penalty
            } else {
                *logit / self.repetition_penalty
            };
        }
    }
}
