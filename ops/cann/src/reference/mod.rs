//! Each operator's formulas in plain `f64`, and its sample cases. Nothing here shares code with a lowering.

pub(crate) mod add;
pub(crate) mod attention;
pub(crate) mod collectives;
pub(crate) mod ffn;
pub(crate) mod finalize;
pub(crate) mod gating;
pub(crate) mod grouped;
pub(crate) mod inference;
pub(crate) mod init_routing;
pub(crate) mod mla;
pub(crate) mod nsa;
pub(crate) mod rotary;
pub(crate) mod routing;
pub(crate) mod routing_map;
pub(crate) mod training;
mod weights;

use ::add::variants::reference::{code, quantise};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw, Handle, Kind, Param, Tensor, Value};

use crate::signature::Field;

/// Each tensor that a call may write. All start as they were before it.
pub(crate) struct Results(Vec<(&'static str, Vec<Expected>)>);

impl Results {
    pub(crate) fn new(fields: &[Field], args: &[Value<&Array>]) -> Self {
        let written =
            fields.iter().zip(args).filter(|(field, _)| matches!(field.param.kind, Kind::Updated(_)));
        let before = |array: &Array| array.data.iter().copied().map(Expected::exact).collect();
        Self(
            written
                .flat_map(|(field, value)| value.tensors().iter().map(|array| (field.name, before(array))))
                .collect(),
        )
    }

    pub(crate) fn into_vec(self) -> Vec<Vec<Expected>> {
        self.0.into_iter().map(|(_, elements)| elements).collect()
    }

    /// Writes a member of a list, from the element `first` on.
    fn put_in(
        &mut self,
        field: &str,
        member: usize,
        first: usize,
        values: impl IntoIterator<Item = impl Into<Expected>>,
    ) {
        let (_, elements) =
            self.0.iter_mut().filter(|(name, _)| *name == field).nth(member).expect("it is an output");
        values.into_iter().enumerate().for_each(|(index, value)| elements[first + index] = value.into());
    }

    /// Writes a tensor, from the element `first` on.
    fn put(&mut self, field: &str, first: usize, values: impl IntoIterator<Item = impl Into<Expected>>) {
        self.put_in(field, 0, first, values);
    }
}

/// The arguments of a sample, by field. It serves each version that has them all and needs no more.
#[derive(Default)]
pub(crate) struct Case(Vec<(&'static str, Argument)>);

/// Makes a [`Case`], or with `base;` in front sets some fields of another.
macro_rules! case {
    ($($field:ident: $value:expr),* $(,)?) => { case!($crate::reference::Case::default(); $($field: $value),*) };
    ($base:expr; $($field:ident: $value:expr),* $(,)?) => { $base$(.with(stringify!($field), $value.into()))* };
}
use case;

impl Case {
    fn with(mut self, field: &'static str, argument: Argument) -> Self {
        self.0.retain(|(name, _)| *name != field);
        self.0.extend((!matches!(argument, Argument::Value(Value::Absent))).then_some((field, argument)));
        self
    }

    pub(crate) fn for_version(mut self, fields: &[Field]) -> Option<Vec<Value<Tensor>>> {
        let mut take = |field: &Field| match self.0.iter().position(|(name, _)| *name == field.name) {
            Some(index) => Some(self.0.swap_remove(index).1.for_param(&field.param)),
            None => field.param.default_value().ok(),
        };
        fields.iter().map(&mut take).collect::<Option<_>>().filter(|_| self.0.is_empty())
    }
}

enum Argument {
    Value(Value<Tensor>),
    Choice(&'static str),
}

impl Argument {
    fn for_param(self, param: &Param) -> Value<Tensor> {
        match self {
            Self::Value(value) => value,
            Self::Choice(name) => param.choice(name).expect("a sample is valid"),
        }
    }
}

macro_rules! arguments {
    ($($type:ty: |$x:ident| $value:expr;)+) => {$(
        impl From<$type> for Argument {
            fn from($x: $type) -> Self {
                Self::Value($value)
            }
        }
    )+};
}
arguments! {
    Tensor: |x| Value::Tensor(x);
    Vec<Tensor>: |x| Value::Tensors(x.into());
    i32: |x| Value::Int(x.into());
    usize: |x| Value::Int(x as i64);
    Vec<i64>: |x| Value::Ints(x.into());
    f64: |x| Value::Float(x);
    bool: |x| Value::Bool(x);
    Handle: |x| Value::Handle(x);
}

impl From<&'static str> for Argument {
    fn from(name: &'static str) -> Self {
        Self::Choice(name)
    }
}

impl<T: Into<Self>> From<Option<T>> for Argument {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Value(Value::Absent), T::into)
    }
}

/// More kinds of sample tensor.
trait Samples {
    /// An output, whose contents show what was not written.
    fn output(&mut self, dtype: DType, shape: &[usize]) -> Tensor;
    /// An output of the wanted type.
    fn result(&mut self, shape: &[usize]) -> Tensor;
    /// These numbers.
    fn exactly(&mut self, dtype: DType, shape: &[usize], values: &[i64]) -> Tensor;
    /// Numbers between `low` and `high`.
    fn between(&mut self, dtype: DType, shape: &[usize], low: f64, high: f64) -> Tensor;
}

impl Samples for Draw {
    fn output(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.tensor(dtype, shape, |_, _| 77.0)
    }

    fn result(&mut self, shape: &[usize]) -> Tensor {
        self.output(self.dtype, shape)
    }

    fn exactly(&mut self, dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
        self.tensor(dtype, shape, |_, index| values[index] as f64)
    }

    fn between(&mut self, dtype: DType, shape: &[usize], low: f64, high: f64) -> Tensor {
        self.tensor(dtype, shape, |draw, _| (low + high + (high - low) * draw.number()) / 2.0)
    }
}
