//! What plans promise about machines larger than this one, and about long sequences.

use opwright::DType::{Bf16, F16, F32, I32};
use opwright::ascend::{Npu, Soc};
use opwright::cuda::Gpu;
use opwright::{DType, Draw, ErrorKind, Hardware, Isa, Layout, Plan, Value};

/// Plans a call from its first arguments, with defaults for the rest.
fn plan(name: &str, threads: usize, args: Vec<Value<Layout>>) -> Plan {
    plan_for(Isa::Avx512Bf16, name, threads, args)
}

fn plan_for(isa: Isa, name: &str, threads: usize, args: Vec<Value<Layout>>) -> Plan {
    let definition = opwright::find(name).unwrap();
    let args = definition.with_defaults(args).unwrap();
    let mut hardware = Hardware::new(isa, threads);
    hardware.cache = 1 << 20;
    Plan::new(definition, args, None, &hardware).unwrap()
}

fn of(dtype: DType, shape: &[usize]) -> Value<Layout> {
    Value::Tensor(Layout::new(dtype, shape).unwrap())
}

fn packed(dtype: DType, shape: &[usize]) -> Value<Layout> {
    Value::Tensor(
        opwright::PACK.infer(&opwright::PACK.with_defaults(vec![of(dtype, shape)]).unwrap()).unwrap()[0],
    )
}

fn attention(dtype: DType, [batch, queries, keys, heads, kv_heads, size]: [usize; 6]) -> Vec<Value<Layout>> {
    let cache = of(dtype, &[batch, kv_heads, keys, size]);
    vec![of(dtype, &[batch, heads, queries, size]), cache.clone(), cache, Value::Absent, Value::Bool(true)]
}

#[test]
fn model_shapes_keep_64_threads_evenly_busy() {
    let stream = of(Bf16, &[8192, 4096]);
    let mut calls = vec![
        ("add", vec![stream.clone(); 2]),
        ("add_rms_norm", vec![stream.clone(), stream, of(Bf16, &[4096])]),
        ("rope", vec![of(Bf16, &[8192, 32, 128]), of(Bf16, &[8192, 1, 128]), of(Bf16, &[8192, 1, 128])]),
        ("route", vec![of(F32, &[4096, 128]), Value::Int(8)]),
        ("grouped_linear", vec![of(Bf16, &[4096, 2048]), packed(Bf16, &[64, 1024, 2048]), of(I32, &[64])]),
        ("attention", attention(Bf16, [1, 2048, 2048, 32, 8, 128])),
        ("attention", attention(F32, [8, 512, 512, 12, 12, 64])),
        ("attention", attention(Bf16, [8, 1, 8192, 32, 8, 128])),
        ("attention", attention(Bf16, [1, 1, 32768, 32, 4, 128])),
    ];
    for rows in [1, 16, 32, 512, 1024] {
        for (dtype, size) in [(Bf16, 4096), (F32, 4096), (F16, 2048)] {
            calls.push(("linear", vec![of(dtype, &[rows, size]), packed(dtype, &[size, size])]));
        }
        let (x, choices) = (of(Bf16, &[rows, 2048]), [of(I32, &[rows, 8]), of(F32, &[rows, 8])]);
        calls.push(("gated_ffn", vec![x.clone(), packed(Bf16, &[16384, 2048]), packed(Bf16, &[2048, 8192])]));
        let experts = [x, packed(Bf16, &[128, 1536, 2048]), packed(Bf16, &[128, 2048, 768])];
        calls.push(("fused_moe", [&experts[..], &choices].concat()));
    }

    let plans = [Isa::Avx512Bf16, Isa::Amx, Isa::NeonI8mm]
        .map(|isa| calls.iter().map(move |(name, args)| plan_for(isa, name, 64, args.clone())));
    for plan in plans.into_iter().flatten() {
        // These phases touch only the rows or the partial results, and are sized by their own small cost.
        let minor = ["sort the slots", "convert the input", "pack the rows", "merge the chunks"];
        for phase in plan.phases().iter().filter(|phase| !minor.contains(&phase.name)) {
            let (tasks, rounds) = (phase.split.tasks, phase.split.tasks.div_ceil(64));
            // Three quarters of the threads take part, and three quarters of all their turns have a task.
            assert!(phase.split.workers >= 48 && 4 * tasks >= 3 * 64 * rounds, "{plan}");
        }
    }
}

#[test]
fn a_matrix_unit_takes_the_products_that_it_can() {
    let quantised = |quant| {
        let args = opwright::PACK.with_defaults(vec![of(Bf16, &[256, 256]), Value::Choice(quant)]).unwrap();
        Value::Tensor(opwright::PACK.infer(&args).unwrap()[0])
    };
    for (dtype, rows, weight, on_amx, on_arm) in [
        (Bf16, 1, packed(Bf16, &[256, 256]), "amx_bf16", "dot_bf16"),
        (Bf16, 64, packed(Bf16, &[256, 256]), "amx_bf16", "bfmmla"),
        (Bf16, 1, of(Bf16, &[256, 256]), "inner_products", "inner_products"),
        (Bf16, 64, of(Bf16, &[256, 256]), "amx_bf16", "bfmmla"),
        (F32, 1, quantised("w8a8"), "amx_int8", "dot_int8"),
        (F16, 64, quantised("w8a8"), "amx_int8", "usmmla"),
        (Bf16, 1, quantised("int4"), "decoding_tiles", "decoding_tiles"),
        (Bf16, 64, quantised("int4"), "amx_bf16", "bfmmla"),
        (Bf16, 64, quantised("int8"), "amx_bf16", "bfmmla"),
        (F16, 64, packed(F16, &[256, 256]), "fma", "fma"),
    ] {
        for (isa, kernel) in [(Isa::Amx, on_amx), (Isa::NeonI8mm, on_arm)] {
            let plan = plan_for(isa, "linear", 2, vec![of(dtype, &[rows, 256]), weight.clone()]);
            assert_eq!(plan.phases().last().unwrap().kernel, kernel, "{plan}");
        }
    }
}

