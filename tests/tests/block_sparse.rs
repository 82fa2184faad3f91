//! Block-sparse attention and the choice of its blocks, where conformance cannot pin them down.

use opwright::DType::{Bf16, F32, I32};
use opwright::{
    Draw, ErrorKind, Hardware, Isa, Layout, Plan, Tensor, Value, block_sparse_attention, context, top_blocks,
};
use opwright_tests::{assert_close, everywhere, tensor};

const NAN: f64 = f64::NAN;

fn ends(end: usize) -> Tensor {
    tensor(I32, &[1], &[end as f64])
}

#[test]
fn ties_go_to_the_lower_block_and_nan_ranks_first() {
    everywhere(|cpu, dtype| {
        // Block j scores the probability of the key j + 1.
        let choose = |keys: &[f64], count| {
            let q = tensor(dtype, &[1, 1, 1], &[1.0]);
            let k = tensor(dtype, &[keys.len(), 1, 1], keys);
            let lse = tensor(F32, &[1, 1], &[9.0]);
            top_blocks(&q, &k, &lse, &ends(1), &ends(keys.len()), 1, 1, 1, count).run(cpu).unwrap().to_f64()
        };
        assert_eq!(choose(&[8.0, 1.0, 5.0, 5.0, 0.0, 5.0], 4), [1.0, 2.0, 4.0, 0.0]);
        assert_eq!(choose(&[2.0; 300], 3), [0.0, 1.0, 2.0]);
        assert_eq!(choose(&[0.0, 8.0, NAN, 1.0], 2), [1.0, 0.0]);
        assert_eq!(choose(&[1.0, 2.0], 4), [0.0, 1.0, -1.0, -1.0]);
    });
}

#[test]
fn a_key_that_is_not_seen_has_no_effect() {
    everywhere(|cpu, dtype| {
        // One head takes the decode kernel, and twenty the prefill kernel.
        for heads in [1, 20] {
            let q = tensor(dtype, &[2, heads, 1], &[0.0]);
            let values = tensor(dtype, &[6, 1, 1], &[1.0, 2.0, NAN, NAN, 6.0, NAN]);
            // The first token is at the position 4, so it sees half of the last block.
            let blocks = tensor(I32, &[2, 1, 3], &[2.0, -1.0, 0.0, -1.0, 0.0, -1.0]);
            let [q_ends, kv_ends] = [2, 6].map(ends);
            let call = block_sparse_attention(&q, &values, &values, &q_ends, &kv_ends, &blocks, 2);
            assert_close(
                &call.causal(true).run(cpu).unwrap(),
                &[vec![3.0; heads], vec![1.5; heads]].concat(),
                1e-6,
            );
        }
    });
}

#[test]
fn the_order_of_a_list_changes_no_bit() {
    let mut draw = Draw::new(F32, 3);
    let q = draw.floats(&[1, 4, 16]);
    let k = draw.floats(&[200, 1, 16]);
    let attend = |list: &[f64]| {
        let blocks = tensor(I32, &[1, 1, 4], list);
        let out =
            block_sparse_attention(&q, &k, &k, &ends(1), &ends(200), &blocks, 48).run(&context().unwrap());
        out.map(|out| out.to_f64())
    };
    assert_eq!(attend(&[4.0, -1.0, 0.0, 2.0]).unwrap(), attend(&[0.0, 2.0, 4.0, -1.0]).unwrap());
    for beyond in [5.0, -2.0] {
        let error = attend(&[0.0, beyond, 1.0, 2.0]).unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, "blocks"));
    }
}

#[test]
fn workspaces_are_linear_in_the_length() {
    for name in ["top_blocks", "block_sparse_attention", "block_sparse_attention_backward"] {
        let definition = opwright::definitions().find(|definition| definition.name == name).unwrap();
        let workspace = |tokens: usize| {
            let tensor = |dtype, shape: &[usize]| Value::Tensor(Layout::new(dtype, shape).unwrap());
            let args = definition.params.iter().map(|param| match param.name {
                "q" | "grad" | "result" => tensor(Bf16, &[tokens, 16, 64]),
                "k" | "v" => tensor(Bf16, &[tokens, 1, 64]),
                "lse" => tensor(F32, &[tokens, 16]),
                "q_ends" | "kv_ends" => tensor(I32, &[1]),
                "blocks" => tensor(I32, &[tokens, 1, 16]),
                "stride" | "count" => Value::Int(16),
                "window" | "block_size" => Value::Int(64),
                _ => param.default_value().unwrap(),
            });
            Plan::new(definition, args.collect(), None, &Hardware::new(Isa::Avx2, 8))
                .unwrap()
                .workspace_size()
        };
        assert!(workspace(1 << 20) <= 16 * workspace(1 << 16), "{name}");
    }
}
