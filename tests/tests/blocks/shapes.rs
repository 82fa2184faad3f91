//! What a packed weight's shape says, and the shapes that are refused.

use std::collections::BTreeSet;

use opwright::DType::{Bf16, F16, F32, I8, I32, U8};
use opwright::ascend::{Npu, Soc};
use opwright::cuda::Gpu;
use opwright::{
    BlockFormat, ErrorKind, Hardware, Layout, Plan, Quant, Tensor, Value, context, linear, pack, pack_blocks,
};
use opwright_core::reference::indices;
use opwright_gemm::{WeightShape, format};
use opwright_tests::tensor;

use crate::{formats, random_weight};

fn decode(shape: &[usize]) -> Option<WeightShape> {
    WeightShape::new("weight", &Layout::new(U8, shape).ok()?).ok()
}

/// The word at this place in a weight's header.
fn header_word(shape: &WeightShape, index: usize) -> u64 {
    u64::from_le_bytes(format::header(shape).as_chunks().0[index])
}

/// Every list of so many factors with a product of at most `most`.
fn factors(axes: usize, most: usize) -> Vec<Vec<usize>> {
    if axes == 0 {
        return vec![Vec::new()];
    }
    let with =
        |first| factors(axes - 1, most / first).into_iter().map(move |rest| [vec![first], rest].concat());
    (1..=most).flat_map(with).collect()
}

/// Asserts that `weight` is read back from its shape, with many an E and N.
fn assert_round_trips(mut weight: WeightShape) {
    let all_groups = [None, Some(0), Some(1), Some(3), Some(256)];
    let all_columns = [0, 1, 2, 15, 16, 17, 4096, 151_936];
    for index in indices(&[all_groups.len(), all_columns.len()]) {
        weight.grouped = all_groups[index[0]].is_some();
        weight.groups = all_groups[index[0]].unwrap_or(1);
        weight.columns = all_columns[index[1]];
        let layout = format::encode(&weight).unwrap();
        assert_eq!(decode(layout.shape()), Some(weight), "{layout}");
    }
}

#[test]
fn every_format_of_version_2_is_read_back_from_its_shape() {
    let mut numbers = BTreeSet::new();
    // A tail of version 2 is five small factors and a length, so trying them all finds each format.
    for factors in factors(5, 24) {
        let found = (0..400).filter_map(|length| decode(&[&[16], &factors[..], &[length]].concat()));
        let mut found = found.filter(|weight| header_word(weight, 1) == 2);
        let Some(mut weight) = found.next() else { continue };
        assert!(numbers.insert(header_word(&weight, 2)), "{weight:?} has two tails");
        let least = weight.inner;
        let step = found.next().expect("a format takes more than one K").inner - least;
        for steps in (0..19).chain([63, 64, 127, 128, 129, 448, 1001]) {
            weight.inner = least + steps * step;
            assert_round_trips(weight);
        }
    }
    assert!((0..BlockFormat::ALL.len() as u64).all(|number| numbers.contains(&number)));
    // The grouped formats have a number for each kind of scale, span and remainder of K.
    assert!(numbers.len() > 200, "{numbers:?}");
}

#[test]
fn no_shape_of_version_1_is_taken_for_one_of_version_2() {
    let cpu = context().unwrap();
    let floats = [F32, F16, Bf16].map(|dtype| tensor(dtype, &[1, 1], &[1.0]));
    let codes = tensor(I8, &[1, 1], &[1.0]);
    let mut calls = Vec::from(floats.each_ref().map(pack));
    calls.extend([Quant::Int8, Quant::W8a8].map(|quant| pack(&floats[0]).quant(quant)));
    for size in [32, 64, 128] {
        calls.push(pack(&floats[0]).quant(Quant::Int4).group_size(size));
        calls.push(pack(&codes).quant(Quant::Int4).group_size(size).scales(&floats[0]));
    }
    for call in calls {
        let mut weight = decode(call.run(&cpu).unwrap().shape()).unwrap();
        assert_eq!(header_word(&weight, 1), 1);
        for inner in (0..70).chain([255, 256, 257, 4096, 11_007]) {
            weight.inner = inner;
            assert_round_trips(weight);
        }
    }
}