#[test]
fn amx_takes_prefill_attention_in_bf16_both_ways() {
    for (dtype, kr) in [(Bf16, 32), (F32, 1)] {
        let q = of(dtype, &[1, 4, 100, 64]);
        let backward = [vec![q.clone(); 5], vec![of(F32, &[1, 4, 100])]].concat();
        for (name, args) in [("attention", vec![q; 3]), ("attention_backward", backward)] {
            let plan = plan_for(Isa::Amx, name, 2, args);
            assert!(plan.phases().last().unwrap().blocks.contains(&("kr", kr)), "{plan}");
        }
    }
}

#[test]
fn small_calls_stay_on_the_calling_thread() {
    let (x, weight) = (of(F32, &[2, 32]), of(F32, &[32, 32]));
    for plan in [plan("linear", 64, vec![x.clone(), weight]), plan("add", 64, vec![x; 2])] {
        assert!(plan.phases().iter().all(|phase| phase.split.workers == 1), "{plan}");
    }
}

#[test]
fn the_workspace_of_attention_grows_at_most_linearly() {
    let size = |queries, keys| {
        plan("attention", 8, attention(Bf16, [1, queries, keys, 32, 8, 128])).workspace_size()
    };
    for keys in [5120, 51_200] {
        assert!([1, 8, 512].into_iter().all(|queries| size(queries, 10 * keys) <= 10 * size(queries, keys)));
        assert_eq!(size(10 * keys, 10 * keys), size(keys, keys));
    }
}

#[test]
#[cfg(feature = "cann")]
fn a_lowering_does_not_walk_the_rows_of_an_empty_tensor() {
    let (x, table) = (of(DType::F32, &[1 << 20, 1 << 20, 1, 0]), of(DType::F32, &[1, 1, 1, 0]));
    let plan =
        plan("aclnnRotaryPositionEmbedding", 1, vec![x.clone(), table.clone(), table, Value::Int(3), x]);
    assert!(plan.phases().is_empty(), "{plan}");
}

#[test]
fn a_gpu_decodes_with_a_quantised_weight_in_one_launch_of_many_blocks() {
    for quant in ["int4", "w4a8", "int8", "w8a8", "fp8"] {
        for (columns, inner) in [(2048, 2048), (4096, 4096), (4096, 14_336), (151_936, 1024)] {
            let weight = vec![of(Bf16, &[columns, inner]), Value::Choice(quant)];
            let weight = opwright::PACK.infer(&opwright::PACK.with_defaults(weight).unwrap()).unwrap()[0];
            let args = [Layout::new(Bf16, &[1, inner]).unwrap(), weight];
            let args = args.map(|layout| Value::Tensor(layout.on(Gpu::H100.device))).to_vec();
            let args = opwright::LINEAR.with_defaults(args).unwrap();
            let plan = Plan::new(&opwright::LINEAR, args, None, &Gpu::H100.into()).unwrap();
            let [phase] = &plan.phases()[..] else { panic!("{plan}") };
            assert!(phase.split.tasks >= 128 && phase.split.workers == 256, "{plan}");
            assert_eq!(plan.workspace_size(), 0);
        }
    }
}

#[test]
fn accelerators_refuse_the_calls_that_only_the_cpu_takes() {
    for name in [
        "linear",
        "grouped_linear",
        "ffn",
        "gated_ffn",
        "fused_moe",
        "route",
        "attention",
        "varlen_attention",
        "paged_attention",
        "write_cache",
    ] {
        let definition = opwright::find(name).unwrap();
        assert!(opwright_tests::cpu_only_samples(definition) > 0, "{name}");
        for sample in DType::FLOATS.iter().flat_map(|&dtype| definition.samples(&mut Draw::new(dtype, 1))) {
            for (hardware, is_refused) in [
                (Hardware::from(Gpu::H100), opwright_tests::is_cpu_only(definition, &sample)),
                (Npu::from(Soc::Ascend910b).into(), opwright_tests::is_refused_on_npus(definition, &sample)),
            ] {
                let expected = is_refused.then_some(ErrorKind::Unsupported);
                let layouts = sample.iter().map(|value| value.map(|tensor| tensor.on(hardware.device())));
                let error = Plan::new(definition, layouts.collect(), None, &hardware).err();
                assert_eq!(error.as_ref().map(|error| error.kind()), expected, "{name}: {error:?}");
            }
        }
    }
}
