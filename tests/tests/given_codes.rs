//! Weights that come quantised in groups or as FP8, and the modes that store floats likewise.

use opwright::DType::{Bf16, F16, F32, I8, I32, I64, U8};
use opwright::Quant::{Fp8, Int4, Int8, W4a8, W8a8};
use opwright::{DType, Draw, ErrorKind, Isa, Pack, Tensor, Workspace, context, linear, pack, unpack};
use opwright_tests::{everywhere, tensor};

#[test]
fn w4a8_has_the_values_of_int4() {
    everywhere(|cpu, dtype| {
        for (group, inner) in [(32, 288), (64, 96), (128, 544), (64, 131), (128, 7)] {
            let weight = Draw::new(dtype, 2).floats(&[2, 17, inner]);
            let [int4, w4a8] = [Int4, W4a8].map(|quant| {
                unpack(&pack(&weight).quant(quant).group_size(group).run(cpu).unwrap()).run(cpu).unwrap()
            });
            assert_eq!(int4.to_f64(), w4a8.to_f64(), "{weight:?} in groups of {group}");
        }
    });
}

#[test]
fn every_k_is_read_back_from_the_shape() {
    let cpu = context().unwrap();
    for (inner, columns) in (0..300).flat_map(|inner| [(inner, 1), (inner, 16)]) {
        let codes = tensor(U8, &[columns, inner], &[3.0]);
        for group in [32, 64, 128, 256, 301] {
            let scales = tensor(F16, &[columns, inner.div_ceil(group)], &[1.0]);
            let indices = Tensor::from_fn(I32, &[inner], |k| ((inner - 1 - k) / group) as f64).unwrap();
            let call = |quant| pack(&codes).quant(quant).group_size(group).scales(&scales);
            for call in [call(W4a8), call(W8a8).group_indices(&indices), call(Fp8)] {
                let values = unpack(&call.run(&cpu).unwrap()).run(&cpu).unwrap();
                assert_eq!(values.shape(), [columns, inner], "in groups of {group}");
            }
        }
    }
}

#[test]
fn given_codes_unpack_as_f32_arithmetic_has_them() {
    let cpu = context().unwrap();
    let mut draw = Draw::new(F32, 7);
    for (quant, levels) in [(W4a8, 16), (W8a8, 256)] {
        for (dtype, low) in [(I8, -levels / 2), (U8, 0)] {
            let types = [None, Some(Bf16), Some(F16), Some(F32), Some(I8), Some(U8), Some(I32)];
            for (&scales, offsets) in
                DType::FLOATS.iter().flat_map(|scales| types.map(|offsets| (scales, offsets)))
            {
                let (inner, group) = [(544, 128), (192, 96), (70, 32), (512, 512)][draw.below(4)];
                let groups = usize::div_ceil(inner, group);
                let codes = draw.integers(dtype, &[18, inner], low..low + levels);
                let scales = draw.floats(&[18, groups]).cast(scales).unwrap();
                let offsets = offsets.map(|dtype| match dtype {
                    I8 => draw.integers(I8, &[18, groups], -128..128),
                    U8 => draw.integers(U8, &[18, groups], 0..256),
                    I32 => draw.integers(I32, &[18, groups], -1 << 23..1 << 23),
                    // Small ones have bits that would be lost if they moved with unsigned codes.
                    _ => draw.tensor(dtype, &[18, groups], |draw, _| draw.number().powi(5) * 20.0),
                });
                let call = pack(&codes).quant(quant).group_size(group).scales(&scales);
                let packed = offsets.iter().fold(call, Pack::offsets).run(&cpu).unwrap();

                let factors = scales.to_f64();
                let zero_points = offsets.as_ref().map_or(vec![0.0; 18 * groups], |offsets| offsets.to_f64());
                let value = |(index, code): (usize, f64)| {
                    let at = index / inner * groups + index % inner / group;
                    f64::from(factors[at] as f32 * (code as f32 - zero_points[at] as f32))
                };
                let expected: Vec<_> = codes.to_f64().into_iter().enumerate().map(value).collect();
                let got = unpack(&packed).run(&cpu).unwrap().to_f64();
                assert!(got == expected, "{quant:?}: {codes:?}, {scales:?}, {offsets:?}");
            }
        }
    }
}

