//! What a recorder and a run refuse.

use std::fmt::Debug;

use opwright::DType::{F16, F32};
use opwright::ErrorKind::{Memory, Overlap, Shape, Type, Unsupported, Value};
use opwright::{
    Bindings, Context, ErrorKind, Layout, Program, Recorder, Result, Serial, Slot, Tensor, View, ViewMut,
    Workspace, add, linear, rope_in_place,
};
use opwright_tests::{tensor, tokens};

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{:?}: {error}", error.kind());
}

fn cpu() -> Context<'static> {
    Context::new(&Serial).unwrap()
}

fn square() -> Layout {
    Layout::new(F32, &[4, 4]).unwrap()
}

/// A recorder, its input, and the result of its one call.
fn started<'a>() -> (Recorder<'a>, Slot, Slot) {
    let mut recorder = Recorder::new(&cpu().hardware()).unwrap();
    let x = recorder.input(&square()).unwrap();
    let doubled = add(x, x).record(&mut recorder).unwrap();
    (recorder, x, doubled)
}

#[test]
fn a_call_is_refused_and_leaves_the_recorder_as_it_was() -> Result<()> {
    let ones = tensor(F32, &[4, 4], &[1.0]);
    let mut constant = tensor(F32, &[4, 4], &[1.0]);
    let (mut recorder, x, doubled) = started();
    let (_, foreign, _) = started();
    let unwritten = recorder.buffer(F32, &[4, 4])?;
    let narrow = recorder.buffer(F16, &[4, 4])?;
    let r = &mut recorder;

    assert_refused(add(x, foreign).record(r), Value, "add: y: expected a slot of this program");
    assert_refused(add(x, x).record_into(r, [foreign]), Value, "out: expected a slot of this program");
    assert_refused(add(x, x).record_into(r, [x]), Type, "got an input of the program");
    assert_refused(
        rope_in_place(x, doubled, &ones, &ones).record(r),
        Type,
        "q: expected a tensor that can be",
    );
    assert_refused(
        rope_in_place(doubled, constant.view_mut(), &ones, &ones).record(r),
        Type,
        "k: expected a slot",
    );
    assert_refused(add(x, unwritten).record(r), Value, "y: expected a buffer that a call has written");
    assert_refused(linear(doubled, &ones).record_into(r, [doubled]), Overlap, "overlaps x");
    assert_refused(rope_in_place(doubled, doubled, &ones, &ones).record(r), Overlap, "overlaps k");
    let [upper, lower] = [doubled.slice(0, 0..3)?, doubled.slice(0, 1..4)?];
    assert_refused(add(upper, upper).record_into(r, [lower]), Overlap, "overlaps x");
    assert_refused(add(x, upper).record(r), Shape, "add: y: ");
    assert_refused(add(x, x).record_into(r, [narrow]), Type, "add: out: ");
    // A plan for these arguments is known, and one for those is not.
    assert_refused(add(x, x).record_into(r, []), Type, "outputs: ");
    assert_refused(add(x, x).alpha(3.0).record_into(r, [unwritten, unwritten]), Type, "outputs: ");
    assert_refused(add(x, unwritten).record(r), Value, "a buffer that a call has written");

    let sum = add(doubled, &ones).record(r)?;
    let program = recorder.finish(&[sum])?;
    assert_eq!(program.calls().len(), 2);
    let mut out = Tensor::zeros(F32, &[4, 4])?;
    run(&program, &[ones.view()], &mut [], &mut [out.view_mut()])?;
    assert_eq!(out.to_f64(), [3.0; 16]);
    Ok(())
}

#[test]
fn slots_are_whole_tensors_on_the_cpu() -> Result<()> {
    let (mut recorder, x, _) = started();
    assert_refused(recorder.input(&square().slice(1, 0..2)?.0), Shape, "no gaps and no repeats");
    let broadcast = Layout::new(F32, &[4])?.broadcast_to(&[4, 4])?;
    assert_refused(recorder.updated(&broadcast), Shape, "no gaps and no repeats");
    assert_refused(recorder.input(&x), Unsupported, "expected a tensor on cpu");
    assert_refused(recorder.buffer(F32, &[1 << 50]), Memory, "2^48 bytes");
    Ok(())
}

