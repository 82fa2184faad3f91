//! How much scratch memory a call takes, and how much of it is kept.

use opwright::DType::{Bf16, F16, F32, I8, I32};
use opwright::{
    Context, DType, Draw, ErrorKind, Hardware, Isa, Layout, Plan, Quant, Tensor, Value, View, ViewMut,
    Workspace, add, attention, context, ffn, fused_moe, gated_ffn, grouped_linear, linear, pack,
    paged_attention, rope, varlen_attention, write_cache,
};
use opwright_tests::{POOL, everywhere, tensor};

fn of(dtype: DType, shape: &[usize]) -> Value<Layout> {
    Value::Tensor(Layout::new(dtype, shape).unwrap())
}

#[test]
fn the_workspace_of_a_product_stops_growing_with_its_rows() {
    for (isa, dtype, quant) in [
        (Isa::Avx512Bf16, Bf16, Value::Absent),
        (Isa::Avx2, F16, Value::Absent),
        (Isa::Avx2, F32, Value::Choice("w8a8")),
        (Isa::Amx, Bf16, Value::Choice("int4")),
        (Isa::AvxVnni, F32, Value::Choice("w4a8")),
        (Isa::Avx512Vnni, F16, Value::Choice("q4_k")),
        (Isa::Amx, Bf16, Value::Choice("q8_0")),
    ] {
        let weight = |shape: &[usize]| {
            if let Value::Choice(name) = quant
                && let Ok(format) = name.parse::<opwright::BlockFormat>()
            {
                let mut shape = shape.to_vec();
                shape
                    .last_mut()
                    .into_iter()
                    .for_each(|k| *k = *k / format.block_values() * format.block_bytes());
                let args = [of(DType::U8, &shape), quant.clone()];
                return Value::Tensor(opwright::PACK_BLOCKS.infer(&args).unwrap()[0]);
            }
            let args = opwright::PACK.with_defaults(vec![of(dtype, shape), quant.clone()]).unwrap();
            Value::Tensor(opwright::PACK.infer(&args).unwrap()[0])
        };
        let calls = |rows: usize| {
            let x = || of(dtype, &[rows, 4096]);
            let routing = [of(I32, &[rows, 2]), of(F32, &[rows, 2])];
            let mixtral = [x(), weight(&[8, 28672, 4096]), weight(&[8, 4096, 14336])];
            [
                ("linear", vec![x(), weight(&[4096, 4096])]),
                ("grouped_linear", vec![x(), weight(&[8, 1024, 4096]), of(I32, &[8])]),
                ("linear_backward", vec![x(), x(), of(dtype, &[4096, 4096])]),
                ("ffn", vec![x(), weight(&[4096, 4096]), weight(&[4096, 4096])]),
                ("gated_ffn", vec![x(), weight(&[8192, 4096]), weight(&[4096, 4096])]),
                ("fused_moe", [&mixtral[..], &routing].concat()),
            ]
        };
        let size = |(name, args): (&str, Vec<_>)| {
            let definition = opwright::find(name).unwrap();
            let args = definition.with_defaults(args).unwrap();
            Plan::new(definition, args, None, &Hardware::new(isa, 8)).unwrap().workspace_size()
        };
        for (long, longer) in calls(32_768).into_iter().zip(calls(3_276_800)) {
            let name = long.0;
            let (long, longer) = (size(long), size(longer));
            assert!(longer <= long && long < 400 << 20, "{name} on {isa}: {long} and then {longer}");
        }
    }
}

/// With the rows of [`BLOCKED_ROWS`], a K of this makes several blocks.
const WIDE: usize = 4099;
const BLOCKED_ROWS: usize = 4102;

/// Small integers, whose sums are exact in any order. Only the first eight of a row are not zero.
fn sparse(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Tensor {
    let width = shape[shape.len() - 1];
    draw.tensor(dtype, shape, |draw, i| if i % width < 8 { draw.below(3) as f64 - 1.0 } else { 0.0 })
}

fn rows(tensor: &Tensor, rows: std::ops::Range<usize>) -> View<'_> {
    tensor.view().slice(0, rows).unwrap()
}