#[test]
fn scales_take_no_more_room_than_they_need() {
    let cpu = context().unwrap();
    let codes = tensor(I8, &[64, 4096], &[1.0]);
    for (scales, offsets, bits) in
        [(F16, None, 4.125), (Bf16, Some(U8), 4.25), (F16, Some(F16), 4.25), (F16, Some(Bf16), 4.5)]
    {
        let scales = tensor(scales, &[64, 32], &[1.0]);
        let offsets = offsets.map(|dtype| tensor(dtype, &[64, 32], &[1.0]));
        let call = pack(&codes).quant(W4a8).group_size(128).scales(&scales);
        let packed = offsets.iter().fold(call, Pack::offsets).run(&cpu).unwrap();
        let excess = 8.0 * packed.len() as f64 / codes.len() as f64 - bits;
        assert!((0.0..0.04).contains(&excess), "{scales:?}, {offsets:?}: {excess}");
    }
    let packed = pack(&tensor(F32, &[64, 4096], &[1.0])).quant(Fp8).run(&cpu).unwrap();
    assert!(packed.len() < codes.len() * 101 / 100);
}

#[test]
fn a_row_of_fp8_has_the_same_bits_in_any_batch() {
    everywhere(|cpu, dtype| {
        let isa = cpu.token().isa();
        if dtype == Bf16 && matches!(isa, Isa::Amx | Isa::AmxModel | Isa::NeonI8mm) {
            return;
        }
        let mut draw = Draw::new(dtype, 3);
        for (group, inner) in [(None, 1031), (Some(32), 70), (Some(128), 288)] {
            let weight = pack(&draw.floats(&[77, inner])).quant(Fp8).group_size(group).run(cpu).unwrap();
            let x = draw.floats(&[50, inner]);
            let all = linear(&x, &weight).run(cpu).unwrap();
            for rows in [1, 2, 3, 4, 7, 13] {
                let few = linear(x.view().slice(0, 0..rows).unwrap(), &weight).run(cpu).unwrap();
                assert!(all.as_bytes().starts_with(few.as_bytes()), "{rows} rows of {x:?} on {isa}");
            }
        }
    });
}

#[test]
fn every_code_of_fp8_multiplies_as_it_unpacks() {
    everywhere(|cpu, dtype| {
        let codes = Tensor::from_fn(U8, &[256, 1], |code| code as f64).unwrap();
        let weight = pack(&codes).quant(Fp8).scales(&tensor(F32, &[], &[0.5])).run(cpu).unwrap();
        let values = unpack(&weight).run(cpu).unwrap().to_f64();
        assert_eq!(
            [values[1], values[8], values[126], values[254]],
            [0.5 / 512.0, 0.5 / 64.0, 224.0, -224.0]
        );
        for rows in [1, 20] {
            let out = linear(&tensor(dtype, &[rows, 1], &[1.0]), &weight).run(cpu).unwrap().to_f64();
            for ((code, &value), &got) in values.iter().enumerate().cycle().zip(&out) {
                assert!(
                    if code % 128 == 127 { got.is_nan() && value.is_nan() } else { got == value },
                    "{code}: {got}"
                );
            }
        }
    });
}

