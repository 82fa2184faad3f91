//! Indices that are out of range, which only the kernels can find.

use opwright::DType::{Bf16, I32, I64, U8};
use opwright::cuda::{DeviceTensor, Stream};
use opwright::{
    Call, ErrorKind, Plan, Result, Tensor, UNPERMUTE, Value, fused_moe, grouped_linear, paged_attention,
    permute, rope, unpermute, varlen_attention, write_cache,
};
use opwright_tests::tensor;

use crate::{gpu, run_despite_error, run_on};

fn ones(shape: &[usize]) -> Tensor {
    tensor(Bf16, shape, &[1.0])
}

fn ids(shape: &[usize], values: &[i32]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

/// Asserts that in each output the rows for which `is_poisoned` holds are all NaN, and the others positive.
#[track_caller]
fn assert_poisons<'a>(call: impl Call<'a>, is_poisoned: impl Fn(usize) -> bool) {
    let (outputs, result) = run_despite_error(&gpu(), call);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Index);
    for output in outputs {
        for (index, row) in output.to_f64().chunks(output.len() / output.shape()[0]).enumerate() {
            let is_right = |x: &f64| if is_poisoned(index) { x.is_nan() } else { *x > 0.0 };
            assert!(row.iter().all(is_right), "row {index} is {row:?}");
        }
    }
}

#[test]
fn a_bad_index_is_reported_once() {
    let stream = &gpu();
    for wild in [-2, 9, 1 << 31, 1 << 40, i64::MIN] {
        let reported = |result: Result<Vec<Tensor>>, operator, argument| {
            let error = result.expect_err(operator);
            assert_eq!(
                (error.kind(), error.operator(), error.argument()),
                (ErrorKind::Index, Some(operator), argument)
            );
            assert!(error.to_string().contains(&format!("got {wild},")), "{error}");
            stream.synchronize().unwrap();
        };
        let (bad, good) = (Tensor::from_slice(&[1, wild], &[2]).unwrap(), tensor(I64, &[2], &[1.0, 2.0]));
        let (column, x, heads) = (bad.view().reshape(&[2, 1]).unwrap(), ones(&[2, 8]), ones(&[2, 1, 8]));
        reported(run_on(stream, permute(&x, column, 2)), "permute", "ids");
        reported(run_on(stream, unpermute(&x, column)), "unpermute", "slots");
        for experts in [2, 8] {
            let (gate_up, down) = (ones(&[experts, 16, 8]), ones(&[experts, 8, 8]));
            reported(
                run_on(stream, fused_moe(&x, &gate_up, &down, column, &ones(&[2, 1]))),
                "fused_moe",
                "ids",
            );
        }
        reported(run_on(stream, grouped_linear(&x, &ones(&[2, 8, 8]), &bad)), "grouped_linear", "ends");
        reported(run_on(stream, rope(&x, &x, &x).positions(&bad)), "rope", "positions");
        reported(
            run_on(stream, varlen_attention(&heads, &heads, &heads, &bad, &good)),
            "varlen_attention",
            "q_ends",
        );
        reported(
            run_on(stream, varlen_attention(&heads, &heads, &heads, &good, &bad)),
            "varlen_attention",
            "kv_ends",
        );
        let (mut k, mut v, table) = (ones(&[2, 2, 1, 8]), ones(&[2, 2, 1, 8]), tensor(I32, &[2, 1], &[0.0]));
        reported(
            run_on(stream, paged_attention(&heads, &k, &v, column, &good)),
            "paged_attention",
            "block_table",
        );
        reported(run_on(stream, paged_attention(&heads, &k, &v, &table, &bad)), "paged_attention", "lengths");
        reported(run_on(stream, write_cache(&heads, &heads, &mut k, &mut v, &bad)), "write_cache", "slots");
    }
}

#[test]
fn a_bad_id_slot_or_position_poisons_its_token() {
    let (x, bad) = (ones(&[3, 16]), ids(&[3, 2], &[0, 1, 1, 9, 0, -1]));
    assert_poisons(unpermute(&x, &bad), |token| token == 1);
    for experts in [2, 8] {
        let (gate_up, down) = (ones(&[experts, 16, 16]), ones(&[experts, 16, 8]));
        assert_poisons(fused_moe(&x, &gate_up, &down, &bad, &ones(&[3, 2])), |token| token == 1);
    }
    let (permuted, _) = run_despite_error(&gpu(), permute(&x, &bad, 2));
    assert_eq!(permuted[1].to_f64(), [0.0, 2.0, 3.0, -2.0, 1.0, -1.0]);
    assert_poisons(unpermute(&permuted[0], &permuted[1]), |token| token == 1);

    for width in [6, 32] {
        let (heads, cos, sin) = (ones(&[3, 5, width]), ones(&[2, width]), tensor(Bf16, &[2, width], &[0.0]));
        assert_poisons(rope(&heads, &cos, &sin).positions(&ids(&[3], &[1, 2, 0])), |token| token == 1);
    }
}

