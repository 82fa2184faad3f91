//! The functions of `aclnnop/ow_program.h`. An `owProgram*` is a `Box<State>`.
#![allow(non_snake_case, reason = "the exported names are C's")]

use std::ffi::c_void;
use std::mem::MaybeUninit;

use opwright::{Error, ErrorKind, Layout, Recorder, Result, Slot};
use opwright_abi::{Failure, Job, Opaque, Services, Status, elements, required};

use crate::ForeignProgram;
use crate::operand::Operand;
use crate::runtime::{context, hardware, status};

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

// An `owSlotKind`.
const INPUT: i32 = 0;
const UPDATED: i32 = 1;
const OUTPUT: i32 = 2;
const BUFFER: i32 = 3;

enum State {
    Recording(Recording),
    Finished(ForeignProgram),
    /// `owProgramFinish` has refused it.
    Failed,
}

struct Recording {
    recorder: Recorder<'static>,
    outputs: Vec<Slot>,
}

impl State {
    fn refusal(&self, expected: &str) -> Error {
        let got = match self {
            Self::Recording(_) => "one that is being recorded",
            Self::Finished(_) => "one that is finished",
            Self::Failed => "one that owProgramFinish has refused",
        };
        Error::new(ErrorKind::Value, "program", expected, got)
    }

    fn recording(&mut self) -> Result<&mut Recording> {
        match self {
            Self::Recording(recording) => Ok(recording),
            other => Err(other.refusal("one that is being recorded")),
        }
    }
}

fn call(function: &'static str, body: impl FnOnce(&'static Services) -> Result<(), Failure>) -> Status {
    status(|services| {
        body(services).map_err(|failure| match failure.message.is_empty() {
            true => failure,
            false => Failure::new(failure.status, format!("{function}: {}", failure.message)),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn owProgramCreate(invariant: i64, program: Out<Option<Box<State>>>) -> Status {
    call("owProgramCreate", |services| {
        let program = required("program", program)?.write(None);
        let mut hardware = hardware(services)?;
        hardware.invariant = invariant != 0;
        let recording = Recording { recorder: Recorder::new(&hardware)?, outputs: Vec::new() };
        *program = Some(Box::new(State::Recording(recording)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn owProgramAddSlot(
    program: Option<&mut State>,
    kind: i32,
    data_type: i32,
    dims: *const i64,
    rank: u64,
    address: Out<*const u8>,
) -> Status {
    call("owProgramAddSlot", |_| {
        let address = required("address", address)?.write(std::ptr::null());
        let Recording { recorder, outputs } = required("program", program)?.recording()?;
        // SAFETY: the header asks for that many.
        let layout = dense_layout(data_type, unsafe { elements("dims", dims, rank) }?)?;
        let slot = match kind {
            INPUT => recorder.input(&layout),
            UPDATED => recorder.updated(&layout),
            OUTPUT | BUFFER => recorder.buffer(layout.dtype(), layout.shape()),
            other => Err(Error::new(ErrorKind::Value, "kind", "an owSlotKind", other)),
        }?;
        if kind == OUTPUT {
            outputs.push(slot);
        }
        *address = slot.view().as_ptr();
        Ok(())
    })
}

fn dense_layout(data_type: i32, dims: &[i64]) -> Result<Layout> {
    let unknown = || Error::new(ErrorKind::Type, "dataType", "one that operators compute on", data_type);
    let dtype = opwright_abi::dtype(data_type).ok_or_else(unknown)?;
    let shape: Option<Vec<usize>> = dims.iter().map(|&extent| extent.try_into().ok()).collect();
    let negative = || Error::new(ErrorKind::Shape, "dims", "no negative number", format!("{dims:?}"));
    Layout::new(dtype, &shape.ok_or_else(negative)?).map_err(|error| error.of_argument("dims"))
}

#[unsafe(no_mangle)]
extern "C" fn owProgramAddCall(program: Option<&mut State>, executor: Opaque) -> Status {
    unsafe extern "C" fn record(job: &Job, addresses: *const usize, program: *mut c_void) -> Status {
        call("owProgramAddCall", |_| {
            // SAFETY: it is the pointer below, which is null or borrowed exclusively.
            let program = required("program", unsafe { program.cast::<State>().as_mut() })?;
            // SAFETY: the runtime lends the job and its addresses. The header asks that constants last.
            Ok(unsafe { crate::call::record(job, addresses, &mut program.recording()?.recorder) }?)
        })
    }
    let program = program.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: `record` takes this pointer, and does not unwind.
    status(|services| Failure::check(unsafe { (services.hand_over)(executor, record, program.cast()) }))
}

#[unsafe(no_mangle)]
extern "C" fn owProgramFinish(program: Option<&mut State>, workspace_size: Out<u64>) -> Status {
    call("owProgramFinish", |_| {
        let workspace_size = required("workspaceSize", workspace_size)?.write(0);
        let program = required("program", program)?;
        program.recording()?;
        if let State::Recording(Recording { recorder, outputs }) = std::mem::replace(program, State::Failed) {
            let finished = ForeignProgram(recorder.finish(&outputs)?);
            *workspace_size = finished.workspace_size() as u64;
            *program = State::Finished(finished);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn owProgramRun(
    program: Option<&State>,
    inputs: Opaque,
    updated: Opaque,
    outputs: Opaque,
    workspace: *mut u8,
    workspace_size: u64,
) -> Status {
    call("owProgramRun", |services| {
        let program = match required("program", program)? {
            State::Finished(program) => program,
            other => return Err(other.refusal("one that is finished").into()),
        };
        let members = |list: Opaque| {
            let mut len = 0;
            // SAFETY: the header asks for null or a list, which lends that many members.
            unsafe {
                let first =
                    if list.is_null() { std::ptr::null() } else { (services.tensor_list)(list, &mut len) };
                elements("tensors", first, len)
            }
        };
        let tensors = [members(inputs)?, members(updated)?, members(outputs)?];
        // SAFETY: a list's members are null or tensors, whose memory the caller lends for the run.
        let view = |&tensor: &Opaque| unsafe { Operand::read("", tensor, false, services)?.view("", false) };
        let context = context(services)?;
        // SAFETY: the header asks of C what this function asks of its caller.
        Ok(unsafe { program.run(&context, tensors, view, workspace, workspace_size as usize) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn owProgramDestroy(program: Option<Box<State>>) -> Status {
    call("owProgramDestroy", |_| {
        drop(program);
        Ok(())
    })
}
