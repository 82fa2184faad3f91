//! An index that is out of range poisons what depends on it, and is reported on its own stream.

use opwright::DType::{F16, I64, U8};
use opwright::ascend::{Allocation, Soc, Stream};
use opwright::{
    Call, ErrorKind, Layout, Plan, Tensor, Value, View, ViewMut, fused_moe, grouped_linear, paged_attention,
    permute, rope, unpermute, varlen_attention, write_cache,
};
use opwright_ascend_tests::{allocations, set_garbage};
use opwright_core::npu::Queue;
use opwright_tests::tensor;

use crate::{WITH_A_CUBE, npu, run};

const WILD: [i64; 5] = [-2, 99, 1 << 31, 1 << 40, i64::MIN];

/// A dense tensor on the device.
struct Resident(Allocation, Layout);

/// A call that is on a stream, with the memory that it must keep until it has been waited for.
struct Queued {
    outputs: Vec<Resident>,
    _args: Vec<Value<Resident>>,
    _workspace: Resident,
}

impl Queued {
    /// The call must not update an argument.
    fn new<'a>(npu: &Stream, call: impl Call<'a>) -> Self {
        let (card, device) = (npu.card(), npu.npu().device);
        let definition = call.definition();
        let upload = |view: &View| {
            Resident(card.copy_of(view.to_tensor().unwrap().as_bytes()).unwrap(), view.dense().on(device))
        };
        let allocate = |layout: &Layout| Resident(card.allocate(layout.bytes()).unwrap(), layout.on(device));
        // SAFETY: the views are only read.
        let args: Vec<_> =
            unsafe { call.with_values(|args| args.iter().map(|arg| arg.map(upload)).collect()) };
        // SAFETY: each allocation has its layout's size.
        let view = |Resident(memory, layout): &Resident| unsafe { View::from_raw(memory.as_ptr(), *layout) };
        // SAFETY: likewise, and each gets one such view.
        let view_mut =
            |Resident(memory, layout): &Resident| unsafe { ViewMut::from_raw(memory.as_ptr(), *layout) };
        let views: Vec<_> = args.iter().map(|arg: &Value<Resident>| arg.map(view)).collect();
        let plan = Plan::for_views(definition, &views, None, &npu.hardware()).unwrap();
        let outputs: Vec<_> = plan.outputs().iter().map(allocate).collect();
        let workspace = allocate(&Layout::new(U8, &[plan.workspace_size()]).unwrap());
        let mut written: Vec<_> = outputs.iter().map(|output| view_mut(output).unwrap()).collect();
        // SAFETY: the result keeps the memory, and the model stops a kernel whose memory has been freed.
        unsafe { plan.enqueue_on_npu(npu, &views, &mut written, view_mut(&workspace).unwrap()) }.unwrap();
        Self { outputs, _args: args, _workspace: workspace }
    }

    fn output(&self, index: usize) -> Tensor {
        let Resident(memory, layout) = &self.outputs[index];
        let mut tensor = Tensor::zeros(layout.dtype(), layout.shape()).unwrap();
        memory.read(tensor.as_bytes_mut()).unwrap();
        tensor
    }

    /// Each token of an output: `x` if it is all NaN, and `.` if it has none.
    fn poisoned(&self, index: usize) -> String {
        let output = self.output(index);
        let mark = |token: &[f64]| match token.iter().filter(|value| value.is_nan()).count() {
            0 => '.',
            count if count == token.len() => 'x',
            _ => '?',
        };
        output.to_f64().chunks(output.len() / output.shape()[0]).map(mark).collect()
    }
}

fn ones(shape: &[usize]) -> Tensor {
    tensor(F16, shape, &[1.0])
}

fn indices(values: &[i64], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

/// Runs a call, which must report `wild` in this argument, and only once.
#[track_caller]
fn reported<'a>(npu: &Stream, call: impl Call<'a>, argument: &str, wild: i64) -> Queued {
    let operator = call.definition().name;
    let queued = Queued::new(npu, call);
    let error = npu.synchronize().expect_err(operator);
    assert_eq!(
        (error.kind(), error.operator(), error.argument()),
        (ErrorKind::Index, Some(operator), argument)
    );
    assert!(error.to_string().contains(&format!("got {wild},")), "{error}");
    npu.synchronize().unwrap();
    queued
}

/// On NPUs whose fresh memory is zeros, so that a NaN is never there by chance.
fn with_each_wild_index(test: impl Fn(&Stream, i64)) {
    for soc in WITH_A_CUBE {
        let npu = npu(soc);
        set_garbage(0);
        WILD.into_iter().for_each(|wild| test(&npu, wild));
    }
}

