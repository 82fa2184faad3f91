//! Products whose results are known exactly, and special values.

use opwright::BlockFormat::{self, *};
use opwright::DType::{F32, I32, U8};
use opwright::check::Format;
use opwright::{Draw, Tensor, View, context, embedding, grouped_linear, linear, pack_blocks, unpack};
use opwright_tests::{assert_close, tensor};

use crate::{contexts, depth_above, formats, random_weight};

/// What a block's float scales are set to. Each has so few bits that sums stay exact.
#[derive(Clone, Copy)]
enum Scale {
    One,
    Huge,
    Tiny,
    /// Not a number, or as near to one as the format gets.
    Spoilt,
}

fn set_scale(block: &mut [u8], format: BlockFormat, scale: Scale) {
    // 1, -2^15, 2^-24 and NaN. A second scale, which is for minima, has the other sign.
    let half = [0x3c00u16, 0xf800, 0x0001, 0x7e00][scale as usize];
    let places: &[usize] = match format {
        Mxfp4 => return block[0] = [128, 200, 40, 255][scale as usize],
        Nvfp4 => return block[..4].fill([0x40, 0x7e, 0x01, 0x7f][scale as usize]),
        Nvfp4F32 => {
            block[..4].fill([0x38, 0x7e, 0x01, 0x38][scale as usize]);
            return block[36..40].copy_from_slice(&[2.0, -64.0, 0.5, f32::NAN][scale as usize].to_le_bytes());
        }
        Iq1M => {
            let nibbles = (0..4).map(|nibble| (half >> (4 * nibble)) as u8 & 15);
            let tops = block[49..].iter_mut().step_by(2);
            return tops.zip(nibbles).for_each(|(byte, nibble)| *byte = *byte & 15 | nibble << 4);
        }
        Q2K => &[80, 82],
        Q3K => &[108],
        Q6K => &[208],
        Q4K | Q5K | Q4_1 | Q5_1 => &[0, 2],
        _ => &[0],
    };
    for (&at, half) in places.iter().zip([half, half ^ 0x8000]) {
        block[at..at + 2].copy_from_slice(&half.to_le_bytes());
    }
}

/// The bytes of a block that have its integer scales, or the high bits of Q5_0 and Q5_1.
fn second_field(format: BlockFormat) -> std::ops::Range<usize> {
    match format {
        Q2K => 0..16,
        Q3K => 96..108,
        Q4K | Q5K => 4..16,
        Q6K => 192..208,
        Q5_0 => 2..6,
        Q5_1 => 4..8,
        Iq4Xs => 2..8,
        Iq1S => 34..50,
        Iq1M => 48..56,
        Iq2Xs => 66..74,
        Iq2S => 74..82,
        Iq3Xxs => 66..98,
        Iq3S => 106..110,
        _ => 0..0,
    }
}

/// The packed weight with a channel for each row of blocks, and its values.
fn packed(rows: &[Vec<u8>], format: BlockFormat) -> (Tensor, Vec<Vec<f64>>) {
    let cpu = context().unwrap();
    let blocks = Tensor::from_slice(&rows.concat(), &[rows.len(), rows[0].len()]).unwrap();
    let weight = pack_blocks(&blocks, format).run(&cpu).unwrap();
    let values = unpack(&weight).run(&cpu).unwrap();
    let channels = values.to_f64().chunks(values.width()).map(<[f64]>::to_vec).collect();
    (weight, channels)
}

/// Multiplies the rows one by one, as in decoding, and then thrice over, which is enough for the other routes.
fn assert_exact(rows: &[Vec<f64>], blocks: &[Vec<u8>], format: BlockFormat) {
    let (weight, channels) = packed(blocks, format);
    let dot = |row: &Vec<f64>, channel: &Vec<f64>| row.iter().zip(channel).map(|(x, w)| x * w).sum::<f64>();
    let sums: Vec<f32> =
        rows.iter().flat_map(|row| channels.iter().map(|channel| dot(row, channel) as f32)).collect();
    assert!(sums.iter().all(|sum| sum.is_finite()) && sums.iter().any(|&sum| sum != 0.0));

    let x = tensor(F32, &[3 * rows.len(), rows[0].len()], &rows.concat());
    for cpu in contexts() {
        for own in (0..rows.len()).map(|row| row..row + 1).chain(std::iter::once(0..x.rows())) {
            let got = linear(x.view().slice(0, own.clone()).unwrap(), &weight).run(&cpu).unwrap();
            let expected = sums.iter().cycle().skip(own.start * channels.len()).take(got.len());
            let expected: Vec<_> = expected.copied().collect();
            assert_eq!(got.as_slice::<f32>().unwrap(), expected, "{format:?} on {}", cpu.token().isa());
        }
    }
}

