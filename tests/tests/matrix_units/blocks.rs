//! Block formats have the same bits on a matrix unit as on the vector kernels.

use opwright::DType::{F32, I8, I32};
use opwright::{
    BlockFormat, Context, Draw, Isa, Quant, Serial, Tensor, Token, fused_moe, gated_ffn, grouped_linear,
    linear, pack, pack_blocks,
};
use opwright_tests::tensor;

use super::contexts;

/// One format for each kernel of AMX, with offsets where it can have them.
const ONE_OF_EACH_KIND: [BlockFormat; 3] = [BlockFormat::Q4K, BlockFormat::Q5_1, BlockFormat::Nvfp4];

fn vectors() -> Context<'static> {
    let token = Token::available().filter(|token| token.matrix_unit().is_none()).last().unwrap();
    Context::with_token(&Serial, token)
}

fn random_weight(format: BlockFormat, draw: &mut Draw, shape: &[usize]) -> Tensor {
    pack_blocks(&format.random_blocks(draw, shape), format).run(&vectors()).unwrap()
}

/// Returns the values. The signs of zeros must agree too, but any NaN stands for any other.
#[track_caller]
fn same_bits(what: &str, run: impl Fn(&Context) -> Tensor) -> Vec<f64> {
    let expected = run(&vectors()).to_f64();
    for cpu in contexts() {
        for (at, (got, expected)) in run(&cpu).to_f64().iter().zip(&expected).enumerate() {
            let same = got.to_bits() == expected.to_bits() || got.is_nan() && expected.is_nan();
            assert!(same, "{what} on {}: element {at} is {got:e}, not {expected:e}", cpu.token().isa());
        }
    }
    expected
}

#[test]
fn the_unit_takes_over_from_a_few_rows() {
    let mut draw = Draw::new(F32, 1);
    for (format, on_amx) in ONE_OF_EACH_KIND.into_iter().zip(["amx_planes", "amx_groups", "amx_groups"]) {
        let weight = random_weight(format, &mut draw, &[32, 256]);
        for cpu in contexts() {
            let mut kernel = |rows: usize| {
                let plan = linear(&draw.floats(&[rows, 256]), &weight).plan(&cpu.hardware(), None).unwrap();
                plan.phases().last().unwrap().kernel
            };
            let (rows, name) =
                if cpu.token().isa() == Isa::NeonI8mm { (5, "smmla_blocks") } else { (8, on_amx) };
            assert_eq!(kernel(rows), name);
            assert_ne!(kernel(rows - 1), name);
        }
    }
}

#[test]
fn every_format_at_the_edges_of_the_tiles() {
    let mut draw = Draw::new(F32, 2);
    for &format in BlockFormat::ALL {
        // Where the format allows it, the last superblock is short, by less than half and by more.
        for (inner, columns, heights) in
            [(576, 37, &[5, 7, 8, 17, 33][..]), (192, 16, &[6, 15, 16, 31, 32, 50])]
        {
            let inner = usize::next_multiple_of(inner, format.block_values());
            let weight = random_weight(format, &mut draw, &[columns, inner]);
            for &rows in heights {
                let x = draw.floats(&[rows, inner]);
                let what = format!("{format:?}, {rows} by {columns} by {inner}");
                let out = same_bits(&what, |cpu| linear(&x, &weight).run(cpu).unwrap());
                assert!(out.iter().all(|sum| sum.is_finite()), "{what}");
            }
        }
    }
}

#[test]
fn codes_in_groups() {
    let mut draw = Draw::new(F32, 6);
    for (quant, codes) in [(Quant::W4a8, -8..8), (Quant::W8a8, -128..128)] {
        // The last K ends inside a block.
        for (group, inner) in [(32, 352), (128, 640), (64, 300)] {
            let x = draw.floats(&[19, inner]);
            let codes = draw.integers(I8, &[37, inner], codes.clone());
            let scales = draw.floats(&[37, usize::div_ceil(inner, group)]);
            let zero_points = draw.scaled(scales.shape(), 8.0);
            let symmetric = || pack(&codes).quant(quant).group_size(group).scales(&scales);
            for call in [symmetric(), symmetric().offsets(&zero_points)] {
                let weight = call.run(&vectors()).unwrap();
                let what = format!("{quant:?} in groups of {group}");
                let out = same_bits(&what, |cpu| linear(&x, &weight).run(cpu).unwrap());
                assert!(out.iter().all(|sum| sum.is_finite()), "{what}");
            }
        }
    }
}