/// The bytes of calls that each take a thousand rows.
fn in_parts(call: impl Fn(std::ops::Range<usize>) -> Tensor) -> Vec<u8> {
    let parts = (0..BLOCKED_ROWS).step_by(1000).map(|first| call(first..BLOCKED_ROWS.min(first + 1000)));
    parts.flat_map(|part| part.as_bytes().to_vec()).collect()
}

fn has_blocks(plan: Plan) -> bool {
    plan.phases().iter().any(|phase| phase.blocks.iter().any(|&(name, _)| name == "row_blocks"))
}

#[test]
fn rows_in_blocks_give_what_separate_calls_give() {
    let model = Context::with_token(&*POOL, opwright::Token::new(Isa::AmxModel).unwrap());
    for (cpu, dtype, quant) in
        [(context().unwrap(), F16, None), (context().unwrap(), F32, Some(Quant::W8a8)), (model, Bf16, None)]
    {
        let draw = &mut Draw::new(dtype, 3);
        let x = sparse(draw, dtype, &[BLOCKED_ROWS, WIDE]);
        let mut weight = |shape: &[usize]| pack(&sparse(draw, dtype, shape)).quant(quant).run(&cpu).unwrap();
        let (up, down, narrow) = (weight(&[6, WIDE]), weight(&[5, 6]), weight(&[5, 3]));
        let (stack, experts_down) = (weight(&[3, 4, WIDE]), weight(&[3, WIDE, 2]));
        let ids = draw.integers(I32, &[BLOCKED_ROWS, 2], -1..3);
        let shares = draw.integers(F32, &[BLOCKED_ROWS, 2], 1..3);
        let relu = opwright::Activation::Relu;

        macro_rules! compare {
            (|$part:ident| $call:expr) => {{
                let call = |$part: std::ops::Range<usize>| $call;
                assert!(has_blocks(call(0..BLOCKED_ROWS).plan(&cpu.hardware(), None).unwrap()));
                let whole = call(0..BLOCKED_ROWS).run(&cpu).unwrap();
                assert!(whole.as_bytes().iter().any(|&byte| byte != 0));
                assert!(
                    whole.as_bytes() == in_parts(|part| call(part).run(&cpu).unwrap()),
                    "{}",
                    stringify!($call)
                );
                whole
            }};
        }
        let product = compare!(|part| linear(rows(&x, part), &up));
        compare!(|part| ffn(rows(&x, part), &up, &down).activation(relu));
        compare!(|part| gated_ffn(rows(&x, part), &up, &narrow).activation(relu));
        compare!(|part| fused_moe(
            rows(&x, part.clone()),
            &stack,
            &experts_down,
            rows(&ids, part.clone()),
            rows(&shares, part)
        )
        .activation(relu));

        // Groups that cross blocks, and rows past the last.
        let ends = [1500, 1500, 4000];
        let whole = grouped_linear(&x, &stack, View::new(&ends, &[3]).unwrap()).run(&cpu).unwrap();
        let parts = in_parts(|part| {
            let ends = ends.map(|end: i32| end.clamp(part.start as i32, part.end as i32) - part.start as i32);
            grouped_linear(rows(&x, part), &stack, View::new(&ends, &[3]).unwrap()).run(&cpu).unwrap()
        });
        assert!(whole.as_bytes() == parts);

        // Leading axes that cannot be merged, in the input and in the output.
        let swapped = x.view().reshape(&[2, BLOCKED_ROWS / 2, WIDE]).unwrap().transpose(0, 1).unwrap();
        let mut out = tensor(dtype, &[2, BLOCKED_ROWS / 2, 6], &[f64::NAN]);
        let outputs = [out.view_mut().transpose(0, 1).unwrap()];
        linear(swapped, &up).run_into(&cpu, outputs, &mut Workspace::new()).unwrap();
        assert!(out.as_bytes() == product.as_bytes());
    }
}

