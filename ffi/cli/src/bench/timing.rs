//! Sets up one call, checks it and times it.

use std::time::Instant;

use anyhow::Result;
use opwright::cuda::Stream;
use opwright::{Context, DType, Definition, Draw, Param, Plan, Tensor, Value, View, Workspace};

use super::Args;
use super::cost::{Cost, Named, cost};
use super::packing::Packing;
use super::probe::{self, Coverage};
use crate::call::{Call, is_weight};
use crate::source::{Fill, Source};

/// Weights and caches take turns until they add up to this, so that none is still cached when its
/// turn comes again: a model's other layers would have pushed it out.
pub const COLD_BYTES: usize = 256 << 20;
/// Weights so small that they need more copies than this are timed warmer than they should be.
const MAX_COPIES: usize = 4096;
/// Random indices take turns too, so that a few tokens do not always meet the same experts.
const INDEX_DRAWS: usize = 31;
pub const MIN_CALLS: usize = 5;

pub struct Timing {
    /// Seconds for each call, in ascending order.
    pub times: Vec<f64>,
    /// The mean over the calls.
    pub cost: Cost,
    /// What it multiplies in.
    pub dtype: DType,
    pub coverage: Coverage,
}

fn is_cold(param: &Param) -> bool {
    is_weight(param) || ["k", "v", "k_cache", "v_cache", "states"].contains(&param.name)
}

/// For each parameter, the values that take turns.
struct Rotation(Vec<Vec<Value<Tensor>>>);

/// The value of each parameter whose turn it is.
pub fn in_turn<T>(rotation: &mut [Vec<T>], turn: usize) -> impl Iterator<Item = &mut T> {
    rotation.iter_mut().map(move |values| {
        let index = turn % values.len();
        &mut values[index]
    })
}

impl Rotation {
    /// The arguments of one call.
    fn turn(&mut self, definition: &Definition, turn: usize) -> Vec<Value<View<'_>>> {
        // SAFETY: the benchmark makes one call at a time.
        unsafe { definition.lend(in_turn(&mut self.0, turn)) }
    }

    /// Adds copies of the weights and caches, and other draws of the random indices.
    fn extend(&mut self, call: &Call, draw: &mut Draw) -> Result<()> {
        let params = call.definition.params;
        let cold = params.iter().zip(&self.0).filter(|(param, _)| is_cold(param));
        let bytes: usize =
            cold.flat_map(|(_, values)| values[0].tensors()).map(|tensor| tensor.bytes()).sum();
        let copies = if bytes == 0 { 1 } else { COLD_BYTES.div_ceil(bytes).min(MAX_COPIES) };
        for (index, values) in self.0.iter_mut().enumerate() {
            if is_cold(&params[index]) {
                for _ in 1..copies {
                    values.push(values[0].try_map(|tensor| tensor.view().to_tensor())?);
                }
            } else if let Value::Tensor(Source::Described(layout, Fill::Between(_))) = &call.args[index] {
                for _ in 1..INDEX_DRAWS.min((1 << 20) / layout.len().max(1)) {
                    values.push(call.load(index, draw)?);
                }
            }
        }
        Ok(())
    }
}

pub fn measure(
    call: &Call,
    packing: Option<&dyn Packing>,
    options: &Args,
    context: &Context,
    gpu: Option<&Stream>,
) -> Result<Timing> {
    let (definition, params, layouts) = (call.definition, call.definition.params, call.layouts());
    let mut draw = Draw::new(DType::F32, 1);
    let mut rotation = Rotation(call.load_all(&mut draw)?.into_iter().map(|value| vec![value]).collect());
    let mut originals = Vec::new();
    for (index, values) in rotation.0.iter_mut().enumerate().filter(|(index, _)| is_weight(&params[*index])) {
        if let Some(packing) = packing {
            let packed = values[0].try_map(|weight| packing.pack(weight, &mut draw, context))?;
            originals.push((index, std::mem::replace(&mut values[0], packed)));
        }
    }

    // The reference starts from the states as they were before the call.
    let states = params.iter().position(|param| param.name == "states");
    if let Some(index) = states {
        originals.push((index, rotation.0[index][0].try_map(|states| states.view().to_tensor())?));
    }

    let mut first = rotation.turn(definition, 0);
    let outputs =
        gpu.map_or_else(|| definition.call(context, &first), |gpu| gpu.call_with_copies(definition, &first))?;
    let shapes: Vec<_> = outputs.iter().map(|output| *output.layout()).collect();
    let first_cost = cost(&Named(definition, &first), &layouts, &shapes);
    if packing.and_then(Packing::quant).is_none() {
        originals.iter().for_each(|(index, original)| first[*index] = original.map(Tensor::view));
    }
    let coverage = probe::check(&Named(definition, &first), &outputs, first_cost, context, gpu)?;
    drop(originals);

    if !options.hot {
        rotation.extend(call, &mut draw)?;
    }
    let mut times = match gpu {
        Some(gpu) => super::gpu::times(gpu, definition, &rotation.0, options.seconds)?,
        None => times(definition, &mut rotation, outputs, options, context)?,
    };

    let (turns, mut mean) = (times.len().min(INDEX_DRAWS), Cost::default());
    for turn in 1..=turns {
        let Cost { flops, bytes } =
            cost(&Named(definition, &rotation.turn(definition, turn)), &layouts, &shapes);
        mean = Cost { flops: mean.flops + flops, bytes: mean.bytes + bytes };
    }
    times.sort_by(f64::total_cmp);
    // Recurrent layers multiply in f32, whatever they are given.
    let first_tensor = layouts.iter().flat_map(Value::tensors).next().filter(|_| states.is_none());
    let dtype = first_tensor.map_or(DType::F32, |layout| layout.dtype());
    Ok(Timing {
        times,
        cost: Cost { flops: mean.flops / turns as f64, bytes: mean.bytes / turns as f64 },
        dtype: if packing.is_some_and(Packing::multiplies_integers) { DType::I8 } else { dtype },
        coverage,
    })
}

/// Seconds for each call on the CPU.
fn times(
    definition: &'static Definition,
    rotation: &mut Rotation,
    mut outputs: Vec<Tensor>,
    options: &Args,
    context: &Context,
) -> Result<Vec<f64>> {
    let plan = Plan::for_views(definition, &rotation.turn(definition, 0), None, &context.hardware())?;
    let (mut outputs, mut workspace) =
        (outputs.iter_mut().map(Tensor::view_mut).collect::<Vec<_>>(), Workspace::new());
    let workspace = workspace.fit(&plan)?;
    let mut run = |turn: usize| -> Result<f64> {
        let args = rotation.turn(definition, turn);
        let start = Instant::now();
        plan.run_values(context, &args, &mut outputs, workspace)?;
        Ok(start.elapsed().as_secs_f64())
    };
    // The threads have gone to sleep meanwhile.
    run(0)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < MIN_CALLS || start.elapsed() < options.seconds {
        times.push(run(times.len() + 1)?);
    }
    Ok(times)
}