/// Of the blocks whose codes are one repeated byte, those with the greatest sums, for each extreme of the scales.
fn extreme_blocks(format: BlockFormat) -> Vec<Vec<u8>> {
    // The ends of unsigned fields, and those of a signed byte.
    let seconds: &[u8] = if second_field(format).is_empty() { &[0] } else { &[0x00, 0xff, 0x7f, 0x80] };
    let mut extremes = Vec::new();
    for &second in seconds {
        let candidate = |codes: u8| {
            let mut block = vec![codes; format.block_bytes()];
            block[second_field(format)].fill(second);
            set_scale(&mut block, format, Scale::One);
            block
        };
        let candidates: Vec<_> = (0..=u8::MAX).map(candidate).collect();
        let (_, values) = packed(&candidates, format);
        for measure in [|w: &f64| *w, |w: &f64| -w, |w: &f64| w.abs()] {
            let total = |index: &usize| values[*index].iter().map(measure).sum::<f64>();
            let best = (0..values.len()).max_by(|a, b| total(a).total_cmp(&total(b))).unwrap();
            extremes.push(candidates[best].clone());
        }
    }
    extremes
}

#[test]
fn no_sum_of_extreme_codes_and_scales_saturates_or_wraps() {
    const INNER: usize = 512;
    for &format in BlockFormat::ALL {
        let repeated = |block: &Vec<u8>| block.repeat(INNER / format.block_values());
        let extremes = extreme_blocks(format);
        let (_, values) = packed(&extremes.iter().map(repeated).collect::<Vec<_>>(), format);

        let signs: [&[f64]; 4] = [&[1.0], &[-1.0], &[1.0, -1.0], &[1.0, 1.0, -1.0, -1.0]];
        // With a channel's own signs, all of its products are positive.
        let patterns = signs.into_iter().chain(values.iter().skip(2).step_by(3).map(Vec::as_slice));
        let row =
            |signs: &[f64]| signs.iter().cycle().take(INNER).map(|&sign| 127f64.copysign(sign)).collect();

        let mut blocks = Vec::new();
        for scale in [Scale::One, Scale::Huge, Scale::Tiny] {
            for mut block in extremes.iter().cloned() {
                set_scale(&mut block, format, scale);
                blocks.push(repeated(&block));
            }
        }
        assert_exact(&patterns.map(row).collect::<Vec<_>>(), &blocks, format);
    }
}

fn random_row(format: BlockFormat, inner: usize, draw: &mut Draw) -> Vec<u8> {
    let mut row: Vec<_> =
        (0..inner / format.block_values() * format.block_bytes()).map(|_| draw.below(256) as u8).collect();
    row.chunks_mut(format.block_bytes()).for_each(|block| set_scale(block, format, Scale::One));
    row
}

/// One dropped or misplaced term cannot hide in a tolerance.
fn assert_exact_on_small_integers(format: BlockFormat, channels: usize, draw: &mut Draw) {
    let inner = depth_above(512, Format::Blocks(format));
    let blocks: Vec<_> = (0..channels).map(|_| random_row(format, inner, draw)).collect();
    // Each block has one element of 127, so its scale is 1.
    let mut row = |peak: usize| {
        (0..inner).map(|k| if k % 32 == peak { 127.0 } else { draw.below(7) as f64 - 3.0 }).collect()
    };
    assert_exact(&[0, 5, 14, 19, 31].map(&mut row), &blocks, format);
}

#[test]
fn products_of_small_integers_are_exact() {
    let draw = &mut Draw::new(F32, 1);
    BlockFormat::ALL.iter().for_each(|&format| assert_exact_on_small_integers(format, 35, draw));
}

/// The number of panels decides how many are read side by side, and in how many rounds.
#[test]
fn so_they_are_with_any_number_of_panels() {
    let draw = &mut Draw::new(F32, 5);
    for panels in [1, 2, 4, 6, 7, 8, 12, 15, 16, 21, 36] {
        for format in [Q4_0, Q6K] {
            assert_exact_on_small_integers(format, 16 * panels - 3, draw);
        }
    }
}

