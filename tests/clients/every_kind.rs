//! Replaces the definition of a scaffolded operator, to take each kind of parameter across C and C++.

use std::sync::Arc;

use opwright_core::{Draw, FLOAT, Layout, Output, Result, Tensor, choice, ensure, operator};

use crate::{kernel, tiling};

choice! {
    /// A choice.
    pub enum Side {
        /// One.
        Left = "left",
        /// The other.
        Right = "right",
    }
}

operator! {
    /// Multiplies by a number, or fails with a description of its arguments. */ ends no comment.
    pub fn every_kind -> EveryKind, EVERY_KIND;
    formula: "out = x * factor",
    required {
        /// A tensor.
        x: tensor(FLOAT),
        /// Whether to fail.
        echo: value(bool),
        /// A number.
        factor: value(f64),
        /// Updated in place.
        cache: updated(FLOAT),
        /// A list.
        parts: tensors(FLOAT),
        /// An integer.
        shift: value(i64),
        /// Integers.
        axes: value(Arc<[i64]>),
        /// A choice.
        side: value(Side),
    }
    optional {
        /// Integers with a default.
        sizes: value(Arc<[i64]>) = Arc::from([7, 8]),
        /// A flag with none.
        maybe: value(bool),
        /// A handle.
        token: handle("Token"),
    }
    outputs {
        /// The products.
        out: Output::new("x", "x.shape"),
    }
    infer: infer,
    tiling: tiling::every_kind::plan,
    cpu: kernel::cpu::every_kind::run,
    reference: kernel::reference::every_kind::run,
    samples: samples,
}

fn infer(args: &EveryKind<Layout>) -> Result<[Layout; 1]> {
    let EveryKind { x, echo, factor, cache, parts, shift, axes, side, sizes, maybe, token } = args;
    let all = format!("{factor} {cache} {parts:?} {shift} {axes:?} {side:?} {sizes:?} {maybe:?} {token:?}");
    ensure!(!echo, Value, "echo", "false", all);
    Ok([x.dense()])
}

fn samples(_: &mut Draw) -> Vec<EveryKind<Tensor>> {
    Vec::new()
}
