//! The table that [`operator!`](crate::operator) fills in.

use std::any::Any;
use std::fmt;

use crate::context::Context;
use crate::dtype::DType;
use crate::ensure;
use crate::error::{Error, ErrorKind, Result, alternatives};
use crate::gpu::{Gpu, Launcher};
use crate::layout::Layout;
use crate::npu::{self, Schedule, Support};
use crate::reference::{Array, Expected};
use crate::sample::Draw;
use crate::tensor::Tensor;
use crate::tiling::{Hardware, Tiling};
use crate::value::Value;
use crate::view::{View, ViewMut};
use crate::workspace::Arena;

/// Everything that is known about one operator.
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
pub struct EntryPoint {
    /// Its name among CANN's operators alone, in any letter case.
    pub short_name: &'static str,
    /// The name of the file that declares it.
    pub header: &'static str,
    /// For each parameter, whether C declares it as a pointer without `const`.
    pub mutable: &'static [bool],
}

/// One parameter.
#[derive(Clone, Copy)]
pub struct Param {
    /// Its name in every language.
    pub name: &'static str,
    /// Its doc comment in Markdown.
    pub doc: &'static str,
    /// What it takes.
    pub kind: Kind,
    /// `None` if it is required. An optional parameter with no default yields [`Value::Absent`].
    pub default: Option<fn() -> Value<Layout>>,
}

/// What a parameter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A tensor that is read.
    Tensor(Accepts),
    /// A tensor that is read and written in place.
    Updated(Accepts),
    /// A list of tensors that are read. They reach the kernel with their own strides.
    Tensors(Accepts),
    /// An integer.
    Int,
    /// An integer that is not negative.
    Count,
    /// A list of integers.
    Ints,
    /// A number other than NaN.
    Float,
    /// True or false.
    Bool,
    /// An integer, a number or a flag, as the caller chooses.
    Scalar,
    /// One of these names.
    Choice(&'static [&'static str]),
    /// A [`Handle`](crate::Handle) to the named type.
    Handle(&'static str),
}

/// Which tensors a parameter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accepts {
    /// The dtypes that it may have.
    pub dtypes: &'static [DType],
    /// Whether the kernel copes with rows that are not dense. If not, the plan copies such a tensor
    /// into the workspace first. Callers may pass any strides either way.
    pub any_strides: bool,
    /// Whether it is a matrix weight, and so may also be the bytes that `pack` returns.
    pub packable: bool,
    /// Whether C may describe it in one of CANN's storage forms. It then arrives with `u8` for pairs of
    /// 4-bit codes, `i64` for packed scales, and the axes of its tiles for `FRACTAL_NZ`.
    pub coded: bool,
    /// For [`Kind::Updated`]: whether it is a list, which reaches the kernel with its own strides.
    pub list: bool,
    /// For [`Kind::Updated`]: whether it is only written.
    pub output: bool,
    /// For [`Kind::Updated`]: as [`Output::may_replace`](Output#structfield.may_replace).
    pub may_replace: &'static [&'static str],
}

/// A tensor of any floating type.
pub const FLOAT: Accepts = Accepts::dtypes(DType::FLOATS);
/// Ids or lengths.
pub const INDEX: Accepts = Accepts::dtypes(&[DType::I32, DType::I64]);
/// A matrix weight, plain or packed.
pub const WEIGHT: Accepts = Accepts {
    packable: true,
    ..Accepts::dtypes(&[DType::F32, DType::F16, DType::Bf16, DType::U8]).any_strides()
};

impl Accepts {
    /// A tensor of one of these types.
    pub const fn dtypes(dtypes: &'static [DType]) -> Self {
        Self {
            dtypes,
            any_strides: false,
            packable: false,
            coded: false,
            list: false,
            output: false,
            may_replace: &[],
        }
    }

    /// Sets [`Accepts::any_strides`](#structfield.any_strides).
    pub const fn any_strides(self) -> Self {
        Self { any_strides: true, ..self }
    }

    /// Sets [`Accepts::coded`](#structfield.coded).
    pub const fn coded(self) -> Self {
        Self { coded: true, ..self }
    }

    /// Sets [`Accepts::output`](#structfield.output) and [`Accepts::list`](#structfield.list).
    pub const fn output(self, list: bool) -> Self {
        Self { output: true, list, ..self }
    }

    /// Sets [`Accepts::may_replace`](#structfield.may_replace).
    pub const fn may_replace(self, inputs: &'static [&'static str]) -> Self {
        Self { may_replace: inputs, ..self }
    }
}

/// One result.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its name in every language.
    pub name: &'static str,
    /// Its doc comment in Markdown.
    pub doc: &'static str,
    /// A Python expression over the arguments for its shape, such as `[*x.shape[:-1], k]`. It serves
    /// the reference pages, and tracing compilers, whose sizes are symbols that `host` cannot take.
    /// Empty if only `host` can tell.
    pub shape: &'static str,
    /// Its dtype, or the name of the parameter whose dtype it has. Empty if only `host` can tell.
    pub dtype: &'static str,
    /// The inputs whose memory it may be, given the same address and layout.
    pub may_replace: &'static [&'static str],
    /// Whether it is opaque bytes, which the caller may not give any other strides.
    pub dense: bool,
    /// The flag that asks for it, if it is optional.
    pub when: Option<&'static str>,
}

impl Output {
    /// An output with this [`dtype`](#structfield.dtype) and [`shape`](#structfield.shape).
    pub const fn new(dtype: &'static str, shape: &'static str) -> Self {
        Self { name: "", doc: "", shape, dtype, may_replace: &[], dense: false, when: None }
    }

