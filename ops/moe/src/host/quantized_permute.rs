use add::variants::check_scale;
use opwright_core::{Accepts, DType, Draw, FLOAT, INDEX, Layout, Output, Result, Tensor, ensure, operator};

use super::permute;
use crate::{Permute, kernel, tiling};

operator! {
    /// `permute` and `quantize` in one pass: the rows for experts with i8 activations.
    ///
    /// A token is rounded once, unless each expert has its own `smooth` or `offset`. The codes and scales have the same
    /// bits as `quantize` gives. A row that no slot has is zeros, with a scale of zero.
    pub fn quantized_permute -> QuantizedPermute, QUANTIZED_PERMUTE;
    formula: "e = ids[t, j] - first_expert\n\
              codes[slots[t, j]], scales[slots[t, j]] = quantize(x[t], smooth[e], scale, offset[e])",
    required {
        /// `[T, H]`.
        x: tensor(FLOAT),
        /// `[T, k]`: the experts of each token, or -1 for an empty slot.
        ids: tensor(INDEX),
        /// How many experts there are.
        experts: value(usize),
    }
    optional {
        /// As in `permute`.
        capacity: value(usize),
        /// As in `permute`.
        pad: value(bool) = false,
        /// As in `permute`.
        first_expert: value(usize) = 0,
        /// As in `permute`.
        local_experts: value(usize),
        /// `[local experts, H]`, where either may be 1: factors that are applied first.
        smooth: tensor(Accepts::dtypes(&[DType::F32])),
        /// The step between two codes. Without it, each row gets the one with which it spans -127 to 127.
        scale: value(f64),
        /// `[local experts, H]`, where either may be 1: the code of zero. It needs `scale`.
        offset: tensor(Accepts::dtypes(&[DType::F32])),
    }
    outputs {
        /// The rows of `permute`, rounded.
        codes: Output::new(
            "i8",
            "[capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1], x.shape[1]]",
        ),
        /// The scale of each row.
        scales: Output::new(
            "f32",
            "[capacity * (experts - first_expert if local_experts is None else local_experts) if pad else ids.shape[0] * ids.shape[1]]",
        ),
        /// The row that each slot went to, or -1 if it is empty.
        slots: Output::new("i32", "ids.shape"),
        /// Where each expert's rows end, its padding included.
        ends: Output::new("i32", "[experts - first_expert if local_experts is None else local_experts]"),
    }
    infer: infer,
    tiling: tiling::quantized_permute::quantized_permute,
    cpu: kernel::cpu::quantized_permute::run,
    reference: kernel::reference::permute::quantized_permute,
    samples: samples,
}

impl<T: Copy> QuantizedPermute<T> {
    /// The same call without its rounding.
    pub(crate) fn permute(&self) -> Permute<T> {
        let &Self { x, ids, experts, capacity, pad, first_expert, local_experts, .. } = self;
        Permute { x, ids, experts, capacity, pad, first_expert, local_experts }
    }
}

/// Checks a table that has a number for each expert and column, or one for all along either axis.
pub fn check_table(argument: &str, table: &Layout, experts: usize, hidden: usize) -> Result<()> {
    let fits = matches!(*table.shape(), [rows, width] if [experts, 1].contains(&rows) && [hidden, 1].contains(&width));
    ensure!(fits, Shape, argument, format!("the shape [{experts}, {hidden}], where either may be 1"), table);
    Ok(())
}

fn infer(args: &QuantizedPermute<Layout>) -> Result<[Layout; 4]> {
    let [rows, slots, ends] = permute::infer(&args.permute())?;
    check_scale(args.scale, args.offset.is_some())?;
    for (name, table) in [("smooth", &args.smooth), ("offset", &args.offset)] {
        table.iter().try_for_each(|table| check_table(name, table, ends.len(), rows.width()))?;
    }
    Ok([Layout::new(DType::I8, rows.shape())?, Layout::new(DType::F32, &[rows.rows()])?, slots, ends])
}

fn samples(draw: &mut Draw) -> Vec<QuantizedPermute<Tensor>> {
    let mut cases = Vec::new();
    // An odd step takes each of the options of `permute` in turn.
    for (index, plain) in permute::samples(draw).into_iter().step_by(3).enumerate() {
        let Permute { x, ids, experts, capacity, pad, first_expert, local_experts } = plain;
        let local = local_experts.unwrap_or(experts - first_expert);
        let hidden = x.width();
        let mut table = |shape: [usize; 2]| draw.tensor(DType::F32, &shape, |draw, _| 3.0 * draw.number());
        let call = QuantizedPermute {
            capacity,
            pad,
            first_expert,
            local_experts,
            ..QuantizedPermute::new(x, ids, experts)
        };
        cases.push(match index % 5 {
            0 => call.smooth(table([1, hidden])),
            1 => call.scale(0.01).offset(table([local, 1])),
            2 => call.smooth(table([local, hidden])),
            3 => call,
            _ => call.smooth(table([1, 1])).scale(0.02).offset(table([1, hidden])),
        });
    }
    cases
}
