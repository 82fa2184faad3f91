//! An online softmax over the vocabulary (Milakov and Gimelshein, 2018).
//!
//! The gradient of a token's loss is `probabilities @ weight - weight[target]`. That is attention with the weight for
//! keys and values, so it is summed as the blocks go by. The target stays out of both sums until the end, or a token
//! that is predicted well would lose its small loss and gradient to cancellation.

use std::ops::Range;

use opwright_core::{Arena, Context, Result, Split, View, ViewMut, ensure};
use opwright_gemm::{Initial, UnpackedOperands, Weight};
use opwright_simd::{LANES, Simd, SpanMut, Vector, dispatch, math};

use crate::LinearCrossEntropy;
use crate::tiling::unpacked::{CrossEntropyTiling, STATE_WORDS, WORDS_AT_ONCE};

/// The greatest logit so far. The sums are relative to its exponential.
const GREATEST: usize = 0;
/// The sum of the exponentials of all but the target.
const OTHERS: usize = 1;
const TARGET_LOGIT: usize = 2;
/// The derivative of the soft cap there.
const TARGET_SLOPE: usize = 3;

pub(crate) fn run(
    args: &LinearCrossEntropy<View>,
    outputs: &mut [ViewMut],
    tiling: &CrossEntropyTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let weight = Weight::new("weight", args.weight)?;
    let words = weight.shape().columns;
    let targets = args.targets.indices(0);
    for (token, target) in targets.iter().enumerate() {
        let expected = || format!("words below {words}, or negative ones");
        ensure!(target < words as i64, Index, "targets", expected(), format!("{target} at [{token}]"));
    }

    let [loss, grad_x @ ..] = outputs else { unreachable!("there is one output or two") };
    for first in (0..args.x.rows()).step_by(tiling.split.items.max(1)) {
        let tokens = first..args.x.rows().min(first + tiling.split.items);
        let mut workspace = workspace.reborrow();
        let states = &mut workspace.take(tiling.states)[..tokens.len() * STATE_WORDS];
        states.as_chunks_mut().0.fill([f32::MIN, 0.0, 0.0, 0.0]);
        let mut block = Block {
            args,
            weight,
            tiling,
            context,
            split: Split { items: tokens.len(), tasks: tiling.split.tasks.min(tokens.len()), ..tiling.split },
            states: ViewMut::new(states, &[tokens.len(), STATE_WORDS])?,
            logits: workspace.take(tiling.logits),
            grad_x: match grad_x.first_mut() {
                Some(grad_x) => grad_x.reborrow().slice(0, tokens.clone())?,
                None => ViewMut::new::<f32>(&mut [], &[tokens.len(), 0])?,
            },
            tokens,
        };
        for first in (0..words).step_by(WORDS_AT_ONCE) {
            block.add_words(first..words.min(first + WORDS_AT_ONCE), &mut workspace)?;
        }
        block.finish(loss.row(0))?;
    }
    Ok(())
}

/// Tokens whose logits are computed together.
struct Block<'a> {
    args: &'a LinearCrossEntropy<View<'a>>,
    weight: Weight<'a>,
    tiling: &'a CrossEntropyTiling,
    context: &'a Context<'a>,
    tokens: Range<usize>,
    split: Split,
    states: ViewMut<'a>,
    logits: &'a mut [f32],
    /// It has no columns unless it is wanted.
    grad_x: ViewMut<'a>,
}

