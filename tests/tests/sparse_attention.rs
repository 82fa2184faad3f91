//! Latent and sparse attention and the choice of keys, where conformance cannot pin them down.

use opwright::DType::{Bf16, F32, I32};
use opwright::{
    DType, Draw, ErrorKind, Hardware, Isa, Layout, Plan, Tensor, Value, Workspace, context, latent_attention,
    paged_attention, top_keys,
};
use opwright_tests::{assert_close, everywhere, tensor};

const NAN: f64 = f64::NAN;

fn ints(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(I32, shape, values)
}

#[test]
fn ties_go_to_the_lower_position_and_nan_ranks_first() {
    everywhere(|cpu, dtype| {
        let choose = |keys: &[f64], weight: f64, k: usize| {
            let (q, weights) = (tensor(dtype, &[1, 1, 1], &[1.0]), tensor(dtype, &[1, 1], &[weight]));
            let cache = tensor(dtype, &[1, keys.len(), 1], keys);
            let (table, lengths) = (ints(&[1, 1], &[0.0]), ints(&[1], &[keys.len() as f64]));
            top_keys(&q, &weights, &cache, &table, &lengths, k).run(cpu).unwrap().to_f64()
        };
        assert_eq!(choose(&[1.0, 5.0, 5.0, 0.0, 5.0], 1.0, 2), [1.0, 2.0]);
        assert_eq!(choose(&[1.0, 5.0, 1.0, 1.0, 7.0], 1.0, 4), [0.0, 1.0, 2.0, 4.0]);
        assert_eq!(choose(&[3.0, -1.0, 0.0, -2.0], -1.0, 2), [1.0, 2.0]);
        assert_eq!(choose(&[2.0; 3000], 1.0, 3), [0.0, 1.0, 2.0]);
        assert_eq!(choose(&[9.0, f64::INFINITY, NAN, 1.0], 1.0, 1), [2.0]);
        assert_eq!(choose(&[NAN; 4], 1.0, 2), [0.0, 1.0]);
        assert_eq!(choose(&[1.0, 2.0], 1.0, 4), [0.0, 1.0, -1.0, -1.0]);
    });
}

#[test]
fn a_key_that_is_not_picked_has_no_effect() {
    everywhere(|cpu, dtype| {
        // One head takes the decode kernel, and twenty the prefill kernel.
        for heads in [1, 20] {
            let q = tensor(dtype, &[3, heads, 1], &[0.0]);
            let cache = tensor(dtype, &[3, 2, 1, 1], &[6.0, NAN, NAN, 3.0, NAN, 12.0]);
            let (table, lengths, ends) =
                (ints(&[1, 3], &[1.0, 0.0, 2.0]), ints(&[1], &[6.0]), ints(&[1], &[3.0]));
            // The first token cannot see the last key, and the second picks none.
            let indices = ints(&[3, 4], &[5., 1., -1., 2., -1., -1., -1., -1., -1., 5., 1., 1.]);
            let call = paged_attention(&q, &cache, &cache, &table, &lengths).q_ends(&ends).causal(true);
            let expected = [4.5, 0.0, 6.0].map(|value| vec![value; heads]).concat();
            assert_close(&call.indices(&indices).run(cpu).unwrap(), &expected, 1e-6);
        }
    });
}

#[test]
fn bad_indices_are_refused_before_anything_is_written() {
    let cpu = &context().unwrap();
    // The fault is in the last block of tokens.
    let (tokens, heads) = (70, 64);
    let (q, cache) = (tensor(F32, &[tokens, heads, 1], &[1.0]), tensor(F32, &[2, 4, 1], &[1.0]));
    let (weight, shares) = (tensor(F32, &[heads, 1, 1], &[1.0]), tensor(F32, &[tokens, heads], &[1.0]));
    let paged = cache.view().reshape(&[2, 4, 1, 1]).unwrap();
    let ending_in = |usual: f64, last: f64| [vec![usual; tokens - 1], vec![last]].concat();
    for (argument, page, length, index) in [
        ("indices", 1.0, 3.0, 3.0),
        ("indices", 1.0, 3.0, -2.0),
        ("indices", 1.0, 0.0, 0.0),
        ("lengths", 1.0, 5.0, 0.0),
        ("block_table", 2.0, 3.0, 0.0),
    ] {
        let table = ints(&[tokens, 1], &ending_in(0.0, page));
        let lengths = ints(&[tokens], &ending_in(4.0, length));
        let indices = ints(&[tokens, 1], &ending_in(3.0, index));
        let (mut out, mut ids) = (tensor(F32, q.shape(), &[7.0]), ints(&[tokens, 1], &[7.0]));
        let scratch = &mut Workspace::new();
        let sparse = paged_attention(&q, paged, paged, &table, &lengths).indices(&indices);
        let latent = latent_attention(&q, &cache, &weight, &weight, &table, &lengths).indices(&indices);
        let mut results = vec![
            sparse.run_into(cpu, [out.view_mut()], scratch),
            latent.run_into(cpu, [out.view_mut()], scratch),
        ];
        if argument != "indices" {
            results.push(top_keys(&q, &shares, &cache, &table, &lengths, 1).run_into(
                cpu,
                [ids.view_mut()],
                scratch,
            ));
        }
        for error in results.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, argument), "{error}");
        }
        assert!([out, ids].iter().flat_map(Tensor::to_f64).all(|value| value == 7.0));
    }
}

