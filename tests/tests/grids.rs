//! Packing a weight that has been quantised before keeps its values.

use opwright::DType::{Bf16, F16, F32};
use opwright::{Context, DType, Draw, Quant, Tensor, bf16, context, f16, linear, pack, unpack};
use opwright_tests::{assert_close, everywhere, tensor};

/// Each mode, with the values of k that share a scale, and a K that ends in a short group.
const MODES: [(Quant, usize, usize); 6] = [
    (Quant::Int4, 32, 97),
    (Quant::Int4, 64, 131),
    (Quant::Int4, 128, 263),
    (Quant::Int8, 300, 300),
    (Quant::W8a8, 41, 41),
    (Quant::W4a8, 64, 160),
];
const CHANNELS: usize = 150;

fn levels(quant: Quant) -> usize {
    if matches!(quant, Quant::Int4 | Quant::W4a8) { 16 } else { 256 }
}

fn packed(cpu: &Context, weight: &Tensor, quant: Quant, group: usize) -> Tensor {
    pack(weight).quant(quant).group_size((levels(quant) == 16).then_some(group)).run(cpu).unwrap()
}

fn round_trip(cpu: &Context, weight: &Tensor, quant: Quant, group: usize) -> Tensor {
    unpack(&packed(cpu, weight, quant, group)).run(cpu).unwrap()
}

/// Each group has a random subset of the codes, and the scale and offset that `grid` draws given their number.
fn on_grids(
    dtype: DType,
    (quant, group, inner): (Quant, usize, usize),
    grid: impl Fn(&mut Draw, usize) -> [f32; 2],
) -> Tensor {
    let levels = levels(quant);
    let (mut codes, mut scale, mut offset) = (Vec::new(), 0.0, 0.0);
    Draw::new(dtype, 5).tensor(dtype, &[CHANNELS, inner], |draw, index| {
        if (index % inner).is_multiple_of(group) {
            [scale, offset] = grid(draw, levels);
            let count = [1, 2, 3, 5, levels / 2, levels][draw.below(6)];
            let first = draw.below(levels - count + 1);
            codes = match draw.below(2) {
                0 => (first..first + count).collect(),
                _ => draw.permutation(levels)[..count].to_vec(),
            };
        }
        let code = codes[draw.below(codes.len())] as f32 - (levels / 2) as f32;
        f64::from(scale * (code - offset))
    })
}

fn zero_point(draw: &mut Draw, levels: usize) -> f32 {
    if draw.below(2) == 0 { 0.0 } else { draw.below(levels) as f32 - (levels / 2) as f32 }
}

/// Bf16 has fewer than 256 levels on one side of zero, so a grid that it tells apart is centred.
fn is_too_coarse_for_offsets(dtype: DType, levels: usize) -> bool {
    dtype == Bf16 && levels == 256
}

/// A number as a mode with so many levels stores it.
fn stored(number: f64, levels: usize) -> f32 {
    if levels == 16 { bf16::from_f32(number as f32).to_f32() } else { number as f32 }
}

fn scale(draw: &mut Draw, levels: usize) -> f32 {
    let sign = [1.0, 1.0, -1.0][draw.below(3)];
    stored(sign * (5.0 * draw.number() - 6.0).exp2(), levels)
}

/// The groups in which `got` differs from `weight` by more than `share` of their greatest magnitude.
fn misses(weight: &Tensor, got: &Tensor, group: usize, share: f64) -> Vec<Vec<(f64, f64)>> {
    let pairs: Vec<_> = weight.to_f64().into_iter().zip(got.to_f64()).collect();
    let groups = pairs.chunks(weight.width()).flat_map(|channel| channel.chunks(group));
    let is_kept = |pairs: &[(f64, f64)]| {
        let greatest = pairs.iter().fold(0.0, |greatest, pair| pair.0.abs().max(greatest));
        pairs.iter().all(|(value, got)| (value - got).abs() <= share * greatest)
    };
    let distinct = |pairs: &[(f64, f64)]| {
        let mut pairs = pairs.to_vec();
        pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
        pairs.dedup();
        pairs
    };
    groups.filter(|pairs| !is_kept(pairs)).map(distinct).collect()
}

#[track_caller]
fn assert_kept(weight: &Tensor, got: &Tensor, mode: (Quant, usize, usize), share: f64) {
    let misses = misses(weight, got, mode.1, share);
    assert!(misses.is_empty(), "{weight:?} in {mode:?}: {} groups, such as {:?}", misses.len(), misses[0]);
}

#[test]
fn a_group_that_lacks_the_highest_codes_is_exact() {
    everywhere(|cpu, dtype| {
        let weight = tensor(dtype, &[17, 64], &[-8.0, -5.0, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0]);
        for &quant in Quant::ALL.iter().filter(|&&quant| quant != Quant::Fp8) {
            assert_eq!(round_trip(cpu, &weight, quant, 32).to_f64(), weight.to_f64(), "{quant:?}");
        }
    });
}

#[test]
fn any_subset_of_the_codes_is_exact_in_every_dtype() {
    everywhere(|cpu, dtype| {
        for mode @ (quant, group, _) in MODES {
            // No value needs more than the 8 bits of bf16.
            let weight = on_grids(dtype, mode, |draw, levels| {
                let power = 0.5f32.powi(draw.below(12) as i32);
                match levels {
                    16 => [
                        power * [1.0, 3.0, -1.0][draw.below(3)],
                        zero_point(draw, 16) + draw.below(4) as f32 / 4.0,
                    ],
                    _ => [power, zero_point(draw, levels)],
                }
            });
            assert_kept(&weight, &round_trip(cpu, &weight, quant, group), mode, 0.0);
        }
    });
}

