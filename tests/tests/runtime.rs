//! What holds for every call: rounding, aliasing, allocation, threads, forks and limits.

use opwright::DType::{F32, I64};
use opwright::check::Format;
use opwright::{
    Context, DType, Definition, Device, Draw, ErrorKind, Layout, Param, Plan, Pool, Quant, Serial, Tensor,
    Value, View, ViewMut, Workspace, add, add_rms_norm, attention, context, fused_moe, gated_ffn, linear,
    pack, rms_norm,
};
use opwright_tests::allocations::{ALLOCATIONS, Counting};
use opwright_tests::{everywhere, tensor};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn assert_allocates_nothing(cpu: &Context, definition: &'static Definition, sample: &mut [Value<Tensor>]) {
    // SAFETY: the views go to this one call.
    let args = unsafe { definition.lend(sample) };
    let plan = Plan::for_views(definition, &args, None, &cpu.hardware()).unwrap();
    let mut outputs = plan.allocate_outputs().unwrap();
    let mut workspace = vec![0; plan.workspace_size()];
    let mut views: Vec<_> = outputs.iter_mut().map(Tensor::view_mut).collect();
    let before = ALLOCATIONS.get();
    plan.run_values(cpu, &args, &mut views, &mut workspace).unwrap();
    assert_eq!(ALLOCATIONS.get(), before, "{plan}");
}

#[test]
fn running_a_plan_allocates_nothing() {
    let cpu = Context::new(&Serial).unwrap();
    for definition in opwright::definitions() {
        let samples: Vec<_> =
            DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 0))).collect();
        assert!(!samples.is_empty(), "{definition:?} has no samples");
        samples.into_iter().for_each(|mut sample| assert_allocates_nothing(&cpu, definition, &mut sample));
    }
}

#[test]
fn products_with_block_formats_allocate_nothing() {
    let is_weight = |param: &Param| param.kind.accepts().is_some_and(|accepts| accepts.packable);
    let draw = &mut Draw::new(DType::Bf16, 0);
    for token in opwright_tests::tokens() {
        let cpu = Context::with_token(&Serial, token);
        for definition in opwright::definitions().filter(|definition| definition.params.iter().any(is_weight))
        {
            for mut sample in definition.samples(draw) {
                for (param, value) in definition.params.iter().zip(&mut sample) {
                    if let (true, Value::Tensor(weight)) = (is_weight(param), value) {
                        let mut formats = Format::fitting(weight.width());
                        formats.push(Format::Mode(Quant::W4a8, None));
                        *weight = formats[draw.below(formats.len())].pack(weight.view(), draw, &cpu).unwrap();
                    }
                }
                assert_allocates_nothing(&cpu, definition, &mut sample);
            }
        }
    }
}

#[test]
fn the_body_and_the_tail_of_add_round_alike() {
    everywhere(|cpu, _| {
        let near_one = 1.0 + 2f64.powi(-12);
        let (x, y, mut seen) = (tensor(F32, &[82], &[-1.0]), tensor(F32, &[82], &[near_one]), Vec::new());
        for shift in 0..16 {
            let [x, y] = [&x, &y].map(|tensor| tensor.view().slice(0, shift..shift + 67).unwrap());
            seen.extend(add(x, y).alpha(near_one).run(cpu).unwrap().to_f64());
        }
        assert!(seen.iter().all(|&sum| sum == seen[0] && (sum - 2f64.powi(-11)).abs() <= 2f64.powi(-24)));
    });
}

#[test]
fn integers_wrap_and_keep_every_bit() {
    let (x, y) = ([i64::MAX, (1 << 60) + 1], [1i64]);
    let sum =
        add(View::new(&x, &[2]).unwrap(), View::new(&y, &[]).unwrap()).run(&context().unwrap()).unwrap();
    assert_eq!(sum.as_slice::<i64>().unwrap(), [i64::MIN, (1 << 60) + 2]);
    assert_eq!(add(&sum, &sum).alpha(0.5).run(&context().unwrap()).unwrap_err().argument(), "alpha");
}