#[test]
fn an_invariant_token_has_the_same_bits_decoded_or_prefilled() {
    everywhere(|cpu, dtype| {
        let cpu = &cpu.invariant(true);
        let draw = &mut Draw::new(dtype, 1);
        let (tokens, heads) = (70, 64);
        let (q, cache) = (draw.floats(&[tokens, heads, 6]), draw.floats(&[1, tokens, 10]));
        let (key_weight, value_weight) = (draw.floats(&[heads, 8, 4]), draw.floats(&[heads, 3, 8]));
        let (shares, table) = (draw.floats(&[tokens, heads]), ints(&[1, 1], &[0.0]));
        let run = |first: usize, end: usize, sparse: bool| {
            let [q, shares] = [&q, &shares].map(|all| all.view().slice(0, first..end).unwrap());
            let [lengths, ends] = [end, end - first].map(|count| ints(&[1], &[count as f64]));
            let keys = cache.view().slice(2, 0..6).unwrap();
            let ids = top_keys(q, shares, keys, &table, &lengths, 9).q_ends(&ends).run(cpu).unwrap();
            let call = latent_attention(q, &cache, &key_weight, &value_weight, &table, &lengths);
            let call = call.q_ends(&ends).causal(true);
            if sparse { call.indices(&ids) } else { call }.run(cpu).unwrap().as_bytes().to_vec()
        };
        for sparse in [false, true] {
            let pieces = [(0, 1), (1, 30), (30, 69), (69, 70)].map(|(first, end)| run(first, end, sparse));
            assert!(pieces.concat() == run(0, tokens, sparse));
        }
    });
}

#[test]
fn the_workspace_grows_neither_with_the_tokens_nor_with_keys_that_are_not_picked() {
    let of = |dtype: DType, shape: &[usize]| Value::Tensor(Layout::new(dtype, shape).unwrap());
    let workspace = |name: &str, mut args: Vec<Value<Layout>>, options: &[(&str, Value<Layout>)]| {
        let definition = opwright::find(name).unwrap();
        for param in &definition.params[args.len()..] {
            let given = options.iter().find(|(name, _)| *name == param.name);
            args.push(given.map_or_else(|| param.default_value().unwrap(), |(_, value)| value.clone()));
        }
        Plan::new(definition, args, None, &Hardware::new(Isa::Avx2, 4)).unwrap().workspace_size()
    };
    let one = || of(I32, &[1]);
    let latent = |tokens: usize, pages: usize| {
        let weights = [of(Bf16, &[128, 512, 128]), of(Bf16, &[128, 128, 512])];
        let first = [of(Bf16, &[tokens, 128, 192]), of(Bf16, &[pages, 64, 576])];
        let args = [first, weights, [of(I32, &[1, pages]), one()]].concat();
        workspace("latent_attention", args, &[("q_ends", one()), ("indices", of(I32, &[tokens, 2048]))])
    };
    assert_eq!(latent(1 << 10, 1 << 6), latent(1 << 16, 1 << 14));

    let indexer = |tokens: usize| {
        let first = [of(Bf16, &[tokens, 64, 128]), of(F32, &[tokens, 64]), of(Bf16, &[1024, 64, 128])];
        let args = [first, [of(I32, &[1, 1024]), one(), Value::Int(2048)]].concat();
        workspace("top_keys", args, &[("q_ends", one())])
    };
    assert_eq!(indexer(1 << 10), indexer(1 << 16));
}
