//! Workloads: the layers of real models, by their sizes. Each stands for a call as it could be typed.

mod entry;

use std::fs::File;
use std::io::{Read, read_to_string};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use self::entry::Entry;

/// A longer file is something else, such as a checkpoint.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Serialize)]
pub struct Workload {
    pub name: String,
    pub operator: String,
    pub arguments: Vec<String>,
    /// The options of `pack`, as they could be typed.
    pub packing: Vec<String>,
}

pub fn load(path: Option<&Path>) -> Result<Vec<Workload>> {
    let Some(path) = path else { return parse(include_str!("../../../workloads.json")) };
    let read = || {
        let text = read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is longer than {} MiB", MAX_FILE_BYTES >> 20);
        parse(&text)
    };
    read().with_context(|| format!("cannot read workloads from {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Workload>> {
    let entries: Vec<Entry> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(!entries.is_empty(), "the list is empty");
    let workload = |(index, mut entry): (usize, Entry)| {
        let name = entry.text("name").with_context(|| format!("workload {}", index + 1))?;
        let packing = entry.packing().with_context(|| name.clone())?;
        let (operator, arguments) = entry.call().with_context(|| name.clone())?;
        let arguments = arguments.split(' ').map(Into::into).collect();
        Ok(Workload { name, packing, operator: operator.into(), arguments })
    };
    entries.into_iter().enumerate().map(workload).collect()
}

impl Entry {
    fn packing(&mut self) -> Result<Vec<String>> {
        let mut options = Vec::new();
        if self.has("quant") {
            options.push(format!("quant={}", self.text("quant")?));
        }
        if self.has("group_size") {
            options.push(format!("group_size={}", self.size("group_size")?));
        }
        Ok(options)
    }

    /// A kind may also go by the name of its operator.
    fn call(&mut self) -> Result<(&'static str, String)> {
        let typed_kind = self.text("kind")?;
        let t: opwright::DType = self.text("dtype")?.parse()?;
        let call = match &typed_kind.trim().to_lowercase().replace(['-', ' '], "_")[..] {
            "add" => {
                let [m, h] = self.sizes(["rows", "hidden"])?;
                ("add", format!("x={t}[{m},{h}] y={t}[{m},{h}]"))
            }
            "add_rms_norm" => {
                let [m, h] = self.sizes(["rows", "hidden"])?;
                ("add_rms_norm", format!("x={t}[{m},{h}] residual={t}[{m},{h}] weight={t}[{h}]"))
            }
            "linear" => {
                let [m, k, n] = self.sizes(["rows", "inner", "columns"])?;
                ("linear", format!("x={t}[{m},{k}] weight={t}[{n},{k}]"))
            }
            "grouped" | "grouped_linear" => {
                let [m, k, n, e] = self.sizes(["rows", "inner", "columns", "experts"])?;
                let ends = skewed_ends(m, e)?;
                ("grouped_linear", format!("x={t}[{m},{k}] weight={t}[{e},{n},{k}] ends=i64[{e}]:{ends}"))
            }
            "ffn" | "gated_ffn" => {
                let [m, h, i] = self.sizes(["rows", "hidden", "intermediate"])?;
                ("gated_ffn", format!("x={t}[{m},{h}] gate_up={t}[{},{h}] down={t}[{h},{i}]", 2 * i))
            }
            "route" => {
                let [m, e, k] = self.sizes(["rows", "experts", "top_k"])?;
                ("route", format!("logits={t}[{m},{e}] k={k}"))
            }
            "moe" | "fused_moe" => {
                let [m, h, i, e, k] = self.sizes(["rows", "hidden", "intermediate", "experts", "top_k"])?;
                let experts = format!("gate_up={t}[{e},{},{h}] down={t}[{e},{h},{i}]", 2 * i);
                (
                    "fused_moe",
                    format!("x={t}[{m},{h}] {experts} ids=i32[{m},{k}]:0..{e} weights=f32[{m},{k}]"),
                )
            }
            kind @ ("attention" | "attention_backward") => {
                let [b, lq, lk, h, g, d] =
                    self.sizes(["batch", "queries", "keys", "heads", "kv_heads", "head_size"])?;
                let cache = format!("{t}[{b},{g},{lk},{d}]");
                let causal = self.flag("causal")?;
                let q = format!("{t}[{b},{h},{lq},{d}]");
                let forward = format!("q={q} k={cache} v={cache} causal={causal}");
                match kind {
                    "attention" => ("attention", forward),
                    _ => (
                        "attention_backward",
                        format!("{forward} grad={q} result={q} lse=f32[{b},{h},{lq}]:8"),
                    ),
                }
            }
            "paged" | "paged_attention" => {
                let [b, lk, h, g, d, page] =
                    self.sizes(["batch", "keys", "heads", "kv_heads", "head_size", "page_size"])?;
                let pages = lk.div_ceil(page.max(1));
                let cache = format!("{t}[{},{page},{g},{d}]", b * pages);
                let table = format!("i32[{b},{pages}]:shuffled");
                (
                    "paged_attention",
                    format!(
                        "q={t}[{b},{h},{d}] k_cache={cache} v_cache={cache} block_table={table} lengths=i32[{b}]:{lk}"
                    ),
                )
            }
            "rope" => {
                let [m, h, d] = self.sizes(["rows", "heads", "head_size"])?;
                ("rope", format!("x={t}[{m},{h},{d}] cos={t}[{m},1,{d}] sin={t}[{m},1,{d}]"))
            }
            "causal_conv" => {
                let [b, l, c, w] = self.sizes(["batch", "tokens", "channels", "taps"])?;
                let (m, slots) = sequences(b, l)?;
                let states = format!("states={t}[{b},{c},{w}] {slots}");
                ("causal_conv", format!("x={t}[{m},{c}] weight={t}[{c},{w}] {states} activation=silu"))
            }
            "gated_delta_rule" => {
                let [b, l, h, g, d] = self.sizes(["batch", "tokens", "heads", "key_heads", "head_size"])?;
                let (m, slots) = sequences(b, l)?;
                let inputs = format!("q={t}[{m},{g},{d}] k={t}[{m},{g},{d}] v={t}[{m},{h},{d}]");
                let gates = format!("g=f32[{m},{h}]:-0.125 beta={t}[{m},{h}]:0.5");
                ("gated_delta_rule", format!("{inputs} {gates} states=f32[{b},{h},{d},{d}] {slots}"))
            }
            "mamba2_scan" => {
                let [b, l, h, g, p, n] =
                    self.sizes(["batch", "tokens", "heads", "groups", "head_size", "state_size"])?;
                let (m, slots) = sequences(b, l)?;
                let inputs =
                    format!("x={t}[{m},{h},{p}] dt={t}[{m},{h}] b={t}[{m},{g},{n}] c={t}[{m},{g},{n}]");
                let parameters = format!("a_log=f32[{h}] d=f32[{h}] dt_bias=f32[{h}]");
                ("mamba2_scan", format!("{inputs} {parameters} states=f32[{b},{h},{p},{n}] {slots}"))
            }
            _ => bail!(
                "kind: expected add, add_rms_norm, linear, grouped, ffn, route, moe, attention, attention_backward, paged, rope, causal_conv, gated_delta_rule or mamba2_scan, got {typed_kind:?}"
            ),
        };
        if let Some(unused) = self.unused() {
            bail!("a workload of kind {typed_kind} has no field {unused:?}");
        }
        Ok(call)
    }
}

/// The tokens of equally long sequences, and the arguments that give each sequence a slot.
fn sequences(batch: u64, tokens: u64) -> Result<(u64, String)> {
    ensure!((1..=1 << 16).contains(&batch), "batch: expected 1 to 65536, got {batch}");
    let ends: Vec<_> = (1..=batch).map(|count| count.saturating_mul(tokens).to_string()).collect();
    let arguments = format!("slots=i32[{batch}]:shuffled ends=i64[{batch}]:{}", ends.join(","));
    Ok((batch.saturating_mul(tokens), arguments))
}

/// Shares rows by Zipf's law, as an unbalanced router does: group g gets 1/(g + 1) of what group 0 gets.
fn skewed_ends(rows: u64, groups: u64) -> Result<String> {
    ensure!((1..=1 << 16).contains(&groups), "experts: expected 1 to 65536, got {groups}");
    let shares = (1..=groups).map(|rank| 1.0 / rank as f64);
    let total: f64 = shares.clone().sum();
    let ends = shares.scan(0.0, |sum, share| {
        *sum += share;
        Some((*sum / total * rows as f64).round().to_string())
    });
    Ok(ends.collect::<Vec<_>>().join(","))
}
