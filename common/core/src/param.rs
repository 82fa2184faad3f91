//! What a definition says of each parameter and output, and how an argument is held to that.

use std::fmt;

use crate::dtype::DType;
use crate::ensure;
use crate::error::{Error, ErrorKind, Result, alternatives};
use crate::layout::Layout;
use crate::value::Value;

/// One parameter.
#[derive(Clone, Copy)]
#[non_exhaustive]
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
    /// The parameters with which a call may touch only a small part of it. If one of them is given, the CPU kernel
    /// copes with any strides, and the plan makes no copy.
    pub picked_by: &'static [&'static str],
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
    /// The tensors that stand for null, if the parameter is optional.
    pub placeholders: Placeholders,
}

/// Callers of CANN's operators often pass a tensor for an argument that they do not use. Such a placeholder may have
/// any dtype and any address, and is neither read nor written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placeholders {
    /// Every tensor counts.
    None,
    /// Tensors with no elements.
    Empty,
    /// Tensors with no axes.
    Scalar,
    /// Both.
    EmptyOrScalar,
    /// Every tensor, as the parameter is ignored.
    All,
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

// For definitions.
#[doc(hidden)]
impl Accepts {
    /// A tensor of one of these types.
    pub const fn dtypes(dtypes: &'static [DType]) -> Self {
        Self {
            dtypes,
            any_strides: false,
            picked_by: &[],
            packable: false,
            coded: false,
            list: false,
            output: false,
            may_replace: &[],
            placeholders: Placeholders::None,
        }
    }

    /// Sets [`Accepts::any_strides`](#structfield.any_strides).
    pub const fn any_strides(self) -> Self {
        Self { any_strides: true, ..self }
    }

    /// Sets [`Accepts::picked_by`](#structfield.picked_by).
    pub const fn picked_by(self, params: &'static [&'static str]) -> Self {
        Self { picked_by: params, ..self }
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
    /// Its dtype, or the name of the parameter that has or names it. `"dtype or x"` is the first of those that is given.
    /// Empty if only `host` can tell.
    pub dtype: &'static str,
    /// The inputs whose memory it may be, given the same address and layout.
    pub may_replace: &'static [&'static str],
    /// Whether it is opaque bytes, which the caller may not give any other strides.
    pub dense: bool,
    /// The flag that asks for it, if it is optional.
    pub when: Option<&'static str>,
}

// For definitions.
#[doc(hidden)]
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

    pub const fn named(self, name: &'static str, doc: &'static str, when: Option<&'static str>) -> Self {
        Self { name, doc, when, ..self }
    }
}

impl Param {
    #[doc(hidden)]
    pub const fn new(
        name: &'static str,
        doc: &'static str,
        kind: Kind,
        default: Option<fn() -> Value<Layout>>,
    ) -> Self {
        Self { name, doc, kind, default }
    }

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

    /// Whether an argument whose tensors have these shapes is as null, because all are [`Placeholders`].
    pub fn is_placeholder<'a>(&self, shapes: impl IntoIterator<Item = &'a [usize]>) -> bool {
        let mut shapes = shapes.into_iter();
        match self.kind.accepts().filter(|_| self.default.is_some()).map(|accepts| accepts.placeholders) {
            None | Some(Placeholders::None) => false,
            Some(Placeholders::Empty) => shapes.all(|shape| shape.contains(&0)),
            Some(Placeholders::Scalar) => shapes.all(<[_]>::is_empty),
            Some(Placeholders::EmptyOrScalar) => shapes.all(|shape| shape.is_empty() || shape.contains(&0)),
            Some(Placeholders::All) => true,
        }
    }

    pub(crate) fn check(&self, value: &Value<Layout>) -> Result<()> {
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
                // An operator that has placeholders checks such tensors itself, if it takes them for more than that.
                let has_placeholders = accepts.placeholders != Placeholders::None && self.default.is_some();
                let is_trivial = |tensor: &Layout| tensor.rank() == 0 || tensor.is_empty();
                let is_excused =
                    accepts.placeholders == Placeholders::All || value.tensors().iter().all(is_trivial);
                for tensor in value.tensors().iter().filter(|_| !(has_placeholders && is_excused)) {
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
        let position = |typed: &str| names.iter().position(|name| name.eq_ignore_ascii_case(typed));
        // A dtype goes by many names.
        let index = position(&typed).or_else(|| position(typed.parse::<DType>().ok()?.name()));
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
