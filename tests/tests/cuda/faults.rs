//! What the GPU refuses, and what it finds only while it runs.

use opwright::DType::{Bf16, I32, I64};
use opwright::{
    ADD, ErrorKind, Result, Tensor, Value, fused_moe, gated_ffn, grouped_linear, linear, pack,
    paged_attention, permute, rms_norm_backward, rope, unpermute, varlen_attention, write_cache,
};
use opwright_tests::tensor;

use crate::{gpu, run};

fn ones(shape: &[usize]) -> Tensor {
    tensor(Bf16, shape, &[1.0])
}

#[test]
fn a_bad_index_is_skipped_and_reported_once() {
    for wild in [-2, 9, 1 << 31, 1 << 40, i64::MIN] {
        let reported = |result: Result<Vec<Tensor>>, operator, argument| {
            let error = result.expect_err(operator);
            assert_eq!(
                (error.kind(), error.operator(), error.argument()),
                (ErrorKind::Index, Some(operator), argument)
            );
            assert!(error.to_string().contains(&format!("got {wild},")), "{error}");
            gpu().synchronize().unwrap();
        };
        let (bad, good) = (Tensor::from_slice(&[1, wild], &[2]).unwrap(), tensor(I64, &[2], &[1.0, 2.0]));
        let (column, x, heads) = (bad.view().reshape(&[2, 1]).unwrap(), ones(&[2, 8]), ones(&[2, 1, 8]));
        reported(run(permute(&x, column, 2)), "permute", "ids");
        reported(run(unpermute(&x, column)), "unpermute", "slots");
        for experts in [2, 8] {
            let (gate_up, down) = (ones(&[experts, 16, 8]), ones(&[experts, 8, 8]));
            reported(run(fused_moe(&x, &gate_up, &down, column, &ones(&[2, 1]))), "fused_moe", "ids");
        }
        reported(run(grouped_linear(&x, &ones(&[2, 8, 8]), &bad)), "grouped_linear", "ends");
        reported(run(rope(&x, &x, &x).positions(&bad)), "rope", "positions");
        reported(run(varlen_attention(&heads, &heads, &heads, &bad, &good)), "varlen_attention", "q_ends");
        reported(run(varlen_attention(&heads, &heads, &heads, &good, &bad)), "varlen_attention", "kv_ends");
        let (mut k, mut v, table) = (ones(&[2, 2, 1, 8]), ones(&[2, 2, 1, 8]), tensor(I32, &[2, 1], &[0.0]));
        reported(run(paged_attention(&heads, &k, &v, column, &good)), "paged_attention", "block_table");
        reported(run(paged_attention(&heads, &k, &v, &table, &bad)), "paged_attention", "lengths");
        reported(run(write_cache(&heads, &heads, &mut k, &mut v, &bad)), "write_cache", "slots");
    }
}

#[test]
fn what_has_no_kernel_is_refused_by_name() {
    let (x, refusal) = (ones(&[8, 8]), |result: Result<Vec<Tensor>>| {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        error.to_string()
    });
    let backward = refusal(run(rms_norm_backward(&x, &x, &ones(&[8]))));
    assert!(backward.starts_with("rms_norm_backward: ") && backward.contains("no GPU kernel"), "{backward}");
    let packed = pack(&x).run(&opwright::context().unwrap()).unwrap();
    assert!(refusal(run(linear(&x, &packed))).starts_with("linear: weight: expected a plain weight"));
    assert!(refusal(run(gated_ffn(&x, &x, &x).up(&x))).starts_with("gated_ffn: up: expected none"));
    let wide = ones(&[1, 1, 584]);
    let ends = tensor(I32, &[1], &[1.0]);
    assert!(
        refusal(run(varlen_attention(&wide, &wide, &wide, &ends, &ends))).contains("at most 576 features")
    );
}

#[test]
fn nothing_is_copied_between_devices() {
    let (gpu, x) = (gpu(), ones(&[8]));
    let there = gpu.upload(x.view()).unwrap();
    let args = [Value::Tensor(there.view()), Value::Tensor(x.view()), Value::Float(1.0)];
    let on_gpu = gpu.call(&ADD, &args).err().unwrap();
    assert_eq!(on_gpu.to_string(), "add: y: expected a tensor on cuda:0, got one on cpu");
    let on_cpu = ADD.call(&opwright::context().unwrap(), &args).unwrap_err();
    assert_eq!(on_cpu.to_string(), "add: x: expected a tensor on cpu, got one on cuda:0");
}
