//! The definitions' own samples, on every SoC.

use opwright::ascend::{Soc, Stream, Support};
use opwright::{DType, Draw, check};
use opwright_core::npu::Queue;

use crate::npu;

const ON_THE_CUBE: [&str; 8] = [
    "linear",
    "grouped_linear",
    "ffn",
    "gated_ffn",
    "fused_moe",
    "attention",
    "varlen_attention",
    "paged_attention",
];

fn every_operator_conforms(npu: &Stream, seed: u64) {
    let (soc, mut failures) = (npu.npu().soc, Vec::new());
    for definition in
        opwright::definitions().filter(|definition| definition.ascend_support() == Support::Kernels)
    {
        // A third of the samples are of each floating type, and some of `add`'s are integers.
        let thirds = match (soc, ON_THE_CUBE.contains(&definition.name)) {
            (Soc::KirinX90, true) => 0,
            (Soc::Ascend310p, true) => 1,
            (Soc::Ascend310p | Soc::KirinX90, false) => 2,
            _ => 3,
        };
        match check::samples_on_npu(npu, definition, seed) {
            Ok([passed, refused]) if definition.name == "add" => {
                assert_eq!([passed, passed + refused], [24 * thirds + 12, 108])
            }
            Ok([passed, _]) => {
                let mut samples = definition.samples(&mut Draw::new(DType::F16, seed));
                samples.retain(|sample| !opwright_tests::is_refused_on_npus(definition, sample));
                assert!(!samples.is_empty() && passed == thirds * samples.len(), "{definition:?}: {passed}");
            }
            Err(failure) => failures.push(failure.to_string()),
        }
        opwright_ascend_tests::take_calls();
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

macro_rules! on_each {
    ($($name:ident: $soc:ident,)+) => {$(
        #[test]
        fn $name() {
            every_operator_conforms(&npu(Soc::$soc), 1 + Soc::$soc as u64);
        }
    )+};
}
on_each! {
    on_the_310p: Ascend310p,
    on_the_910b: Ascend910b,
    on_the_910_93: Ascend910_93,
    on_the_950: Ascend950,
    on_the_kirin_x90: KirinX90,
}

/// With these, the samples fill many tiles, and K takes several turns in both L1 and L0.
fn conforms_with_tiny_buffers(soc: Soc) {
    let mut tiny = npu(soc).npu();
    tiny.kibibytes = [26, 8, 2, 2, 4];
    every_operator_conforms(&npu(soc).planning_for(tiny), 7);
}

#[test]
fn on_a_310p_with_tiny_buffers() {
    conforms_with_tiny_buffers(Soc::Ascend310p);
}

#[test]
fn on_a_950_with_tiny_buffers() {
    conforms_with_tiny_buffers(Soc::Ascend950);
}
