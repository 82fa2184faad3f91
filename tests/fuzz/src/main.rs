//! libFuzzer on the target that `OPWRIGHT_FUZZ` names. Its seeds are first written to the folder of that name.

#![no_main]

use std::sync::LazyLock;

use opwright_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("OPWRIGHT_FUZZ").unwrap_or_default();
    let target = TARGETS.iter().find(|target| target.name == name);
    target.unwrap_or_else(|| panic!("{name:?} is none of {:?}", TARGETS.each_ref().map(|target| target.name)))
});

fn write_seeds() {
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("{}/seed-{index}", TARGET.name), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
