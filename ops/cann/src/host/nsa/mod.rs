//! Native Sparse Attention. N is the query heads and Nkv the key heads, D and Dv the sizes of a head, P that of a page, and
//! T the tokens of sequences that lie end to end. Windows of l tokens, d apart, are compressed, and n blocks of s are selected.

pub(crate) mod compress;
pub(crate) mod compress_attention;
mod decoding;
pub(crate) mod selected_attention;

use opwright_core::DType::{F32, I64};
use opwright_core::{Result, choice, ensure, expect};

use super::attention::Lengths;
use super::typed;
use crate::lowering::{Operand, Row, Steps};

operators! {
    attention/nsa_compress: EntryPoints(&[&compress::NSA_COMPRESS]),
    attention/nsa_compress_attention: EntryPoints(&[&compress_attention::NSA_COMPRESS_ATTENTION]),
    attention/nsa_compress_attention_infer: EntryPoints(&[&compress_attention::NSA_COMPRESS_ATTENTION_INFER]),
    attention/nsa_compress_grad: EntryPoints(&[&compress::NSA_COMPRESS_GRAD]),
    attention/nsa_compress_with_cache: EntryPoints(&[&compress::NSA_COMPRESS_WITH_CACHE]),
    attention/nsa_selected_attention: EntryPoints(&[&selected_attention::NSA_SELECTED_ATTENTION]),
    attention/nsa_selected_attention_grad: EntryPoints(&[&selected_attention::NSA_SELECTED_ATTENTION_GRAD]),
    attention/nsa_selected_attention_infer: EntryPoints(&[&selected_attention::NSA_SELECTED_ATTENTION_INFER]),
}

choice! {
    /// The order of the axes in Native Sparse Attention.
    #[allow(missing_docs, reason = "each names its axes")]
    pub enum NsaLayout {
        Tnd = "TND",
        Bsnd = "BSND",
        Bsh = "BSH",
    }
}

/// Each statistic is stored this many times.
const COPIES: usize = 8;

/// An array as a tensor, in which the native operators take lengths.
fn tensor_of<'a>(array: &[i64], steps: &mut Steps<'a>) -> Result<Operand<'a>> {
    let tensor = steps.scratch(I64, &[array.len()])?;
    steps.serial("copy the lengths", [tensor], |[tensor]| {
        tensor.as_mut_slice().copy_from_slice(array);
        Ok(())
    })?;
    Ok(tensor)
}

/// The checked sizes of attention for training.
#[derive(Clone, Copy)]
struct Packed<'l> {
    tokens: usize,
    heads: usize,
    kv_heads: usize,
    value_size: usize,
    queries: Lengths<'l>,
    keys: Lengths<'l>,
    /// The tokens that are in a sequence.
    used: usize,
}

impl<'l> Packed<'l> {
    fn new([q, k, v]: [Operand; 3], heads: usize, q_ends: &'l [i64], kv_ends: &'l [i64]) -> Result<Self> {
        let [tokens, _, size] = expect::axes("q", &q, ["T", "N", "D"])?;
        ensure!(heads > 0, Value, "heads", "1 or more", heads);
        expect::shape("q", &q, &[tokens, heads, size])?;
        let [keys, kv_heads, _] = expect::axes("k", &k, ["Tk", "Nkv", "D"])?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            Shape,
            "k",
            format!("a number of heads that divides {heads}"),
            k
        );
        typed("k", &k, &[q.dtype()], &[keys, kv_heads, size])?;
        typed("v", &v, &[q.dtype()], &[keys, kv_heads, v.width()])?;
        Ok(Self {
            tokens,
            heads,
            kv_heads,
            value_size: v.width(),
            queries: Lengths::packed("q_ends", q_ends, q_ends.len(), tokens)?,
            keys: Lengths::packed("kv_ends", kv_ends, q_ends.len(), keys)?,
            used: q_ends.last().map_or(0, |&end| end as usize),
        })
    }

    /// Checks a tensor like the result.
    fn check_result(&self, name: &str, tensor: &Operand, q: &Operand) -> Result<()> {
        typed(name, tensor, &[q.dtype()], &[self.tokens, self.heads, self.value_size])
    }

    fn check_statistic(&self, name: &str, tensor: &Operand) -> Result<()> {
        typed(name, tensor, &[F32], &[self.tokens, self.heads, COPIES])
    }

    /// Clears the rows of the result that belong to no sequence.
    fn clear_spare_rows(&self, out: Operand, steps: &mut Steps) -> Result<()> {
        steps.rows("clear the padding", [out.slice(0, self.used..self.tokens)?], &|_, [row]| row.clear())
    }
}

/// One query's greatest score, and the sum of its weights relative to that.
#[derive(Clone, Copy, Default)]
struct Statistics {
    max: f32,
    sum: f32,
}

impl Statistics {
    /// A row of what the native kernels write.
    fn read(found: &Operand, row: usize) -> Self {
        let row = found.row(row);
        Self { max: row.get(0), sum: row.get(1) }
    }

    /// Stores them as CANN does, which has its own mark for a query that sees nothing.
    fn store(self, rows: [Row; 2]) {
        let is_blind = self.max == f32::NEG_INFINITY && self.sum == 0.0;
        let values = if is_blind { [f32::MIN, f32::MAX] } else { [self.max, self.sum] };
        for (row, value) in rows.into_iter().zip(values) {
            (0..COPIES).for_each(|copy| row.set(copy, value));
        }
    }

    /// From either form.
    fn log_sum_exp(self) -> f32 {
        if self.max == f32::MIN { f32::NEG_INFINITY } else { self.max + self.sum.ln() }
    }
}