#[test]
fn rows_of_any_magnitude_keep_to_themselves() {
    const ROWS: usize = 21;
    for format in formats() {
        let inner = depth_above(256, format);
        let weight = random_weight(format, &[17, inner]);
        let usual = Draw::new(F32, 2).floats(&[inner]).to_f64();
        // Powers of two change no code. The last three rows have one element that is not finite.
        let factors = [1.0, 0.0, 2f64.powi(-90), 2f64.powi(100), 1.0, 1.0, 1.0];
        let specials = [(4, 0, f64::NAN), (5, inner - 1, f64::INFINITY), (6, 100, f64::NEG_INFINITY)];
        let mut values: Vec<_> =
            factors.iter().flat_map(|factor| usual.iter().map(move |x| x * factor)).collect();
        specials.into_iter().for_each(|(row, k, special)| values[row * inner + k] = special);
        let subnormal = tensor(F32, &[1, inner], &[1e-42, -3e-39]);

        for cpu in contexts() {
            for rows in [factors.len(), ROWS] {
                let sums = linear(&tensor(F32, &[rows, inner], &values), &weight).run(&cpu).unwrap().to_f64();
                assert!(sums[..17].iter().all(|sum| sum.is_finite() && *sum != 0.0));
                for (index, &sum) in sums.iter().enumerate() {
                    let row = index / 17 % factors.len();
                    let is_right =
                        if row < 4 { sum == sums[index % 17] * factors[row] } else { sum.is_nan() };
                    assert!(is_right, "{format} on {}: row {row} has {sum}", cpu.token().isa());
                }
            }
            assert_close(&linear(&subnormal, &weight).run(&cpu).unwrap(), &[0.0; 17], 3e-39 * inner as f64);
        }
    }
}

#[test]
fn a_scale_that_is_not_finite_spoils_only_its_channel() {
    let draw = &mut Draw::new(F32, 3);
    // NVFP4 has no such scale.
    for &format in BlockFormat::ALL.iter().filter(|&&format| format != Nvfp4) {
        let mut blocks: Vec<_> = (0..18).map(|_| random_row(format, 512, draw)).collect();
        let (sound, _) = packed(&blocks, format);
        set_scale(&mut blocks[5][format.block_bytes()..], format, Scale::Spoilt);
        let (spoilt, _) = packed(&blocks, format);
        for x in [1, 15].map(|rows| draw.scaled(&[rows, 512], 1000.0)) {
            for cpu in contexts() {
                let [sound, spoilt] = [&sound, &spoilt].map(|weight| linear(&x, weight).run(&cpu).unwrap());
                for (index, (sound, got)) in sound.to_f64().into_iter().zip(spoilt.to_f64()).enumerate() {
                    let is_right = if index % 18 == 5 { !got.is_finite() } else { got == sound };
                    assert!(is_right, "{format:?} on {}: {got} at {index}", cpu.token().isa());
                }
            }
        }
    }
}

#[test]
fn any_extent_may_be_zero() {
    for format in formats() {
        for [groups, columns, inner, rows] in [[0, 3, 256, 2], [2, 0, 256, 2], [2, 3, 0, 20], [2, 3, 256, 0]]
        {
            let weight = random_weight(format, &[groups, columns, inner]);
            let x = tensor(F32, &[rows, inner], &[1.0]);
            let ends = tensor(I32, &[groups], &[rows as f64]);
            let bias = tensor(F32, &[groups, columns], &[3.0]);
            for cpu in contexts() {
                assert_eq!(unpack(&weight).run(&cpu).unwrap().shape(), [groups, columns, inner]);
                let out = grouped_linear(&x, &weight, &ends).bias(&bias).run(&cpu).unwrap();
                assert_eq!(out.shape(), [rows, columns]);
                assert_eq!(out.to_f64(), vec![if groups == 0 { 0.0 } else { 3.0 }; rows * columns]);
            }
        }
    }
}

#[test]
fn a_weight_may_start_at_any_byte() {
    for format in formats() {
        let inner = depth_above(256, format);
        let weight = random_weight(format, &[33, inner]);
        let ids = tensor(I32, &[2], &[32.0, 3.0]);
        let many = Draw::new(F32, 4).floats(&[15, inner]);
        for (cpu, shift) in contexts().zip([1, 2, 7, 33].into_iter().cycle()) {
            let mut memory = Tensor::zeros(U8, &[shift + weight.len()]).unwrap();
            memory.as_bytes_mut()[shift..].copy_from_slice(weight.as_bytes());
            let shifted = View::from_bytes(&memory.as_bytes()[shift..], *weight.layout()).unwrap();
            let results = |weight: View| {
                let one = many.view().slice(0, 0..1).unwrap();
                [
                    linear(one, weight).run(&cpu),
                    linear(&many, weight).run(&cpu),
                    embedding(&ids, weight).run(&cpu),
                ]
                .map(|out| out.unwrap().to_f64())
            };
            assert!(results(shifted) == results(weight.view()), "{format} on {}", cpu.token().isa());
        }
    }
}
