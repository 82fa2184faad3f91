use opwright_core::{Accepts, DType, Draw, FLOAT, Layout, Output, Result, Tensor, ensure, expect, operator};

use crate::{kernel, tiling};

operator! {
    /// Copies each token's row once for each expert that a routing map marks, sorted by expert and then by token.
    ///
    /// Tokens may have any number of experts. `unpermute` with `slots` undoes the move, and takes weights of the map's
    /// shape. It is also the backward pass.
    pub fn permute_by_map -> PermuteByMap, PERMUTE_BY_MAP;
    formula: "r = slots[t, e]\nrows[r] = x[t]\ntokens[r] = t\nrow_weights[r] = weights[t, e]",
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[T, E]`. Anything but zero sends the token to the expert.
        routing_map: tensor(Accepts::dtypes(&[DType::Bool, DType::I8])),
        /// How many rows come out: no fewer than there are marks, or with `drop_and_pad` E times a capacity of at most T.
        row_count: value(usize),
    }
    optional {
        /// `[T, E]`. Without them, every weight is 1.
        weights: tensor(FLOAT),
        /// Whether every expert gets equally many rows, as in Megatron: the first of its marked tokens, and if those
        /// are too few, the first of the others.
        drop_and_pad: value(bool) = false,
    }
    outputs {
        /// The sorted rows, and then zeros.
        rows: Output::new("x", "[row_count, x.shape[1]]"),
        /// The row of each token and expert, or -1.
        slots: Output::new("i32", "routing_map.shape"),
        /// Where each expert's rows end.
        ends: Output::new("i32", "[routing_map.shape[1]]"),
        /// The token of each row, or -1.
        tokens: Output::new("i32", "[row_count]"),
        /// The weight of each row, or 0.
        row_weights: Output::new("f32", "[row_count]"),
    }
    infer: infer,
    tiling: tiling::permute_by_map::permute_by_map,
    cpu: kernel::cpu::permute_by_map::run,
    reference: kernel::reference::permute::permute_by_map,
    samples: samples,
}

fn infer(args: &PermuteByMap<Layout>) -> Result<[Layout; 5]> {
    let &PermuteByMap { x, routing_map, row_count, weights, drop_and_pad } = args;
    let [tokens, hidden] = expect::axes("x", &x, ["T", "H"])?;
    let [_, experts] = expect::axes("routing_map", &routing_map, ["T", "E"])?;
    expect::shape("routing_map", &routing_map, &[tokens, experts])?;
    ensure!(
        i32::try_from(routing_map.len()).is_ok(),
        Shape,
        "routing_map",
        "fewer than 2^31 elements",
        routing_map
    );
    weights.iter().try_for_each(|weights| expect::shape("weights", weights, routing_map.shape()))?;
    ensure!(i32::try_from(row_count).is_ok(), Value, "row_count", "fewer than 2^31", row_count);
    if drop_and_pad {
        let fits = row_count.is_multiple_of(experts) && row_count <= routing_map.len();
        let expected = || format!("0 to {tokens} rows for each of {experts} experts");
        ensure!(fits, Value, "row_count", expected(), row_count);
    }
    Ok([
        Layout::new(x.dtype(), &[row_count, hidden])?,
        Layout::new(DType::I32, routing_map.shape())?,
        Layout::new(DType::I32, &[experts])?,
        Layout::new(DType::I32, &[row_count])?,
        Layout::new(DType::F32, &[row_count])?,
    ])
}

fn samples(draw: &mut Draw) -> Vec<PermuteByMap<Tensor>> {
    let mut cases = Vec::new();
    for [tokens, hidden, experts] in [[0, 8, 4], [3, 0, 4], [2, 3, 0], [1, 1, 1], [2, 17, 70], [23, 35, 5]] {
        let shape = [tokens, experts];
        let marks: Vec<_> = (0..tokens * experts).map(|_| [0.0, 0.0, -3.0][draw.below(3)]).collect();
        let count = marks.iter().filter(|&&mark| mark != 0.0).count();
        let mut call = |dtype: DType, row_count: usize| {
            let mark = |at: usize| if dtype == DType::Bool { f64::from(marks[at] != 0.0) } else { marks[at] };
            PermuteByMap::new(
                draw.floats(&[tokens, hidden]),
                draw.tensor(dtype, &shape, |_, at| mark(at)),
                row_count,
            )
        };
        let exact = call(DType::Bool, count);
        let roomy = call(DType::I8, count + 3);
        // About half of the experts are then full.
        let padded = call(DType::Bool, tokens.div_ceil(3) * experts).drop_and_pad(true);
        cases.extend([exact, roomy.weights(draw.parameter(&shape)), padded.weights(draw.parameter(&shape))]);
    }
    cases
}
