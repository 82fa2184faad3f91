//! From C's arguments to the values that an operator's definition takes.

use std::ffi::CStr;

use opwright::{
    DType, Definition, Error, ErrorKind, Handle, Kind, Layout, MAX_RANK, Param, Result, Value, View, ViewMut,
};
use opwright_abi::{Opaque, Services, elements};

/// The `aclFormat`s that only label the axes of a strided tensor.
const PLAIN_FORMATS: [i32; 8] = [0, 1, 2, 16, 27, 30, 35, 47];

/// One argument, or one member of an options struct. The parameter's kind says which field is set.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union Slot {
    pub(crate) pointer: Opaque,
    pub(crate) int: i64,
    pub(crate) float: f64,
}

const _: () = assert!(size_of::<Opaque>() == 8, "options structs are read as arrays of eight-byte members");

/// The inputs of a C call.
pub(crate) struct Arguments<'a> {
    pub(crate) operator: &'static CStr,
    /// One for each required parameter.
    pub(crate) required: &'a [Slot],
    /// The options struct, or null.
    pub(crate) options: *const Slot,
}

/// A copy of a tensor's descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    /// The first element. Null if the descriptor has no data.
    first: *mut u8,
    pub(crate) layout: Layout,
}

/// The inputs of a call, read.
pub(crate) struct Inputs {
    /// One for each parameter.
    pub(crate) values: Vec<Value<Operand>>,
    /// The optional outputs, which come in the options: each one's name and handle.
    pub(crate) optional_outputs: Vec<(&'static str, Opaque)>,
}

impl Arguments<'_> {
    pub(crate) fn definition(&self) -> Result<&'static Definition> {
        let name = self.operator.to_string_lossy();
        let absent = || Error::new(ErrorKind::Unsupported, "operator", "one that this library has", &name);
        opwright::find(&name).ok_or_else(absent)
    }

    /// # Safety
    /// Each argument and option must be what the operator's header declares.
    pub(crate) unsafe fn read(&self, definition: &Definition, services: &Services) -> Result<Inputs> {
        let (required, optional) = definition.params.split_at(self.required.len());
        let mut inputs = Inputs { values: Vec::new(), optional_outputs: Vec::new() };
        for (param, &slot) in required.iter().zip(self.required) {
            // SAFETY: the caller promises the slot's type.
            inputs.values.push(unsafe { value(param, slot, services) }?);
        }
        // SAFETY: the caller promises the struct.
        let mut members = unsafe { self.members(definition) }?.iter();
        for param in optional {
            inputs.values.push(match members.next() {
                // SAFETY: the struct has a member for each option, in order.
                Some(&slot) => unsafe { value(param, slot, services) }?,
                None => param.default_value()?,
            });
            for output in definition.outputs.iter().filter(|output| output.when == Some(param.name)) {
                // SAFETY: an optional output's handle follows its flag.
                let handle = members.next().map_or(std::ptr::null(), |slot| unsafe { slot.pointer });
                inputs.optional_outputs.push((output.name, handle));
            }
        }
        Ok(inputs)
    }

    /// The members after `struct_size`. A program built with an older header has fewer.
    ///
    /// # Safety
    /// The options must be null, or a struct that starts with its size.
    unsafe fn members(&self, definition: &Definition) -> Result<&[Slot]> {
        if self.options.is_null() {
            return Ok(&[]);
        }
        let optional_outputs = definition.outputs.iter().filter(|output| output.when.is_some()).count();
        let known =
            (1 + definition.params.len() - self.required.len() + optional_outputs) * size_of::<Slot>();
        // SAFETY: the caller promises the first member.
        let size = unsafe { (*self.options).int } as usize;
        if size == 0 || size > known || !size.is_multiple_of(size_of::<Slot>()) {
            let expected = format!("{known}, as the Defaults function of this library's header sets it");
            return Err(Error::new(ErrorKind::Value, "options.struct_size", expected, size));
        }
        // SAFETY: the struct is as large as it says.
        Ok(unsafe { std::slice::from_raw_parts(self.options.add(1), size / size_of::<Slot>() - 1) })
    }
}

