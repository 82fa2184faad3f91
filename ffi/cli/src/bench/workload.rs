//! Workloads: the layers of real models, by their sizes. Each stands for a call as it could be typed.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::call::names;

#[derive(Serialize)]
pub struct Workload {
    pub name: String,
    pub operator: String,
    pub arguments: Vec<String>,
    /// The options of `pack`, as they could be typed.
    pub packing: Vec<String>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    kind: String,
    dtype: String,
    #[serde(flatten)]
    sizes: Map<String, Value>,
}

pub fn load(path: Option<&Path>) -> Result<Vec<Workload>> {
    let Some(path) = path else { return parse(include_str!("../../workloads.json")) };
    let parsed = std::fs::read_to_string(path).map_err(Into::into).and_then(|text| parse(&text));
    parsed.with_context(|| format!("cannot read workloads from {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Workload>> {
    let entries: Vec<Entry> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let workload = |mut entry: Entry| {
        let option = |name| {
            entry
                .remove(name)
                .map(|value| format!("{name}={}", value.as_str().map_or(value.to_string(), Into::into)))
        };
        let packing = ["quant", "group_size"].into_iter().filter_map(option).collect();
        let (operator, arguments) = entry.call().with_context(|| entry.name.clone())?;
        Ok(Workload {
            name: entry.name,
            packing,
            operator: operator.into(),
            arguments: arguments.split(' ').map(Into::into).collect(),
        })
    };
    entries.into_iter().map(workload).collect()
}

impl Entry {
    fn call(&mut self) -> Result<(&'static str, String)> {
        let t: opwright::DType = self.dtype.parse()?;
        let call = match &self.kind.trim().to_lowercase().replace('-', "_")[..] {
            "add" => {
                let [m, h] = self.take(["rows", "hidden"])?;
                ("add", format!("x={t}[{m},{h}] y={t}[{m},{h}]"))
            }
            "add_rms_norm" => {
                let [m, h] = self.take(["rows", "hidden"])?;
                ("add_rms_norm", format!("x={t}[{m},{h}] residual={t}[{m},{h}] weight={t}[{h}]"))
            }
            "linear" => {
                let [m, k, n] = self.take(["rows", "inner", "columns"])?;
                ("linear", format!("x={t}[{m},{k}] weight={t}[{n},{k}]"))
            }
            "grouped" => {
                let [m, k, n, e] = self.take(["rows", "inner", "columns", "experts"])?;
                let ends = skewed_ends(m, e)?;
                ("grouped_linear", format!("x={t}[{m},{k}] weight={t}[{e},{n},{k}] ends=i64[{e}]:{ends}"))
            }
            "ffn" => {
                let [m, h, i] = self.take(["rows", "hidden", "intermediate"])?;
                ("gated_ffn", format!("x={t}[{m},{h}] gate_up={t}[{},{h}] down={t}[{h},{i}]", 2 * i))
            }
            "route" => {
                let [m, e, k] = self.take(["rows", "experts", "top_k"])?;
                ("route", format!("logits={t}[{m},{e}] k={k}"))
            }
            "moe" => {
                let [m, h, i, e, k] = self.take(["rows", "hidden", "intermediate", "experts", "top_k"])?;
                let experts = format!("gate_up={t}[{e},{},{h}] down={t}[{e},{h},{i}]", 2 * i);
                (
                    "fused_moe",
                    format!("x={t}[{m},{h}] {experts} ids=i32[{m},{k}]:0..{e} weights=f32[{m},{k}]"),
                )
            }
            kind @ ("attention" | "attention_backward") => {
                let [b, lq, lk, h, g, d] =
                    self.take(["batch", "queries", "keys", "heads", "kv_heads", "head_size"])?;
                let (cache, causal) =
                    (format!("{t}[{b},{g},{lk},{d}]"), self.remove("causal").unwrap_or(false.into()));
                let causal = causal
                    .as_bool()
                    .with_context(|| format!("causal: expected true or false, got {causal}"))?;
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
            "paged" => {
                let [b, lk, h, g, d, page] =
                    self.take(["batch", "keys", "heads", "kv_heads", "head_size", "page_size"])?;
                let pages = lk.div_ceil(page.max(1));
                ensure!(b * pages < 1 << 24, "expected fewer than 2^24 pages, got {}", b * pages);
                let order = opwright::Draw::new(t, 1).permutation((b * pages) as usize);
                let order = order.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
                let (cache, table) =
                    (format!("{t}[{},{page},{g},{d}]", b * pages), format!("i32[{b},{pages}]:{order}"));
                (
                    "paged_attention",
                    format!(
                        "q={t}[{b},{h},{d}] k_cache={cache} v_cache={cache} block_table={table} lengths=i32[{b}]:{lk}"
                    ),
                )
            }
            "rope" => {
                let [m, h, d] = self.take(["rows", "heads", "head_size"])?;
                ("rope", format!("x={t}[{m},{h},{d}] cos={t}[{m},1,{d}] sin={t}[{m},1,{d}]"))
            }
            _ => bail!(
                "kind: expected add, add_rms_norm, linear, grouped, ffn, route, moe, attention, attention_backward, paged or rope, got {:?}",
                self.kind
            ),
        };
        if let Some(unused) = self.sizes.keys().next() {
            bail!("a workload of kind {} has no field {unused:?}", self.kind);
        }
        Ok(call)
    }

    fn remove(&mut self, field: &str) -> Option<Value> {
        let key = self.sizes.keys().find(|key| names(key, field))?.clone();
        self.sizes.remove(&key)
    }

    fn take<const N: usize>(&mut self, fields: [&str; N]) -> Result<[u64; N]> {
        let mut sizes = [0; N];
        for (size, field) in sizes.iter_mut().zip(fields) {
            let value = self.remove(field).with_context(|| format!("the field {field:?} is missing"))?;
            let whole = value.as_u64().filter(|&size| size < 1 << 32);
            *size =
                whole.with_context(|| format!("{field}: expected a whole number below 2^32, got {value}"))?;
        }
        Ok(sizes)
    }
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
