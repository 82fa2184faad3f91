//! Every operator against its reference, at every instruction set of this processor and on the model of AMX.
//!
//! `OPWRIGHT_ONLY=rope,add` limits it to those operators. Under an emulator,
//! `OPWRIGHT_EXPECTED_ISAS` lists the instruction sets that must be found, and only the one in use is
//! checked: the best, or that of `OPWRIGHT_ISA`. `OPWRIGHT_SAMPLE_STEP=7` takes every seventh sample.

use opwright::{DType, Draw, Tensor, Token, check};
use opwright_tests::{POOL, chosen_operators};

#[test]
fn every_operator_matches_its_reference() {
    let mut tokens = opwright_tests::tokens();
    if let Ok(expected) = std::env::var("OPWRIGHT_EXPECTED_ISAS") {
        assert_eq!(
            Token::available().map(|token| token.isa().name()).collect::<Vec<_>>().join(","),
            expected
        );
        tokens = vec![opwright::context().unwrap().token()];
    }

    let step = std::env::var("OPWRIGHT_SAMPLE_STEP").map_or(1, |step| step.parse().unwrap());
    let mut failures = Vec::new();
    for definition in chosen_operators() {
        let samples: Vec<_> =
            DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 1))).collect();
        assert!(!samples.is_empty(), "{} has no samples", definition.name);
        let checked = samples.iter().rev().step_by(step).try_for_each(|sample| {
            let args: Vec<_> = sample.iter().map(|value| value.map(Tensor::view)).collect();
            check::case(definition, &args, &tokens, &*POOL)
        });
        failures.extend(checked.err().map(|failure| failure.to_string()));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
