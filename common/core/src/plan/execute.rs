//! Calling the kernel of a run that has been checked, with stand-ins for the tensors that need them.

use super::Plan;
use super::staging::{Place, Stage};
use crate::error::Result;
use crate::param::Kind;
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::Arena;

/// The most parameters, and the most outputs, of one operator. Running keeps them on the stack.
const MAX_OPERANDS: usize = 64;

impl Plan {
    pub(super) fn execute(
        &self,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        mut place: Place,
    ) -> Result<()> {
        if self.is_idle {
            return Ok(());
        }
        if self.staged_args.is_empty() && self.staged_outputs.is_empty() {
            return self.call_kernel(args, outputs, &mut place);
        }
        self.execute_staged(args, outputs, place)
    }

    fn call_kernel(&self, args: &[Value<View>], outputs: &mut [ViewMut], place: &mut Place) -> Result<()> {
        match place {
            Place::Cpu(context, workspace) => {
                let workspace = Arena::new(workspace.take(self.kernel_workspace));
                (self.definition.steps.cpu)(args, outputs, &*self.tiling, context, workspace)
            }
            Place::Gpu(launcher) => self.call_gpu_kernel(args, outputs, launcher),
            Place::Npu(launcher) => self.call_npu_kernel(args, outputs, launcher),
        }
    }

    #[cold]
    fn execute_staged(&self, args: &[Value<View>], outputs: &mut [ViewMut], mut place: Place) -> Result<()> {
        let is_updated = |stage: &Stage| matches!(self.definition.params[stage.index].kind, Kind::Updated(_));
        let mut seen: [Value<View>; MAX_OPERANDS] =
            std::array::from_fn(|i| args.get(i).cloned().unwrap_or(Value::Absent));
        for stage in &self.staged_args {
            let (mut copy, original) = (stage.take(&mut place)?, args[stage.index].tensors()[0]);
            stage.copy(&mut copy, original, &place)?;
            seen[stage.index] = Value::Tensor(if is_updated(stage) {
                // SAFETY: the copy is this call's own, and goes to its kernel alone.
                unsafe { copy.into_updated() }
            } else {
                View::from(copy).broadcast_to(original.shape())?
            });
        }

        let (count, mut given) = (outputs.len(), outputs.iter_mut());
        let unused = || ViewMut::new::<u8>(&mut [], &[0]).expect("no elements fit any slice");
        let mut written: [ViewMut; MAX_OPERANDS] =
            std::array::from_fn(|_| given.next().map_or_else(unused, ViewMut::reborrow));
        let mut displaced: [Option<ViewMut>; MAX_OPERANDS] = std::array::from_fn(|_| None);
        for stage in &self.staged_outputs {
            displaced[stage.index] =
                Some(std::mem::replace(&mut written[stage.index], stage.take(&mut place)?));
        }
        self.call_kernel(&seen[..args.len()], &mut written[..count], &mut place)?;

        for (stage, output) in self.staged_outputs.iter().zip(displaced.iter_mut().flatten()) {
            stage.copy(output, written[stage.index].view(), &place)?;
        }
        for stage in self.staged_args.iter().filter(|stage| is_updated(stage)) {
            // SAFETY: the kernel was given the copy, so this is the only access to the original.
            let mut original = unsafe { args[stage.index].tensors()[0].updated() };
            stage.copy(&mut original, seen[stage.index].tensors()[0], &place)?;
        }
        Ok(())
    }
}
