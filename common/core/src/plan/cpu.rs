//! Running a plan on this processor, and the calls that plan, allocate and run in one.

use opwright_simd::DefaultFloatMode;

use super::Plan;
use super::checks::planned;
use super::staging::Place;
use crate::attempt::Attempt;
use crate::context::Context;
use crate::definition::Definition;
use crate::dtype::Device;
use crate::ensure;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::Tensor;
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::{Arena, Workspace};

/// The typed arguments of one call, as [`operator!`](crate::operator) declares them.
///
/// Safe code cannot take the views out of it:
///
/// ```compile_fail,E0133
/// fn count<'a>(call: impl opwright_core::Call<'a>) -> usize {
///     call.with_values(|args| args.len())
/// }
/// ```
pub trait Call<'a> {
    /// The operator.
    fn definition(&self) -> &'static Definition;

    /// Lends the arguments to `with`, one for each parameter.
    ///
    /// # Safety
    /// The view of an argument that is updated in place is writable, and yet can be copied and shared. It and its
    /// copies may be used only as that argument, of one call at a time.
    #[doc(hidden)]
    unsafe fn with_values<R>(self, with: impl FnOnce(&[Value<View<'a>>]) -> R) -> R;
}

impl Plan {
    /// Runs a typed call. It allocates nothing, and after an error the outputs are as they were.
    pub fn run<'a, const N: usize>(
        &self,
        context: &Context,
        call: impl Call<'a>,
        mut outputs: [ViewMut; N],
        workspace: &mut [u8],
    ) -> Result<()> {
        let (planned, given) = (self.definition, call.definition());
        let run = |args: &[Value<View>]| {
            if std::ptr::eq(planned, given) {
                return self.run_values(context, args, &mut outputs, workspace);
            }
            let error = Error::new(
                ErrorKind::Type,
                "call",
                format!("one of {planned:?}"),
                format!("one of {given:?}"),
            );
            Attempt::call(args).run(|| Err(error))
        };
        // SAFETY: the views go to this one call.
        unsafe { call.with_values(run) }
    }

    /// As [`Plan::run`], with one value for each parameter.
    pub fn run_values(
        &self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut [u8],
    ) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        let mut run = || {
            let (isa, device) = (context.token().isa(), self.hardware.device());
            ensure!(
                device == Device::Cpu,
                Value,
                "context",
                planned(&format!("a queue of {device}")),
                "the cpu"
            );
            ensure!(isa == self.hardware.isa, Value, "context", planned(&self.hardware.isa), isa);
            self.check_layouts(args, outputs, workspace.len())?;
            self.check_overlap(
                args,
                outputs,
                View::new(&workspace[..self.workspace_size], &[self.workspace_size])?,
            )?;
            self.execute(args, outputs, Place::Cpu(context, Arena::new(workspace)))
        };
        Attempt::call(args).run(|| run().map_err(|error| error.in_operator(self.definition.name)))
    }

    /// As [`Plan::run_values`], in a workspace that grows if it has to, and afterwards frees what it should not keep.
    pub fn run_in(
        &self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut Workspace,
    ) -> Result<()> {
        let result = self.run_values(context, args, outputs, workspace.fit(self)?);
        workspace.release_after(self.workspace_size);
        result
    }
}

// For programs.
impl Plan {
    /// Checks a call's slots and constants for overlap.
    pub(crate) fn check_recorded(&self, args: &[Value<View>], outputs: &[ViewMut]) -> Result<()> {
        self.check_overlap(args, outputs, View::new::<u8>(&[], &[0])?)
    }

    /// Runs a call whose views have the planned layouts, and lie as those did that were checked.
    pub(crate) fn run_recorded(
        &self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut [u8],
    ) -> Result<()> {
        Attempt::call(args).run(|| {
            let place = Place::Cpu(context, Arena::new(workspace));
            self.execute(args, outputs, place).map_err(|error| error.in_operator(self.definition.name))
        })
    }
}

impl Definition {
    /// Plans, allocates the outputs and a workspace, and runs.
    pub fn call(&'static self, context: &Context, args: &[Value<View>]) -> Result<Vec<Tensor>> {
        Attempt::call(args).run(|| {
            let plan = Plan::for_views(self, args, None, &context.hardware())?;
            let mut outputs = plan.allocate_outputs()?;
            let mut views: Vec<ViewMut> = outputs.iter_mut().map(Tensor::view_mut).collect();
            plan.run_values(context, args, &mut views, Workspace::new().fit(&plan)?)?;
            Ok(outputs)
        })
    }

    /// Plans and runs into the caller's outputs, growing `workspace` if it has to.
    pub fn call_into(
        &'static self,
        context: &Context,
        args: &[Value<View>],
        outputs: &mut [ViewMut],
        workspace: &mut Workspace,
    ) -> Result<()> {
        Attempt::call(args).run(|| {
            let plan = Plan::for_views(self, args, Some(outputs), &context.hardware())?;
            plan.run_in(context, args, outputs, workspace)
        })
    }
}
