//! Calls that the samples are too small or too tame for, and what only a kernel can refuse.

use opwright::DType::{F16, F32, I8, I32};
use opwright::ascend::Soc;
use opwright::{
    Activation, Call, Draw, ErrorKind, Plan, Result, Tensor, add, add_rms_norm, attention, fused_moe,
    gated_ffn, linear, pack, paged_attention, permute, rms_norm_backward, route, unpermute, write_cache,
};
use opwright_ascend_tests::take_launches;
use opwright_core::npu::{Memory, Queue};
use opwright_tests::tensor;

use crate::{WITH_A_CUBE, conforms, npu, run};

#[test]
fn rows_that_are_wider_than_ub() {
    for soc in [Soc::Ascend310p, Soc::Ascend910b, Soc::KirinX90] {
        let (npu, mut draw) = (npu(soc), Draw::new(F16, 1));
        for width in [8192, 9001] {
            let [x, y] = [(); 2].map(|()| draw.floats(&[2, width]));
            conforms(&npu, add(&x, &y));
            conforms(&npu, add_rms_norm(&x, &y, &draw.parameter(&[width])));
            let ids = tensor(I32, &[2, 2], &[1.0, -1.0, 0.0, 1.0]);
            conforms(&npu, permute(&x, &ids, 2));
            conforms(&npu, unpermute(&x, &ids));
        }
    }
}

#[test]
fn products_that_fill_l1_and_l0() {
    for soc in WITH_A_CUBE {
        let (npu, mut draw) = (npu(soc), Draw::new(F16, 2));
        let mut alone = npu.npu();
        alone.cube_cores = 1;
        let (npu, x, weight) = (
            npu.planning_for(alone),
            draw.integers(F16, &[256, 1100], -1..2),
            draw.integers(F16, &[256, 1100], -1..2),
        );
        let on_cpu = linear(&x, &weight).run(&opwright::context().unwrap()).unwrap();
        assert_eq!(run(&npu, linear(&x, &weight)).unwrap()[0].to_f64(), on_cpu.to_f64());
    }
}

#[test]
fn rows_that_are_too_far_apart_for_one_instruction() {
    let wide = Draw::new(F16, 3).floats(&[2, 65_600]);
    let ones = tensor(F16, &[1, 65_600], &[1.0]);
    let exact = linear(&wide, &ones).run(&opwright::context().unwrap()).unwrap().to_f64();
    opwright_tests::assert_close(&run(&npu(Soc::Ascend910b), linear(&wide, &ones)).unwrap()[0], &exact, 0.25);
}

#[test]
fn extreme_values_go_through_every_activation() {
    let x = tensor(F32, &[12, 1], &[0.0, 1e-4, -0.7, 0.7, -3.0, 3.0, -9.0, 9.0, -100.0, 100.0, -1e30, 1e30]);
    for &activation in Activation::ALL {
        conforms(&npu(Soc::Ascend910b), linear(&x, &tensor(F32, &[1, 1], &[1.0])).activation(activation));
    }
}

#[test]
fn nan_and_infinities_rank_as_on_the_cpu() {
    let (nan, inf) = (f64::NAN, f64::INFINITY);
    let logits = tensor(
        F32,
        &[4, 4],
        &[nan, 1.0, -inf, 2.0, nan, nan, nan, nan, -inf, inf, nan, -inf, -0.0, 0.0, -0.0, -1.0],
    );
    for groups in [1, 2] {
        let call = || route(&logits, 2).groups(groups).keep_groups(1);
        let (_, ids) = call().run(&opwright::context().unwrap()).unwrap();
        assert_eq!(run(&npu(Soc::Ascend910b), call()).unwrap()[1].to_f64(), ids.to_f64());
    }
}

#[test]
fn the_kernels_take_the_cores_and_the_buffers_that_the_plan_says() {
    for soc in WITH_A_CUBE {
        let (npu, mut draw) = (npu(soc), Draw::new(F16, 4));
        let (x, ids, weights) =
            (draw.floats(&[60, 64]), tensor(I32, &[60, 2], &[0.0, 1.0, 2.0]), draw.floats(&[60, 2]));
        let (gate_up, down) = (draw.floats(&[3, 96, 64]), draw.floats(&[3, 64, 48]));
        let call = || fused_moe(&x, &gate_up, &down, &ids, &weights);
        // SAFETY: only the layouts are used.
        let args = unsafe {
            call().with_values(|args| {
                args.iter().map(|value| value.map(|view| view.on(npu.npu().device))).collect()
            })
        };
        let plan = Plan::new(&opwright::FUSED_MOE, args, None, &npu.hardware()).unwrap();
        run(&npu, call()).unwrap();
        let planned = plan.launches().iter().map(|launch| {
            (
                launch.kernel.to_owned(),
                launch.tiles.cores,
                Memory::ALL.map(|memory| launch.tiles.buffers.bytes(memory) as u64),
            )
        });
        let launched = take_launches().into_iter().map(|launch| (launch.kernel, launch.cores, launch.bytes));
        assert_eq!(Vec::from_iter(launched), Vec::from_iter(planned));
        assert_eq!(plan.launches().len(), 6);
    }
}

