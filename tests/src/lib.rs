//! What the tests that cross crates share.
//!
//! ```
//! use opwright_tests::{assert_close, everywhere, tensor};
//!
//! everywhere(|cpu, dtype| {
//!     let x = tensor(dtype, &[2], &[1.0, 2.0]);
//!     assert_close(&opwright::add(&x, &x).run(cpu).unwrap(), &[2.0, 4.0], 0.0);
//! });
//! ```

pub mod allocations;
pub mod cases;
pub mod guarded;
pub mod ranks;

/// The Rust examples of the manual. `tests/manual` has the rest, and sees to it that no page is missing here.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/rust.md")]
mod manual {}

use std::sync::LazyLock;

use opwright::{Context, DType, Definition, Draw, Isa, Pool, Tensor, Token, Value};

/// A pool with more threads than most test machines have cores.
pub static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::new(3));

/// Every operator, or those that `OPWRIGHT_ONLY=rope,add` names. Panics on a name that no operator has.
pub fn chosen_operators() -> impl Iterator<Item = &'static Definition> {
    operators_named(&std::env::var_os("OPWRIGHT_ONLY").unwrap_or_default().to_string_lossy()).into_iter()
}

/// The operators in a list of names, in any letter case. A blank list stands for all of them.
pub fn operators_named(list: &str) -> Vec<&'static Definition> {
    if list.trim().is_empty() {
        return opwright::definitions().collect();
    }
    let find = |name: &str| {
        let found =
            opwright::definitions().find(|definition| definition.name.eq_ignore_ascii_case(name.trim()));
        found.unwrap_or_else(|| panic!("OPWRIGHT_ONLY names {name:?}, which is no operator of this build"))
    };
    list.split(',').map(find).collect()
}

/// Whether only the CPU takes a call: it has f32 rows with a 16-bit weight or cache, asks `linear` for a result of
/// another 16-bit dtype, gives `route` an `eps`, gives `fused_moe` a shared expert or a range of the experts, gives
/// attention a gate, a position bias, indices or dropout, deinterleaves, or writes codes to a cache.
pub fn is_cpu_only(definition: &Definition, args: &[Value<Tensor>]) -> bool {
    let rows = args[0].tensors()[0].dtype();
    definition.params.iter().zip(args).any(|(param, value)| match (param.name, value) {
        ("shared_gate_up", Value::Tensor(_)) => true,
        ("gate" | "relative_bias" | "alibi_slopes" | "indices", Value::Tensor(_))
            if definition.family == "attention" =>
        {
            true
        }
        ("dropout", Value::Float(probability)) if definition.family == "attention" => *probability != 0.0,
        ("deinterleave", Value::Bool(flag)) => *flag,
        ("k", Value::Tensor(k)) if definition.name == "write_cache" => k.dtype() == DType::I8,
        ("experts", Value::Int(_)) if definition.name == "fused_moe" => true,
        ("first_expert", Value::Int(first)) if definition.name == "fused_moe" => *first != 0,
        ("eps", Value::Float(eps)) if definition.name == "route" => *eps != 0.0,
        ("weight" | "up" | "gate_up" | "down" | "k_cache", Value::Tensor(tensor)) => {
            rows == DType::F32 && [DType::F16, DType::Bf16].contains(&tensor.dtype())
        }
        ("dtype", Value::Choice(name)) if definition.name == "linear" => ![rows.name(), "f32"].contains(name),
        _ => false,
    })
}

/// Whether an NPU refuses a call whatever its floating type: only the CPU takes it, or it has a cache of i8, gives a
/// gated operator its `up` weight apart or biases, or asks `linear` for another dtype or for some rows of a weight.
pub fn is_refused_on_npus(definition: &Definition, args: &[Value<Tensor>]) -> bool {
    let rows = args[0].tensors()[0].dtype();
    let only_gpus_take = definition.params.iter().zip(args).any(|(param, value)| match (param.name, value) {
        ("k_scales" | "up" | "gate_up_bias", Value::Tensor(_)) => param.default.is_some(),
        ("stop", Value::Int(_)) => definition.name == "linear",
        ("dtype", Value::Choice(name)) => definition.name == "linear" && *name != rows.name(),
        _ => false,
    });
    is_cpu_only(definition, args) || only_gpus_take
}

/// How many of an operator's samples, over all floating types, are calls that only the CPU takes.
pub fn cpu_only_samples(definition: &Definition) -> usize {
    let samples = DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 1)));
    samples.filter(|sample| is_cpu_only(definition, sample)).count()
}

/// Each instruction set of this processor, and then the model of AMX.
pub fn tokens() -> Vec<Token> {
    Token::available().chain([Token::new(Isa::AmxModel).unwrap()]).collect()
}

/// Calls `test` with each floating type, on each of [`tokens`].
pub fn everywhere(test: impl Fn(&Context, DType)) {
    for token in tokens() {
        for &dtype in DType::FLOATS {
            // The test runner shows this only after a failure.
            println!("{dtype} on {}", token.isa());
            test(&Context::with_token(&*POOL, token), dtype);
        }
    }
}

/// A tensor of `values`, repeated as often as its shape needs.
pub fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_fn(dtype, shape, |i| values[i % values.len()]).unwrap()
}

/// Asserts that each element is within `tolerance` of the expected one, plus its own rounding.
#[track_caller]
pub fn assert_close(got: &Tensor, expected: &[f64], tolerance: f64) {
    let admits =
        |(&got_value, &value)| opwright::Expected { value, slack: tolerance }.admits(got_value, got.dtype());
    let values = got.to_f64();
    assert!(
        values.len() == expected.len() && values.iter().zip(expected).all(admits),
        "{values:?} is not {expected:?}"
    );
}