#[test]
fn a_bad_id_in_the_last_block_leaves_the_first_unwritten() {
    let cpu = context().unwrap();
    let x = tensor(F32, &[BLOCKED_ROWS, WIDE], &[1.0]);
    let (gate_up, down) = (tensor(F32, &[1, 2, WIDE], &[1.0]), tensor(F32, &[1, WIDE, 1], &[1.0]));
    let ids = Tensor::from_fn(I32, &[BLOCKED_ROWS, 1], |token| f64::from(token == BLOCKED_ROWS - 1)).unwrap();
    let shares = tensor(F32, &[BLOCKED_ROWS, 1], &[1.0]);
    let mut out = Tensor::zeros(F32, x.shape()).unwrap();
    let call = fused_moe(&x, &gate_up, &down, &ids, &shares);
    let error = call.run_into(&cpu, [out.view_mut()], &mut Workspace::new()).unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().ends_with("1 at [4101, 0]")),
        (ErrorKind::Index, true),
        "{error}"
    );
    assert!(out.as_bytes().iter().all(|&byte| byte == 0));
}

#[test]
fn a_large_workspace_is_kept_only_while_a_loop_needs_it() {
    let cpu = context().unwrap();
    let one = tensor(F32, &[1], &[1.0]);
    let workspace = &mut Workspace::new();
    let mut out = Tensor::zeros(F32, &[2, 3 << 20]).unwrap();
    // A transposed output goes through the workspace.
    let mut capacity_after = |columns: usize| {
        let x = one.view().broadcast_to(&[columns, 2]).unwrap();
        let out = out.view_mut().slice(1, 0..columns).unwrap().transpose(0, 1).unwrap();
        add(x, &one).run_into(&cpu, [out], workspace).unwrap();
        workspace.capacity()
    };
    let (small, large) = (100, 3 << 20);

    let kept = capacity_after(small);
    assert!(kept > 0 && (0..200).all(|_| capacity_after(small) == kept));
    assert_eq!(capacity_after(large), 0);
    for _layer in 0..3 {
        let kept = capacity_after(large);
        assert!(kept >= 24 << 20 && (0..40).all(|_| capacity_after(small) == kept));
    }
    let decoding: Vec<_> = (0..200).map(|_| capacity_after(small)).collect();
    assert!(decoding[24..].iter().all(|&capacity| capacity == kept), "{decoding:?}");
}

/// The transpose of its last two axes, whose last axis is strided.
fn strided(tensor: &Tensor) -> View<'_> {
    tensor.view().transpose(tensor.rank() - 2, tensor.rank() - 1).unwrap()
}

fn strided_mut(tensor: &mut Tensor) -> ViewMut<'_> {
    let rank = tensor.rank();
    tensor.view_mut().transpose(rank - 2, rank - 1).unwrap()
}

#[test]
fn a_strided_cache_or_table_is_not_copied_to_touch_a_little_of_it() {
    let hardware = Hardware::new(Isa::Avx2, 2);
    let plan = |name: &str, args: Vec<Value<Layout>>, option: Option<(&str, i64)>| {
        let definition = opwright::find(name).unwrap();
        let mut args = definition.with_defaults(args).unwrap();
        for (param, value) in definition.params.iter().zip(&mut args) {
            match option {
                Some((name, number)) if name == param.name => *value = Value::Int(number),
                Some(_) if param.name == "causal" => *value = Value::Bool(true),
                _ => {}
            }
        }
        let plan = Plan::new(definition, args, None, &hardware).unwrap();
        assert!(plan.workspace_size() < 4 << 20, "{plan}");
    };
    // Every other element.
    let vast = |dtype: DType, shape: &[usize]| {
        let strides: Vec<_> =
            Layout::new(dtype, shape).unwrap().strides().iter().map(|stride| 2 * stride).collect();
        Value::Tensor(Layout::strided(dtype, shape, &strides).unwrap())
    };
    let token = || of(Bf16, &[1, 8, 128]);
    let one = || of(I32, &[1]);
    let pages = |dtype| vast(dtype, &[1 << 20, 16, 8, 128]);
    let scales = || vast(F32, &[1 << 20, 16, 8]);
    plan("paged_attention", vec![token(), pages(Bf16), pages(Bf16), of(I32, &[1, 4]), one()], None);
    plan("write_cache", vec![token(), token(), pages(Bf16), pages(Bf16), one()], None);
    plan("write_cache", vec![token(), token(), pages(I8), pages(I8), one(), scales(), scales()], None);

    let packed = || vast(Bf16, &[1 << 20, 8, 128]);
    plan("varlen_attention", vec![token(), packed(), packed(), one(), one()], None);
    let dense = || vast(Bf16, &[1, 8, 1 << 20, 128]);
    for option in ["window", "causal_offset"] {
        plan("attention", vec![of(Bf16, &[1, 8, 1, 128]), dense(), dense()], Some((option, 50)));
    }

    let angles = [vast(F32, &[1 << 20, 128]), vast(F32, &[1 << 20, 128]), Value::Bool(false), one()];
    for (name, rotated) in [("rope", 1), ("rope_backward", 1), ("rope_in_place", 2)] {
        plan(name, [&vec![token(); rotated][..], &angles].concat(), None);
    }
}