#[test]
fn the_fused_norm_has_the_bits_of_its_parts() {
    everywhere(|cpu, dtype| {
        let mut draw = Draw::new(dtype, 2);
        let (x, residual, weight) = (draw.floats(&[3, 131]), draw.floats(&[3, 131]), draw.floats(&[131]));
        let (normed, summed) = add_rms_norm(&x, &residual, &weight).run(cpu).unwrap();
        assert_eq!(summed.as_bytes(), add(&x, &residual).run(cpu).unwrap().as_bytes());
        assert_eq!(normed.as_bytes(), rms_norm(&summed, &weight).run(cpu).unwrap().as_bytes());
    });
}

#[test]
fn an_empty_tensor_may_have_a_null_address() {
    let (cpu, weight) = (context().unwrap(), tensor(F32, &[4, 4], &[1.0]));
    // SAFETY: there are no elements.
    let empty = unsafe { View::from_raw(std::ptr::null(), Layout::new(F32, &[0, 4]).unwrap()) };
    assert_eq!(linear(empty, &weight).run(&cpu).unwrap().shape(), [0, 4]);
    assert_eq!(add(empty, empty).run(&cpu).unwrap().shape(), [0, 4]);
    assert_eq!(linear(&weight, &weight).run(&cpu).unwrap().to_f64(), [4.0; 16]);
}

#[test]
fn overlap_is_refused_unless_the_result_is_exact() {
    let (cpu, weight, mut memory) =
        (context().unwrap(), tensor(F32, &[4, 4], &[1.0]), tensor(F32, &[64], &[1.0]));
    let (start, layout) =
        (memory.as_bytes_mut().as_mut_ptr(), Layout::strided(F32, &[3, 4], &[8, 1]).unwrap());
    // SAFETY: the views lie within `memory`, and meet only as the arguments of one call.
    let (x, out) = unsafe {
        (View::from_raw(start, layout), |at: usize| [ViewMut::from_raw(start.add(4 * at), layout).unwrap()])
    };
    let workspace = &mut Workspace::new();
    for at in [0, 3, 5, 8] {
        let error = linear(x, &weight).run_into(&cpu, out(at), workspace).unwrap_err();
        assert_eq!(error.to_string(), "linear: out: expected memory of its own, got some that overlaps x");
    }
    assert_eq!(add(x, x).run_into(&cpu, out(8), workspace).unwrap_err().kind(), ErrorKind::Overlap);
    add(x, x).run_into(&cpu, out(0), workspace).unwrap();
    linear(x, &weight).run_into(&cpu, out(4), workspace).unwrap();
    assert_eq!(memory.to_f64()[..24], [[2.0; 4], [8.0; 4]].concat().repeat(3));
}

#[test]
fn a_plan_takes_only_what_it_was_made_for() {
    let (cpu, x, weight) = (context().unwrap(), tensor(F32, &[2, 4], &[1.0]), tensor(F32, &[4, 4], &[1.0]));
    let plan = linear(&x, &weight).plan(&cpu.hardware(), None).unwrap();
    let (mut out, mut workspace) = (tensor(F32, &[2, 4], &[0.0]), vec![0; plan.workspace_size()]);
    let mut run = |call, short: usize| {
        plan.run(&cpu, call, [out.view_mut()], &mut workspace[short..]).map_err(|e| e.argument().to_owned())
    };
    assert_eq!(run(linear(&weight, &weight), 0), Err("x".into()));
    assert_eq!(run(linear(&x, &weight).activation(opwright::Activation::Relu), 0), Err("activation".into()));
    assert_eq!(run(linear(&x, &weight), 1), Err("workspace".into()));
    assert_eq!(run(linear(&x, &weight), 0), Ok(()));
}

