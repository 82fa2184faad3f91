use opwright_core::{Accepts, DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

use super::rms_norm::SAMPLE_SHAPES;
use crate::{kernel, tiling};

operator! {
    /// Rounds rows to i8, with a scale that is given or that is computed for each row.
    ///
    /// Ties go to even, and the codes saturate at -128 and 127. A computed scale is at least 2^-126, so a row of zeros
    /// has codes of zero. It is NaN if the row is not finite.
    pub fn quantize -> Quantize, QUANTIZE;
    formula: "scales = scale, or without it max(abs(x * smooth)) / 127 over each row\n\
              codes = round(x * smooth / scales + offset)",
    required {
        /// `[..., H]`.
        x: tensor(FLOAT),
    }
    optional {
        /// `[H]`, or `[1]` for every column: factors that are applied first, as in SmoothQuant.
        smooth: tensor(Accepts::dtypes(&[DType::F32])),
        /// The step between two codes, for every row. With 1, `smooth` is a given multiplier for each column.
        scale: value(f64),
        /// `[H]`, or `[1]` for every column: the code of zero. It needs `scale`.
        offset: tensor(Accepts::dtypes(&[DType::F32])),
    }
    outputs {
        /// The rounded rows.
        codes: Output::new("i8", "x.shape"),
        /// The scale of each row.
        scales: Output::new("f32", "x.shape[:-1]"),
    }
    infer: infer,
    tiling: tiling::quantize,
    cpu: kernel::cpu::quantize::run,
    reference: kernel::reference::quantize::quantize,
    samples: samples,
}

/// Checks the option `scale`, which an offset needs.
pub fn check_scale(scale: Option<f64>, has_offset: bool) -> Result<()> {
    if let Some(scale) = scale {
        let is_step = scale > 0.0 && (scale as f32).is_normal();
        ensure!(is_step, Value, "scale", "a positive number that is normal in f32", format!("{scale:?}"));
    }
    ensure!(scale.is_some() || !has_offset, Value, "offset", "scale to be set with it", "no scale");
    Ok(())
}

fn check_columns(argument: &str, tensor: &Layout, width: usize) -> Result<()> {
    let fits = tensor.shape() == [width] || tensor.shape() == [1];
    ensure!(fits, Shape, argument, format!("the shape [{width}] or [1]"), tensor);
    Ok(())
}

fn infer(Quantize { x, smooth, scale, offset }: &Quantize<Layout>) -> Result<[Layout; 2]> {
    let width = expect::width("x", x)?;
    check_scale(*scale, offset.is_some())?;
    for (name, columns) in [("smooth", smooth), ("offset", offset)] {
        columns.iter().try_for_each(|columns| check_columns(name, columns, width))?;
    }
    let scales =
        Layout::new(DType::F32, &x.shape()[..x.rank() - 1]).map_err(|error| error.of_argument("x"))?;
    Ok([Layout::new(DType::I8, x.shape())?, scales])
}

fn samples(draw: &mut Draw) -> Vec<Quantize<Tensor>> {
    let columns =
        |draw: &mut Draw, width: usize| draw.tensor(DType::F32, &[width], |draw, _| 3.0 * draw.number());
    let mut cases = Vec::new();
    for (index, shape) in SAMPLE_SHAPES.into_iter().enumerate() {
        let width = shape[shape.len() - 1];
        let smooth = columns(draw, [width, 1][index % 2]);
        let offset = columns(draw, [width, 1][index / 2 % 2]);
        cases.extend([
            Quantize::new(draw.scaled(shape, 1000.0)),
            Quantize::new(draw.floats(shape)).smooth(columns(draw, width)),
            // Some of these saturate.
            Quantize::new(draw.floats(shape)).smooth(smooth).scale(0.01).offset(offset),
        ]);
    }
    cases.push(Quantize::new(draw.scaled(&[2, 19], 0.0)));
    cases
}
