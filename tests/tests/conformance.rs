//! Every operator against its reference, at every instruction set of this processor.
//!
//! `OPWRIGHT_ONLY=rope,add` limits it to those operators. Under an emulator,
//! `OPWRIGHT_EXPECTED_ISAS` lists the instruction sets that must be found, and only the best is
//! checked, since the others have a processor of their own.

use opwright::{Token, check};
use opwright_tests::POOL;

#[test]
fn every_operator_matches_its_reference() {
    let mut tokens: Vec<Token> = Token::available().collect();
    if let Ok(expected) = std::env::var("OPWRIGHT_EXPECTED_ISAS") {
        assert_eq!(tokens.iter().map(|token| token.isa().name()).collect::<Vec<_>>().join(","), expected);
        tokens = vec![Token::best()];
    }
    let only = std::env::var("OPWRIGHT_ONLY").ok();
    let wanted = |name| only.as_ref().is_none_or(|only| only.split(',').any(|listed| listed.trim() == name));
    let mut failures = Vec::new();
    for definition in opwright::definitions().filter(|definition| wanted(definition.name)) {
        match check::samples(definition, &tokens, &*POOL, 1) {
            Ok(cases) => assert!(cases > 0, "{} has no samples", definition.name),
            Err(failure) => failures.push(failure.to_string()),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
