//! Chooses each row's token, and reports the rows that have none.

use opwright_core::{
    Arena, Context, Element, Error, ErrorKind, Result, Token, View, ViewMut, ensure, with_float,
};

use super::candidates::{Candidates, invert_cdf, kth_greatest};
use super::logits::{Logits, Softmax};
use crate::Sample;
use crate::tiling::sample::{Method, SampleTiling};

/// In place of the id of a row that is not valid.
const NO_TOKEN: i32 = -1;

pub(crate) fn run(
    args: &Sample<View>,
    outputs: &mut [ViewMut],
    tiling: &SampleTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let rows = args.logits.rows();
    let random_number = |row: usize| {
        args.random.map_or(0.0, |random| random.get::<f32>(row / random.width(), row % random.width()))
    };
    for row in 0..rows {
        let number = random_number(row);
        let got = || format!("{number} for row {row}");
        ensure!((0.0..1.0).contains(&number), Value, "random", "numbers from 0 and below 1", got());
    }

    let chosen = workspace.take(tiling.chosen);
    let slots = &mut workspace.take_slots(tiling.slots);
    let column = &mut ViewMut::new(chosen, &[rows, 1])?;
    context.for_rows_with(tiling.split, [column], slots, |rows, [ids], mut slot| {
        let maxima = slot.take(tiling.maxima);
        let masses = slot.take(tiling.masses);
        let candidates = Candidates::new(&tiling.candidates, &mut slot);
        let mut sampler = Sampler { args, top_k: tiling.top_k, token: context.token(), masses, candidates };
        for row in rows {
            let id =
                Logits::scan(context.token(), &args.logits, row, maxima).map(|logits| match tiling.method {
                    Method::Greedy => logits.first_greatest(),
                    Method::Blocks => sampler.draw_by_blocks(&logits, random_number(row).into()),
                    Method::Selection => sampler.draw_by_selection(&logits, random_number(row).into()),
                });
            ids.row::<i32>(row).set(0, id.map_or(NO_TOKEN, |id| id as i32));
        }
    });

    if let Some(row) = chosen.iter().position(|&id| id == NO_TOKEN) {
        return Err(invalid_row(&args.logits, row));
    }
    let ids = View::new(chosen, outputs[0].shape())?;
    outputs[0].copy_from(ids)
}

fn invalid_row(logits: &View, row: usize) -> Error {
    let culprit = with_float!(logits.dtype(), T => {
        let values = logits.row::<T>(row).iter().map(Element::to_f64);
        values.enumerate().find(|(_, logit)| logit.is_nan() || *logit == f64::INFINITY)
    });
    let got = match culprit {
        Some((id, logit)) => format!("{logit} for token {id} of row {row}"),
        None => format!("nothing but -inf in row {row}"),
    };
    Error::new(ErrorKind::Value, "logits", "rows with a finite logit, and without NaN or +inf", got)
}

/// One worker's scratch memory, for the rows that are drawn at random.
struct Sampler<'a> {
    args: &'a Sample<View<'a>>,
    top_k: Option<usize>,
    token: Token,
    /// The sum of each block's weights.
    masses: &'a mut [f32],
    candidates: Candidates<'a>,
}

impl Sampler<'_> {
    fn draw_by_blocks(&mut self, logits: &Logits, random: f64) -> usize {
        let softmax = Softmax::new(logits.greatest, self.args.temperature);
        let min_p = self.args.min_p as f32;
        let total = logits.weigh_blocks(softmax, min_p, self.masses);
        let (block, rest) = invert_cdf(self.masses, random * total);
        logits.list(block..block + 1, f32::MIN, &mut self.candidates);
        self.candidates.weigh(self.token, softmax);
        self.candidates.drop_below(min_p);
        self.candidates.draw(rest)
    }

    fn draw_by_selection(&mut self, logits: &Logits, random: f64) -> usize {
        let &Sample { temperature, top_p, min_p, .. } = self.args;
        let softmax = Softmax::new(logits.greatest, temperature);
        let blocks = 0..logits.maxima.len();
        let candidates = &mut self.candidates;
        let total = if let Some(k) = self.top_k {
            // k blocks each have a logit as great as this, so no lesser one is among the k greatest.
            logits.list(blocks, kth_greatest(logits.maxima, k, self.masses), candidates);
            candidates.keep_top_k(k);
            candidates.weigh(self.token, softmax);
            candidates.mass()
        } else {
            let total = logits.weigh_blocks(softmax, 0.0, self.masses);
            // Even if every token were this light, together they would fit in the share that `top_p` drops.
            let negligible = (1.0 - top_p) * total / logits.len() as f64;
            logits.list(blocks, softmax.floor(negligible.max(min_p)), candidates);
            candidates.weigh(self.token, softmax);
            total
        };
        if top_p < 1.0 {
            candidates.keep_mass(top_p * total);
        }
        candidates.drop_below(min_p as f32);
        candidates.draw(random * candidates.mass())
    }
}
