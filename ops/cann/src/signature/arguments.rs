//! From a call's values to the fields of its struct of arguments.

use opwright_core::reference::Array;
use opwright_core::{DType, Layout, Param, Value, View};

use crate::lowering::{List, Operand};

/// A call's arguments, one for each parameter.
pub(crate) struct Given<'a, S> {
    params: &'static [Param],
    values: &'a [Value<S>],
    /// Whether a required tensor is empty, as it is on a rank that has no tokens.
    has_empty_extent: bool,
}

impl<'a, S: Source<'a>> Given<'a, S> {
    pub(crate) fn new(params: &'static [Param], values: &'a [Value<S>]) -> Self {
        let required = params.iter().zip(values).filter(|(param, _)| param.default.is_none());
        let has_empty_extent =
            required.flat_map(|(_, value)| value.tensors()).any(|tensor| tensor.extents().contains(&0));
        Self { params, values, has_empty_extent }
    }

    /// The argument, unless it is null or stands for that: a placeholder, or an empty array that is optional.
    pub(crate) fn get(&self, place: usize) -> Option<&'a Value<S>> {
        let (param, value) = (&self.params[place], &self.values[place]);
        let is_null = match value {
            Value::Absent => true,
            Value::Ints(array) => array.is_empty() && param.default.is_some(),
            Value::Tensor(_) | Value::Tensors(_) => {
                param.is_placeholder(value.tensors().iter().map(S::extents))
                    && !self.is_meant(param, value.tensors())
            }
            _ => false,
        };
        (!is_null).then_some(value)
    }

    /// Whether tensors that look like placeholders are empty only because the call is, as weights of `[0, K]` are.
    fn is_meant(&self, param: &Param, tensors: &[S]) -> bool {
        let dtypes = param.kind.accepts().map_or(&[][..], |accepts| accepts.dtypes);
        let fits = |tensor: &S| tensor.extents().len() > 1 && dtypes.contains(&tensor.element_type());
        self.has_empty_extent && !tensors.is_empty() && tensors.iter().all(fits)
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
