//! Packed weights, which the GPU reads as the CPU has written them.

use opwright::DType::{self, Bf16, F16, F32, I8, I32, U8};
use opwright::check::{self, Format};
use opwright::cuda::Stream;
use opwright::{
    Activation, BlockFormat, Call, Draw, ErrorKind, Quant, Tensor, context, embedding, ffn, fused_moe,
    gated_ffn, grouped_linear, linear, pack, unpack,
};
use opwright_tests::tensor;

use crate::{gpu, is_emulated, run, run_despite_error, runtime};

const Q4_K: Format = Format::Blocks(BlockFormat::Q4K);
const Q6_K: Format = Format::Blocks(BlockFormat::Q6K);
const Q8_0: Format = Format::Blocks(BlockFormat::Q8_0);
const MXFP4: Format = Format::Blocks(BlockFormat::Mxfp4);
const INT4: Format = Format::Mode(Quant::Int4, None);
const INT8: Format = Format::Mode(Quant::Int8, None);
const W4A8: Format = Format::Mode(Quant::W4a8, None);
const W8A8: Format = Format::Mode(Quant::W8a8, None);
const FP8: Format = Format::Mode(Quant::Fp8, None);

/// Holds a call to its reference, with its weights in these formats.
#[track_caller]
fn conforms_on<'a>(stream: &Stream, formats: &[Format], call: impl Call<'a>) {
    let definition = call.definition();
    // SAFETY: the check only reads the views, and runs on copies.
    let checked =
        unsafe { call.with_values(|args| check::packed_case_on_gpu(stream, definition, args, formats)) };
    if let Err(failure) = checked {
        panic!("{failure}");
    }
}

#[track_caller]
fn conforms<'a>(formats: &[Format], call: impl Call<'a>) {
    conforms_on(&gpu(), formats, call);
}

fn packed(format: Format, shape: &[usize]) -> Tensor {
    let draw = &mut Draw::new(Bf16, 3);
    format.pack(draw.floats(shape).view(), draw, &context().unwrap()).unwrap()
}

/// Every format that floats or blocks are packed in, each with a K that ends in a short superblock if it can.
fn formats() -> Vec<(Format, usize)> {
    let blocks = BlockFormat::ALL.iter().map(|&format| (Format::Blocks(format), 256 + format.block_values()));
    let mut all: Vec<_> = blocks.collect();
    all.extend([INT8, W8A8, FP8].map(|format| (format, 301)));
    for quant in [Quant::Int4, Quant::W4a8, Quant::W8a8, Quant::Fp8] {
        let sizes = [(32, 291), (64, 352), (128, 416)];
        all.extend(sizes.map(|(size, inner)| (Format::Mode(quant, Some(size)), inner)));
    }
    all
}

/// Codes as a checkpoint has them, `[2, 17, K]`: with every kind of stored scale, and every span.
fn given_codes() -> Vec<(Format, Tensor, usize)> {
    let draw = &mut Draw::new(F32, 5);
    let mut spans = [(32, 288), (64, 320), (128, 384), (256, 512), (96, 288), (64, 141)].into_iter().cycle();
    let mut all = Vec::new();
    // The types of the codes, the scales and the offsets.
    let kinds = [Bf16, F16, F32].into_iter().flat_map(|scales| [(I8, scales, None), (U8, scales, Some(U8))]);
    for (turn, (codes, scales, offsets)) in kinds.chain([(U8, F32, Some(F32))]).enumerate() {
        for (quant, levels) in [(Quant::W4a8, 16), (Quant::W8a8, 256), (Quant::Int4, 16)] {
            let (size, inner): (usize, usize) =
                if quant == Quant::Int4 { (32 << (turn % 3), 299) } else { spans.next().unwrap() };
            let lowest = if codes == I8 { -levels / 2 } else { 0 };
            let per_group = [2, 17, inner.div_ceil(size)];
            let codes = draw.integers(codes, &[2, 17, inner], lowest..lowest + levels);
            let scales = draw.tensor(scales, &per_group, |draw, _| draw.number());
            let near_middle = |draw: &mut Draw, _| (levels / 2) as f64 + 3.0 * draw.number().clamp(-2.0, 2.0);
            let offsets = offsets.map(|dtype| draw.tensor(dtype, &per_group, near_middle));
            let order = [draw.permutation(inner), draw.permutation(inner)].concat();
            let groups: Vec<_> = order.into_iter().map(|k| (k / size) as i64).collect();
            let groups = draw.indices(&[2, inner], &groups);

            let mut call = pack(&codes).quant(quant).group_size(size).scales(&scales);
            if let Some(offsets) = &offsets {
                call = call.offsets(offsets);
            }
            if quant != Quant::Int4 && turn % 3 != 1 {
                call = call.group_indices(&groups);
            }
            let weight = call.run(&context().unwrap()).unwrap();
            all.push((Format::Mode(quant, Some(size)), weight, inner));
        }
    }
    all
}