    /// Sets [`may_replace`](#structfield.may_replace).
    pub const fn may_replace(self, inputs: &'static [&'static str]) -> Self {
        Self { may_replace: inputs, ..self }
    }

    /// Sets [`dense`](#structfield.dense).
    pub const fn dense(self) -> Self {
        Self { dense: true, ..self }
    }

    #[doc(hidden)]
    pub const fn named(self, name: &'static str, doc: &'static str, when: Option<&'static str>) -> Self {
        Self { name, doc, when, ..self }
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
    pub fn on_ascend(&self) -> Support {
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

    /// Checks the arguments, one for each parameter, and returns the dense layouts of the outputs.
    /// For an [`EntryPoint`] it checks only their kinds and dtypes, and a plan checks the rest.
    pub fn infer(&self, args: &[Value<Layout>]) -> Result<Vec<Layout>> {
        let checked = self.check(args).and_then(|()| (self.steps.infer)(args));
        checked.map_err(|error| error.in_operator(self.name))
    }

    fn check(&self, args: &[Value<Layout>]) -> Result<()> {
        ensure!(args.len() == self.params.len(), Type, "arguments", self.params.len(), args.len());
        self.params.iter().zip(args).try_for_each(|(param, value)| param.check(value))
    }

    /// Computes each output plainly in `f64`, with the error that a kernel may make in each element.
    /// Weights must be plain, and indices in range.
    pub fn reference(&self, args: &[Value<View>]) -> Result<Vec<Vec<Expected>>> {
        self.infer(&args.iter().map(|value| value.map(|view| *view.layout())).collect::<Vec<_>>())?;
        self.reference_of(&args.iter().map(|value| value.map(Array::new)).collect::<Vec<_>>())
    }

    /// As [`Definition::reference`], for the values of a call that is known to be valid.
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

impl Param {
    /// The value to pass when the caller gives none.
    pub fn default_value<T>(&self) -> Result<Value<T>> {
        let default =
            self.default.ok_or_else(|| Error::new(ErrorKind::Missing, self.name, self.kind, "none"))?;
        Ok(default().map(|_| unreachable!("a default is never a tensor")))
    }

    /// The choice that `text` names, in any letter case, with spaces around it or `-` for `_`.
    pub fn choice<T>(&self, text: &str) -> Result<Value<T>> {
        let names = if let Kind::Choice(names) = self.kind { names } else { &[] };
        Kind::find_choice(self.name, names, text).map(|index| Value::Choice(names[index]))
    }

    fn check(&self, value: &Value<Layout>) -> Result<()> {
        let fault = match (self.kind, value) {
            (_, Value::Absent) if self.default.is_some_and(|default| default() == Value::Absent) => None,
            (_, Value::Absent) => Some(ErrorKind::Missing),
            (
                Kind::Tensor(accepts) | Kind::Updated(accepts @ Accepts { list: false, .. }),
                Value::Tensor(_),
            )
            | (
                Kind::Tensors(accepts) | Kind::Updated(accepts @ Accepts { list: true, .. }),
                Value::Tensors(_),
            ) => {
                for tensor in value.tensors() {
                    ensure!(accepts.dtypes.contains(&tensor.dtype()), Type, self.name, self.kind, tensor);
                }
                None
            }
            (Kind::Count, Value::Int(count)) => (*count < 0).then_some(ErrorKind::Value),
            (Kind::Float, Value::Float(float)) => float.is_nan().then_some(ErrorKind::Value),
            (Kind::Choice(names), Value::Choice(name)) => (!names.contains(name)).then_some(ErrorKind::Value),
            (Kind::Int, Value::Int(_))
            | (Kind::Ints, Value::Ints(_))
            | (Kind::Bool, Value::Bool(_))
            | (Kind::Scalar, Value::Int(_) | Value::Float(_) | Value::Bool(_))
            | (Kind::Handle(_), Value::Handle(_)) => None,
            _ => Some(ErrorKind::Type),
        };
        fault.map_or(Ok(()), |kind| Err(Error::new(kind, self.name, self.kind, value)))
    }
}

impl Kind {
    /// Which tensors it takes, if it takes any.
    pub fn accepts(self) -> Option<Accepts> {
        match self {
            Self::Tensor(accepts) | Self::Updated(accepts) | Self::Tensors(accepts) => Some(accepts),
            _ => None,
        }
    }

    /// Whether it takes a list of tensors.
    pub fn is_list(self) -> bool {
        matches!(self, Self::Tensors(_) | Self::Updated(Accepts { list: true, .. }))
    }

    #[doc(hidden)]
    pub fn find_choice(argument: &str, names: &[&str], text: &str) -> Result<usize> {
        let typed = text.trim().replace('-', "_");
        let index = names.iter().position(|name| name.eq_ignore_ascii_case(&typed));
        index.ok_or_else(|| Error::new(ErrorKind::Value, argument, alternatives(names), format!("{text:?}")))
    }
}

/// What was expected, in words.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(accepts) if accepts.packable => {
                write!(f, "a tensor of {}, or a packed weight", alternatives(DType::FLOATS))
            }
            Self::Tensor(accepts) | Self::Updated(accepts) | Self::Tensors(accepts) => {
                let what = if self.is_list() { "a list of tensors" } else { "a tensor" };
                write!(f, "{what} of {}", alternatives(accepts.dtypes))
            }
            Self::Int => write!(f, "an integer"),
            Self::Count => write!(f, "an integer of 0 or more"),
            Self::Ints => write!(f, "a list of integers"),
            Self::Float => write!(f, "a number"),
            Self::Bool => write!(f, "true or false"),
            Self::Scalar => write!(f, "an integer, a number or a flag"),
            Self::Choice(names) => write!(f, "{}", alternatives(names)),
            Self::Handle(name) => write!(f, "a {name}"),
        }
    }
}