#[cfg(feature = "cann")]
#[test]
fn canns_entry_points_cannot_be_recorded() {
    let (mut recorder, ..) = started();
    let definition = opwright::find("aclnnAdd").unwrap();
    let sample = definition.samples(&mut opwright::Draw::new(F32, 1)).remove(0);
    let args: Vec<_> = sample.iter().map(|value| value.map(Tensor::view)).collect();
    let refusal = recorder.record_values(definition, &args, None);
    assert_refused(refusal, Unsupported, "aclnnAdd: call: expected one of a native operator");
}

#[test]
fn an_output_is_the_whole_of_one_result() {
    type Outputs = fn(&mut Recorder, Slot, Slot) -> Result<Vec<Slot>>;
    let finish = |outputs: Outputs| {
        let (mut recorder, x, doubled) = started();
        let outputs = outputs(&mut recorder, x, doubled).unwrap();
        recorder.finish(&outputs)
    };
    let whole = "outputs[0]: expected the whole of a result";
    assert_refused(finish(|_, _, doubled| Ok(vec![doubled.slice(0, 0..2)?])), Shape, whole);
    assert_refused(finish(|_, _, doubled| Ok(vec![doubled.transpose(0, 1)?])), Shape, whole);
    let result = "expected a call's result";
    assert_refused(finish(|_, x, _| Ok(vec![x])), Value, result);
    assert_refused(finish(|_, _, doubled| Ok(vec![doubled, doubled])), Value, "outputs[1]");
    assert_refused(finish(|recorder, _, _| Ok(vec![recorder.buffer(F32, &[1])?])), Value, "a new one");
    assert_refused(finish(|_, _, _| Ok(vec![started().2])), Value, "a slot of this program");
}

#[test]
fn no_more_of_a_buffer_is_read_than_has_been_written() -> Result<()> {
    let (mut recorder, x, _) = started();
    let buffer = recorder.buffer(F32, &[8, 4])?;
    let (none, half) = (buffer.slice(0, 0..0)?, buffer.slice(0, 4..8)?);
    add(none, none).record(&mut recorder)?;
    assert_refused(add(half, x).record(&mut recorder), Value, "a new one");
    add(x, x).record_into(&mut recorder, [half])?;
    add(half, x).record(&mut recorder)?;
    assert_refused(add(buffer, buffer).record(&mut recorder), Value, "written only in part");
    assert_refused(recorder.finish(&[buffer]), Value, "written only in part");
    Ok(())
}

#[test]
fn a_slot_has_no_contents_to_run_on() {
    let (recorder, x, doubled) = started();
    let ones = tensor(F32, &[4, 4], &[1.0]);
    let recording = "a program that is being recorded";
    assert_refused(add(x, x).run(&cpu()), Unsupported, recording);
    assert_refused(
        add(&ones, &ones).run_into(&cpu(), [doubled.into()], &mut Workspace::new()),
        Unsupported,
        recording,
    );
    assert_refused(x.view().to_tensor(), Shape, recording);

    let program = recorder.finish(&[doubled]).unwrap();
    let mut out = Tensor::zeros(F32, &[4, 4]).unwrap();
    assert_refused(run(&program, &[x.view()], &mut [], &mut [out.view_mut()]), Shape, recording);
    assert_refused(run(&program, &[ones.view()], &mut [], &mut [doubled.into()]), Shape, recording);
}

