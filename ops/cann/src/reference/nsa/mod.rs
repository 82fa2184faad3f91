//! Native Sparse Attention.

pub(crate) mod compress;
pub(crate) mod compress_attention;
pub(crate) mod selected_attention;

use std::ops::Range;

use opwright_core::DType::I32;
use opwright_core::reference::{Array, Expected};
use opwright_core::{Draw, Tensor};

use super::attention::{Softmax, dot, shape};
use super::{Case, Samples, case};

/// The tokens of each sequence.
fn runs(ends: &[i64]) -> Vec<Range<usize>> {
    let starts = [0].iter().chain(ends);
    starts.zip(ends).map(|(&start, &end)| start as usize..end as usize).collect()
}

/// The slot of each of a sequence's tokens.
fn slots(table: &Array, sequence: usize, length: i64, page_size: usize) -> Vec<usize> {
    (0..length as usize)
        .map(|j| table.row(sequence)[j / page_size] as usize * page_size + j % page_size)
        .collect()
}

/// A tensor in any layout as rows of one head's features.
#[derive(Clone, Copy)]
struct Heads<'a> {
    array: &'a Array,
    count: usize,
    size: usize,
}

impl<'a> Heads<'a> {
    /// `is_merged` says whether its last axis has all the heads.
    fn new(array: &'a Array, count: usize, is_merged: bool) -> Self {
        Self { array, count, size: array.width() / if is_merged { count } else { 1 } }
    }

    fn packed(array: &'a Array) -> Self {
        Self::new(array, array.shape[1], false)
    }

    fn place(&self, token: usize, head: usize) -> Range<usize> {
        let first = (token * self.count + head) * self.size;
        first..first + self.size
    }

    fn at(&self, token: usize, head: usize) -> &'a [f64] {
        &self.array.data[self.place(token, head)]
    }
}

struct Attention<'a> {
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    scale: f64,
}

/// What one head of one query has found.
struct Attended {
    /// Over the keys that it was given. One whose score is -inf is as good as hidden.
    softmax: Softmax,
    is_blind: bool,
    out: Vec<Expected>,
}

impl<'a> Attention<'a> {
    fn packed([q, k, v]: [&'a Array; 3], scale: f64) -> Self {
        Self { q: Heads::packed(q), k: Heads::packed(k), v: Heads::packed(v), scale }
    }

    fn paged([q, k, v]: [&'a Array; 3], layout: &str, [heads, kv_heads]: [usize; 2], scale: f64) -> Self {
        let [k, v] = [k, v].map(|pool| Heads::new(pool, kv_heads, pool.shape.len() == 3));
        Self { q: Heads::new(q, heads, layout == "BSH"), k, v, scale }
    }

    fn kv_head(&self, head: usize) -> usize {
        head * self.k.count / self.q.count
    }

    fn score(&self, token: usize, head: usize, key: usize) -> Expected {
        let product = dot(self.q.at(token, head), self.k.at(key, self.kv_head(head)).iter().copied());
        Expected::sum([product.times(self.scale)])
    }

    fn attend(&self, token: usize, head: usize, keys: &[usize]) -> Attended {
        let scores = keys.iter().map(|&key| (key, self.score(token, head, key)));
        let (keys, scores): (Vec<_>, Vec<_>) =
            scores.filter(|(_, score)| score.value != f64::NEG_INFINITY).unzip();
        let softmax = Softmax::new(&scores, None);
        let feature = |d: usize| {
            let term = |(p, &key): (&Expected, &usize)| {
                p.rounded(self.q.array.dtype).times(self.v.at(key, self.kv_head(head))[d])
            };
            Expected::sum(softmax.probabilities.iter().zip(&keys).map(term))
        };
        Attended { out: (0..self.v.size).map(feature).collect(), is_blind: keys.is_empty(), softmax }
    }
}

impl Attended {
    /// The greatest score and the sum, each eight times.
    fn statistics(&self) -> [[Expected; 8]; 2] {
        let blind = [f32::MIN, f32::MAX].map(|limit| Expected::exact(limit.into()));
        if self.is_blind { blind } else { [self.softmax.greatest, self.softmax.total] }.map(|one| [one; 8])
    }
}

/// Shuffled pages for sequences of these lengths, and how many there are. Unused entries are -1.
fn table(draw: &mut Draw, lengths: &[i64], page_size: usize) -> (Tensor, usize) {
    let pages_of = |&length: &i64| (length as usize).div_ceil(page_size);
    let most = lengths.iter().map(pages_of).max().unwrap_or(0);
    let pages = lengths.len() * most + 1;
    let order = draw.permutation(pages);
    let entry =
        |_: &mut Draw, i: usize| if i % most < pages_of(&lengths[i / most]) { order[i] as f64 } else { -1.0 };
    (draw.tensor(I32, &[lengths.len(), most], entry), pages)
}

/// What the two calls for inference share: 4 heads over 2, in pages of 5.
fn decoding_sample(draw: &mut Draw, layout: &'static str, lengths: &[i64]) -> Case {
    let (block_table, pages) = table(draw, lengths, 5);
    let [q, out] = [12, 7].map(|size| match layout {
        "TND" => vec![lengths.len(), 4, size],
        _ => shape(layout, [lengths.len(), 4, 1, size]),
    });
    let pool = if layout == "BSND" { layout } else { "BSH" };
    let [k, v] = [12, 7].map(|size| draw.floats(&shape(pool, [pages, 2, 5, size])));
    case! {
        q: draw.scaled(&q, 4.0), k_cache: k, v_cache: v, block_table: block_table, lengths: lengths.to_vec(),
        heads: 4, kv_heads: 2, scale: 0.3, layout: layout, page_size: 5, out: draw.result(&out),
    }
}

/// What the three calls for training share: 4 heads over 2, and `spare` rows past the last sequence.
fn training_sample(draw: &mut Draw, [q_ends, kv_ends]: [&[i64]; 2], spare: usize) -> (Case, usize) {
    let [tokens, keys] = [q_ends, kv_ends].map(|ends| ends.last().map_or(0, |&end| end as usize) + spare);
    let case = case! {
        q: draw.floats(&[tokens, 4, 12]), k: draw.floats(&[keys, 2, 12]), v: draw.floats(&[keys, 2, 7]),
        q_ends: q_ends.to_vec(), kv_ends: kv_ends.to_vec(), scale: 0.25, heads: 4,
    };
    (case, tokens)
}
