//! The least arithmetic and memory traffic that a call needs.
//!
//! Every tensor counts once, and every weight is one product with the rows of `x`. Only experts, tables,
//! states and attention differ from that, and they are known by the names of their parameters.

use std::collections::HashSet;

use opwright::{Definition, Layout, Value, View};

use crate::call::is_weight;

/// A call's arguments, by name.
pub struct Named<'a, T>(pub &'static Definition, pub &'a [Value<T>]);

impl<'a, T> Named<'a, T> {
    pub fn value(&self, name: &str) -> Option<&'a Value<T>> {
        self.0.params.iter().position(|param| param.name == name).map(|index| &self.1[index])
    }

    pub fn tensor(&self, name: &str) -> Option<&'a T> {
        self.value(name)?.tensors().first()
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        if let Value::Int(int) = self.value(name)? { Some(*int) } else { None }
    }

    pub fn flag(&self, name: &str) -> bool {
        matches!(self.value(name), Some(Value::Bool(true)))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Operations in matrix products: two for each multiply-add.
    pub flops: f64,
    pub bytes: f64,
}

/// The cost of a call that has succeeded. `plain` has the shapes of its weights before packing.
pub fn cost(args: &Named<View>, plain: &[Value<Layout>], outputs: &[Layout]) -> Cost {
    let (rows, experts) = rows_and_experts(args);
    let mut cost = Cost {
        flops: attention_flops(args).or_else(|| recurrent_flops(args)).unwrap_or(0.0),
        bytes: outputs.iter().map(|out| out.bytes() as f64).sum(),
    };
    for ((param, value), plain) in args.0.params.iter().zip(args.1).zip(plain) {
        for (tensor, plain) in value.tensors().iter().zip(plain.tensors()) {
            let mut share = 1.0;
            if is_weight(param) && !plain.is_empty() {
                let matrices = experts.map_or(1, |_| plain.shape()[0]) as f64;
                share = experts.unwrap_or(1) as f64 / matrices;
                // A weight that came packed hides its depth, so its products cannot be counted.
                if plain.dtype().is_float() && args.tensor("x").is_some() {
                    cost.flops += 2.0 * rows * plain.len() as f64 / matrices;
                }
            }
            if param.name == "states" {
                // Each sequence reads one, and writes one.
                let sequences = args.tensor("slots").map_or(0, |slots| slots.len());
                share = 2.0 * sequences as f64 / tensor.shape()[0].max(1) as f64;
            }
            cost.bytes += share * tensor.bytes() as f64;
        }
    }
    cost
}

/// How many rows meet a weight and, if there are experts, how many of those get any.
fn rows_and_experts(args: &Named<View>) -> (f64, Option<usize>) {
    if let Some(ids) = args.tensor("ids") {
        let filled: Vec<_> = ids.to_f64().into_iter().filter(|&id| id >= 0.0).map(|id| id as u64).collect();
        (filled.len() as f64, Some(HashSet::<u64>::from_iter(filled).len()))
    } else if let Some(ends) = args.tensor("ends") {
        let mut ends = [vec![0.0], ends.to_f64()].concat();
        ends.dedup();
        (ends[ends.len() - 1], Some(ends.len() - 1))
    } else {
        (args.tensor("x").map_or(0, |x| x.rows()) as f64, None)
    }
}

/// A token's products with its state: the taps of a convolution, or a scan's update and its one or two readings.
fn recurrent_flops(args: &Named<View>) -> Option<f64> {
    let size = |name| args.tensor(name).map(|tensor| tensor.len() as f64);
    let width = |name| args.tensor(name).map(|tensor| tensor.width() as f64);
    match args.0.name {
        "causal_conv" => Some(2.0 * size("x")? * width("weight")?),
        "gated_delta_rule" => Some(6.0 * size("v")? * width("k")?),
        "mamba2_scan" => Some(4.0 * size("x")? * width("b")?),
        _ => None,
    }
}

/// Both products, or the five of a backward pass, over the keys that causality and the window leave visible.
fn attention_flops(args: &Named<View>) -> Option<f64> {
    if let (Some(lengths), None) = (args.tensor("lengths"), args.tensor("q_ends")) {
        let (q, keys) = (args.tensor("q")?, lengths.to_f64().iter().sum::<f64>());
        return Some(2.0 * keys * (q.shape()[1] * (q.width() + args.tensor("v_cache")?.width())) as f64);
    }
    let (&[batch, heads, queries, depth], &[_, _, keys, width]) =
        (args.tensor("q")?.shape(), args.tensor("v")?.shape())
    else {
        return None;
    };
    let features = if args.tensor("grad").is_some() { 3 * depth + 2 * width } else { depth + width };
    // Empty tensors may have more queries than can be counted one by one.
    if [batch, heads, keys, features].contains(&0) {
        return Some(0.0);
    }
    let (queries, keys) = (queries as i64, keys as i64);
    let offset = args.int("causal_offset").unwrap_or(keys - queries);
    let visible = |query: i64| {
        let end = if args.flag("causal") { offset.saturating_add(query + 1) } else { keys };
        end.clamp(0, keys) - args.int("window").map_or(0, |window| end.saturating_sub(window).clamp(0, keys))
    };
    let pairs: f64 = (0..queries).map(|query| visible(query) as f64).sum();
    Some(2.0 * (batch * heads) as f64 * pairs * features as f64)
}
