//! The model is strict: it catches a fault of each kind, in a small kernel and in the real ones.

use std::path::Path;
use std::ptr::slice_from_raw_parts;

use opwright::DType::{Bf16, F16, F32};
use opwright::ascend::Soc;
use opwright::{Tensor, add, linear, rms_norm};
use opwright_ascend_tests::last_fault;
use opwright_core::npu::{Launch, Queue, Tiles};
use opwright_device::ascend::Keys;
use opwright_tests::tensor;

use crate::{build, npu, open, run, sources};

/// In the order of `planted.asc`, after the first: the kind of each fault, and some of its words.
const FAULTS: [[&str; 2]; 18] = [
    ["capacity", "bytes of UB, which has"],
    ["capacity", "up to byte 260 of a buffer of 256"],
    ["alignment", "an operand 4 bytes into"],
    ["alignment", "not whole blocks"],
    ["order", "V reads UB with no wait for MTE2"],
    ["queue", "an empty queue"],
    ["queue", "has been freed"],
    ["queue", "never freed"],
    ["queue", "every buffer in use"],
    ["order", "V reads UB with no wait for V"],
    ["order", "S reads UB with no wait for V"],
    ["dtype", "a type that has none"],
    ["dtype", "a type that has none"],
    ["bounds", "a read of 256 bytes outside every global tensor, on core 1"],
    ["bounds", "a write of 256 bytes outside every global tensor, on core 0"],
    ["race", "two cores"],
    ["race", "two cores"],
    ["order", "never leaves the cache"],
];

/// Likewise for its mixed kernel.
const MIXED_FAULTS: [[&str; 2]; 6] = [
    ["race", "two cores"],
    ["queue", "would wait for ever"],
    ["queue", "never waited for"],
    ["race", "two cores"],
    ["capacity", "this kind of core lacks"],
    ["order", "no wait for its own move"],
];

/// With no fault, the kernel turns 128 ones into `result`.
fn faults_are_caught(kernel: &'static str, cores: u32, result: f64, faults: &[[&str; 2]]) {
    let npu = npu(Soc::Ascend910b);
    let ones = tensor(F32, &[128], &[1.0]);
    let (x, out) = (npu.card().copy_of(ones.as_bytes()).unwrap(), npu.card().allocate(ones.bytes()).unwrap());
    let attempt = |fault: usize| {
        let launch = Launch { name: "", kernel, key: None, tiles: Tiles { cores, ..Tiles::default() } };
        let params = [x.as_ptr().expose_provenance(), out.as_ptr().expose_provenance(), fault];
        // SAFETY: the model stops a kernel before it leaves its tensors.
        unsafe { npu.launch(&launch, slice_from_raw_parts(params.as_ptr().cast(), size_of_val(&params))) }
            .unwrap();
        npu.synchronize()
    };
    attempt(0).unwrap();
    let mut written = Tensor::zeros(F32, &[128]).unwrap();
    out.read(written.as_bytes_mut()).unwrap();
    assert_eq!(written.to_f64(), [result; 128]);
    for (index, &[kind, words]) in faults.iter().enumerate() {
        let error = attempt(index + 1).expect_err(words).to_string();
        assert!(last_fault() == kind && error.contains(words), "fault {}: {error}", index + 1);
    }
}

#[test]
fn each_planted_fault_is_caught_and_named() {
    faults_are_caught("planted", 2, 2.0, &FAULTS);
    faults_are_caught("planted_in_mixed", 1, 1.0, &MIXED_FAULTS);
}

#[test]
fn a_plan_for_larger_buffers_or_more_cores_overflows() {
    let (x, weight) = (tensor(F16, &[256, 1024], &[1.0]), tensor(F16, &[1024], &[1.0]));
    for (memory, kibibytes, name) in [(0, 512, "UB"), (1, 2048, "L1"), (2, 256, "L0A"), (4, 512, "L0C")] {
        let mut larger = npu(Soc::Ascend910b).npu();
        (larger.cube_cores, larger.vector_cores, larger.kibibytes[memory]) = (1, 1, kibibytes);
        if name == "L1" || name == "L0A" {
            larger.kibibytes[1..4].copy_from_slice(&[if name == "L1" { 2048 } else { 512 }, 256, 256]);
        }
        let npu = npu(Soc::Ascend910b).planning_for(larger);
        let result = if name == "UB" { run(&npu, rms_norm(&x, &weight)) } else { run(&npu, linear(&x, &x)) };
        let error = result.expect_err(name).to_string();
        assert!(last_fault() == "capacity" && error.contains(&format!("bytes of {name},")), "{error}");
    }
    let (fewer, column) =
        (open("Ascend910B3", crate::kernels(Soc::Ascend910b)).unwrap(), tensor(F32, &[48, 1024], &[1.0]));
    let error = run(&fewer.planning_for(Soc::Ascend910b.into()), add(&column, &column)).unwrap_err();
    assert!(error.to_string().contains("more cores than the chip has"), "{error}");
}

#[test]
fn a_real_kernel_with_one_line_broken_is_caught() {
    let faults = [
        ("common/base.h", "        flush_scalar_cache();", "", "order"),
        ("common/base.h", "        OW_ON_##UNIT;", "", "parameter"),
        ("add/norm.asc", "begin_scalar();", "", "order"),
        ("common/lanes.h", ", wait<ac::HardEvent::V_S>()", "", "queue"),
        ("common/lanes.h", ": ac::RoundMode::CAST_RINT", ": ac::RoundMode::CAST_NONE", "dtype"),
        ("common/tensors.h", "least<u64>(tiles.tile_rows, end - row)", "tiles.tile_rows", "bounds"),
    ];
    for (number, (file, line, broken, kind)) in faults.into_iter().enumerate() {
        let mut sources = sources(&["add"], Soc::Ascend910b);
        let text = sources.0.get_mut(Path::new(file)).unwrap();
        assert!(text.contains(line), "{file} has no {line}");
        *text = text.replace(line, broken);
        let npu = open(
            "Ascend910B1",
            &build(&format!("broken{number}"), &sources, Soc::Ascend910b, "bf16".parse::<Keys>().unwrap()),
        )
        .unwrap();
        let (x, row) = (tensor(Bf16, &[97, 40], &[1.0]), tensor(Bf16, &[40], &[1.0]));
        run(&npu, rms_norm(&x, &row))
            .and_then(|_| run(&npu, add(&x, &tensor(Bf16, &[], &[1.0]))))
            .expect_err(line);
        assert_eq!(last_fault(), kind);
    }
}