#[test]
fn every_format_unpacks_to_the_bits_that_the_cpu_finds() {
    let floats = [(Format::Floats, 37)];
    let own =
        formats().into_iter().chain(floats).map(|(format, inner)| (format, packed(format, &[2, 17, inner])));
    for (format, weight) in own.chain(given_codes().into_iter().map(|(format, weight, _)| (format, weight))) {
        let expected = unpack(&weight).run(&context().unwrap()).unwrap();
        assert!(run(unpack(&weight)).unwrap()[0].as_bytes() == expected.as_bytes(), "{format}");
    }
}

#[test]
fn every_format_in_every_tile() {
    let mut dtypes = DType::FLOATS.iter().cycle();
    for (format, inner) in formats() {
        // One row is prepared by the blocks that multiply it. Four counts make the types change places.
        for rows in [1, 3, 9, 17] {
            let draw = &mut Draw::new(*dtypes.next().unwrap(), 7);
            conforms(&[format], linear(&draw.floats(&[rows, inner]), &draw.floats(&[19, inner])));
        }
    }
}

#[test]
fn given_codes_with_every_kind_of_scale_and_an_order_for_each_group() {
    for ((format, weight, inner), &dtype) in
        given_codes().into_iter().zip([Bf16, F32, F16, Bf16].iter().cycle())
    {
        let draw = &mut Draw::new(dtype, 7);
        // The reference rounds blocks of x in the order of k. These values are exact in any order.
        let x = draw.integers(dtype, &[6, inner], -1..2);
        conforms(&[format], grouped_linear(&x, &weight, &draw.indices(&[2], &[2, 5])));
    }
}

#[test]
fn long_channels_wrap_around_the_stages() {
    let draw = &mut Draw::new(Bf16, 7);
    for format in [Q4_K, W8A8, INT4] {
        for (rows, columns, inner) in
            [(1, 17, 4608), (1, 400, 1280), (8, 5, 4608), (16, 17, 2304), (33, 49, 2304)]
        {
            conforms(&[format], linear(&draw.floats(&[rows, inner]), &draw.floats(&[columns, inner])));
        }
    }
}

#[test]
fn tiles_of_rows_and_of_panels_end_anywhere() {
    let draw = &mut Draw::new(F16, 7);
    for format in [MXFP4, FP8] {
        for (rows, columns) in [(1, 1601), (32, 16), (64, 65), (65, 15), (130, 290)] {
            let x = draw.floats(&[rows, 32]);
            let bias = draw.parameter(&[columns]);
            conforms(
                &[format],
                linear(&x, &draw.floats(&[columns, 32])).bias(&bias).activation(Activation::Gelu),
            );
        }
        let (x, weight) = (draw.floats(&[2, 64]), draw.floats(&[70, 64]));
        conforms(&[format], linear(&x, &weight).start(32).stop(51).bias(&draw.floats(&[19])).dtype(F32));
        let ends = draw.indices(&[4], &[1, 1, 70, 75]);
        let (weights, biases) = (draw.floats(&[4, 18, 32]), draw.parameter(&[4, 18]));
        conforms(&[format], grouped_linear(&draw.floats(&[80, 32]), &weights, &ends).bias(&biases));
    }
}