#[test]
fn across_every_block_of_the_loop_nest() {
    let mut draw = Draw::new(F32, 3);
    for format in ONE_OF_EACH_KIND {
        // Several blocks of K, with columns that take turns on them; of NC columns; of MC rows; and no K at all.
        for (rows, columns, inner) in [(50, 70, 1280), (50, 290, 256), (530, 18, 256), (9, 20, 0)] {
            let weight = random_weight(format, &mut draw, &[columns, inner]);
            let x = draw.floats(&[rows, inner]);
            let bias = draw.floats(&[columns]);
            same_bits(&format!("{format:?}, {rows} by {columns} by {inner}"), |cpu| {
                // One thread has the widest tasks.
                linear(&x, &weight).bias(&bias).run(&Context::with_token(&Serial, cpu.token())).unwrap()
            });
        }
    }
}

#[test]
fn grouped_gated_and_combined_products() {
    let mut draw = Draw::new(F32, 4);
    for format in ONE_OF_EACH_KIND {
        let x = draw.floats(&[56, 256]);
        // Groups for the vector kernels lie between groups for the matrix unit, and the last has a short tile.
        let ends = tensor(I32, &[6], &[1.0, 34.0, 34.0, 38.0, 45.0, 56.0]);
        let experts = random_weight(format, &mut draw, &[6, 20, 256]);
        same_bits(&format!("{format:?} in groups"), |cpu| {
            grouped_linear(&x, &experts, &ends).run(cpu).unwrap()
        });

        // With 24 hidden columns, the up half starts inside a panel. `down` only copies.
        let gate_up = random_weight(format, &mut draw, &[48, 256]);
        let down = Tensor::from_fn(F32, &[24, 24], |at| f64::from(at % 25 == 0)).unwrap();
        same_bits(&format!("{format:?}, gated"), |cpu| gated_ffn(&x, &gate_up, &down).run(cpu).unwrap());

        // The experts have 18, 3 and 15 rows.
        let x = draw.floats(&[18, 256]);
        let ids = tensor(I32, &[18, 2], &[0.0, 1.0, 2.0, 0.0, 0.0, 2.0, 0.0, 2.0, 0.0, 2.0, 2.0, 0.0]);
        let scales = draw.floats(&[18, 2]);
        let gate_up = random_weight(format, &mut draw, &[3, 512, 256]);
        let down = random_weight(format, &mut draw, &[3, 256, 256]);
        same_bits(&format!("{format:?} experts"), |cpu| {
            fused_moe(&x, &gate_up, &down, &ids, &scales).run(cpu).unwrap()
        });
    }
}

/// Nine rows: the greatest codes of either sign, sums that underflow or overflow, zeros, and a NaN.
fn extreme_rows(draw: &mut Draw, inner: usize) -> Tensor {
    draw.tensor(F32, &[9, inner], |draw, at| match at / inner {
        0 => 1.0,
        1 => -1.0,
        2 => draw.number().signum(),
        3 => draw.number() * 1e-33,
        4 => draw.number() * 1e36,
        5 => 0.0,
        6 if at % inner == 3 => f64::NAN,
        _ => draw.number(),
    })
}

#[test]
fn extreme_codes_and_scales() {
    const FILLS: [u8; 4] = [0x00, 0x7f, 0x80, 0xff];
    let mut draw = Draw::new(F32, 5);
    for &format in BlockFormat::ALL {
        let (inner, size) = (format.block_values(), format.block_bytes());
        let mut bytes = format.random_blocks(&mut draw, &[64, inner]).as_bytes().to_vec();
        for (channel, block) in bytes.chunks_mut(size).enumerate() {
            if channel < 32 {
                // Floats lie at a block's ends, and integer scales next to them. The rest is all alike.
                let (front, back) = block[4..size - 2].split_at_mut((size - 6) * 7 / 8);
                front.fill(FILLS[channel % 4]);
                back.fill(FILLS[channel / 4 % 4]);
            } else {
                // Any float at all, subnormal or not finite.
                block.fill_with(|| draw.below(256) as u8);
            }
        }
        let blocks = Tensor::from_slice(&bytes, &[64, size]).unwrap();
        let weight = pack_blocks(&blocks, format).run(&vectors()).unwrap();
        let x = extreme_rows(&mut draw, inner);
        let out = same_bits(&format!("{format:?}"), |cpu| linear(&x, &weight).run(cpu).unwrap());
        assert!(out.iter().filter(|sum| sum.is_normal()).count() > out.len() / 4, "{format:?}");
    }
}
