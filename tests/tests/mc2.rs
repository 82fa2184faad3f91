//! The operators that communicate, against one process, with ranks as threads over shared memory.

use std::ops::Range;
use std::time::Duration;

use opwright::DType::{Bf16, F16, F32, I32};
use opwright::{
    BlockFormat, Context, DType, Draw, Group, Hardware, Serial, Tensor, View, add, add_rms_norm,
    all_gather_matmul, grouped_linear, linear, matmul_all_reduce, matmul_all_reduce_add_rms_norm,
    matmul_reduce_scatter, moe_combine, moe_dispatch, pack, pack_blocks, permute, unpermute,
};
use opwright_tests::ranks::in_group;
use opwright_tests::{POOL, assert_close, tensor};

const SIZES: [usize; 5] = [1, 2, 3, 4, 8];

/// Ranks differ in instruction set and in threads, which must not change how they cut a call.
fn context(group: &Group) -> Context<'static> {
    let tokens = opwright_tests::tokens();
    let token = tokens[tokens.len() - 1 - group.rank() % tokens.len()];
    if group.rank() == 1 { Context::with_token(&*POOL, token) } else { Context::with_token(&Serial, token) }
}

/// This rank's part of `0..len`. Parts may be unequal, or empty.
fn share(group: &Group, len: usize) -> Range<usize> {
    len * group.rank() / group.world_size()..len * (group.rank() + 1) / group.world_size()
}

fn part<'a>(whole: &'a Tensor, axis: usize, group: &Group) -> View<'a> {
    whole.view().slice(axis, share(group, whole.shape()[axis])).unwrap()
}

#[track_caller]
fn assert_same(got: &Tensor, expected: View) {
    assert_eq!(*got.layout(), expected.dense());
    assert!(got.to_f64() == expected.to_f64(), "{got:?} has other values");
}

#[test]
fn products_match_one_process() {
    // M, N and K: no rows, decoding, one chunk, and more chunks than rounds can be on their way.
    let shapes = [[0, 5, 8], [24, 0, 3], [1, 200, 33], [24, 67, 5], [1560, 83, 19]];
    for size in SIZES {
        in_group(size, |group| {
            let (cpu, cases) =
                (context(&group), DType::FLOATS.iter().flat_map(|&dtype| shapes.map(|shape| (dtype, shape))));
            for (index, (dtype, [rows, columns, inner])) in cases.enumerate() {
                // Sums of integers are exact in f32 and too large for 16 bits, so any early rounding shows.
                let mut draw = Draw::new(dtype, 5);
                let [x, weight, bias, residual] =
                    [&[rows, inner][..], &[columns, inner], &[columns], &[rows, columns]]
                        .map(|shape| draw.integers(dtype, shape, -30..31));
                let whole = linear(&x, &weight).bias(&bias).run(&cpu).unwrap();

                let (own_x, plain) = (part(&x, 1, &group), part(&weight, 1, &group));
                let packed = pack(plain).run(&cpu).unwrap();
                let own = if (index + group.rank()).is_multiple_of(2) { packed.view() } else { plain };
                assert_same(
                    &matmul_all_reduce(own_x, own, &group).bias(&bias).run(&cpu).unwrap(),
                    whole.view(),
                );

                let fused =
                    matmul_all_reduce_add_rms_norm(own_x, own, &group, &residual, &bias).bias(&bias).eps(0.5);
                let (got, expected) = (
                    fused.run(&cpu).unwrap(),
                    add_rms_norm(&whole, &residual, &bias).eps(0.5).run(&cpu).unwrap(),
                );
                assert_same(&got.0, expected.0.view());
                assert_same(&got.1, expected.1.view());

                if rows.is_multiple_of(size) {
                    let scattered = matmul_reduce_scatter(own_x, own, &group).bias(&bias).run(&cpu).unwrap();
                    assert_same(&scattered, part(&whole, 0, &group));
                    let gather = all_gather_matmul(part(&x, 0, &group), part(&weight, 0, &group), &group);
                    assert_same(
                        &gather.bias(part(&bias, 0, &group)).run(&cpu).unwrap(),
                        part(&whole, 1, &group),
                    );
                }
            }
        });
    }
}

