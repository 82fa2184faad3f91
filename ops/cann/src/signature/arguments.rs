//! From a call's values to the fields of its struct of arguments.

use opwright_core::reference::Array;
use opwright_core::{Layout, Param, Value, View};

use crate::lowering::{List, Operand};

/// The value, unless it is null or stands for that: a placeholder, or an empty array that is optional.
pub(crate) fn given<'a, S: Source<'a>>(param: &Param, value: &'a Value<S>) -> Option<&'a Value<S>> {
    let is_null = match value {
        Value::Absent => true,
        Value::Ints(array) => array.is_empty() && param.default.is_some(),
        Value::Tensor(_) | Value::Tensors(_) => param.is_placeholder(value.tensors().iter().map(S::extents)),
        _ => false,
    };
    (!is_null).then_some(value)
}

pub(crate) fn attribute<S: Clone, F: opwright_core::Field<S>>(value: &Value<S>) -> F {
    F::from_value(value).expect("the definition has checked every argument")
}

/// What stands for a tensor in a definition's functions, and what the struct of arguments makes of it.
pub(crate) trait Source<'a>: opwright_core::Operand + Clone {
    type Tensor;
    type List;

    fn extents(&self) -> &[usize];
    fn tensor(&'a self) -> Self::Tensor;
    fn list(members: &'a [Self]) -> Self::List;
}

impl<'a> Source<'a> for Layout {
    type Tensor = Operand<'a>;
    type List = List<'a>;

    fn extents(&self) -> &[usize] {
        self.shape()
    }

    fn tensor(&self) -> Operand<'a> {
        Operand::planned(*self)
    }

    fn list(members: &'a [Self]) -> List<'a> {
        List::planned(members)
    }
}

impl<'a, 'v: 'a> Source<'a> for View<'v> {
    type Tensor = Operand<'a>;
    type List = List<'a>;

    fn extents(&self) -> &[usize] {
        self.shape()
    }

    fn tensor(&self) -> Operand<'a> {
        Operand::running(*self)
    }

    fn list(members: &'a [Self]) -> List<'a> {
        List::running(members)
    }
}

impl<'a, 'v: 'a> Source<'a> for &'v Array {
    type Tensor = &'a Array;
    type List = &'a [&'a Array];

    fn extents(&self) -> &[usize] {
        &self.shape
    }

    fn tensor(&self) -> &'a Array {
        self
    }

    fn list(members: &'a [Self]) -> Self::List {
        members
    }
}
