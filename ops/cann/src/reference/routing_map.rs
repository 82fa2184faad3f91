use opwright_core::DType::{Bool, F32, I8, I32};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw, Tensor};

use super::{Case, Results, Samples, case};
use crate::host::moe::map_permute::{MapPermuteGradValues, MapPermuteValues};
use crate::host::moe::map_unpermute::{MapUnpermuteGradValues, MapUnpermuteValues};

/// One element of an index.
#[derive(Clone, Copy)]
struct Entry {
    row: usize,
    token: usize,
    /// Unknown if the call has neither weights nor a use for it.
    expert: Option<usize>,
}

impl Entry {
    fn weight(self, probs: Option<&Array>) -> f64 {
        probs.zip(self.expert).map_or(1.0, |(probs, expert)| probs.row(self.token)[expert])
    }

    /// Its place among `[R, E]`.
    fn cell(self, experts: usize) -> usize {
        self.token * experts + self.expert.expect("a call that has weights knows their experts")
    }
}

fn marked(marks: &[f64]) -> impl Iterator<Item = usize> {
    (0..marks.len()).filter(|&expert| marks[expert] != 0.0)
}

/// For an index without padding, which lists the rows of each token.
fn unpadded(index: &Array, tokens: usize, map: Option<&Array>) -> Vec<Entry> {
    let entry = |(slot, &row): (usize, &f64)| {
        let k = index.data.len() / tokens;
        Entry {
            row: row as usize,
            token: slot / k,
            expert: map.and_then(|map| marked(map.row(slot / k)).nth(slot % k)),
        }
    };
    index.data.iter().enumerate().map(entry).collect()
}

/// For these rows and their tokens, where the experts have equally many.
fn padded(rows: impl Iterator<Item = usize>, tokens: &Array, experts: Option<usize>) -> Vec<Entry> {
    let expert_of = |row: usize| experts.map(|experts| row * experts / tokens.data.len());
    rows.zip(&tokens.data)
        .map(|(row, &token)| Entry { row, token: token as usize, expert: expert_of(row) })
        .collect()
}

/// For each of `count` rows, the sum of the terms that name it. A term is that row, a weight, and a row of `from`.
fn sums(count: usize, from: &Array, terms: &[(usize, f64, usize)]) -> Vec<Expected> {
    let sum = |at: usize| {
        let own = terms.iter().filter(|(to, ..)| *to == at / from.width());
        Expected::sum(own.map(|&(_, weight, row)| weight * from.row(row)[at % from.width()]))
    };
    (0..count * from.width()).map(sum).collect()
}

/// The token and the expert of each row.
fn expand(map: &[Vec<bool>], experts: usize, capacity: Option<usize>) -> Vec<(usize, usize)> {
    let mut rows = Vec::new();
    for expert in 0..if map.is_empty() { 0 } else { experts } {
        let mut tokens: Vec<_> = (0..map.len()).collect();
        tokens.sort_by_key(|&token| !map[token][expert]);
        let count = capacity.unwrap_or(map.iter().filter(|marks| marks[expert]).count());
        rows.extend(tokens[..count].iter().map(|&token| (token, expert)));
    }
    rows
}

/// The rows in the order of their tokens.
fn by_token(rows: &[(usize, usize)]) -> Vec<usize> {
    let mut order: Vec<_> = (0..rows.len()).collect();
    order.sort_by_key(|&row| rows[row].0);
    order
}

pub(crate) fn permute(
    &MapPermuteValues { x, map, probs, pads, index, .. }: &MapPermuteValues,
    results: &mut Results,
) {
    let marks: Vec<Vec<_>> = map.rows().map(|row| row.iter().map(|&mark| mark != 0.0).collect()).collect();
    let rows = expand(&marks, map.width(), pads.then(|| index.data.len() / map.width().max(1)));
    for (row, &(token, expert)) in rows.iter().enumerate() {
        results.put("rows", row * x.width(), x.row(token).to_vec());
        if let Some(probs) = probs {
            results.put("row_probs", row, [probs.row(token)[expert]]);
        }
    }
    let index = if pads { rows.iter().map(|&(token, _)| token).collect() } else { by_token(&rows) };
    results.put("index", 0, index.into_iter().map(|number| number as f64));
}

