//! Where a tensor argument comes from: a file, or a description such as `bf16[16,4096]`.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use opwright::{DType, Draw, Layout, Tensor};

use crate::files::Stored;
use crate::shuffle::Shuffle;

/// Large tensors repeat this many random elements. It is prime, so no two nearby rows are alike.
const PERIOD: usize = 131_071;

#[derive(Clone)]
pub enum Source<'a> {
    Stored(Stored<'a>),
    Described(Layout, Fill),
}

/// What follows the colon of a description.
#[derive(Clone)]
pub enum Fill {
    /// Nothing: random floats, true booleans or zero integers.
    Default,
    /// `0..128`: random integers, which are distinct within a row if there are enough.
    Between(Range<i64>),
    /// `shuffled`: each integer below the number of elements, in random order.
    Shuffled,
    /// `1,5,9`: these values, repeated to fill the tensor.
    Values(Vec<f64>),
}

impl Source<'_> {
    pub fn layout(&self) -> Layout {
        match self {
            Self::Stored(stored) => *stored.view.layout(),
            Self::Described(layout, _) => *layout,
        }
    }

    /// The tensor itself. Random floats are smaller than `scale`.
    pub fn tensor(&self, draw: &mut Draw, scale: f64) -> Result<Tensor> {
        let (layout, fill) = match self {
            Self::Stored(stored) => return Ok(stored.view.to_tensor()?),
            Self::Described(layout, fill) => (layout, fill),
        };
        match (fill, layout.dtype()) {
            (Fill::Values(values), _) => repeat(layout, values),
            (Fill::Default, DType::Bool) => repeat(layout, &[1.0]),
            (Fill::Default, dtype) if !dtype.is_float() => repeat(layout, &[0.0]),
            (Fill::Default, _) => {
                let block: Vec<_> = (0..layout.len().min(PERIOD)).map(|_| scale * draw.number()).collect();
                repeat(layout, &block)
            }
            (Fill::Between(range), dtype) => {
                let choices = range.end.abs_diff(range.start) as usize;
                let width = layout.width();
                let mut row = Shuffle::new(choices, draw);
                let mut next = |i: usize| {
                    if choices < width {
                        return draw.below(choices) as u64;
                    }
                    if i.is_multiple_of(width) {
                        row = Shuffle::new(choices, draw);
                    }
                    row.at(i % width)
                };
                Ok(Tensor::from_fn(dtype, layout.shape(), |i| {
                    range.start.wrapping_add_unsigned(next(i)) as f64
                })?)
            }
            (Fill::Shuffled, dtype) => {
                let order = Shuffle::new(layout.len().max(1), draw);
                Ok(Tensor::from_fn(dtype, layout.shape(), |i| order.at(i) as f64)?)
            }
        }
    }
}

fn repeat(layout: &Layout, values: &[f64]) -> Result<Tensor> {
    let block = Tensor::from_fn(layout.dtype(), &[values.len()], |i| values[i])?;
    let mut tensor = Tensor::zeros(layout.dtype(), layout.shape())?;
    for part in tensor.as_bytes_mut().chunks_mut(block.bytes().max(1)) {
        part.copy_from_slice(&block.as_bytes()[..part.len()]);
    }
    Ok(tensor)
}

impl FromStr for Source<'_> {
    type Err = anyhow::Error;

    /// Takes `DTYPE[SHAPE]`, `DTYPE[SHAPE]:LOW..HIGH`, `DTYPE[SHAPE]:shuffled` or `DTYPE[SHAPE]:VALUES`.
    fn from_str(text: &str) -> Result<Self> {
        let (dtype, rest) = text.split_once('[').context("the shape has no opening bracket")?;
        let (shape, fill) = rest.split_once(']').context("the shape has no closing bracket")?;
        let shape = list(&shape.replace(['x', 'X'], ","), "an extent")?;
        let layout = Layout::new(dtype.parse()?, &shape)?;

        let fill = match fill.trim().strip_prefix(':').map(|fill| (fill, fill.split_once(".."))) {
            None if fill.trim().is_empty() => Fill::Default,
            None => bail!("expected a colon or nothing after the shape, got {fill:?}"),
            Some((_, Some((low, high)))) => {
                let range: Range<i64> = number(low, "an integer")?..number(high, "an integer")?;
                ensure!(!range.is_empty(), "the range {range:?} is empty");
                fits(layout.dtype(), &[range.start as f64, (range.end - 1) as f64])?;
                Fill::Between(range)
            }
            Some((word, None)) if word.trim().eq_ignore_ascii_case("shuffled") => {
                ensure!(!layout.dtype().is_float(), "only integers can be shuffled, not {layout}");
                fits(layout.dtype(), &[layout.len().saturating_sub(1) as f64])?;
                Fill::Shuffled
            }
            Some((values, None)) => {
                let values: Vec<f64> = list(values, "a number")?;
                let count = values.len();
                ensure!(
                    count > 0 && layout.len().is_multiple_of(count),
                    "{count} values cannot fill {layout}"
                );
                fits(layout.dtype(), &values)?;
                Fill::Values(values)
            }
        };
        Ok(Self::Described(layout, fill))
    }
}

/// Floats may be rounded, but an index that was cut or saturated would be another index.
fn fits(dtype: DType, values: &[f64]) -> Result<()> {
    let changed =
        |&&value: &&f64| !dtype.is_float() && opwright_core::reference::round_to(dtype, value) != value;
    values.iter().find(changed).map_or(Ok(()), |value| Err(anyhow!("{dtype} cannot hold {value}")))
}

pub fn number<T: FromStr>(text: &str, what: &str) -> Result<T> {
    text.trim().parse().map_err(|_| anyhow!("expected {what}, got {text:?}"))
}

/// Numbers with commas between them, and perhaps one after the last.
pub fn list<T: FromStr>(text: &str, what: &str) -> Result<Vec<T>> {
    text.trim().split_terminator(',').map(|item| number(item, what)).collect()
}
