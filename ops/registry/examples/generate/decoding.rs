//! Picks tokens as transformers' `generate(do_sample=False)` does, under the checkpoint's own settings.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::config::Settings;

pub struct Greedy {
    pub stop_ids: Vec<u32>,
    /// Whether transformers would draw tokens at random, unless told not to.
    pub asks_for_sampling: bool,
    repetition_penalty: f64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's id, or a list of them")]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

impl Greedy {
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

    /// The token to follow `text`, which includes the prompt.
    pub fn pick(&self, mut logits: Vec<f64>, text: &[u32]) -> Result<u32> {
        let is_finite = logits.iter().all(|logit| logit.is_finite());
        ensure!(
            is_finite,
            "the logits are not finite: a weight is not, or --dtype is too narrow for this model"
        );
        if self.repetition_penalty != 1.0 {
            for &token in HashSet::<_>::from_iter(text) {
                let logit = &mut logits[token as usize];
                *logit *=
                    if *logit < 0.0 { self.repetition_penalty } else { self.repetition_penalty.recip() };
            }
        }
        let better = |best: usize, token: usize| if logits[token] > logits[best] { token } else { best };
        Ok((0..logits.len()).fold(0, better) as u32)
    }
}
