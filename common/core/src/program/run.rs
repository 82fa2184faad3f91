//! Running a program: calling each kernel on its share of the tensors.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use opwright_simd::{CACHE_LINE, DefaultFloatMode};

use super::{Bindings, MAX_OUTPUTS, MAX_PARAMS, Place, Program, Source, region};
use crate::attempt::Attempt;
use crate::context::Context;
use crate::ensure;
use crate::error::Result;
use crate::layout::Layout;
use crate::param::Kind;
use crate::value::Value;
use crate::view::{View, ViewMut};

impl Program<'_> {
    /// Runs the calls in order. It allocates nothing.
    ///
    /// An index inside a tensor is checked by the call that reads it. If that fails, the earlier calls have run.
    /// The other ranks of a collective that the run has not reached then fail in it.
    pub fn run(&self, context: &Context, bindings: Bindings, workspace: &mut [u8]) -> Result<()> {
        self.run_timed(context, &bindings, workspace, None)
    }

    /// As [`Program::run`], and returns how long each of the [`calls`](Program::calls) took.
    pub fn profile(
        &self,
        context: &Context,
        bindings: Bindings,
        workspace: &mut [u8],
    ) -> Result<Vec<Duration>> {
        let mut times = vec![Duration::ZERO; self.calls.len()];
        self.run_timed(context, &bindings, workspace, Some(&mut times))?;
        Ok(times)
    }

    /// The caller has borrowed what `bindings` may write exclusively.
    fn run_timed(
        &self,
        context: &Context,
        bindings: &Bindings,
        workspace: &mut [u8],
        times: Option<&mut [Duration]>,
    ) -> Result<()> {
        self.check_run(context, bindings, workspace).inspect_err(|error| self.refuse(error))?;

        let skip = workspace.as_ptr().align_offset(CACHE_LINE);
        let (buffers, scratch) = workspace[skip..self.workspace_size()].split_at_mut(self.buffer_bytes);
        // Whichever thread leads takes it.
        let state = Mutex::new((buffers, scratch, times, Ok(())));
        region::run(context, self.workers, &|context| {
            let (buffers, scratch, times, result) =
                &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
            *result = self.run_calls(context, bindings, buffers, scratch, times.as_deref_mut());
        });
        state.into_inner().unwrap_or_else(PoisonError::into_inner).3
    }

    fn check_run(&self, context: &Context, bindings: &Bindings, workspace: &mut [u8]) -> Result<()> {
        let isa = context.token().isa();
        ensure!(
            isa == self.hardware.isa,
            Value,
            "context",
            format!("{}, as planned", self.hardware.isa),
            isa
        );
        let needed = self.workspace_size();
        ensure!(
            workspace.len() >= needed,
            Memory,
            "workspace",
            format!("at least {needed} bytes"),
            workspace.len()
        );
        self.check(bindings, &mut workspace[..needed])
    }

    /// Tells the other ranks of its collectives that a run has failed before its first call.
    #[doc(hidden)]
    pub fn refuse(&self, failure: &dyn Display) {
        self.refuse_from(0, &[], failure);
    }

    /// Tells the groups of the calls from `first` on, but for those among `told`, that this rank will not come. They
    /// would otherwise take its next run for this one.
    fn refuse_from(&self, first: usize, told: &[Value<Layout>], failure: &dyn Display) {
        let mut groups = Vec::new();
        for value in self.calls[first..].iter().flat_map(|&plan| self.plans[plan].args()) {
            if matches!(value, Value::Handle(_)) && !told.contains(value) && !groups.contains(value) {
                groups.push(value.clone());
            }
        }
        Attempt::call(&groups).end(Some(failure));
    }

    fn run_calls(
        &self,
        context: &Context,
        bindings: &Bindings,
        buffers: &mut [u8],
        scratch: &mut [u8],
        mut times: Option<&mut [Duration]>,
    ) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        let buffers = buffers.as_mut_ptr();
        let mut addresses = self.places.iter().map(|&Place { source, offset }| {
            let origin = match source {
                Source::Constant(index) => self.constants[index as usize].as_ptr(),
                Source::Input(index) => bindings.inputs[index as usize].as_ptr(),
                Source::Updated(index) => bindings.updated[index as usize].as_mut_ptr(),
                Source::Output(index) => bindings.outputs[index as usize].as_mut_ptr(),
                Source::Workspace => buffers,
            };
            origin.wrapping_offset(offset)
        });
        // SAFETY: the recorder saw that each use lies within its source, and `check` that the source has the recorded
        // layout. Only a kernel writes, and nothing that overlaps another of its tensors against its definition.
        let mut view = |layout: &Layout| unsafe {
            View::from_raw(addresses.next().expect("every tensor has a place"), *layout)
        };

        let mut args: [Value<View>; MAX_PARAMS] = std::array::from_fn(|_| Value::Absent);
        let unused = || ViewMut::new::<u8>(&mut [], &[0]).expect("no elements fit any slice");
        let mut outputs: [ViewMut; MAX_OUTPUTS] = std::array::from_fn(|_| unused());
        for (call, plan) in self.calls.iter().map(|&plan| &self.plans[plan]).enumerate() {
            for ((arg, value), param) in args.iter_mut().zip(plan.args()).zip(plan.definition().params) {
                *arg = value.map(|layout| match param.kind {
                    // SAFETY: the recorder lets calls write only buffers and what the run has borrowed for writing, and
                    // only through strides that keep the elements apart. The view goes to this one call.
                    Kind::Updated(_) => unsafe { ViewMut::unchecked(view(layout)).into_updated() },
                    _ => view(layout),
                });
            }
            for (output, layout) in outputs.iter_mut().zip(plan.outputs()) {
                // SAFETY: likewise.
                *output = unsafe { ViewMut::unchecked(view(layout)) };
            }
            let start = times.is_some().then(Instant::now);
            plan.run_recorded(
                context,
                &args[..plan.args().len()],
                &mut outputs[..plan.outputs().len()],
                scratch,
            )
            .inspect_err(|error| self.refuse_from(call + 1, plan.args(), error))?;
            if let Some((times, start)) = times.as_mut().zip(start) {
                times[call] = start.elapsed();
            }
        }
        Ok(())
    }
}
