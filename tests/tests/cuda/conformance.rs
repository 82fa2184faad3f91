//! The definitions' own samples. `OPWRIGHT_ONLY=rope,add` limits it to those operators.

use opwright::Expected;
use opwright::{DType, Draw, check, grouped_linear};
use opwright_tests::{cpu_only_samples, is_cpu_only, tensor};

#[test]
fn every_operator_matches_its_reference() {
    // The emulator would take minutes for every sample in every format.
    let period = if crate::is_emulated() { 11 } else { 1 };
    let mut failures = Vec::new();
    for definition in opwright_tests::chosen_operators().filter(|definition| definition.has_cuda()) {
        let start = std::time::Instant::now();
        match check::thinned_samples_on_gpu(&crate::gpu(), definition, 1, period) {
            Ok([cases, refused]) => {
                assert_eq!(refused, cpu_only_samples(definition), "{definition:?}");
                println!("{}: {cases} cases in {:.1?}", definition.name, start.elapsed());
            }
            Err(failure) => failures.push(failure.to_string()),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "for race detectors, which are too slow for every placement and find nothing new in them"]
fn each_sample_once() {
    for definition in opwright_tests::chosen_operators().filter(|definition| definition.has_cuda()) {
        // Whatever stops a race detector, its output says where.
        println!("{}", definition.name);
        // Every dtype has the same barriers.
        for mut sample in definition.samples(&mut Draw::new(DType::Bf16, 1)) {
            if is_cpu_only(definition, &sample) {
                continue;
            }
            // SAFETY: the views go to the one call below.
            let args = unsafe { definition.lend(&mut sample) };
            let expected = definition.reference(&args).unwrap();
            for (output, expected) in
                crate::gpu().call_with_copies(definition, &args).unwrap().iter().zip(expected)
            {
                let admits = |(got, expected): (f64, Expected)| expected.admits(got, output.dtype());
                assert!(output.to_f64().into_iter().zip(expected).all(admits), "{definition:?} of {args:?}");
            }
        }
    }
}

#[test]
#[ignore = "as above: no sample's K is long enough to reuse a stage of the pipeline"]
fn each_product_tile_once() {
    let ones = |shape: &[usize]| tensor(DType::Bf16, shape, &[1.0]);
    for rows in [8, 40, 100] {
        let ends = tensor(DType::I32, &[1], &[rows as f64]);
        let out = crate::run(grouped_linear(&ones(&[rows, 768]), &ones(&[1, 8, 768]), &ends)).unwrap();
        assert_eq!(out[0].to_f64(), vec![768.0; rows * 8]);
    }
}

#[test]
fn the_manual_says_where_each_kernel_has_run() {
    let page = include_str!("../../../docs/gpu.md");
    let has_run = |row: &&str| row.contains("| hardware") || row.contains("| emulated");
    let rows: String = page.lines().filter(has_run).collect();
    for definition in opwright_tests::chosen_operators() {
        assert_eq!(rows.contains(&format!("`{}`", definition.name)), definition.has_cuda(), "{definition:?}");
    }
}
