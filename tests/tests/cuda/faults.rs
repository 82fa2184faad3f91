//! What the GPU refuses.

use opwright::DType::{Bf16, I32};
use opwright::{ADD, ErrorKind, Result, Tensor, Value, rms_norm_backward, varlen_attention};
use opwright_tests::tensor;

use crate::{gpu, run};

fn ones(shape: &[usize]) -> Tensor {
    tensor(Bf16, shape, &[1.0])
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
