//! Arguments without their Rust types, as other languages pass them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::dtype::DType;
use crate::layout::Layout;
use crate::param::Kind;
use crate::reference::Array;
use crate::tensor::Tensor;
use crate::view::{View, ViewMut};

/// What stands for a tensor at one step of a call.
pub trait Operand: Sized {
    /// What stands for one that is updated in place.
    type Updated;

    /// # Safety
    /// As for [`ViewMut::into_updated`].
    #[doc(hidden)]
    unsafe fn from_updated(tensor: Self::Updated) -> Self;
}

impl<'a> Operand for View<'a> {
    type Updated = ViewMut<'a>;

    unsafe fn from_updated(tensor: ViewMut<'a>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { tensor.into_updated() }
    }
}

macro_rules! operands {
    ($($type:ty),+) => {$(
        impl Operand for $type {
            type Updated = Self;

            unsafe fn from_updated(tensor: Self) -> Self {
                tensor
            }
        }
    )+};
}
operands!(Layout, &Array, Tensor);

/// One argument. `T` is a [`Layout`] for planning and a [`View`] for running.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value<T> {
    /// An optional argument that has no default, left out.
    Absent,
    /// For [`Kind::Tensor`] and [`Kind::Updated`].
    Tensor(T),
    /// For [`Kind::Tensors`].
    Tensors(Arc<[T]>),
    /// For [`Kind::Int`] and [`Kind::Count`].
    Int(i64),
    /// For [`Kind::Ints`].
    Ints(Arc<[i64]>),
    /// For [`Kind::Float`].
    Float(f64),
    /// For [`Kind::Bool`].
    Bool(bool),
    /// For [`Kind::Choice`]. [`Param::choice`](crate::Param::choice) makes one from text.
    Choice(&'static str),
    /// For [`Kind::Handle`].
    Handle(Handle),
}

impl<T> Value<T> {
    /// Replaces each tensor.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Value<U> {
        let Ok(value) = self.try_map(|tensor| Ok::<_, std::convert::Infallible>(convert(tensor)));
        value
    }

    /// As [`Value::map`], stopping at the first error.
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U, E>,
    ) -> Result<Value<U>, E> {
        Ok(match self {
            Self::Absent => Value::Absent,
            Self::Tensor(tensor) => Value::Tensor(convert(tensor)?),
            Self::Tensors(tensors) => Value::Tensors(tensors.iter().map(convert).collect::<Result<_, E>>()?),
            Self::Int(int) => Value::Int(*int),
            Self::Ints(ints) => Value::Ints(ints.clone()),
            Self::Float(float) => Value::Float(*float),
            Self::Bool(flag) => Value::Bool(*flag),
            Self::Choice(name) => Value::Choice(name),
            Self::Handle(handle) => Value::Handle(handle.clone()),
        })
    }

    /// The tensors in it: none, one or a list.
    pub fn tensors(&self) -> &[T] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Tensors(tensors) => tensors,
            _ => &[],
        }
    }
}

impl<T: fmt::Debug> fmt::Display for Value<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => write!(f, "none"),
            Self::Tensor(tensor) => write!(f, "{tensor:?}"),
            Self::Tensors(tensors) => write!(f, "{tensors:?}"),
            Self::Int(int) => write!(f, "{int}"),
            Self::Ints(ints) => write!(f, "{ints:?}"),
            Self::Float(float) => write!(f, "{float:?}"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Choice(name) => write!(f, "{name}"),
            Self::Handle(_) => write!(f, "a handle"),
        }
    }
}

/// A shared object that an operator takes without knowing its bytes, such as a communicator.
#[derive(Clone, Debug)]
pub struct Handle(#[doc(hidden)] pub Arc<dyn Any + Send + Sync>);

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The type of a field of an operator's arguments.
pub trait Field<T>: Sized {
    /// Erases the type.
    fn into_value(self) -> Value<T>;

    /// Restores the type, if `value` has it.
    fn from_value(value: &Value<T>) -> Option<Self>
    where
        T: Clone;
}

/// A [`Field`] that is no tensor. [`choice!`](crate::choice) declares new ones.
pub trait Attribute {
    /// How other languages see it.
    const KIND: Kind;
}

impl<T: Operand> Field<T> for T {
    fn into_value(self) -> Value<T> {
        Value::Tensor(self)
    }

    fn from_value(value: &Value<T>) -> Option<T>
    where
        T: Clone,
    {
        if let Value::Tensor(tensor) = value { Some(tensor.clone()) } else { None }
    }
}

macro_rules! fields {
    ($(impl<$T:ident $(, $U:ident: $bound:path)?> $type:ty: |$this:ident| $into:expr, $pattern:pat => $from:expr;)+) => {$(
        impl<$T: Operand $(, $U: $bound)?> Field<$T> for $type {
            fn into_value(self) -> Value<$T> {
                let $this = self;
                $into
            }

            #[allow(unreachable_patterns, reason = "an option takes every value")]
            fn from_value(value: &Value<$T>) -> Option<Self>
            where
                $T: Clone,
            {
                match value {
                    $pattern => $from,
                    _ => None,
                }
            }
        }
    )+};
}
fields! {
    impl<T> Arc<[T]>: |x| Value::Tensors(x), Value::Tensors(x) => Some(x.clone());
    impl<T> i64: |x| Value::Int(x), Value::Int(x) => Some(*x);
    impl<T> usize: |x| Value::Int(x.try_into().unwrap_or(i64::MAX)), Value::Int(x) => (*x).try_into().ok();
    impl<T> Arc<[i64]>: |x| Value::Ints(x), Value::Ints(x) => Some(x.clone());
    impl<T> f64: |x| Value::Float(x), Value::Float(x) => Some(*x);
    impl<T> bool: |x| Value::Bool(x), Value::Bool(x) => Some(*x);
    impl<T> DType: |x| Value::Choice(x.name()), Value::Choice(x) => DType::ALL.iter().copied().find(|one| one.name() == *x);
    impl<T> Handle: |x| Value::Handle(x), Value::Handle(x) => Some(x.clone());
    impl<T, F: Field<T>> Option<F>: |x| x.map_or(Value::Absent, F::into_value), x => Some(F::from_value(x));
}

macro_rules! attributes {
    ($($type:ty => $kind:ident),+) => {$(
        impl Attribute for $type {
            const KIND: Kind = Kind::$kind;
        }
    )+};
}
attributes!(i64 => Int, usize => Count, Arc<[i64]> => Ints, f64 => Float, bool => Bool);

/// A floating type, which other languages pass by name.
impl Attribute for DType {
    const KIND: Kind = Kind::Choice(&["f32", "f16", "bf16"]);
}
