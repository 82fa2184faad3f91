//! The table that [`operator!`](crate::operator) fills in.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::attempt::Attempt;
use crate::context::Context;
use crate::ensure;
use crate::error::Result;
use crate::gpu::{Gpu, Launcher};
use crate::layout::Layout;
use crate::npu::{self, Schedule, Support};
use crate::param::{Kind, Output, Param};
use crate::plan::empty;
use crate::reference::{Array, Expected};
use crate::sample::Draw;
use crate::tensor::Tensor;
use crate::tiling::{Hardware, Tiling};
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::Arena;

/// Everything that is known about one operator. Only a macro makes one, so it may gain fields.
pub struct Definition {
    /// Its name, in snake case, or the C name of an [`EntryPoint`].
    pub name: &'static str,
    /// The crate that defines it.
    pub family: &'static str,
    /// Its doc comment in Markdown. The first paragraph is the summary.
    pub doc: &'static str,
    /// What it computes, in a line or a few.
    pub formula: &'static str,
    /// Its parameters, in the order of every signature. Required ones come first, but in an [`EntryPoint`].
    pub params: &'static [Param],
    /// Its results, in order.
    pub outputs: &'static [Output],
    /// The operators that must ship with it.
    pub needs: &'static [&'static str],
    /// Whether it ships only on request.
    pub experimental: bool,
    /// Set if its C signature is CANN's.
    pub entry_point: Option<EntryPoint>,
    #[doc(hidden)]
    pub steps: Steps,
}

/// What is left to say of an operator whose signature is CANN's. Its C function takes every parameter in
/// order. The caller decides the outputs' dtypes, so they are among those, as [`Kind::Updated`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EntryPoint {
    /// Its name among CANN's operators alone, in any letter case.
    pub short_name: &'static str,
    /// The name of the file that declares it.
    pub header: &'static str,
    /// For each parameter, how C declares it.
    pub spellings: &'static [Spelling],
}

/// How the C type of one of CANN's parameters differs from that of its [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spelling {
    /// Not at all.
    Usual,
    /// It is a pointer without `const`.
    Mutable,
    /// It is a `float`, and no `double`.
    Float,
}

impl EntryPoint {
    #[doc(hidden)]
    pub const fn new(short_name: &'static str, header: &'static str, spellings: &'static [Spelling]) -> Self {
        Self { short_name, header, spellings }
    }
}

type Infer = fn(&[Value<Layout>]) -> Result<Vec<Layout>>;
type Tile = fn(&[Value<Layout>], &[Layout], &Hardware) -> Result<Box<dyn Tiling>>;
type Kernel = fn(&[Value<View>], &mut [ViewMut], &dyn Any, &Context, Arena) -> Result<()>;
type GpuTile = fn(&[Value<Layout>], &[Layout], &Gpu) -> Result<Box<dyn Tiling>>;
type GpuKernel = fn(&[Value<View>], &mut [ViewMut], &dyn Any, &Launcher) -> Result<()>;
type NpuTile = fn(&[Value<Layout>], &[Layout], &mut Schedule) -> Result<Box<dyn Any + Send + Sync>>;
type NpuKernel = fn(&[Value<View>], &mut [ViewMut], &dyn Any, &npu::Launcher) -> Result<()>;
type Reference = fn(&[Value<&Array>]) -> Result<Vec<Vec<Expected>>>;
type Samples = fn(&mut Draw) -> Vec<Vec<Value<Tensor>>>;

/// An operator's functions with their types erased. Only a plan calls the kernel, after its checks.
pub struct Steps {
    infer: Infer,
    pub(crate) tile: Tile,
    pub(crate) cpu: Kernel,
    pub(crate) cuda: Option<(GpuTile, GpuKernel)>,
    pub(crate) ascend: Option<(NpuTile, Option<NpuKernel>)>,
    reference: Reference,
    samples: Samples,
}

impl Steps {
    /// For [`operator!`](crate::operator) alone.
    pub const fn new(infer: Infer, tile: Tile, cpu: Kernel, reference: Reference, samples: Samples) -> Self {
        Self { infer, tile, cpu, cuda: None, ascend: None, reference, samples }
    }

    /// For [`operator!`](crate::operator) alone.
    pub const fn with_cuda(self, tile: GpuTile, kernel: GpuKernel) -> Self {
        Self { cuda: Some((tile, kernel)), ..self }
    }

    /// For [`operator!`](crate::operator) alone.
    pub const fn with_ascend(self, tile: NpuTile, kernel: Option<NpuKernel>) -> Self {
        Self { ascend: Some((tile, kernel)), ..self }
    }
}

impl Definition {
    /// The first paragraph of [`Definition::doc`], on one line.
    pub fn summary(&self) -> String {
        self.doc.lines().map(str::trim).take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
    }