#[test]
fn bad_blocks_are_named() {
    let cpu = context().unwrap();
    for &format in BlockFormat::ALL {
        let (bytes, values) = (format.block_bytes(), format.block_values());
        let whole = format!("whole {} blocks, of {bytes} bytes for {values} values", format.name());
        for (dtype, shape, kind, words) in [
            (U8, &[4, bytes - 1][..], ErrorKind::Shape, &whole[..]),
            (U8, &[2, 4, 2 * bytes + 1], ErrorKind::Shape, &whole),
            (U8, &[bytes], ErrorKind::Shape, "[N, bytes] or [E, N, bytes]"),
            (U8, &[1, 1, 1, bytes], ErrorKind::Shape, "[N, bytes] or [E, N, bytes]"),
            (I8, &[4, bytes], ErrorKind::Type, "u8"),
        ] {
            let error = pack_blocks(&Tensor::zeros(dtype, shape).unwrap(), format).run(&cpu).unwrap_err();
            assert_eq!((error.argument(), error.kind()), ("blocks", kind), "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }

        let weight = pack_blocks(&Tensor::zeros(U8, &[4, bytes]).unwrap(), format).run(&cpu).unwrap();
        let error = linear(&tensor(F32, &[1, values + 1], &[1.0]), &weight).run(&cpu).unwrap_err();
        assert_eq!((error.argument(), error.kind()), ("weight", ErrorKind::Shape), "{error}");
        assert!(error.to_string().ends_with(&format!("packed {}[4, {values}]", format.name())), "{error}");
    }
    assert!("q4_2".parse::<BlockFormat>().unwrap_err().to_string().contains("q4_k"));
}

#[test]
fn plans_for_a_gpu_take_them_and_those_for_an_npu_refuse_them() {
    let npu = Npu::from(Soc::Ascend910b);
    for (hardware, device) in [(Hardware::from(Gpu::H100), Gpu::H100.device), (npu.into(), npu.device)] {
        for format in formats() {
            let plain = |dtype, shape: &[usize]| Layout::new(dtype, shape).unwrap();
            let packed = |shape: &[usize]| *random_weight(format, shape).layout();
            let x = plain(F16, &[2, 256]);
            let routing = [plain(I32, &[2, 1]), plain(F32, &[2, 1])];
            for (name, argument, args) in [
                ("linear", "weight", vec![x, packed(&[1, 256])]),
                ("grouped_linear", "weight", vec![x, packed(&[1, 1, 256]), plain(I32, &[1])]),
                ("ffn", "down", vec![x, plain(F16, &[256, 256]), packed(&[1, 256])]),
                ("gated_ffn", "gate_up", vec![x, packed(&[2, 256]), plain(F16, &[256, 1])]),
                (
                    "fused_moe",
                    "gate_up",
                    [&[x, packed(&[1, 2, 256]), plain(F16, &[1, 256, 1])][..], &routing].concat(),
                ),
            ] {
                let definition = opwright::find(name).unwrap();
                let args = args.into_iter().map(|layout| Value::Tensor(layout.on(device))).collect();
                let plan = Plan::new(definition, definition.with_defaults(args).unwrap(), None, &hardware);
                if device == Gpu::H100.device {
                    assert!(plan.unwrap().phases().iter().any(|phase| phase.kernel == "quantised_panels"));
                    continue;
                }
                let error = plan.unwrap_err();
                assert_eq!((error.argument(), error.kind()), (argument, ErrorKind::Unsupported), "{error}");
                assert!(error.to_string().contains("expected a plain weight"), "{error}");
            }
        }
    }
}
