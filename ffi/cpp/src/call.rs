//! One call of any operator, put together argument by argument.

use std::cell::RefCell;

use opwright::{
    Attempt, Definition, Error, ErrorKind, Handle, Kind, Param, Plan, Tensor, Value, View, ViewMut, Workspace,
};

use crate::bridge::RawView;
use crate::error::{Result, guard};
use crate::program::record;
use crate::tensor::Buffer;

thread_local! {
    /// Kept between calls, so that a steady loop allocates no scratch memory.
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

pub(crate) struct Call {
    definition: &'static Definition,
    args: Vec<Value<View<'static>>>,
    /// The caller's outputs.
    outputs: Vec<ViewMut<'static>>,
    /// Or else the outputs that the call allocated or recorded, until C++ takes them.
    results: std::vec::IntoIter<Buffer>,
}

pub(crate) fn begin(name: &str) -> Result<Box<Call>> {
    let absent = || Error::new(ErrorKind::Unsupported, "operator", "one that this library has", name);
    let definition = guard(|| opwright::find(name).ok_or_else(absent))?;
    let args = Vec::with_capacity(definition.params.len());
    Ok(Box::new(Call { definition, args, outputs: Vec::new(), results: Vec::new().into_iter() }))
}

impl Call {
    /// Adds the value of the next parameter.
    fn push(&mut self, value: impl FnOnce(&Param) -> opwright::Result<Value<View<'static>>>) -> Result<()> {
        let Definition { name, params, .. } = self.definition;
        let value = guard(|| {
            let param = &params[self.args.len()];
            value(param).map_err(|error| error.of_argument(param.name).in_operator(name))
        })?;
        self.args.push(value);
        Ok(())
    }

    pub(crate) fn push_default(&mut self) -> Result<()> {
        self.push(Param::default_value)
    }

    pub(crate) fn push_int(&mut self, value: i64) {
        self.args.push(Value::Int(value));
    }

    pub(crate) fn push_ints(&mut self, values: &[i64]) {
        self.args.push(Value::Ints(values.into()));
    }

    pub(crate) fn push_float(&mut self, value: f64) {
        self.args.push(Value::Float(value));
    }

    pub(crate) fn push_bool(&mut self, value: bool) {
        self.args.push(Value::Bool(value));
    }

    pub(crate) fn push_choice(&mut self, name: &[u8]) -> Result<()> {
        self.push(|param| param.choice(&String::from_utf8_lossy(name)))
    }

    /// # Safety
    /// Until the call has run, the elements must be readable, and writable if the operator updates them.
    pub(crate) unsafe fn push_tensor(&mut self, view: &RawView) -> Result<()> {
        // SAFETY: the caller promises it, and the view goes to one parameter of one call.
        self.push(|param| unsafe {
            let updated = matches!(param.kind, Kind::Updated(_));
            Ok(Value::Tensor(if updated { view.view_mut()?.into_updated() } else { view.view()? }))
        })
    }

    /// # Safety
    /// Until the call has run, the elements must be readable.
    pub(crate) unsafe fn push_tensors(&mut self, views: &[RawView]) -> Result<()> {
        // SAFETY: the caller promises it.
        let views = views.iter().map(|view| unsafe { view.view() });
        self.push(|_| views.collect::<opwright::Result<_>>().map(Value::Tensors))
    }

    /// # Safety
    /// `address` must be 0, or that of a handle from the C interface.
    pub(crate) unsafe fn push_handle(&mut self, address: usize) -> Result<()> {
        // SAFETY: the caller promises it.
        let handle = unsafe { std::ptr::with_exposed_provenance::<Handle>(address).as_ref() };
        self.push(|param| {
            handle.map_or_else(|| param.default_value(), |handle| Ok(Value::Handle(handle.clone())))
        })
    }

    /// # Safety
    /// Until the call has run, the elements must be writable.
    pub(crate) unsafe fn push_output(&mut self, view: &RawView) -> Result<()> {
        // SAFETY: the caller promises it.
        let view = || unsafe { view.view_mut() }.map_err(|error| error.in_operator(self.definition.name));
        let view = guard(|| Attempt::call(&self.args).run(view))?;
        self.outputs.push(view);
        Ok(())
    }

    /// Runs into the outputs that were pushed, or records that.
    pub(crate) fn run_into(&mut self) -> Result<()> {
        let Self { definition, args, outputs, .. } = self;
        guard(|| {
            if record(definition, args, Some(outputs))?.is_some() {
                return Ok(());
            }
            let context = Attempt::call(args).run(opwright::context)?;
            WORKSPACE.with_borrow_mut(|workspace| definition.call_into(&context, args, outputs, workspace))
        })
    }

    /// Runs into new outputs, or records that.
    pub(crate) fn run(&mut self) -> Result<()> {
        let run = || {
            let context = opwright::context()?;
            let plan = Plan::for_views(self.definition, &self.args, None, &context.hardware())?;
            let mut results = plan.allocate_outputs()?;
            let mut views: Vec<_> = results.iter_mut().map(Tensor::view_mut).collect();
            WORKSPACE.with_borrow_mut(|space| plan.run_in(&context, &self.args, &mut views, space))?;
            Ok(results.into_iter().map(Buffer::Memory).collect())
        };
        let results: Vec<_> = guard(|| match record(self.definition, &self.args, None)? {
            Some(slots) => Ok(slots.into_iter().map(Buffer::Slot).collect()),
            None => Attempt::call(&self.args).run(run),
        })?;
        self.results = results.into_iter();
        Ok(())
    }

    pub(crate) fn take_output(&mut self) -> Result<Box<Buffer>> {
        guard(|| Ok(Box::new(self.results.next().expect("the header takes each output once"))))
    }
}