#[test]
fn each_rank_may_have_a_block_format_of_its_own() {
    const RANKS: usize = 3;
    let formats = [BlockFormat::Q4K, BlockFormat::Q8_0, BlockFormat::Iq2Xs];
    // One round, and several chunks.
    for rows in [RANKS, 600] {
        in_group(RANKS, |group| {
            let cpu = context(&group);
            // Every rank draws the operands of all, and so knows what they add up to.
            let draw = &mut Draw::new(F32, 7);
            let parts = formats.map(|format| {
                let weight = pack_blocks(&format.random_blocks(draw, &[35, 256]), format).run(&cpu).unwrap();
                (draw.floats(&[rows, 256]), weight)
            });
            let product = |x: &Tensor, weight: &Tensor| linear(x, weight).run(&cpu).unwrap();
            let products = parts.iter().map(|(x, weight)| product(x, weight));
            let sum = products.reduce(|sum, next| add(&sum, &next).run(&cpu).unwrap()).unwrap();
            // Instruction sets may differ in the last bits of a sum of magnitude 30 or less.
            let assert_near = |got: Tensor, expected: View| assert_close(&got, &expected.to_f64(), 2e-5);

            let (x, weight) = &parts[group.rank()];
            assert_near(matmul_all_reduce(x, weight, &group).run(&cpu).unwrap(), sum.view());
            assert_near(matmul_reduce_scatter(x, weight, &group).run(&cpu).unwrap(), part(&sum, 0, &group));
            let gathered = all_gather_matmul(part(&parts[0].0, 0, &group), weight, &group).run(&cpu).unwrap();
            assert_same(&gathered, product(&parts[0].0, weight).view());
        });
    }
}

#[test]
fn the_sum_is_in_rank_order() {
    // 2^24 swallows each 1 that comes after it, and none of those that come before.
    for (rows, kernel) in [(1, "one_round"), (300, "two_rounds")] {
        for large in [0, 4] {
            let sums = in_group(5, |group| {
                let x = tensor(F32, &[rows, 1], &[if group.rank() == large { 2f64.powi(24) } else { 1.0 }]);
                let (cpu, weight) = (context(&group), tensor(F32, &[130, 1], &[1.0]));
                let plan = matmul_all_reduce(&x, &weight, &group).plan(&cpu.hardware(), None).unwrap();
                assert_eq!(plan.phases().last().unwrap().kernel, kernel);
                matmul_all_reduce(&x, &weight, &group).run(&cpu).unwrap().to_f64()
            });
            assert!(sums.concat().iter().all(|&sum| sum == 2f64.powi(24) + large as f64));
        }
    }
}

#[test]
fn every_rank_gets_the_same_bits_on_every_run() {
    let run = || {
        in_group(3, |group| {
            let mut draw = Draw::new(Bf16, group.rank() as u64);
            let (x, weight) = (draw.floats(&[300, 70]), draw.floats(&[150, 70]));
            matmul_all_reduce(&x, &weight, &group).run(&context(&group)).unwrap().as_bytes().to_vec()
        })
    };
    let results = [run(), run()].concat();
    assert!(results.iter().all(|bytes| *bytes == results[0]));
}