#[test]
fn a_bad_end_poisons_every_row_from_its_group_on() {
    // The last end would be good, and its rows are also the first group's.
    for scale in [1, 40] {
        let (rows, first) = (5 * scale as usize, 3 * scale as usize);
        let good = ids(&[3], &[3, 4, 5].map(|end| end * scale));
        for bad in [[3, 1, 4], [3, 6, 5]].map(|ends| ids(&[3], &ends.map(|end| end * scale))) {
            assert_poisons(grouped_linear(&ones(&[rows, 8]), &ones(&[3, 8, 8]), &bad), |row| row >= first);
            let x = ones(&[rows, 1, 8]);
            assert_poisons(varlen_attention(&x, &x, &x, &bad, &good).return_lse(true), |row| row >= first);
            assert_poisons(varlen_attention(&x, &x, &x, &good, &bad).return_lse(true), |row| row >= first);
        }
    }
    // Past the ends that a team loads at once.
    let ends: Vec<_> = (1..=200).map(|end| if end == 150 { -1 } else { end }).collect();
    assert_poisons(grouped_linear(&ones(&[200, 8]), &ones(&[200, 8, 8]), &ids(&[200], &ends)), |row| {
        row >= 149
    });
}

#[test]
fn a_bad_length_or_page_poisons_its_sequence() {
    let cache = ones(&[2, 16, 1, 8]);
    // Decoding, in one chunk and in several, and prefill. The bad page is the first or the last.
    for (queries, pages) in [(1, 2), (1, 40), (20, 40)] {
        let (q, q_ends) = (ones(&[3 * queries, 1, 8]), ids(&[3], &[1, 2, 3].map(|end| end * queries as i32)));
        let length = 16 * pages as i32;
        let poisons = |bad_page: Option<usize>, second_length| {
            let table =
                Tensor::from_fn(I32, &[3, pages], |i| if Some(i) == bad_page { 2.0 } else { 1.0 }).unwrap();
            let lengths = ids(&[3], &[length, second_length, length]);
            let call = paged_attention(&q, &cache, &cache, &table, &lengths).q_ends(&q_ends).return_lse(true);
            assert_poisons(call, |row| row / queries == 1);
        };
        poisons(None, length + 1);
        poisons(Some(pages), length);
        poisons(Some(2 * pages - 1), length);
    }
}

/// Returns the memory that the call uses, whose drop waits for the device.
pub fn queue_unpermute(stream: &Stream, rows: &DeviceTensor, slots: &DeviceTensor) -> [DeviceTensor; 2] {
    let args = [Value::Tensor(rows.view()), Value::Tensor(slots.view()), Value::Absent];
    let plan = Plan::for_views(&UNPERMUTE, &args, None, &stream.hardware()).unwrap();
    let mut out = stream.allocate(&plan.outputs()[0]).unwrap();
    let mut workspace = stream.allocate(&Tensor::zeros(U8, &[plan.workspace_size()]).unwrap()).unwrap();
    // SAFETY: none of the memory is freed before the device is done.
    unsafe { plan.enqueue(stream, &args, &mut [out.view_mut()], workspace.view_mut()) }.unwrap();
    [out, workspace]
}

#[test]
fn only_its_own_stream_hears_of_it() {
    let (own, other) = (gpu(), gpu());
    let (rows, slots) = (ones(&[2, 8]), ids(&[1, 1], &[7]));
    let [rows_there, slots_there] = [&rows, &slots].map(|tensor| own.upload(tensor.view()).unwrap());
    let _kept = queue_unpermute(&own, &rows_there, &slots_there);

    other.follow(&own).unwrap();
    other.synchronize().unwrap();
    run_on(&other, unpermute(&rows, &ids(&[1, 1], &[1]))).unwrap();
    assert_eq!(own.synchronize().unwrap_err().argument(), "slots");
    own.synchronize().unwrap();
}