#[test]
fn what_has_no_kernel_is_refused_by_name() {
    let (npu, x) = (npu(Soc::Ascend910b), tensor(F16, &[8, 8], &[1.0]));
    let refused = |result: Result<Vec<Tensor>>, words: &str| {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(words), "{error}");
    };
    refused(run(&npu, rms_norm_backward(&x, &x, &tensor(F16, &[8], &[1.0]))), "no Ascend tiling");
    let alone = opwright::Group::alone().unwrap();
    refused(run(&npu, opwright::matmul_all_reduce(&x, &x, &alone)), "no Ascend kernel");
    let heads = x.view().reshape(&[1, 1, 8, 8]).unwrap();
    refused(run(&npu, attention(heads, heads, heads).gate(heads)), "gate: expected none");
    let slope = tensor(F16, &[1], &[1.0]);
    refused(run(&npu, attention(heads, heads, heads).alibi_slopes(&slope)), "alibi_slopes: expected none");
    let wide = tensor(F16, &[1, 1, 8, 50_000], &[1.0]);
    refused(run(&npu, attention(heads, heads, &wide)), "v: expected heads that fit the UB");
    let mut codes = [(); 2].map(|()| tensor(I8, &[1, 1, 1, 8], &[1.0]));
    let mut scales = [(); 2].map(|()| tensor(F32, &[1, 1, 1], &[1.0]));
    let token = tensor(F16, &[1, 1, 8], &[1.0]);
    let zero = tensor(I32, &[1], &[0.0]);
    let read = paged_attention(&token, &codes[0], &codes[1], zero.view().reshape(&[1, 1]).unwrap(), &zero);
    refused(run(&npu, read.k_scales(&scales[0]).v_scales(&scales[1])), "k_cache: expected floats");
    let ([k_cache, v_cache], [k_scales, v_scales]) = (codes.each_mut(), scales.each_mut());
    let write = write_cache(&token, &token, k_cache, v_cache, &zero).k_scales(k_scales).v_scales(v_scales);
    refused(run(&npu, write), "k_cache: expected floats");
    let packed = pack(&tensor(F16, &[16, 8], &[1.0])).run(&opwright::context().unwrap()).unwrap();
    refused(run(&npu, gated_ffn(&x, &packed, &x)), "gate_up: expected a plain weight");
    refused(run(&npu, gated_ffn(&x, &x, &x).up(&x)), "up: expected none");
    refused(run(&npu, route(&tensor(F16, &[1, 9000], &[1.0]), 1)), "logits: expected rows of at most");
    refused(run(&npu, permute(&x, &tensor(I32, &[8, 1], &[0.0]), 1 << 20)), "experts: expected at most");
}

#[test]
fn a_call_with_copies_updates_only_what_was_lent_for_writing() {
    let (npu, definition) = (npu(Soc::Ascend910b), &opwright::ROPE_IN_PLACE);
    // A quarter turn.
    let given = [[1.0, 2.0], [3.0, 4.0], [0.0; 2], [1.0; 2]]
        .map(|row| opwright::Value::Tensor(tensor(F32, &[1, 2], &row)));
    let mut args = definition.with_defaults(given.into()).unwrap();
    let read_only: Vec<_> = args.iter().map(|value| value.map(Tensor::view)).collect();
    let error = npu.call_with_copies(definition, &read_only).unwrap_err();
    assert_eq!((error.kind(), error.argument()), (ErrorKind::Type, "q"));

    // SAFETY: the views go to this call alone.
    npu.call_with_copies(definition, &unsafe { definition.lend(&mut args) }).unwrap();
    assert_eq!([0, 1].map(|index| args[index].tensors()[0].to_f64()), [[-2.0, 1.0], [-4.0, 3.0]]);
}