fn run<'a>(
    program: &Program,
    inputs: &[View<'a>],
    updated: &mut [ViewMut<'a>],
    outputs: &mut [ViewMut<'a>],
) -> Result<()> {
    program.run(&cpu(), Bindings { inputs, updated, outputs }, &mut vec![0; program.workspace_size()])
}

/// `updated[0] += inputs[0]`, and `outputs[0] = inputs[1] + constant`.
fn two_sums(constant: View) -> Program {
    let mut recorder = Recorder::new(&cpu().hardware()).unwrap();
    let [x, y] = [(); 2].map(|()| recorder.input(&square()).unwrap());
    let total = recorder.updated(&square()).unwrap();
    add(total, x).record_into(&mut recorder, [total]).unwrap();
    let sum = add(y, constant).record(&mut recorder).unwrap();
    recorder.finish(&[sum]).unwrap()
}

#[test]
fn a_run_takes_the_layouts_that_were_recorded() -> Result<()> {
    let ones = tensor(F32, &[4, 4], &[1.0]);
    let program = two_sums(ones.view());
    let x = ones.view();
    let [mut total, mut out, mut narrow] = [F32, F32, F16].map(|dtype| tensor(dtype, &[4, 4], &[0.0]));

    let refusal = run(&program, &[x], &mut [total.view_mut()], &mut [out.view_mut()]);
    assert_refused(refusal, Type, "inputs: expected 2 tensors, got 1");
    assert_refused(run(&program, &[x, x], &mut [], &mut [out.view_mut()]), Type, "updated: expected 1");
    assert_refused(run(&program, &[x, x], &mut [total.view_mut()], &mut []), Type, "outputs: expected 1");
    for other in [x.transpose(0, 1)?, x.slice(0, 0..3)?] {
        let refusal = run(&program, &[x, other], &mut [total.view_mut()], &mut [out.view_mut()]);
        assert_refused(refusal, Shape, "inputs[1]: ");
    }
    let refusal = run(&program, &[x, x], &mut [narrow.view_mut()], &mut [out.view_mut()]);
    assert_refused(refusal, Shape, "updated[0]: ");
    let refusal = run(&program, &[x, x], &mut [total.view_mut()], &mut [narrow.view_mut()]);
    assert_refused(refusal, Shape, "outputs[0]: ");

    let mut run_on = |cpu: &Context, workspace: usize| {
        let bindings =
            Bindings { inputs: &[x, x], updated: &mut [total.view_mut()], outputs: &mut [out.view_mut()] };
        program.run(cpu, bindings, &mut vec![0; workspace])
    };
    assert_refused(run_on(&cpu(), program.workspace_size() - 1), Memory, "workspace: expected at least");
    let other = tokens().into_iter().find(|token| token.isa() != cpu().token().isa()).unwrap();
    assert_refused(
        run_on(&Context::with_token(&Serial, other), program.workspace_size()),
        Value,
        "context: ",
    );
    assert!([total, out].iter().all(|tensor| tensor.to_f64() == [0.0; 16]));
    Ok(())
}

#[test]
fn what_a_run_writes_overlaps_nothing() {
    let mut memory = vec![0u8; 8192];
    let base = memory.as_mut_ptr();
    // SAFETY: each view lies within `memory`, and goes to a run that checks for overlap before it touches any.
    let at = |offset: usize| unsafe { ViewMut::from_raw(base.add(offset), square()) }.unwrap();
    let program = two_sums(at(0).into());
    let run_at = |inputs: [usize; 2], updated, output| {
        run(&program, &inputs.map(|offset| at(offset).into()), &mut [at(updated)], &mut [at(output)])
    };
    // Each takes 64 bytes. Those that are only read may overlap.
    run_at([0, 32], 96, 160).unwrap();
    for (inputs, updated, output, text) in [
        ([64, 128], 191, 512, "updated[0]: expected memory of its own, got some that overlaps inputs[1]"),
        ([128, 64], 512, 128, "outputs[0]: expected memory of its own, got some that overlaps inputs[0]"),
        ([512, 64], 449, 256, "updated[0]: expected memory of its own, got some that overlaps inputs[0]"),
        ([64, 64], 256, 200, "updated[0]: expected memory of its own, got some that overlaps outputs[0]"),
        ([512, 512], 256, 63, "outputs[0]: expected memory of its own, got some that overlaps a constant"),
    ] {
        assert_refused(run_at(inputs, updated, output), Overlap, text);
    }

    for (start, other) in
        [(63, "a constant"), (4090, "inputs[0]"), (5000, "updated[0]"), (6000, "outputs[0]")]
    {
        let inputs = &[at(4096).into(), at(2048).into()];
        let bindings = Bindings { inputs, updated: &mut [at(5000)], outputs: &mut [at(6000)] };
        // SAFETY: as above.
        let workspace = unsafe { std::slice::from_raw_parts_mut(base.add(start), program.workspace_size()) };
        let text = format!("workspace: expected memory of its own, got some that overlaps {other}");
        assert_refused(program.run(&cpu(), bindings, workspace), Overlap, &text);
    }
}