#[test]
fn the_largest_formats_fit_a_small_gpu() {
    // The emulator's second GPU has the shared memory of an sm_86.
    let stream = Stream::on(runtime().card(is_emulated().into()).unwrap()).unwrap();
    for (dtype, rows) in [(Bf16, 17), (F32, 16)] {
        let draw = &mut Draw::new(dtype, 7);
        for format in [Format::Mode(Quant::W8a8, Some(32)), Format::Mode(Quant::Fp8, Some(32))] {
            conforms_on(&stream, &[format], linear(&draw.floats(&[rows, 1030]), &draw.floats(&[49, 1030])));
        }
    }
}

#[test]
fn networks_mix_formats_and_keep_gate_and_up_together_or_apart() {
    for (dtype, rows) in [(Bf16, 1), (F32, 4), (F16, 18)] {
        let draw = &mut Draw::new(dtype, 7);
        let x = draw.floats(&[rows, 256]);
        let (both, half, down) = (draw.floats(&[64, 256]), draw.floats(&[32, 256]), draw.floats(&[20, 32]));
        conforms(&[Q4_K, Q8_0], gated_ffn(&x, &both, &down));
        conforms(&[INT4, Format::Floats], gated_ffn(&x, &both, &down));
        conforms(&[Format::Floats, MXFP4], ffn(&x, &half, &down).down_bias(&draw.floats(&[20])));
        let up = draw.floats(&[32, 256]);
        for [gate_format, up_format] in [[W4A8, W4A8], [INT8, INT8], [Q6_K, FP8]] {
            conforms(&[gate_format, W8A8, up_format], gated_ffn(&x, &half, &down).up(&up));
        }
        // The up rows start inside a panel.
        conforms(&[Q4_K, W4A8], gated_ffn(&x, &draw.floats(&[42, 256]), &draw.floats(&[20, 21])));
    }
}

#[test]
fn experts_with_slots_sorted_or_not() {
    let draw = &mut Draw::new(Bf16, 7);
    let (both, half, down) =
        (draw.floats(&[3, 64, 64]), draw.floats(&[3, 32, 64]), draw.floats(&[3, 64, 32]));
    let (up, bias) = (draw.floats(&[3, 32, 64]), draw.parameter(&[3, 64]));
    for tokens in [1, 5, 24] {
        let x = draw.floats(&[tokens, 64]);
        let (ids, weights) = (draw.integers(I32, &[tokens, 2], -1..3), draw.parameter(&[tokens, 2]));
        conforms(&[INT4, W8A8], fused_moe(&x, &both, &down, &ids, &weights));
        conforms(&[W4A8, Q8_0, W4A8], fused_moe(&x, &half, &down, &ids, &weights).up(&up));
        let clamped = fused_moe(&x, &both, &down, &ids, &weights).limit(1.3).up_offset(1.0).alpha(1.702);
        conforms(&[MXFP4, MXFP4], clamped.interleaved(true).gate_up_bias(&bias).down_bias(&bias));
    }
}

#[test]
fn tables_of_every_kind() {
    for &dtype in DType::FLOATS {
        let draw = &mut Draw::new(dtype, 7);
        let (ids, table) = (draw.indices(&[2, 2], &[34, 0, 17, 17]), draw.floats(&[35, 512]));
        for format in [Q6_K, INT4] {
            conforms(&[format], embedding(&ids, &table).dtype(dtype));
        }
        let floats = pack(&draw.floats(&[35, 301])).run(&context().unwrap()).unwrap();
        conforms(&[Format::Floats], embedding(&ids, &floats));
        crate::conforms(embedding(&ids, &draw.floats(&[35, 2056])));
    }
}

#[test]
fn a_row_that_is_not_finite_spoils_no_other() {
    for format in [Q4_K, Q8_0, W8A8, INT4] {
        for wild in [f64::NAN, f64::INFINITY] {
            let x = Tensor::from_fn(Bf16, &[3, 512], |i| if i == 512 + 300 { wild } else { 1.0 }).unwrap();
            let out = run(linear(&x, &packed(format, &[4, 512]))).unwrap()[0].to_f64();
            assert!(out.iter().enumerate().all(|(i, y)| y.is_finite() == (i / 4 != 1)), "{format}: {out:?}");
        }
    }
}