    /// Whether it has kernels for CUDA and the back ends like it.
    pub fn has_cuda(&self) -> bool {
        self.steps.cuda.is_some()
    }

    /// How far it has come on Ascend NPUs.
    pub fn ascend_support(&self) -> Support {
        match self.steps.ascend {
            None => Support::None,
            Some((_, None)) => Support::Tiling,
            Some(_) => Support::Kernels,
        }
    }

    /// The outputs that a call with these arguments has.
    pub fn outputs_for<T>(&self, args: &[Value<T>]) -> impl Iterator<Item = &'static Output> {
        let set = move |flag| {
            self.params.iter().zip(args).any(|(p, v)| p.name == flag && matches!(v, Value::Bool(true)))
        };
        self.outputs.iter().filter(move |output| output.when.is_none_or(set))
    }

    /// Completes a call's first arguments with the defaults of the others.
    pub fn with_defaults<T>(&self, mut args: Vec<Value<T>>) -> Result<Vec<Value<T>>> {
        for param in self.params.iter().skip(args.len()) {
            args.push(param.default_value().map_err(|error| error.in_operator(self.name))?);
        }
        Ok(args)
    }

    /// Borrows owned arguments for a call, writably where the operator updates them in place.
    /// A list that has other owners stays read-only, and a plan then refuses it.
    ///
    /// # Safety
    /// The views and their copies may be used only as these arguments, of one call at a time.
    pub unsafe fn lend<'a, T: 'a>(
        &self,
        args: impl IntoIterator<Item = &'a mut Value<T>>,
    ) -> Vec<Value<View<'a>>>
    where
        &'a T: Into<View<'a>>,
        &'a mut T: Into<ViewMut<'a>>,
    {
        // SAFETY: the caller's promise.
        let writable = |tensor: &'a mut T| unsafe { ViewMut::into_updated(tensor.into()) };
        let lend = |(index, value): (usize, &'a mut Value<T>)| {
            let updated = self.params.get(index).is_some_and(|param| matches!(param.kind, Kind::Updated(_)));
            let shared =
                matches!(value, Value::Tensors(list) if Arc::strong_count(list) + Arc::weak_count(list) > 1);
            match (updated && !shared, value) {
                (true, Value::Tensor(tensor)) => Value::Tensor(writable(tensor)),
                (true, Value::Tensors(list)) => {
                    Value::Tensors(Arc::get_mut(list).into_iter().flatten().map(writable).collect())
                }
                (_, value) => Value::map(value, Into::into),
            }
        };
        args.into_iter().enumerate().map(lend).collect()
    }

    /// Checks the arguments, one for each parameter, and returns the dense layouts of the outputs.
    /// For an [`EntryPoint`] it checks only their kinds and dtypes, and a plan checks the rest.
    pub fn infer(&self, args: &[Value<Layout>]) -> Result<Vec<Layout>> {
        Attempt::preparation(args).run(|| {
            let checked = self.check(args).and_then(|()| (self.steps.infer)(args));
            checked.map_err(|error| error.in_operator(self.name))
        })
    }

    fn check(&self, args: &[Value<Layout>]) -> Result<()> {
        ensure!(args.len() == self.params.len(), Type, "arguments", self.params.len(), args.len());
        self.params.iter().zip(args).try_for_each(|(param, value)| param.check(value))
    }

    /// Computes each output plainly in `f64`, with the error that a kernel may make in each element.
    /// Weights must be plain, and indices in range.
    pub fn reference(&self, args: &[Value<View>]) -> Result<Vec<Vec<Expected>>> {
        let layouts: Vec<_> = args.iter().map(|value| value.map(|view| *view.layout())).collect();
        let outputs = self.infer(&layouts)?;
        if empty::is_idle(self, &layouts, &outputs).map_err(|error| error.in_operator(self.name))? {
            let updated =
                self.params.iter().zip(args).filter(|(param, _)| matches!(param.kind, Kind::Updated(_)));
            let results = outputs.len() + updated.map(|(_, value)| value.tensors().len()).sum::<usize>();
            return Ok(vec![Vec::new(); results]);
        }
        self.reference_of(&args.iter().map(|value| value.map(Array::new)).collect::<Vec<_>>())
    }

    /// As [`Definition::reference`], for the values of a call that is known to be valid.
    #[doc(hidden)]
    pub fn reference_of(&self, arrays: &[Value<Array>]) -> Result<Vec<Vec<Expected>>> {
        (self.steps.reference)(&arrays.iter().map(|value| value.map(|array| array)).collect::<Vec<_>>())
    }

    /// Valid arguments that between them reach every path of the kernels.
    pub fn samples(&self, draw: &mut Draw) -> Vec<Vec<Value<Tensor>>> {
        (self.steps.samples)(draw)
    }
}

impl fmt::Debug for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
