//! Programs, as C++ records and runs them. While a thread records one, its calls go there and do not run.

use std::cell::RefCell;

use cust_opapi::ForeignProgram;
use opwright::{Definition, Error, ErrorKind, Recorder, Slot, Value, View, ViewMut};

use crate::bridge::{RawView, SlotKind};
use crate::error::{Result, guard};
use crate::tensor::dense_layout;

thread_local! {
    static RECORDER: RefCell<Option<Recorder<'static>>> = const { RefCell::new(None) };
}

pub(crate) struct Program(ForeignProgram);

fn not_recording() -> Error {
    Error::new(ErrorKind::Value, "recorder", "one that this thread is recording with", "another")
}

pub(crate) fn begin_recording(invariant: bool) -> Result<()> {
    guard(|| {
        if RECORDER.with_borrow(Option::is_some) {
            let got = "one that is already recording another";
            return Err(Error::new(ErrorKind::Unsupported, "program", "a thread of its own", got));
        }
        RECORDER.set(Some(Recorder::new(&opwright::context()?.invariant(invariant).hardware())?));
        Ok(())
    })
}

pub(crate) fn abandon_recording() {
    _ = RECORDER.try_with(RefCell::take);
}

pub(crate) fn add_slot(kind: SlotKind, dtype: i32, shape: &[i64]) -> Result<RawView> {
    let add = |recorder: &mut Option<Recorder>| {
        let recorder = recorder.as_mut().ok_or_else(not_recording)?;
        let layout = dense_layout(dtype, shape)?;
        match kind {
            SlotKind::Input => recorder.input(&layout),
            SlotKind::Updated => recorder.updated(&layout),
            _ => recorder.buffer(layout.dtype(), layout.shape()),
        }
    };
    guard(|| RECORDER.with_borrow_mut(add).map(|slot| RawView::of(slot.view())))
}

/// Records a call and returns its outputs, or `None` unless this thread is recording.
pub(crate) fn record(
    definition: &'static Definition,
    args: &[Value<View<'static>>],
    outputs: Option<&[ViewMut]>,
) -> opwright::Result<Option<Vec<Slot>>> {
    RECORDER.with_borrow_mut(|recorder| {
        let Some(recorder) = recorder else { return Ok(None) };
        let outputs = outputs.map(|views| cust_opapi::output_slots(definition, args, views)).transpose()?;
        recorder.record_values(definition, args, outputs.as_deref()).map(Some)
    })
}

pub(crate) fn finish_recording(outputs: &[RawView]) -> Result<Box<Program>> {
    let slot = |(index, output): (usize, &RawView)| {
        let in_memory =
            || Error::new(ErrorKind::Value, format!("outputs[{index}]"), "a slot", "a tensor in memory");
        // SAFETY: the view is only described.
        Slot::of(&unsafe { output.view() }?).ok_or_else(in_memory)
    };
    guard(|| {
        let recorder = RECORDER.take().ok_or_else(not_recording)?;
        let outputs = outputs.iter().enumerate().map(slot).collect::<opwright::Result<Vec<_>>>()?;
        Ok(Box::new(Program(ForeignProgram(recorder.finish(&outputs)?))))
    })
}

impl Program {
    pub(crate) fn workspace_size(&self) -> usize {
        self.0.workspace_size()
    }

    /// # Safety
    /// The constants and the inputs must be readable, and the other tensors and the workspace writable.
    pub(crate) unsafe fn run(
        &self,
        inputs: &[RawView],
        updated: &[RawView],
        outputs: &[RawView],
        workspace: *mut u8,
        size: usize,
    ) -> Result<()> {
        guard(|| {
            let context = opwright::context()?;
            // SAFETY: the caller promises it.
            unsafe { self.0.run(&context, [inputs, updated, outputs], |raw| raw.view(), workspace, size) }
        })
    }
}