/// Asserts that the call reports `argument`, and that of its rows those that are `spoilt`, and no others, are NaN.
#[track_caller]
fn assert_reports<'a>(call: impl Call<'a>, argument: &str, words: &str, spoilt: &[bool]) {
    let (outputs, result) = run_despite_error(&gpu(), call);
    let error = result.unwrap_err();
    assert!(error.argument() == argument && error.to_string().contains(words), "{error}");
    let values = outputs[0].to_f64();
    for (row, &spoilt) in values.chunks(values.len() / spoilt.len()).zip(spoilt) {
        assert!(row.iter().all(|value| value.is_nan() == spoilt), "{row:?}");
    }
}

#[test]
fn a_bad_id_or_end_is_reported_and_its_rows_are_nan() {
    let tables =
        [tensor(Bf16, &[5, 256], &[1.0]), packed(Format::Floats, &[5, 256]), packed(Q4_K, &[5, 256])];
    for wild in [-1, 5, 1 << 32, i64::MIN] {
        let ids = Tensor::from_slice(&[4, wild, 0], &[3]).unwrap();
        for table in &tables {
            assert_reports(embedding(&ids, table), "ids", &format!("got {wild},"), &[false, true, false]);
        }
    }
    let (x, ends) = (tensor(Bf16, &[3, 256], &[1.0]), tensor(I32, &[2], &[1.0, 9.0]));
    assert_reports(
        grouped_linear(&x, &packed(Q4_K, &[2, 5, 256]), &ends),
        "ends",
        "got 9,",
        &[false, true, true],
    );
}

#[test]
fn a_damaged_header_is_reported_and_gives_nan() {
    let x = tensor(Bf16, &[2, 32], &[1.0]);
    let id = tensor(I32, &[1], &[0.0]);
    for (format, byte) in [(W4A8, 0), (INT4, 40), (Q8_0, 63)] {
        let good = packed(format, &[32, 32]);
        let mut bytes = good.as_bytes().to_vec();
        bytes[byte] = 201;
        let bad = Tensor::from_slice(&bytes, good.shape()).unwrap();
        let words = "the header that pack wrote for this shape, got 201,";
        assert_reports(linear(&x, &bad), "weight", words, &[true]);
        assert_reports(embedding(&id, &bad), "weight", words, &[true]);
        assert_reports(unpack(&bad), "packed", words, &[true]);
        assert_reports(gated_ffn(&x, &good, &good).up(&bad), "up", words, &[true]);
        assert_reports(gated_ffn(&x, &bad, &good).up(&good), "gate_up", words, &[true]);
        assert_reports(ffn(&x, &good, &bad), "down", words, &[true]);
    }
}

#[test]
fn what_has_no_kernel_is_refused_by_name() {
    let refused = |result: opwright::Result<Vec<Tensor>>, argument: &str| {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Unsupported, argument), "{error}");
    };
    let x = tensor(Bf16, &[8, 8], &[1.0]);
    refused(run(linear(&x, &packed(Format::Floats, &[8, 8]))), "weight");
    refused(run(linear(&x, &packed(INT8, &[8, 8])).dtype(F16)), "dtype");
    let (gate_up, down) = (packed(INT8, &[2, 16, 8]), packed(INT8, &[2, 8, 8]));
    let ids = tensor(I32, &[8, 8], &[0.0]);
    refused(run(fused_moe(&x, &gate_up, &down, &ids, &x).first_expert(1)), "first_expert");
}

#[test]
#[ignore = "for race detectors: each reuses its stages, and then their memory for the sums"]
fn each_quantised_tile_once() {
    let cpu = context().unwrap();
    for format in [W8A8, INT8] {
        for (rows, inner) in [(1, 4352), (2, 4352), (9, 2304), (17, 2304)] {
            let columns = if rows < 17 { 17 } else { 49 };
            let (x, weight) =
                (tensor(Bf16, &[rows, inner], &[1.0]), tensor(F32, &[columns, inner], &[127.0]));
            let weight = format.pack(weight.view(), &mut Draw::new(F32, 1), &cpu).unwrap();
            let out = run(linear(&x, &weight).dtype(F32)).unwrap()[0].to_f64();
            assert!(out.iter().all(|y| (y / (127 * inner) as f64 - 1.0).abs() < 1e-5), "{format}: {out:?}");
        }
    }
}
