//! From a call's values to the fields of its struct of arguments.

use opwright_core::reference::Array;
use opwright_core::{DType, Layout, Param, Placeholders, Value, View};

use crate::lowering::{List, Operand};

/// A call's arguments, one for each parameter.
pub(crate) struct Given<'a, S> {
    params: &'static [Param],
    values: &'a [Value<S>],
    /// Whether a required tensor is empty, as it is on a rank that has no tokens.
    has_empty_extent: bool,
    /// Whether any tensor is of i8. If none is, no scale is needed.
    is_quantised: bool,
}

impl<'a, S: Source<'a>> Given<'a, S> {
    pub(crate) fn new(params: &'static [Param], values: &'a [Value<S>]) -> Self {
        let required = params.iter().zip(values).filter(|(param, _)| param.default.is_none());
        let has_empty_extent =
            required.flat_map(|(_, value)| value.tensors()).any(|tensor| tensor.extents().contains(&0));
        let is_quantised =
            values.iter().flat_map(Value::tensors).any(|tensor| tensor.element_type() == DType::I8);
        Self { params, values, has_empty_extent, is_quantised }
    }

    /// The argument, unless it is null or stands for that: a placeholder, or an empty array that is optional.
    pub(crate) fn get(&self, place: usize) -> Option<&'a Value<S>> {
        let (param, value) = (&self.params[place], &self.values[place]);
        let is_null = match value {
            Value::Absent => true,
            Value::Ints(array) => array.is_empty() && param.default.is_some(),
            Value::Tensor(_) | Value::Tensors(_) => {
                value.tensors().iter().all(|tensor| self.is_placeholder(param, tensor))
                    && param.default.is_some()
            }
            _ => false,
        };
        (!is_null).then_some(value)
    }

    fn is_placeholder(&self, param: &Param, tensor: &S) -> bool {
        let Some(accepts) = param.kind.accepts() else { return false };
        let (dtype, shape) = (tensor.element_type(), tensor.extents());
        let is_accepted = accepts.dtypes.contains(&dtype);
        if shape.is_empty() && accepts.placeholders == Placeholders::Empty {
            let is_scale = accepts.dtypes.contains(&DType::F32);
            return if is_scale { !self.is_quantised } else { !is_accepted };
        }
        // Weights of `[0, K]` are empty only because the call is, and a block table of `[B, 0]` because the caches are.
        let is_meant =
            shape.len() > 1 && is_accepted && (self.has_empty_extent || shape[0] > 0 && dtype == DType::I32);
        param.is_placeholder([shape]) && !(is_meant && shape.contains(&0))
    }
}

pub(crate) fn attribute<S: Clone, F: opwright_core::Field<S>>(value: &Value<S>) -> F {
    F::from_value(value).expect("the definition has checked every argument")
}

/// What stands for a tensor in a definition's functions, and what the struct of arguments makes of it.
pub(crate) trait Source<'a>: opwright_core::Operand + Clone {
    type Tensor;
    type List;

    fn element_type(&self) -> DType;
    fn extents(&self) -> &[usize];
    fn tensor(&'a self) -> Self::Tensor;
    fn list(members: &'a [Self]) -> Self::List;
}

impl<'a> Source<'a> for Layout {
    type Tensor = Operand<'a>;
    type List = List<'a>;

    fn element_type(&self) -> DType {
        self.dtype()
    }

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

    fn element_type(&self) -> DType {
        self.dtype()
    }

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

    fn element_type(&self) -> DType {
        self.dtype
    }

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
