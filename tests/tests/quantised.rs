//! Quantised weights on inputs that have broken other libraries, and on bad ones.

use opwright::DType::{F32, I8, U8};
use opwright::{Draw, ErrorKind, Quant, Tensor, context, linear, pack, unpack};
use opwright_tests::{POOL, assert_close, everywhere, tensor};

#[test]
fn products_of_extreme_bytes_do_not_saturate() {
    everywhere(|cpu, dtype| {
        // A row's codes stop at 127 either side, so -128 is a code of -127 and a scale of 128 / 127.
        for (x, w, product) in [
            (127.0, 127.0, 1_032_256.0),
            (-128.0, -128.0, 1_048_576.0),
            (-128.0, 127.0, -1_040_384.0),
            (127.0, -128.0, -1_040_384.0),
        ] {
            for (quant, rows) in [(Quant::W8a8, 1), (Quant::W8a8, 33), (Quant::Int8, 1), (Quant::Int8, 33)] {
                let scales = tensor(F32, &[17], &[1.0 / 64.0]);
                let weight =
                    pack(&tensor(I8, &[17, 64], &[w])).quant(quant).scales(&scales).run(cpu).unwrap();
                let out = linear(&tensor(dtype, &[rows, 64], &[x]), &weight).run(cpu).unwrap();
                assert_close(&out, &vec![product / 64.0; rows * 17], 0.002);
            }
        }
    });
}

#[test]
fn a_row_of_zeros_is_quantised_to_zeros() {
    everywhere(|cpu, dtype| {
        let weight = pack(&tensor(I8, &[3, 13], &[1.0]))
            .quant(Quant::W8a8)
            .scales(&tensor(F32, &[3], &[1.0]))
            .run(cpu)
            .unwrap();
        let x = Tensor::from_fn(dtype, &[2, 13], |i| 2.0 * (i / 13) as f64).unwrap();
        let out = linear(&x, &weight).run(cpu).unwrap();
        assert_eq!(out.to_f64()[..3], [0.0; 3]);
        assert_close(&out, &[0.0, 0.0, 0.0, 26.0, 26.0, 26.0], 1e-5);
    });
}

#[test]
fn the_last_group_may_be_short() {
    everywhere(|cpu, dtype| {
        let (codes, scales) = (
            Tensor::from_fn(I8, &[3, 48], |i| (i / 48 + 1) as f64).unwrap(),
            tensor(F32, &[3, 2], &[1.0, 0.5]),
        );
        let weight = pack(&codes).quant(Quant::Int4).scales(&scales).run(cpu).unwrap();
        for rows in [1, 9, 70] {
            let out = linear(&tensor(dtype, &[rows, 48], &[1.0]), &weight).run(cpu).unwrap();
            assert_eq!(out.to_f64(), [40.0, 80.0, 120.0].repeat(rows));
        }
    });
}

#[test]
fn what_is_not_finite_spoils_only_its_own_channel_or_row() {
    everywhere(|cpu, dtype| {
        for (&quant, rows) in Quant::ALL.iter().flat_map(|quant| [(quant, 2), (quant, 20)]) {
            let spoilt = |shape: [usize; 2], at, with| {
                Tensor::from_fn(dtype, &shape, |i| if i == at { with } else { 1.0 }).unwrap()
            };
            let weight = pack(&spoilt([3, 40], 75, f64::INFINITY)).quant(quant).run(cpu).unwrap();
            let out = linear(&spoilt([rows, 40], 7, f64::NAN), &weight).run(cpu).unwrap().to_f64();
            assert!(
                out.iter().enumerate().all(|(i, sum)| sum.is_nan() == (i < 3 || i % 3 == 1)),
                "{quant:?}: {out:?}"
            );
        }
    });
}

#[test]
fn the_search_of_int4_beats_rounding_to_the_range() {
    let (cpu, weight) = (
        context().unwrap(),
        Draw::new(F32, 3).tensor(F32, &[64, 256], |draw, _| (0..6).map(|_| draw.number()).sum()),
    );
    let values = weight.to_f64();
    for group in [32, 64, 128] {
        let found =
            unpack(&pack(&weight).quant(Quant::Int4).group_size(group).run(&cpu).unwrap()).run(&cpu).unwrap();
        let searched: f64 = found.to_f64().iter().zip(&values).map(|(a, b)| (a - b).powi(2)).sum();
        let error = |group: &[f64]| -> f64 {
            let (low, high) =
                group.iter().fold((0.0f64, 0.0f64), |(low, high), &x| (low.min(x), high.max(x)));
            let step = (high - low) / 15.0;
            group.iter().map(|x| (((x - low) / step).round() * step + low - x).powi(2)).sum()
        };
        let plain: f64 = values.chunks(group).map(error).sum();
        assert!(searched < 0.95 * plain, "groups of {group}: {searched} against {plain}");
    }
}

#[test]
fn a_weight_quantised_on_one_instruction_set_opens_on_all() {
    let weight = Draw::new(F32, 1).floats(&[19, 70]);
    let contexts: Vec<_> = opwright_tests::tokens()
        .into_iter()
        .map(|token| opwright::Context::with_token(&*POOL, token))
        .collect();
    let identity = Tensor::from_fn(F32, &[70, 70], |i| f64::from(i % 71 == 0)).unwrap();
    for (&quant, writer) in
        Quant::ALL.iter().flat_map(|quant| contexts.iter().map(move |writer| (quant, writer)))
    {
        let packed = pack(&weight).quant(quant).run(writer).unwrap();
        let values = unpack(&packed).run(writer).unwrap();
        for reader in &contexts {
            assert_close(
                &linear(&identity, &packed).run(reader).unwrap(),
                &values.view().transpose(0, 1).unwrap().to_f64(),
                1e-6,
            );
        }
    }
}

#[test]
fn bad_options_and_codes_are_named() {
    let (cpu, floats, codes) =
        (context().unwrap(), tensor(F32, &[2, 40], &[1.0]), tensor(U8, &[2, 40], &[3.0, 16.0]));
    let (per_channel, per_group) = (tensor(F32, &[2], &[1.0]), tensor(F32, &[2, 2], &[1.0]));
    for (call, argument, kind) in [
        (pack(&floats).group_size(32), "group_size", ErrorKind::Value),
        (pack(&floats).quant(Quant::Int8).group_size(32), "group_size", ErrorKind::Value),
        (pack(&floats).quant(Quant::Int4).group_size(48), "group_size", ErrorKind::Value),
        (pack(&floats).quant(Quant::Int8).scales(&per_channel), "weight", ErrorKind::Type),
        (pack(&floats).quant(Quant::Int8).offsets(&per_channel), "offsets", ErrorKind::Value),
        (pack(&codes).quant(Quant::Int8), "weight", ErrorKind::Type),
        (pack(&codes).quant(Quant::Int4).scales(&per_channel), "scales", ErrorKind::Shape),
        (pack(&codes).quant(Quant::Int4).scales(&per_group), "weight", ErrorKind::Value),
    ] {
        let error = call.run(&cpu).unwrap_err();
        assert_eq!((error.argument(), error.kind()), (argument, kind), "{error}");
    }
}