pub(crate) fn permute_grad(args: &MapPermuteGradValues, results: &mut Results) {
    let &MapPermuteGradValues { grad, grad_row_probs, index, map, experts, tokens, pads, .. } = args;
    let entries = if pads { padded(0.., index, Some(experts)) } else { unpadded(index, tokens, Some(map)) };
    let terms: Vec<_> = entries.iter().map(|entry| (entry.token, 1.0, entry.row)).collect();
    results.put("grad_x", 0, sums(tokens, grad, &terms));
    if args.grad_probs.is_some() && (grad_row_probs.is_some() || entries.is_empty()) {
        results.put("grad_probs", 0, vec![0.0; map.data.len()]);
    }
    let Some(by_row) = grad_row_probs else { return };
    for entry in entries {
        results.put("grad_probs", entry.cell(experts), [by_row.data[entry.row]]);
    }
}

pub(crate) fn unpermute(
    &MapUnpermuteValues { rows, index, map, probs, pads, out, .. }: &MapUnpermuteValues,
    results: &mut Results,
) {
    let tokens = out.shape[0];
    let mut entries = if pads {
        padded(0.., index, probs.map(Array::width))
    } else {
        unpadded(index, tokens, probs.and(map))
    };
    let terms: Vec<_> = entries.iter().map(|entry| (entry.token, entry.weight(probs), entry.row)).collect();
    results.put("out", 0, sums(tokens, rows, &terms));
    if probs.is_some() && !entries.is_empty() {
        results.put("entry_probs", 0, entries.iter().map(|entry| entry.weight(probs)));
    }
    entries.sort_by_key(|entry| entry.token);
    results.put("listed_rows", 0, entries.iter().map(|entry| entry.row as f64));
    results.put("listed_tokens", 0, entries.iter().map(|entry| entry.token as f64));
}

pub(crate) fn unpermute_grad(args: &MapUnpermuteGradValues, results: &mut Results) {
    let &MapUnpermuteGradValues { grad, listed_rows, listed_tokens, map, rows, probs, pads, .. } = args;
    let entries = match pads {
        true => {
            padded(listed_rows.data.iter().map(|&row| row as usize), listed_tokens, probs.map(Array::width))
        }
        false => unpadded(listed_rows, grad.shape[0], probs.and(map)),
    };
    let terms: Vec<_> = entries.iter().map(|entry| (entry.row, entry.weight(probs), entry.token)).collect();
    results.put("grad_rows", 0, sums(entries.len(), grad, &terms));
    let Some((probs, rows)) = probs.zip(rows) else { return };
    results.put("grad_probs", 0, vec![0.0; probs.data.len()]);
    for entry in entries {
        let products = grad.row(entry.token).iter().zip(rows.row(entry.row)).map(|(grad, row)| grad * row);
        results.put("grad_probs", entry.cell(probs.width()), [Expected::sum(products)]);
    }
}

const EXPERTS: usize = 5;
const HIDDEN: usize = 67;

/// A map with two marks for each token, and where it sends them.
struct Routing {
    tokens: usize,
    pads: bool,
    /// The type of the probabilities, if there are any.
    probs: Option<DType>,
    marks: Vec<Vec<bool>>,
    /// The token and the expert of each row.
    rows: Vec<(usize, usize)>,
}

impl Routing {
    /// A case for each mode, from `case`.
    fn cases(draw: &mut Draw, case: impl Fn(&mut Draw, &Self) -> Case) -> Vec<Case> {
        let own = Some(draw.dtype);
        let modes =
            [(0, None, own), (7, None, None), (7, None, Some(F32)), (7, Some(3), None), (7, Some(3), own)];
        let routed = |(tokens, capacity, probs): (usize, Option<usize>, _)| {
            let choose = |_| draw.permutation(EXPERTS).into_iter().map(|rank| rank < 2).collect();
            let marks: Vec<_> = (0..tokens).map(choose).collect();
            let rows = expand(&marks, EXPERTS, capacity);
            let routing = Self { tokens, pads: capacity.is_some(), probs, marks, rows };
            case!(case(draw, &routing); pads: routing.pads)
        };
        modes.map(routed).into()
    }