#[test]
fn dispatch_and_combine_match_one_process() {
    // T over all ranks, H, k and experts on each rank. Few tokens leave some ranks with none, and the
    // widest rows take many rounds.
    let problems =
        [(F32, [0, 4, 2, 1]), (F16, [3, 17, 3, 2]), (Bf16, [50, 67, 4, 3]), (F32, [70, 40_000, 2, 1])];
    for size in SIZES {
        for (dtype, [tokens, hidden, k, local]) in problems {
            let (mut draw, experts, cpu) = (Draw::new(dtype, 9), local * size, opwright::context().unwrap());
            let (x, ids) = (
                draw.integers(dtype, &[tokens, hidden], -9..10),
                draw.integers(I32, &[tokens, k], -1..experts as i64),
            );
            let (weights, stack) =
                (draw.integers(F32, &[tokens, k], -3..4), draw.integers(dtype, &[experts, 5, hidden], -2..3));
            let (rows, slots, ends) = permute(&x, &ids, experts).run(&cpu).unwrap();
            let results = grouped_linear(&rows, &stack, &ends).run(&cpu).unwrap();
            let [wide, narrow] =
                [&rows, &results].map(|rows| unpermute(rows, &slots).weights(&weights).run(&cpu).unwrap());
            let bounds = [&[0], ends.as_slice::<i32>().unwrap()].concat();

            in_group(size, |group| {
                let (cpu, own) = (context(&group), share(&group, experts));
                let (first, last) = (bounds[own.start] as usize, bounds[own.end] as usize);
                let dispatch = moe_dispatch(part(&x, 0, &group), part(&ids, 0, &group), experts, &group);
                let (arrived, ends, handle) = dispatch.capacity(last - first + 2).run(&cpu).unwrap();
                let expected =
                    [rows.view().slice(0, first..last).unwrap().to_f64(), vec![0.0; 2 * hidden]].concat();
                assert!(arrived.to_f64() == expected);
                assert!(
                    ends.as_slice::<i32>()
                        .unwrap()
                        .iter()
                        .copied()
                        .eq(own.map(|e| bounds[e + 1] - first as i32))
                );

                let results = grouped_linear(&arrived, part(&stack, 0, &group), &ends).run(&cpu).unwrap();
                for (results, expected) in [(&results, &narrow), (&arrived, &wide)] {
                    let out =
                        moe_combine(results, &handle, part(&weights, 0, &group), &group).run(&cpu).unwrap();
                    assert_same(&out, part(expected, 0, &group));
                }
            });
        }
    }
}

#[test]
fn a_rank_that_receives_nothing_still_gets_its_tokens_back() {
    in_group(2, |group| {
        let (cpu, ids, weights) =
            (context(&group), tensor(I32, &[4, 1], &[0.0]), tensor(F32, &[4, 1], &[1.0]));
        for round in 0..100 {
            let x = Draw::new(Bf16, 2 * round + group.rank() as u64).floats(&[4, 9]);
            let (rows, ends, handle) = moe_dispatch(&x, &ids, 2, &group).run(&cpu).unwrap();
            assert_eq!(ends.to_f64(), [[8.0], [0.0]][group.rank()]);
            assert_same(&moe_combine(&rows, &handle, &weights, &group).run(&cpu).unwrap(), x.view());
        }
    });
}

#[test]
fn a_plan_runs_again_and_again_with_no_barrier_while_ranks_dawdle() {
    for size in [2, 8] {
        in_group(size, |group| {
            let (cpu, mut draw) = (context(&group), Draw::new(F32, group.rank() as u64));
            let (weight, mut out) = (tensor(F32, &[80, 1], &[1.0]), tensor(F32, &[700, 80], &[0.0]));
            let x = |call: usize| tensor(F32, &[700, 1], &[(call * (group.rank() + 1)) as f64]);
            // So fine a grain shares even these small sums among the threads.
            let mut hardware = Hardware::new(cpu.token().isa(), 3);
            hardware.grain = 1;
            let plan = matmul_all_reduce(&x(0), &weight, &group).plan(&hardware, None).unwrap();
            let mut workspace = vec![0xff; plan.workspace_size()];
            for call in 0..100 {
                if draw.below(2 * size) == 0 {
                    std::thread::sleep(Duration::from_micros(draw.below(2000) as u64));
                }
                plan.run(
                    &cpu,
                    matmul_all_reduce(&x(call), &weight, &group),
                    [out.view_mut()],
                    &mut workspace,
                )
                .unwrap();
                assert!(
                    out.as_slice::<f32>()
                        .unwrap()
                        .iter()
                        .all(|&sum| sum == (call * size * (size + 1) / 2) as f32)
                );
            }
        });
    }
}
