//! `config.json`, as transformers 4 or 5 saves it. What would change the results is followed, or refused by name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use opwright::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::read_json;

/// A JSON object, in which `null` is the same as nothing.
pub struct Settings(Map<String, Value>);

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        read_json(path).map(Self)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.0.get(name).cloned().unwrap_or_default()).context(name.to_owned())
    }

    fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.with_context(|| format!("{name} is missing"))
    }

    /// Refuses a setting unless it is left out or has the value with which it does nothing.
    pub fn refuse_unless(&self, name: &str, neutral: Value) -> Result<()> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        let is_same_number = value.is_number() && value.as_f64() == neutral.as_f64();
        ensure!(
            value.is_null() || *value == neutral || is_same_number,
            "{name}: this example cannot follow {value}"
        );
        Ok(())
    }
}

pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// How many experts a token meets, in a mixture of experts.
    pub top_k: Option<usize>,
    pub activation: Activation,
    pub eps: f64,
    pub rope: Rope,
    pub tied_embeddings: bool,
    // Granite's factors.
    pub attention_scale: Option<f64>,
    pub embedding_scale: Option<f64>,
    pub residual_scale: Option<f64>,
    pub logits_divisor: Option<f64>,
}

/// The options of `rope_tables`.
pub struct Rope {
    pub theta: f64,
    /// By how much the context is stretched.
    pub factor: Option<f64>,
    /// Without it, the scaling is linear.
    pub llama3: Option<Llama3>,
}

pub struct Llama3 {
    pub original_context: usize,
    pub low_freq_factor: f64,
    pub high_freq_factor: f64,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::new(&Settings::read(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    /// The defaults are those of transformers.
    fn new(settings: &Settings) -> Result<Self> {
        let is_granite = match &settings.require::<String>("model_type")?[..] {
            "llama" => false,
            "granitemoe" => true,
            other => bail!("model_type: expected llama or granitemoe, got {other}"),
        };
        let layers = settings.require("num_hidden_layers")?;
        for (name, neutral) in [
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("is_causal", json!(true)),
            ("sliding_window", Value::Null),
            ("attention_chunk_size", Value::Null),
            ("per_layer_config", json!({})),
            ("partial_rotary_factor", json!(1)),
            ("quantization_config", Value::Null),
            ("transformers_weights", json!(super::WEIGHTS)),
        ] {
            settings.refuse_unless(name, neutral)?;
        }
        for kind in settings.get::<Vec<String>>("layer_types")?.unwrap_or_default() {
            ensure!(kind == "full_attention", "layer_types: expected full_attention, got {kind}");
        }

        let heads = settings.require("num_attention_heads")?;
        let hidden_size: usize = settings.require("hidden_size")?;
        let head_size = settings.get("head_dim")?.or(hidden_size.checked_div(heads)).unwrap_or(0);
        ensure!(head_size > 0 && head_size % 2 == 0, "head_dim: expected an even number, got {head_size}");
        let granite_factor = |name| anyhow::Ok(is_granite.then_some(settings.get(name)?.unwrap_or(1.0)));
        let logits_divisor = granite_factor("logits_scaling")?;
        ensure!(logits_divisor.is_none_or(|by| by > 0.0), "logits_scaling: expected more than 0");
        Ok(Self {
            layers,
            heads,
            kv_heads: settings.get("num_key_value_heads")?.unwrap_or(heads),
            head_size,
            top_k: is_granite.then_some(settings.get("num_experts_per_tok")?.unwrap_or(2)),
            activation: match settings.get::<String>("hidden_act")?.as_deref().unwrap_or("silu") {
                "swish" => Activation::Silu,
                "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
                other => other.parse().context("hidden_act")?,
            },
            eps: settings.get("rms_norm_eps")?.unwrap_or(1e-6),
            rope: read_rope(settings)?,
            tied_embeddings: settings.get("tie_word_embeddings")?.unwrap_or(false),
            attention_scale: granite_factor("attention_multiplier")?,
            embedding_scale: granite_factor("embedding_multiplier")?,
            residual_scale: granite_factor("residual_multiplier")?,
            logits_divisor,
        })
    }
}

/// transformers 4 saves `rope_theta` and `rope_scaling`, and 5 saves both in `rope_parameters`.
fn read_rope(settings: &Settings) -> Result<Rope> {
    let scaling = settings.get::<Map<_, _>>("rope_scaling")?;
    let key =
        if scaling.is_some_and(|scaling| !scaling.is_empty()) { "rope_scaling" } else { "rope_parameters" };
    let rope = Settings(settings.get(key)?.unwrap_or_default());
    let read = || {
        if let Some((layer_type, _)) = rope.0.iter().find(|(_, value)| value.is_object()) {
            bail!("{layer_type}: this example has the same parameters for every layer");
        }
        rope.refuse_unless("partial_rotary_factor", json!(1))?;
        let theta: f64 = rope.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(10_000.0);
        match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref().unwrap_or("default") {
            "default" => Ok(Rope { theta, factor: None, llama3: None }),
            "linear" => Ok(Rope { theta, factor: Some(rope.require("factor")?), llama3: None }),
            "llama3" => {
                let original = "original_max_position_embeddings";
                let llama3 = Llama3 {
                    original_context: match settings.get(original)?.or(rope.get(original)?) {
                        Some(context) => context,
                        None => settings.require("max_position_embeddings")?,
                    },
                    low_freq_factor: rope.require("low_freq_factor")?,
                    high_freq_factor: rope.require("high_freq_factor")?,
                };
                Ok(Rope { theta, factor: Some(rope.require("factor")?), llama3: Some(llama3) })
            }
            other => bail!("rope_type: expected default, linear or llama3, got {other}"),
        }
    };
    read().context(key)
}