#[test]
fn impossible_requests_are_errors() {
    let (cpu, one) = (context().unwrap(), tensor(F32, &[1], &[1.0]));
    assert_eq!(Layout::new(F32, &[1; 9]).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(Layout::new(I64, &[1 << 31, 1 << 31]).unwrap_err().kind(), ErrorKind::Shape);
    let vast = one.view().broadcast_to(&[1 << 58, 1]).unwrap();
    assert_eq!(add(vast, &one).run(&cpu).unwrap_err().kind(), ErrorKind::Memory);
    assert_eq!(add(vast, vast.transpose(0, 1).unwrap()).run(&cpu).unwrap_err().kind(), ErrorKind::Shape);
    let args = vec![Value::Tensor(one.layout().on(Device::Cuda(0))), Value::Tensor(*one), Value::Float(1.0)];
    assert_eq!(
        Plan::new(&opwright::ADD, args, None, &cpu.hardware()).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    let mut both = opwright::Hardware::from(opwright::cuda::Gpu::H100);
    both.npu = Some(opwright::ascend::Soc::Ascend910b.into());
    assert_eq!(add(&one, &one).plan(&both, None).unwrap_err().argument(), "hardware");
}

#[test]
fn a_call_that_writes_nothing_is_planned_as_nothing() {
    let cpu = context().unwrap();
    for &dtype in DType::FLOATS {
        let x = Tensor::zeros(dtype, &[1_000_000_000_000, 0]).unwrap();
        let weight = Tensor::zeros(dtype, &[0, 0]).unwrap();
        let plan = linear(&x, &weight).plan(&cpu.hardware(), None).unwrap();
        assert_eq!((plan.workspace_size(), plan.phases().len()), (0, 0), "{plan}");
        assert_eq!(gated_ffn(&x, &weight, &weight).run(&cpu).unwrap().shape(), x.shape());
        let args =
            opwright::LINEAR.with_defaults(vec![Value::Tensor(x.view()), Value::Tensor(weight.view())]);
        assert!(opwright::LINEAR.reference(&args.unwrap()).unwrap()[0].is_empty());
    }
}

#[test]
fn any_other_call_refuses_a_vast_empty_tensor() {
    let q = Tensor::zeros(F32, &[1, 1, 1, 0]).unwrap();
    let keys = Tensor::zeros(F32, &[1, 1, 1_000_000_000_000, 0]).unwrap();
    let error = attention(&q, &keys, &keys).return_lse(true).run_all(&context().unwrap()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "attention: k: expected at most 16777216 rows, as it has no elements, got f32[1, 1, 1000000000000, 0]"
    );
}

/// Calls that are large enough to be cut up differently for each number of threads.
fn large_calls(cpu: &Context, dtype: DType) -> Vec<Vec<u8>> {
    let mut draw = Draw::new(dtype, 7);
    let (x, gate_up, down) =
        (draw.floats(&[300, 256]), draw.floats(&[4, 192, 256]), draw.floats(&[4, 256, 96]));
    let (ids, scales, packed) =
        (draw.integers(I64, &[300, 2], -1..4), draw.floats(&[300, 2]), pack(&gate_up).run(cpu).unwrap());
    let (q, kv) =
        (x.view().reshape(&[1, 4, 300, 64]).unwrap(), gate_up.view().reshape(&[1, 2, 1536, 64]).unwrap());
    let weight = gate_up.view().reshape(&[768, 256]).unwrap();
    let results = [
        linear(&x, weight).run(cpu),
        linear(x.view().slice(0, 0..1).unwrap(), weight).run(cpu),
        gated_ffn(&x, gate_up.view().matrix(&[0]), down.view().matrix(&[0])).run(cpu),
        fused_moe(&x, &packed, &down, &ids, &scales).run(cpu),
        attention(q, kv, kv).causal(true).window(500).run(cpu),
        attention(q.slice(2, 0..1).unwrap(), kv, kv).run(cpu),
        rms_norm(&x, x.view().slice(0, 0..1).unwrap().reshape(&[256]).unwrap()).run(cpu),
    ];
    results.map(|result| result.unwrap().as_bytes().to_vec()).into()
}

#[test]
fn results_have_the_same_bits_on_1_2_3_and_8_threads() {
    for &dtype in DType::FLOATS {
        let [alone, others @ ..] =
            [1, 2, 3, 8].map(|threads| large_calls(&Context::new(&Pool::new(threads)).unwrap(), dtype));
        assert!(others.iter().all(|results| *results == alone), "{dtype}");
    }
}

#[test]
fn the_child_of_a_fork_gets_the_same_results() {
    let pool = Pool::new(3);
    let cpu = Context::new(&pool).unwrap();
    let (expected, mut status) = (large_calls(&cpu, F32), -1);
    // SAFETY: the child leaves by `_exit`, and the alarm ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(300);
            libc::_exit(i32::from(large_calls(&cpu, F32) != expected));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}
