//! What each thread keeps between calls: its recent plans and its workspace.

use std::cell::Cell;

use opwright::{Definition, Hardware, Layout, Plan, Result, Value, View, ViewMut, Workspace};

/// A layer of a model makes about a dozen different calls, and every layer makes the same ones.
const PLANS: usize = 32;

thread_local! {
    static KEPT: Cell<Kept> = Cell::default();
}

#[derive(Default)]
pub(crate) struct Kept {
    plans: Vec<(&'static Definition, Box<Plan>)>,
    /// The entry that the next new plan replaces, once there are enough.
    oldest: usize,
    /// Whether a plan refers to a handle, which must not live on here after Python has dropped it.
    has_handles: bool,
    workspace: Workspace,
}

impl Kept {
    /// Taken, not borrowed: Python code may run meanwhile, and call another operator.
    pub(crate) fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        let mut kept = KEPT.take();
        let result = work(&mut kept);
        if std::mem::take(&mut kept.has_handles) {
            kept.plans.retain(|(_, plan)| !has_handle(plan.args()));
        }
        KEPT.set(kept);
        result
    }

    /// Lends `size` bytes of the workspace, which afterwards frees what it should not keep.
    pub(crate) fn in_workspace<R>(&mut self, size: usize, work: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let result = work(self.workspace.reserve(size)?);
        self.workspace.release_after(size);
        Ok(result)
    }

    /// A plan for these views, with dense outputs unless they are given, and the workspace.
    pub(crate) fn plan(
        &mut self,
        definition: &'static Definition,
        args: &[Value<View>],
        outputs: Option<&[ViewMut]>,
        hardware: &Hardware,
    ) -> Result<(&Plan, &mut Workspace)> {
        let fits = |(planned, plan): &(&Definition, Box<Plan>)| {
            std::ptr::eq(*planned, definition)
                && plan.hardware() == hardware
                && plan.args().iter().zip(args).all(|(planned, given)| same(planned, given))
                && match outputs {
                    Some(given) => plan.outputs().iter().eq(given.iter().map(|view| &**view)),
                    None => plan.outputs().iter().all(Layout::is_dense),
                }
        };
        let index = match self.plans.iter().position(fits) {
            Some(index) => index,
            None => {
                let entry = (definition, Box::new(Plan::for_views(definition, args, outputs, hardware)?));
                self.has_handles |= has_handle(args);
                if self.plans.len() < PLANS {
                    self.plans.push(entry);
                    self.plans.len() - 1
                } else {
                    self.oldest = (self.oldest + 1) % PLANS;
                    self.plans[self.oldest] = entry;
                    self.oldest
                }
            }
        };
        Ok((&self.plans[index].1, &mut self.workspace))
    }
}

fn has_handle<T>(args: &[Value<T>]) -> bool {
    args.iter().any(|value| matches!(value, Value::Handle(_)))
}

fn same(planned: &Value<Layout>, given: &Value<View>) -> bool {
    match (planned, given) {
        (Value::Tensor(layout), Value::Tensor(view)) => layout == view.layout(),
        (Value::Absent, Value::Absent) => true,
        _ => *planned == given.map(|view| *view.layout()),
    }
}
