//! The arguments of a native operator that is a step.

use opwright_core::{DType, Handle, Value};

use super::Operand;

/// Arguments for [`Steps::call`](super::Steps::call), written as the fields of a struct: `args![x, weight: gamma]`.
macro_rules! args {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        &[$((stringify!($name), $crate::lowering::Argument::into_value(args!(@value $name $($value)?)))),*]
    };
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
}

/// What can be among [`args!`]. A choice is given by its name, and `None` leaves the default.
pub(crate) trait Argument<'a> {
    fn into_value(self) -> Value<Operand<'a>>;
}

macro_rules! argument_types {
    ($($type:ty: |$x:ident| $value:expr;)+) => {$(
        impl<'a> Argument<'a> for $type {
            fn into_value(self) -> Value<Operand<'a>> {
                let $x = self;
                $value
            }
        }
    )+};
}
argument_types! {
    Operand<'a>: |x| Value::Tensor(x);
    i64: |x| Value::Int(x);
    usize: |x| Value::Int(x.try_into().unwrap_or(i64::MAX));
    f64: |x| Value::Float(x);
    bool: |x| Value::Bool(x);
    &'static str: |x| Value::Choice(x);
    DType: |x| Value::Choice(x.name());
    &Handle: |x| Value::Handle(x.clone());
}

impl<'a, T: Argument<'a>> Argument<'a> for Option<T> {
    fn into_value(self) -> Value<Operand<'a>> {
        self.map_or(Value::Absent, T::into_value)
    }
}