#[test]
fn a_bad_id_slot_end_or_position_poisons_its_rows() {
    with_each_wild_index(|npu, wild| {
        let x = ones(&[3, 16]);
        let row = indices(&[1, wild, 2], &[3]);
        let column = indices(&[1, wild, 2], &[3, 1]);
        let (gate_up, down) = (ones(&[3, 16, 16]), ones(&[3, 16, 8]));
        assert_eq!(reported(npu, unpermute(&x, &column), "slots", wild).poisoned(0), ".x.");
        assert_eq!(reported(npu, rope(&x, &x, &x).positions(&row), "positions", wild).poisoned(0), ".x.");
        assert_eq!(reported(npu, grouped_linear(&x, &gate_up, &row), "ends", wild).poisoned(0), ".xx");
        let weights = ones(&[3, 1]);
        assert_eq!(
            reported(npu, fused_moe(&x, &gate_up, &down, &column, &weights), "ids", wild).poisoned(0),
            ".x."
        );

        // A bad id gets a bad slot, which poisons its token on the way back.
        let slots = reported(npu, permute(&x, &column, 3), "ids", wild).output(1);
        assert_eq!(reported(npu, unpermute(&x, &slots), "slots", -2).poisoned(0), ".x.");
    });
}

#[test]
fn a_bad_end_length_or_page_poisons_its_sequences() {
    with_each_wild_index(|npu, wild| {
        let x = ones(&[3, 2, 16]);
        let good = indices(&[1, 2, 3], &[3]);
        let bad = indices(&[1, wild, 3], &[3]);
        let cache = ones(&[4, 4, 1, 16]);
        let (table, bad_table) = (indices(&[1, 2, 3], &[3, 1]), indices(&[1, wild, 3], &[3, 1]));
        let paged = |table, lengths| paged_attention(&x, &cache, &cache, table, lengths).return_lse(true);
        let packed = |q_ends, kv_ends| varlen_attention(&x, &x, &x, q_ends, kv_ends).return_lse(true);
        for (queued, expected) in [
            (reported(npu, packed(&bad, &good), "q_ends", wild), ".xx"),
            (reported(npu, packed(&good, &bad), "kv_ends", wild), ".xx"),
            (reported(npu, paged(&table, &good).q_ends(&bad), "q_ends", wild), ".xx"),
            (reported(npu, paged(&table, &bad), "lengths", wild), ".x."),
            (reported(npu, paged(&bad_table, &good), "block_table", wild), ".x."),
        ] {
            assert_eq!([queued.poisoned(0), queued.poisoned(1)], [expected; 2]);
        }
    });
}

#[test]
fn a_bad_slot_of_a_cache_is_reported() {
    with_each_wild_index(|npu, wild| {
        let x = ones(&[2, 1, 16]);
        let [mut k_cache, mut v_cache] = [(); 2].map(|()| ones(&[1, 4, 1, 16]));
        let slots = indices(&[1, wild], &[2]);
        let error = run(npu, write_cache(&x, &x, &mut k_cache, &mut v_cache, &slots)).unwrap_err();
        assert_eq!((error.kind(), error.argument()), (ErrorKind::Index, "slots"), "{error}");
    });
}

#[test]
fn only_its_own_stream_hears_of_a_bad_index() {
    let first = npu(Soc::Ascend910b);
    // More than there are records in a batch.
    let streams: Vec<_> = (0..40).map(|_| Stream::on(first.card()).unwrap()).collect();
    let x = ones(&[2, 16]);
    let slot = |number: usize| if number.is_multiple_of(3) { 100 + number as i64 } else { 0 };
    let enqueue = |(number, stream)| Queued::new(stream, unpermute(&x, &indices(&[slot(number)], &[1, 1])));
    let _queued: Vec<_> = streams.iter().enumerate().map(enqueue).collect();
    // The host's own wait runs every kernel, and takes no report.
    opwright_ascend_tests::run_all_streams();
    first.synchronize().unwrap();
    for (number, stream) in streams.iter().enumerate().rev() {
        match stream.synchronize() {
            Ok(()) => assert_eq!(slot(number), 0),
            Err(error) => assert!(error.to_string().contains(&format!("got {},", slot(number))), "{error}"),
        }
    }
}

#[test]
fn a_stream_leaves_its_record_clear_for_the_next() {
    let card = npu(Soc::Ascend910b).card();
    let x = ones(&[2, 16]);
    for _ in 0..40 {
        let stream = Stream::on(card).unwrap();
        run(&stream, unpermute(&x, &tensor(I64, &[1, 1], &[0.0]))).unwrap();
        let _queued = Queued::new(&stream, unpermute(&x, &tensor(I64, &[1, 1], &[7.0])));
        drop(stream);
    }
    assert_eq!(allocations(), 1);
}