    fn map(&self, draw: &mut Draw) -> Tensor {
        let dtype = if self.probs == Some(F32) { I8 } else { Bool };
        draw.tensor(dtype, &[self.tokens, EXPERTS], |_, at| self.marks[at / EXPERTS][at % EXPERTS].into())
    }

    fn probs(&self, draw: &mut Draw, shape: &[usize]) -> Option<Tensor> {
        self.probs.map(|dtype| draw.between(dtype, shape, 0.0, 1.0))
    }

    /// An output for probabilities, which callers may allocate though they have none.
    fn probs_output(&self, draw: &mut Draw, shape: &[usize]) -> Tensor {
        draw.output(self.probs.unwrap_or(F32), shape)
    }

    fn list(&self, draw: &mut Draw, element: impl Fn(usize) -> usize) -> Tensor {
        draw.tensor(I32, &[self.rows.len()], |_, at| element(at) as f64)
    }

    fn index(&self, draw: &mut Draw) -> Tensor {
        let order = by_token(&self.rows);
        self.list(draw, |at| if self.pads { self.rows[at].0 } else { order[at] })
    }
}

pub(crate) fn permute_samples(draw: &mut Draw) -> Vec<Case> {
    Routing::cases(draw, |draw, routing| {
        let count = routing.rows.len();
        case! {
            x: draw.floats(&[routing.tokens, HIDDEN]),
            map: routing.map(draw),
            probs: routing.probs(draw, &[routing.tokens, EXPERTS]),
            row_count: count + usize::from(routing.probs.is_none()),
            rows: draw.result(&[count, HIDDEN]),
            row_probs: routing.probs_output(draw, &[count]),
            index: draw.output(I32, &[count]),
        }
    })
}

pub(crate) fn permute_grad_samples(draw: &mut Draw) -> Vec<Case> {
    Routing::cases(draw, |draw, routing| {
        case! {
            grad: draw.floats(&[routing.rows.len(), HIDDEN]),
            grad_row_probs: routing.probs(draw, &[routing.rows.len()]),
            index: routing.index(draw),
            map: routing.map(draw),
            experts: EXPERTS,
            tokens: routing.tokens,
            grad_x: draw.result(&[routing.tokens, HIDDEN]),
            grad_probs: routing.probs_output(draw, &[routing.tokens, EXPERTS]),
        }
    })
}

pub(crate) fn unpermute_samples(draw: &mut Draw) -> Vec<Case> {
    Routing::cases(draw, |draw, routing| {
        let count = routing.rows.len();
        case! {
            rows: draw.floats(&[count, HIDDEN]),
            index: routing.index(draw),
            map: routing.probs.map(|_| routing.map(draw)),
            probs: routing.probs(draw, &[routing.tokens, EXPERTS]),
            restore_shape: routing.pads.then(|| vec![routing.tokens as i64, HIDDEN as i64]),
            out: draw.result(&[routing.tokens, HIDDEN]),
            listed_rows: draw.output(I32, &[count]),
            listed_tokens: draw.output(I32, &[count]),
            entry_probs: routing.probs_output(draw, &[count]),
        }
    })
}

pub(crate) fn unpermute_grad_samples(draw: &mut Draw) -> Vec<Case> {
    Routing::cases(draw, |draw, routing| {
        let order = by_token(&routing.rows);
        case! {
            grad: draw.floats(&[routing.tokens, HIDDEN]),
            listed_rows: routing.list(draw, |at| order[at]),
            listed_tokens: routing.list(draw, |at| if routing.pads { routing.rows[order[at]].0 } else { order[at] }),
            map: routing.probs.map(|_| routing.map(draw)),
            rows: routing.probs.map(|_| draw.floats(&[order.len(), HIDDEN])),
            probs: routing.probs(draw, &[routing.tokens, EXPERTS]),
            restore_shape: routing.pads.then(|| vec![routing.tokens as i64, HIDDEN as i64]),
            grad_rows: draw.result(&[order.len(), HIDDEN]),
            grad_probs: draw.result(&[routing.tokens, EXPERTS]),
        }
    })
}
