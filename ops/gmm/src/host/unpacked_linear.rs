use opwright_core::{
    DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, ensure, expect, operator,
};
use opwright_gemm::{UnpackedProduct, WeightShape};

use crate::{kernel, tiling};

operator! {
    /// Multiplies rows by the values that a weight of any format stands for, or by their transpose.
    ///
    /// It is for training. `linear` rounds the rows to 8 bits for some formats, and this never does. With `transposed`
    /// it gives the gradient of the input of `linear` or `grouped_linear`. The weight is unpacked a block at a time, so
    /// it is slow for a few rows. With rows of bf16, a quantised weight's values may be rounded to bf16.
    pub fn unpacked_linear -> UnpackedLinear, UNPACKED_LINEAR;
    formula: "out = x @ unpack(weight)^T + addend, or if transposed: x @ unpack(weight) + addend",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[..., K]`, or `[..., N]` if transposed. With `ends` it has two axes, and is sorted by group.
        x: tensor(FLOAT),
        /// `[N, K]`, or with `ends` `[E, N, K]`: of x's dtype, or of any if that is f32, with any strides, or packed.
        weight: tensor(WEIGHT),
    }
    optional {
        /// `[E]`, as for `grouped_linear`. Rows past the last group are multiplied by zeros.
        ends: tensor(INDEX),
        /// Whether the sum is over N.
        transposed: value(bool) = false,
        /// Of the result's shape, or one row for all, and of any floating type.
        addend: tensor(FLOAT),
        /// Whether both operands may be rounded to 16-bit integers, which multiply up to twice as fast as f32. Each run
        /// of 256 values along the sum gets a step of its 2-norm over 46,300, or of its greatest magnitude over 21,800 for
        /// x and 10,900 for the weight. That is an error of about 1e-4 of its root mean square. Where the greatest
        /// magnitude is below 1e-15 or above 1e15, 16 times that stands for the norm. An infinity then gives NaN.
        int16: value(bool) = false,
        /// The dtype of the result. Without it, x's.
        dtype: value(DType),
        /// With `stop`, it takes the output channels `weight[start:stop]` alone. It is a multiple of 16.
        start: value(usize) = 0,
        /// By default N.
        stop: value(usize),
        /// Whether a product in f32 may use Winograd's inner product, which is faster on AMD's AVX-512. It errs as if each
        /// value moved by up to 1e-6 of the 2-norm of its run of 128. An infinity then gives NaN.
        winograd: value(bool) = false,
    }
    outputs {
        /// `[..., N]`, or `[..., K]` if transposed.
        out: Output::new("", "").may_replace(&["addend"]),
    }
    infer: infer,
    tiling: tiling::unpacked::unpacked_linear,
    cpu: kernel::cpu::unpacked_linear,
    reference: kernel::reference::unpacked_linear,
    samples: samples,
}

fn infer(args: &UnpackedLinear<Layout>) -> Result<[Layout; 1]> {
    let UnpackedLinear { x, ends, addend, .. } = args;
    let width = expect::width("x", x)?;
    let weight = WeightShape::new("weight", &args.weight)?.for_dtype("weight", x.dtype())?;
    let axes = if ends.is_some() { "[E, N, K], as there are ends" } else { "[N, K], as there are no ends" };
    ensure!(weight.grouped == ends.is_some(), Shape, "weight", format!("the shape {axes}"), weight);
    if let Some(ends) = ends {
        expect::axes("x", x, ["M", "K"])?;
        expect::shape("ends", ends, &[weight.groups])?;
    }
    let [depth, columns] =
        UnpackedProduct::extents(&weight.channels(args.start, args.stop)?, args.transposed);
    ensure!(width == depth, Shape, "x", format!("rows of {depth}, to multiply {weight}"), x);

    let dtype = args.dtype.unwrap_or(x.dtype());
    let out = Layout::new(dtype, x.with_width(columns)?.shape()).map_err(|error| error.of_argument("x"))?;
    if let Some(addend) = addend {
        expect::shape("addend", addend, &out.shape()[if addend.rank() == 1 { out.rank() - 1 } else { 0 }..])?;
    }
    Ok([out])
}

fn samples(draw: &mut Draw) -> Vec<UnpackedLinear<Tensor>> {
    // N and K around a panel, a task's columns and a run. Every block format fits a K of 256 or 512.
    let shapes = [
        (0, 5, 4),
        (2, 0, 4),
        (3, 18, 0),
        (1, 1, 1),
        (7, 65, 33),
        (25, 17, 96),
        (2, 259, 19),
        (3, 20, 512),
        (2, 3, 291),
    ];
    let mut cases = Vec::new();
    for (rows, channels, inner) in shapes {
        for (transposed, [depth, columns]) in [(false, [inner, channels]), (true, [channels, inner])] {
            for winograd in [false, true] {
                // Small integers make the sum exact, so that one dropped term cannot hide in the tolerance.
                let mut small = |shape: &[usize]| draw.integers(draw.dtype, shape, -1..2);
                let exact = UnpackedLinear::new(small(&[rows, depth]), small(&[channels, inner]));
                let rounded =
                    UnpackedLinear::new(draw.floats(&[rows, depth]), draw.floats(&[channels, inner]));
                let rounded = rounded.int16(!winograd).addend(draw.floats(&[rows, columns]));
                cases.extend([exact, rounded].map(|call| call.transposed(transposed).winograd(winograd)));
            }
        }
    }
    for (transposed, [depth, columns]) in [(false, [32, 21]), (true, [21, 32])] {
        let grouped = UnpackedLinear::new(draw.floats(&[60, depth]), draw.floats(&[4, 21, 32]));
        let grouped = grouped.ends(draw.indices(&[4], &[2, 2, 55, 58])).int16(true);
        let part =
            UnpackedLinear::new(draw.floats(&[2, 3, depth]), draw.floats(&[50, 32])).start(16).stop(37);
        let part = part.addend(draw.parameter(&[columns])).dtype(DType::F32);
        cases.extend([grouped, part].map(|call| call.transposed(transposed)));
    }
    for int16 in [false, true] {
        let mut push = |x, weight| cases.push(UnpackedLinear::new(x, weight).int16(int16).winograd(true));
        // Equal values give the greatest integer sums, and a gradient may be too small to square.
        for value in [1.0, if draw.dtype == DType::F16 { 1e-6 } else { 1e-25 }] {
            let x = draw.tensor(draw.dtype, &[1, 256], |_, _| value);
            push(x, draw.tensor(draw.dtype, &[2, 256], |_, _| -3.0));
        }
        // Outliers give the greatest 16-bit sums, where Winograd's inner product adds a row's to a weight's.
        let mut outliers =
            || draw.tensor(draw.dtype, &[12, 12], |_, at| if at % 13 == 0 { 40.0 } else { 0.125 });
        push(outliers(), outliers());
    }
    cases
}
