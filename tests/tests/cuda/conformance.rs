//! The definitions' own samples. `OPWRIGHT_ONLY=rope,add` limits it to those operators.

use opwright::check;

#[test]
fn every_operator_matches_its_reference() {
    let only = std::env::var("OPWRIGHT_ONLY").ok();
    let wanted = |name| only.as_ref().is_none_or(|only| only.split(',').any(|listed| listed.trim() == name));
    let mut failures = Vec::new();
    for definition in
        opwright::definitions().filter(|definition| definition.has_cuda() && wanted(definition.name))
    {
        let start = std::time::Instant::now();
        match check::samples_on(&crate::gpu(), definition, 1) {
            Ok(cases) => println!("{}: {cases} cases in {:.1?}", definition.name, start.elapsed()),
            Err(failure) => failures.push(failure.to_string()),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