#[test]
fn a_strided_cache_or_table_gives_the_bits_of_a_dense_one() {
    everywhere(|cpu, dtype| {
        let draw = &mut Draw::new(dtype, 8);
        let (mut k_cache, mut v_cache) = (draw.floats(&[90, 7, 35, 2]), draw.floats(&[90, 7, 18, 2]));
        let [mut k_dense, mut v_dense] =
            [&k_cache, &v_cache].map(|cache| strided(cache).to_tensor().unwrap());
        let (k, v) = (draw.floats(&[3, 2, 35]), draw.floats(&[3, 2, 18]));
        let slots = tensor(I32, &[3], &[600.0, -1.0, 8.0]);
        write_cache(&k, &v, strided_mut(&mut k_cache), strided_mut(&mut v_cache), &slots).run(cpu).unwrap();
        write_cache(&k, &v, &mut k_dense, &mut v_dense, &slots).run(cpu).unwrap();
        assert_eq!(strided(&k_cache).to_f64(), k_dense.to_f64());

        let pages: Vec<_> = draw.permutation(90).into_iter().map(|page| page as i64).collect();
        let table = draw.indices(&[1, 90], &pages);
        let length = tensor(I32, &[1], &[625.0]);
        for queries in [1, 20] {
            let q = draw.floats(&[queries, 4, 35]);
            let ends = tensor(I32, &[1], &[queries as f64]);
            let bits = |k: View, v: View| {
                let (flat_k, flat_v) = (k.reshape(&[630, 2, 35]).unwrap(), v.reshape(&[630, 2, 18]).unwrap());
                let [q_heads, k_heads, v_heads] = [q.view(), flat_k, flat_v]
                    .map(|x| x.reshape(&[&[1], x.shape()].concat()).unwrap().transpose(1, 2).unwrap());
                [
                    paged_attention(&q, k, v, &table, &length).q_ends(&ends).causal(true).run(cpu),
                    varlen_attention(&q, flat_k, flat_v, &ends, &length).run(cpu),
                    attention(q_heads, k_heads, v_heads).causal(true).window(201).run(cpu),
                ]
                .map(|out| out.unwrap().as_bytes().to_vec())
            };
            let expected = bits(k_dense.view(), v_dense.view());
            assert!(bits(strided(&k_cache), strided(&v_cache)) == expected);
            assert!(bits(k_dense.view(), strided(&v_cache)) == expected);
        }

        let (cos, sin) = (draw.floats(&[34, 50]), draw.floats(&[50, 34]));
        let positions = tensor(I32, &[3], &[49.0, 0.0, 49.0]);
        let rotated = |cos: View| rope(&k, cos, &sin).positions(&positions).run(cpu).unwrap().to_f64();
        assert_eq!(rotated(strided(&cos)), rotated(strided(&cos).to_tensor().unwrap().view()));
    });
}
