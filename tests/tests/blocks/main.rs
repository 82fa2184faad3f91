//! Weights in block formats, on every instruction set and on the model of AMX. Conformance holds them to the reference,
//! and `tests/python/test_blocks.py` to the package `gguf`.

mod batches;
mod exact;
mod shapes;

use opwright::check::Format;
use opwright::{Context, DType, Draw, Quant, Tensor, context};
use opwright_tests::POOL;

/// GGUF's formats, and the modes of `pack` that are multiplied as those are.
fn formats() -> Vec<Format> {
    let modes = [Format::Mode(Quant::W4a8, None), Format::Mode(Quant::W8a8, Some(64))];
    Format::fitting(256).into_iter().chain(modes).collect()
}

fn contexts() -> impl Iterator<Item = Context<'static>> {
    opwright_tests::tokens().into_iter().map(|token| Context::with_token(&*POOL, token))
}

/// The least K above `inner` that the format takes. Where it can, it ends in a short superblock or a short block.
fn depth_above(inner: usize, format: Format) -> usize {
    match format {
        Format::Blocks(format) => (inner + 1).next_multiple_of(format.block_values()),
        _ => inner + 7,
    }
}

fn random_weight(format: Format, shape: &[usize]) -> Tensor {
    let draw = &mut Draw::new(DType::F32, shape.iter().sum::<usize>() as u64);
    format.pack(draw.floats(shape).view(), draw, &context().unwrap()).unwrap()
}
