//! Takes apart the 4-bit codes of checkpoints in safetensors, in one pass. torch's operations would take several.

use opwright::{DType, Error, ErrorKind, View, ViewMut};
use opwright_core::{Split, Work};
use opwright_simd::{Span, SpanMut};
use pyo3::prelude::*;

use crate::error::Result;
use crate::tensor::{borrow, borrow_mut};
use crate::torch::Torch;

/// How each row is rewritten: so many bytes become so many, by this function of the whole row.
struct Rewriting {
    from: usize,
    to: usize,
    row: fn(Span<u8>, SpanMut<u8>),
}

fn rewriting(name: &str) -> Option<Rewriting> {
    Some(match name {
        "along" => Rewriting { from: 4, to: 8, row: |from, to| each_word(from, to, spread) },
        "awq" => Rewriting { from: 4, to: 8, row: |from, to| each_word(from, to, spread_awq) },
        "across" => Rewriting { from: 4, to: 8, row: across },
        "mxfp4" => Rewriting { from: 16, to: 17, row: mxfp4 },
        "nvfp4f32" => Rewriting { from: 32, to: 40, row: nvfp4 },
        _ => return None,
    })
}

/// Rewrites each row of the bytes `source` into that of `out`. The layouts are:
///
/// - `along`: a byte for each nibble, from the lowest on;
/// - `awq`: the same for words that have their even codes first, and then their odd ones;
/// - `across`: the lowest nibble of every word, then the next of every word, and so on;
/// - `mxfp4`, `nvfp4f32`: the codes of such blocks, from neighbouring nibbles. Their scales are left alone.
#[pyfunction]
pub(crate) fn rewrite_nibbles(source: Bound<PyAny>, out: Bound<PyAny>, layout: &str) -> Result<()> {
    let (python, mut owners) = (source.py(), Vec::new());
    // SAFETY: `owners` outlives both views, and the check below refuses any overlap.
    let (source, mut out): (View, ViewMut) =
        unsafe { (borrow(source, "source", &mut owners)?, borrow_mut(out, "out", &mut owners)?) };
    let is_bytes =
        |view: &View| view.dtype() == DType::U8 && view.is_dense() && view.device() == opwright::Device::Cpu;
    let (source_start, out_start) = (source.as_ptr().addr(), out.as_mut_ptr().addr());
    let is_apart = source_start + source.len() <= out_start || out_start + out.len() <= source_start;
    let fits = |Rewriting { from, to, .. }: &Rewriting| {
        source.width().is_multiple_of(*from)
            && [out.rows(), out.width()] == [source.rows(), source.width() / from * to]
    };
    let Some(Rewriting { row, .. }) =
        rewriting(layout).filter(|one| is_bytes(&source) && is_bytes(&out.view()) && is_apart && fits(one))
    else {
        let got = format!("{:?} for {:?}", *out, *source);
        return Err(Error::new(
            ErrorKind::Shape,
            "out",
            format!("dense bytes of its own for the layout {layout}"),
            got,
        )
        .into());
    };
    let context = owners[0].torch.map_or_else(opwright::context, Torch::context)?;
    let split = Split::even(source.rows(), Work::bytes(source.len() + out.len()), &context.hardware());
    python.detach(|| {
        context.for_rows(split, [&mut out], |rows, [out]| {
            rows.for_each(|index| row(source.row(index), out.row(index)))
        });
    });
    Ok(())
}

/// A byte for each of a word's nibbles.
fn spread(word: u32) -> u64 {
    let halves = (u64::from(word) | u64::from(word) << 16) & 0x0000_ffff_0000_ffff;
    let pairs = (halves | halves << 8) & 0x00ff_00ff_00ff_00ff;
    (pairs | pairs << 4) & 0x0f0f_0f0f_0f0f_0f0f
}

fn spread_awq(word: u32) -> u64 {
    let apart = |half: u32| {
        let pairs = (u64::from(half) | u64::from(half) << 24) & 0x0000_00ff_0000_00ff;
        (pairs | pairs << 12) & 0x000f_000f_000f_000f
    };
    apart(word & 0xffff) | apart(word >> 16) << 8
}

#[inline(always)]
fn each_word(from: Span<u8>, to: SpanMut<u8>, codes: impl Fn(u32) -> u64) {
    let to = to.cast::<[u8; 8]>();
    for (index, word) in from.cast::<[u8; 4]>().iter().enumerate() {
        to.set(index, codes(u32::from_le_bytes(word)).to_le_bytes());
    }
}

fn across(from: Span<u8>, to: SpanMut<u8>) {
    let words = from.cast::<[u8; 4]>();
    for nibble in 0..8 {
        let to = to.slice(nibble * words.len()..(nibble + 1) * words.len());
        for (index, word) in words.iter().enumerate() {
            to.set(index, (u32::from_le_bytes(word) >> (4 * nibble)) as u8 & 15);
        }
    }
}

/// GGUF's bytes for the codes of two words: byte j has code j of each.
fn paired([low, high]: [[u8; 4]; 2]) -> [u8; 8] {
    (spread(u32::from_le_bytes(low)) | spread(u32::from_le_bytes(high)) << 4).to_le_bytes()
}

fn mxfp4(from: Span<u8>, to: SpanMut<u8>) {
    for (block, [a, b, c, d]) in from.cast::<[[u8; 4]; 4]>().iter().enumerate() {
        to.slice(17 * block + 1..17 * (block + 1)).cast().set(0, [paired([a, c]), paired([b, d])]);
    }
}

fn nvfp4(from: Span<u8>, to: SpanMut<u8>) {
    for (block, groups) in from.cast::<[[[u8; 4]; 2]; 4]>().iter().enumerate() {
        to.slice(40 * block + 4..40 * block + 36).cast().set(0, groups.map(paired));
    }
}
