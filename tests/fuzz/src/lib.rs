//! Fuzz targets for everything that opwright reads from outside. Each takes any bytes, and panics on a fault.
//!
//! `scripts/fuzz.sh` runs them under libFuzzer and AddressSanitizer. The tests run their seeds.
//!
//! ```
//! let target = opwright_fuzz::TARGETS.iter().find(|target| target.name == "command").unwrap();
//! assert!((target.run)(b"Cadd x=f32[2] y=f32[2]"));
//! assert!(!(target.run)(b"Cadd x=f32[2] y=f32[3"));
//! ```

mod acl;
mod command;
mod descriptors;
mod packed;
mod tree;

// The parsers of two programs, which have no library to link.
#[allow(dead_code, reason = "only the parsers are used")]
#[path = "../../../ffi/cli/src/call.rs"]
mod call;
#[path = "../../../packaging/installer/src/config.rs"]
mod config;
#[allow(dead_code, reason = "as above")]
#[path = "../../../ffi/cli/src/files/mod.rs"]
mod files;
#[path = "../../../ffi/cli/src/shuffle.rs"]
mod shuffle;
#[path = "../../../ffi/cli/src/source.rs"]
mod source;
#[path = "../../../ffi/cli/src/bench/workload/mod.rs"]
mod workload;

use opwright_tests::cases::Dice;

/// One thing that is fuzzed.
pub struct Target {
    /// What `scripts/fuzz.sh` calls it.
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// The inputs that fuzzing starts from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub static TARGETS: [Target; 4] = [
    Target { name: "descriptors", run: descriptors::run, seeds: random },
    Target { name: "packed", run: packed::run, seeds: random },
    Target { name: "command", run: command::run, seeds: command::seeds },
    Target { name: "tree", run: tree::run, seeds: tree::seeds },
];

fn random() -> Vec<Vec<u8>> {
    (0..3000).map(|seed| Dice::seeded(seed)[..256].to_vec()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_target_accepts_some_of_its_seeds_and_refuses_some() {
        for target in &super::TARGETS {
            let seeds = (target.seeds)();
            let accepted = seeds.iter().filter(|seed| (target.run)(seed)).count();
            let some = seeds.len().div_ceil(10)..seeds.len();
            assert!(some.contains(&accepted), "{}: {accepted} of {}", target.name, seeds.len());
        }
    }
}
