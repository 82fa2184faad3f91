use opwright_core::{DType, Draw, Tensor};

use crate::Attention;

/// B, heads, kv_heads, Lq, Lk, D and Dv.
type Shape = [usize; 7];

/// Lq times the group size chooses the kernel at 16, and ends the splitting of keys at 64. Keys go
/// by blocks of 128 or 192, and by chunks of 512 or 768.
const SHAPES: [Shape; 15] = [
    [0, 2, 1, 3, 4, 8, 8],
    [1, 2, 2, 3, 0, 8, 8],
    [1, 2, 1, 20, 0, 4, 4],
    [1, 1, 1, 2, 5, 0, 3],
    [1, 1, 1, 18, 5, 3, 0],
    [1, 1, 1, 1, 1, 1, 1],
    [2, 4, 1, 1, 129, 32, 80],
    [1, 8, 1, 1, 513, 16, 16],
    [2, 2, 2, 7, 63, 46, 17],
    [1, 4, 2, 8, 577, 5, 7],
    [1, 1, 1, 17, 9, 15, 33],
    [1, 6, 2, 6, 769, 4, 6],
    [2, 2, 1, 32, 192, 16, 8],
    [1, 1, 1, 65, 193, 33, 16],
    [1, 3, 1, 100, 215, 8, 5],
];

pub(super) fn attention(draw: &mut Draw) -> Vec<Attention<Tensor>> {
    let mut cases = Vec::new();
    for (index, shape @ [batch, heads, _, queries, keys, ..]) in SHAPES.into_iter().enumerate() {
        let plain = |draw: &mut Draw| random(draw, shape).return_lse(true);
        let masks: [&[usize]; 4] =
            [&[batch, heads, queries, keys], &[batch, 1, 1, keys], &[queries, keys], &[heads, queries, 1]];
        let visible = draw
            .tensor(DType::Bool, masks[index % 4], |draw, i| f64::from(draw.below(3) > 0 && i % 400 < 250));
        let dtype = [draw.dtype, DType::F32][index % 2];
        let added = draw.tensor(dtype, masks[(index + 2) % 4], |draw, _| match draw.below(4) {
            0 => f64::NEG_INFINITY,
            _ => 3.0 * draw.number(),
        });
        cases.extend([
            random(draw, shape),
            counting(draw, shape).causal(true),
            counting(draw, shape).causal(true).window(1 + keys / 3),
            plain(draw).causal(true).causal_offset([0, -2, 3][index % 3]).scale([-0.4, 0.0, 1.5][index % 3]),
            plain(draw).mask(visible).causal(index % 2 == 0),
            plain(draw).mask(added).softcap(2.0).sinks(draw.parameter(&[heads])),
        ]);
    }
    cases
}

fn random(
    draw: &mut Draw,
    [batch, heads, kv_heads, queries, keys, size, value_size]: Shape,
) -> Attention<Tensor> {
    let (q, k) =
        (draw.scaled(&[batch, heads, queries, size], 4.0), draw.floats(&[batch, kv_heads, keys, size]));
    Attention::new(q, k, draw.floats(&[batch, kv_heads, keys, value_size]))
}

/// Equal scores, and values that are zero but for one key in every few dozen of each feature. A key
/// that is dropped or wrongly seen then moves some feature by far more than the tolerance.
fn counting(draw: &mut Draw, shape @ [.., value_size]: Shape) -> Attention<Tensor> {
    let Attention { q, k, v, .. } = random(draw, shape);
    let marks =
        draw.tensor(draw.dtype, v.shape(), |_, i| f64::from((i / value_size) % value_size == i % value_size));
    Attention::new(draw.scaled(q.shape(), 0.0), k, marks).return_lse(true)
}