#[test]
fn any_scale_that_the_format_holds_is_recovered_from_rounded_values() {
    let cpu = context().unwrap();
    for (&dtype, mode @ (quant, group, _)) in
        DType::FLOATS.iter().flat_map(|dtype| MODES.map(|mode| (dtype, mode)))
    {
        let weight = on_grids(dtype, mode, |draw, levels| {
            let offset =
                if is_too_coarse_for_offsets(dtype, levels) { 0.0 } else { zero_point(draw, levels) };
            [scale(draw, levels), offset]
        });
        assert_kept(&weight, &round_trip(&cpu, &weight, quant, group).cast(dtype).unwrap(), mode, 0.0);
    }
}

#[test]
fn a_scale_of_16_bits_is_recovered_where_products_tie() {
    let cpu = context().unwrap();
    for (dtype, mode @ (quant, group, _)) in
        [Bf16, F16].into_iter().flat_map(|dtype| [(dtype, MODES[3]), (dtype, MODES[4])])
    {
        let weight = on_grids(dtype, mode, |draw, levels| {
            let scale = scale(draw, levels);
            let scale =
                if dtype == Bf16 { bf16::from_f32(scale).to_f64() } else { f16::from_f32(scale).to_f64() };
            [
                scale as f32,
                if is_too_coarse_for_offsets(dtype, levels) { 0.0 } else { zero_point(draw, levels) },
            ]
        });
        assert_kept(&weight, &round_trip(&cpu, &weight, quant, group).cast(dtype).unwrap(), mode, 0.0);
    }
}

#[test]
fn an_offset_need_not_be_whole_or_near_the_codes() {
    let cpu = context().unwrap();
    for (&dtype, mode @ (quant, group, _)) in
        DType::FLOATS.iter().flat_map(|dtype| MODES.map(|mode| (dtype, mode)))
    {
        let weight = on_grids(dtype, mode, |draw, levels| {
            let reach = if is_too_coarse_for_offsets(dtype, levels) { 0.5 } else { levels as f64 };
            [scale(draw, levels), stored(draw.number() * reach, levels)]
        });
        assert_kept(&weight, &round_trip(&cpu, &weight, quant, group).cast(dtype).unwrap(), mode, 0.0);
    }
}

#[test]
fn groups_of_bytes_keep_a_symmetric_grid() {
    let cpu = context().unwrap();
    for (&dtype, (group, inner)) in
        DType::FLOATS.iter().flat_map(|dtype| [(32, 96), (64, 131), (128, 288)].map(|sizes| (dtype, sizes)))
    {
        let mode = (Quant::W8a8, group, inner);
        let weight = on_grids(dtype, mode, |draw, levels| [scale(draw, levels), 0.0]);
        let packed = pack(&weight).quant(Quant::W8a8).group_size(group).run(&cpu).unwrap();
        assert_kept(&weight, &unpack(&packed).run(&cpu).unwrap().cast(dtype).unwrap(), mode, 0.0);
    }
}

#[test]
fn what_has_been_unpacked_packs_to_the_same_values() {
    let cpu = context().unwrap();
    for mode @ (quant, group, inner) in MODES {
        let once = round_trip(&cpu, &Draw::new(F32, 9).floats(&[CHANNELS, inner]), quant, group);
        assert_kept(&once, &round_trip(&cpu, &once, quant, group), mode, 0.0);
    }
}

#[test]
fn a_scale_with_more_bits_than_int4_keeps_is_only_rounded() {
    let cpu = context().unwrap();
    for mode @ (quant, group, _) in MODES.into_iter().filter(|mode| levels(mode.0) == 16) {
        let weight = on_grids(F32, mode, |draw, levels| [scale(draw, 256), zero_point(draw, levels)]);
        // The least squared error is at most that of the true codes, with the scale rounded to bf16.
        for levels in misses(&weight, &round_trip(&cpu, &weight, quant, group), group, 0.0) {
            let error: f64 = levels.iter().map(|(value, got)| (value - got).powi(2)).sum();
            let bound: f64 = levels.iter().map(|(value, _)| (value / 256.0).powi(2)).sum();
            assert!(error <= bound, "{levels:?}");
        }
    }
}

#[test]
fn a_short_channel_is_no_worse_than_if_it_were_rounded_to_its_range() {
    let cpu = context().unwrap();
    for (&dtype, inner) in
        DType::FLOATS.iter().flat_map(|dtype| [1, 2, 3, 5, 9, 31].map(|inner| (dtype, inner)))
    {
        let weight = Draw::new(dtype, 4).floats(&[CHANNELS, inner]);
        let got = round_trip(&cpu, &weight, Quant::Int8, inner);
        assert_kept(&weight, &got, (Quant::Int8, inner, inner), 1.001 / 254.0);
    }
}

#[test]
fn every_route_multiplies_by_a_recovered_grid() {
    everywhere(|cpu, dtype| {
        for mode @ (quant, group, inner) in MODES {
            let weight = on_grids(dtype, mode, |draw, levels| {
                [[0.25, -0.25][draw.below(2)], zero_point(draw, levels)]
            });
            let (packed, values) = (packed(cpu, &weight, quant, group), weight.to_f64());
            for rows in [1, 30] {
                let x =
                    Tensor::from_fn(dtype, &[rows, inner], |i| f64::from(i / inner == i % inner)).unwrap();
                let columns: Vec<_> =
                    (0..rows * CHANNELS).map(|i| values[i % CHANNELS * inner + i / CHANNELS]).collect();
                assert_close(&linear(&x, &packed).run(cpu).unwrap(), &columns, 1e-4);
            }
        }
    });
}
