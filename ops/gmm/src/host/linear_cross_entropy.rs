use opwright_core::{
    DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, WEIGHT, ensure, expect, operator,
};
use opwright_gemm::WeightShape;

use crate::{kernel, tiling};

operator! {
    /// An output layer and its cross-entropy, which never holds all the logits.
    ///
    /// It takes 2,048 words of the vocabulary at a time, and keeps an online softmax in f32. The gradient of x is summed
    /// in the same pass, so no logit is computed twice. The products are those of `unpacked_linear`. With rows of bf16,
    /// the probabilities may be rounded to bf16.
    pub fn linear_cross_entropy -> LinearCrossEntropy, LINEAR_CROSS_ENTROPY;
    formula: "logits = softcap * tanh(scale * (x @ unpack(weight)^T + bias) / softcap)\n\
              loss[t] = log(sum(exp(logits[t]))) - logits[t, targets[t]]",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[V, H]` of x's dtype, or of any if that is f32, with any strides, or packed.
        weight: tensor(WEIGHT),
        /// `[T]`: each token's word. A negative one, such as torch's -100, gives zeros.
        targets: tensor(INDEX),
    }
    optional {
        /// `[V]`, of x's dtype or f32.
        bias: tensor(FLOAT),
        /// Multiplies the logits.
        scale: value(f64) = 1.0,
        /// A positive bound on the scaled logits. Without it they are not capped.
        softcap: value(f64),
        /// As for `unpacked_linear`.
        int16: value(bool) = false,
        /// Whether `grad_x` is returned too.
        return_grad_x: value(bool) = false,
    }
    outputs {
        /// `[T]`: each token's loss.
        loss: Output::new("f32", "x.shape[:1]"),
    }
    optional_outputs {
        /// `[T, H]`: the gradient of each token's own loss, by its row of x.
        grad_x if return_grad_x: Output::new("f32", "x.shape"),
    }
    infer: infer,
    tiling: tiling::unpacked::linear_cross_entropy,
    cpu: kernel::cross_entropy::run,
    reference: kernel::reference::linear_cross_entropy,
    samples: samples,
}

fn infer(args: &LinearCrossEntropy<Layout>) -> Result<Vec<Layout>> {
    let LinearCrossEntropy { x, targets, bias, .. } = args;
    let [tokens, _] = expect::axes("x", x, ["T", "H"])?;
    let weight = WeightShape::matrix("weight", &args.weight, x)?;
    ensure!(weight.columns > 0, Shape, "weight", "at least one word", weight);
    expect::shape("targets", targets, &[tokens])?;
    bias.iter().try_for_each(|bias| expect::parameter("bias", bias, x.dtype(), &[weight.columns]))?;
    expect::finite("scale", args.scale)?;
    args.softcap.map_or(Ok(()), expect::softcap)?;
    let shapes = [&x.shape()[..1], x.shape()];
    let outputs = shapes.into_iter().take(1 + usize::from(args.return_grad_x));
    outputs.map(|shape| Layout::new(DType::F32, shape).map_err(|error| error.of_argument("x"))).collect()
}

fn samples(draw: &mut Draw) -> Vec<LinearCrossEntropy<Tensor>> {
    // Vocabularies around a vector and a block. Every block format fits an H of 256.
    let shapes = [(0, 5, 4), (2, 3, 0), (1, 1, 1), (7, 33, 18), (3, 17, 256), (5, 2051, 3)];
    let mut cases = Vec::new();
    for (tokens, words, hidden) in shapes {
        let targets: Vec<i64> =
            [words as i64 - 1, 0, -100, words as i64 / 2].into_iter().cycle().take(tokens).collect();
        let call = |draw: &mut Draw| {
            let x = draw.scaled(&[tokens, hidden], 8.0 / (hidden.max(1) as f64).sqrt());
            LinearCrossEntropy::new(x, draw.floats(&[words, hidden]), draw.indices(&[tokens], &targets))
        };
        // The bias makes the last words the likeliest, so the running maximum rises.
        let rising = draw.tensor(DType::F32, &[words], |_, word| 4.0 * f64::from(word + 2 >= words));
        cases.extend([
            call(draw).scale(-0.5),
            call(draw).bias(rising).return_grad_x(true),
            call(draw).scale(2.0).softcap(3.0).int16(true).return_grad_x(true),
        ]);
    }
    cases
}