impl Block<'_> {
    fn add_words(&mut self, words: Range<usize>, workspace: &mut Arena) -> Result<()> {
        let Self { args, tiling, context, .. } = *self;
        let count = self.tokens.len();
        let mut logits = ViewMut::new(&mut self.logits[..count * words.len()], &[count, words.len()])?;
        let bias = args.bias.map(|bias| bias.slice(0, words.clone())).transpose()?;
        let operands = UnpackedOperands {
            x: args.x.slice(0, self.tokens.clone())?,
            weight: self.weight.channels(words.clone()),
            ends: None,
            initial: bias.map_or(Initial::Zero, Initial::Rows),
        };
        tiling.of_logits.run(context, &operands, &mut logits, &mut workspace.reborrow())?;

        let written = [&mut logits.reborrow(), &mut self.states.reborrow(), &mut self.grad_x.reborrow()];
        context.for_rows(self.split, written, |rows, [logits, states, grad_x]| {
            dispatch!(context.token(), |simd| for row in rows {
                let target = usize::try_from(args.targets.indices(0).get(self.tokens.start + row)).ok();
                let target =
                    target.filter(|target| words.contains(target)).map(|target| target - words.start);
                let factor = exponentiate(simd, args, logits.row(row), target, states.row(row));
                if words.start > 0 && factor != 1.0 {
                    let sums = grad_x.row::<f32>(row);
                    for at in (0..sums.len()).step_by(LANES) {
                        sums.store(simd, at, sums.load(simd, at) * simd.splat(factor));
                    }
                }
            });
        });

        let Some(product) = &tiling.of_gradient else { return Ok(()) };
        let initial = if words.start == 0 { Initial::Zero } else { Initial::Output };
        let operands = UnpackedOperands { x: logits.view(), initial, ..operands };
        product.run(context, &operands, &mut self.grad_x, &mut workspace.reborrow())
    }

    fn finish(&mut self, loss: SpanMut<f32>) -> Result<()> {
        let Self { args, context, .. } = *self;
        let target = |row: usize| args.targets.indices(0).get(self.tokens.start + row);
        let shape = [self.tokens.len(), self.grad_x.width()];
        let mut picked = ViewMut::new(&mut self.logits[..shape[0] * shape[1]], &shape)?;
        if !picked.is_empty() {
            self.weight.gather_rows(context, self.split, &|row| target(row).max(0) as usize, &mut picked)?;
        }

        for row in 0..self.tokens.len() {
            let sums = self.grad_x.row::<f32>(row);
            if target(row) < 0 {
                loss.set(self.tokens.start + row, 0.0);
                sums.clear();
                continue;
            }
            let state = self.states.row::<f32>(row);
            let others = state.get(OTHERS);
            let lead = state.get(TARGET_LOGIT) - state.get(GREATEST);
            let total = others + lead.exp();
            loss.set(self.tokens.start + row, if lead == 0.0 { others.ln_1p() } else { total.ln() - lead });
            let picked = picked.row::<f32>(row);
            dispatch!(context.token(), |simd| for at in (0..sums.len()).step_by(LANES) {
                let pull = simd.splat(-others * state.get(TARGET_SLOPE));
                let sum = picked.load(simd, at).mul_add(pull, sums.load(simd, at));
                sums.store(simd, at, sum * simd.splat(args.scale as f32 / total));
            });
        }
        Ok(())
    }
}

/// Takes one token's sums for some words into its `state`. It replaces each by its exponential times the soft cap's
/// derivative, or by zero for the `target`. Returns the factor of what was summed before.
#[inline(always)]
fn exponentiate<S: Simd>(
    simd: S,
    args: &LinearCrossEntropy<View>,
    row: SpanMut<f32>,
    target: Option<usize>,
    state: SpanMut<f32>,
) -> f32 {
    let nothing = simd.splat(f32::NEG_INFINITY);
    let cap = args.softcap.map(|cap| cap as f32);
    let mut greatest = simd.splat(state.get(GREATEST));
    for at in (0..row.len()).step_by(LANES) {
        let mut logits = row.load(simd, at) * simd.splat(args.scale as f32);
        if let Some(cap) = cap {
            logits = simd.splat(cap) * math::tanh(simd, logits / simd.splat(cap));
        }
        row.store(simd, at, logits);
        let is_inside = simd.lane_numbers().less(simd.splat((row.len() - at) as f32));
        greatest = Vector::select(is_inside, logits, nothing).max(greatest);
    }
    let greatest = greatest.reduce_max();
    if let Some(target) = target {
        state.set(TARGET_LOGIT, row.get(target));
        state.set(TARGET_SLOPE, cap.map_or(1.0, |cap| 1.0 - (row.get(target) / cap).powi(2)));
    }

    let mut others = simd.zero();
    for at in (0..row.len()).step_by(LANES) {
        let words = simd.lane_numbers() + simd.splat(at as f32);
        let logits = row.load(simd, at);
        let mut powers = math::exp(simd, logits - simd.splat(greatest));
        powers = Vector::select(words.less(simd.splat(row.len() as f32)), powers, simd.zero());
        powers = Vector::select(
            words.equal(simd.splat(target.map_or(-1.0, |word| word as f32))),
            simd.zero(),
            powers,
        );
        others = others + powers;
        if let Some(cap) = cap {
            let share = logits / simd.splat(cap);
            powers = powers * (simd.splat(1.0) - share * share);
        }
        row.store(simd, at, powers);
    }
    let factor = (state.get(GREATEST) - greatest).exp();
    state.set(GREATEST, greatest);
    state.set(OTHERS, state.get(OTHERS) * factor + others.reduce_sum());
    factor
}