#[test]
fn bad_groups_are_named_and_nothing_is_written() {
    let cpu = context().unwrap();
    let codes = tensor(U8, &[2, 3, 80], &[3.0]);
    let scales = tensor(F32, &[2, 3, 3], &[1.0]);
    let call = || pack(&codes).quant(W4a8).scales(&scales);
    let indices = |last: i64| {
        let mut groups: Vec<_> = (0..160).map(|k| (79 - k % 80) / 32).collect();
        groups[159] = last;
        Tensor::from_slice(&groups, &[2, 80]).unwrap()
    };
    let good = call().group_indices(&indices(0)).run(&cpu).unwrap();
    let mut out = tensor(U8, good.shape(), &[7.0]);
    let mut refuse = |call: Pack<_>, argument: &str, kind| {
        let error = call.run_into(&cpu, [out.view_mut()], &mut Workspace::new()).unwrap_err();
        assert_eq!((error.argument(), error.kind()), (argument, kind), "{error}");
        assert!(out.as_bytes().iter().all(|&byte| byte == 7));
    };
    let bad = [3, -1, 1 << 32, 1, 2].map(indices);
    for (index, indices) in bad.iter().enumerate() {
        refuse(
            call().group_indices(indices),
            "group_indices",
            if index < 3 { ErrorKind::Index } else { ErrorKind::Value },
        );
    }
    let good = indices(0);
    let packed_zeros = tensor(I32, &[2, 3, 3], &[8.0, 8.0, 8.0, f64::from(0x7777_7777)]);
    refuse(call().group_indices(&good).offsets(&packed_zeros), "offsets", ErrorKind::Value);
    let wide = Tensor::from_fn(U8, &[2, 80, 3], |i| if i == 479 { 16.0 } else { 15.0 }).unwrap();
    let wide = pack(wide.view().transpose(1, 2).unwrap()).quant(W4a8).scales(&scales);
    refuse(wide.group_indices(&good), "weight", ErrorKind::Value);
}

#[test]
fn options_that_do_not_go_together_are_named() {
    let cpu = context().unwrap();
    let floats = tensor(F32, &[4, 96], &[1.0]);
    let codes = tensor(U8, &[4, 96], &[3.0]);
    let signed = tensor(I8, &[4, 96], &[3.0]);
    let per_channel = tensor(F32, &[4], &[1.0]);
    let per_group = tensor(F32, &[4, 3], &[1.0]);
    let per_block = tensor(F32, &[2, 3], &[1.0]);
    let indices = Tensor::from_fn(I64, &[96], |k| (k % 3) as f64).unwrap();
    let short = tensor(I64, &[95], &[0.0]);
    let given = |quant, scales| pack(&codes).quant(quant).scales(Tensor::view(scales));
    for (call, argument, kind) in [
        (pack(&floats).quant(W4a8).group_size(96), "group_size", ErrorKind::Value),
        (pack(&floats).quant(W8a8).group_size(0), "group_size", ErrorKind::Value),
        (pack(&floats).quant(W4a8).group_indices(&indices), "group_indices", ErrorKind::Value),
        (pack(&floats).quant(Fp8).group_rows(2), "group_rows", ErrorKind::Value),
        (given(W4a8, &per_group).group_size(48), "group_size", ErrorKind::Value),
        (given(W4a8, &per_group).group_size(0), "group_size", ErrorKind::Value),
        (given(W4a8, &per_group).group_size(64), "scales", ErrorKind::Shape),
        (given(W4a8, &per_channel).group_size(32), "scales", ErrorKind::Shape),
        (given(W4a8, &per_group).group_indices(&short), "group_indices", ErrorKind::Shape),
        (given(W8a8, &per_group), "scales", ErrorKind::Shape),
        (given(Int4, &per_group).group_indices(&indices), "group_indices", ErrorKind::Value),
        (given(Int8, &per_channel).group_indices(&indices), "group_indices", ErrorKind::Value),
        (given(Fp8, &per_group).group_size(32).group_indices(&indices), "group_indices", ErrorKind::Value),
        (given(Fp8, &per_channel).offsets(&per_channel), "offsets", ErrorKind::Value),
        (given(Fp8, &per_block).group_size(32), "scales", ErrorKind::Shape),
        (given(Fp8, &per_block).group_size(32).group_rows(0), "group_rows", ErrorKind::Value),
        (pack(&signed).quant(Fp8).scales(&per_channel), "weight", ErrorKind::Type),
    ] {
        let error = call.run(&cpu).unwrap_err();
        assert_eq!((error.argument(), error.kind()), (argument, kind), "{error}");
    }
}