/// # Safety
/// `slot` must hold the C type of `param`.
unsafe fn value(param: &Param, mut slot: Slot, services: &Services) -> Result<Value<Operand>> {
    let is_number = matches!(param.kind, Kind::Int | Kind::Count | Kind::Float | Kind::Bool);
    let by_value = is_number && param.default.is_none_or(|default| default() != Value::Absent);
    // SAFETY: each arm reads the field, and follows the pointer, that the header declares for its kind.
    unsafe {
        if !by_value && slot.pointer.is_null() {
            let missing = |_| Error::new(ErrorKind::Missing, param.name, param.kind, "null");
            return param.default_value().map_err(missing);
        }
        if is_number && !by_value {
            slot = *slot.pointer.cast();
        }
        let mut len = 0;
        Ok(match param.kind {
            Kind::Tensor(_) | Kind::Updated(_) => {
                Value::Tensor(Operand::read(param.name, slot.pointer, services)?)
            }
            Kind::Tensors(_) => {
                let first = (services.tensor_list)(slot.pointer, &mut len);
                let members = elements(param.name, first, len)?.iter();
                let read = |&member| Operand::read(param.name, member, services);
                Value::Tensors(members.map(read).collect::<Result<_>>()?)
            }
            Kind::Ints => {
                let first = (services.int_array)(slot.pointer, &mut len);
                Value::Ints(elements(param.name, first, len)?.into())
            }
            Kind::Int | Kind::Count => Value::Int(slot.int),
            Kind::Float => Value::Float(slot.float),
            Kind::Bool => Value::Bool(slot.int != 0),
            Kind::Choice(_) => param.choice(&CStr::from_ptr(slot.pointer.cast()).to_string_lossy())?,
            // A `struct ow<Name>*` is a `Box<Handle>` that a function of this library made.
            Kind::Handle(_) => Value::Handle((*slot.pointer.cast::<Handle>()).clone()),
            other => return Err(Error::new(ErrorKind::Unsupported, param.name, "a kind that C has", other)),
        })
    }
}

impl Operand {
    /// # Safety
    /// `handle` must be null or an `aclTensor`.
    pub(crate) unsafe fn read(name: &str, handle: Opaque, services: &Services) -> Result<Self> {
        if handle.is_null() {
            return Err(Error::new(ErrorKind::Missing, name, "a tensor", "null"));
        }
        // SAFETY: the caller promises it.
        let tensor = unsafe { (services.tensor)(handle) };
        let Some(dtype) = opwright_abi::dtype(tensor.data_type) else {
            let expected =
                format!("one of {}", DType::ALL.iter().map(|d| d.name()).collect::<Vec<_>>().join(", "));
            return Err(Error::new(
                ErrorKind::Type,
                name,
                expected,
                format!("aclDataType {}", tensor.data_type),
            ));
        };
        if !PLAIN_FORMATS.contains(&tensor.format) {
            let got = format!("aclFormat {}", tensor.format);
            return Err(Error::new(ErrorKind::Unsupported, name, "ACL_FORMAT_ND", got));
        }
        let shape: [usize; MAX_RANK] = tensor.dims.map(|extent| extent as usize);
        let strides = tensor.strides.map(|stride| stride as isize);
        let layout = Layout::strided(dtype, &shape[..tensor.rank], &strides[..tensor.rank])
            .map_err(|error| error.of_argument(name))?;
        let skip = (tensor.offset as usize).saturating_mul(dtype.size());
        let end = tensor.data.addr().saturating_add(skip).saturating_add(layout.reach().len());
        if end == usize::MAX {
            return Err(Error::new(ErrorKind::Shape, name, "an offset that fits in memory", tensor.offset));
        }
        let skip = if tensor.data.is_null() { 0 } else { skip };
        Ok(Self { first: tensor.data.cast::<u8>().wrapping_add(skip), layout })
    }

    fn check_data(&self, name: &str) -> Result<()> {
        if self.first.is_null() && !self.layout.is_empty() {
            return Err(Error::new(ErrorKind::Missing, name, format!("the data of {}", self.layout), "null"));
        }
        Ok(())
    }

    /// # Safety
    /// Whenever the view is used, the elements must be readable, and writable if `updated`.
    pub(crate) unsafe fn view(&self, name: &str, updated: bool) -> Result<View<'static>> {
        self.check_data(name)?;
        // SAFETY: the caller promises it, and the view goes to one parameter of one plan.
        unsafe {
            Ok(if updated {
                self.view_mut(name)?.into_updated()
            } else {
                View::from_raw(self.first, self.layout)
            })
        }
    }

    /// # Safety
    /// Whenever the view is used, the elements must be writable.
    pub(crate) unsafe fn view_mut(&self, name: &str) -> Result<ViewMut<'static>> {
        self.check_data(name)?;
        // SAFETY: the caller promises it, and a plan checks for overlap before it runs.
        unsafe { ViewMut::from_raw(self.first, self.layout) }.map_err(|error| error.of_argument(name))
    }
}
