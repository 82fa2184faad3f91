//! From C's arguments to the values that an operator's definition takes.

use std::ffi::CStr;

use opwright::{DType, Definition, Error, ErrorKind, Handle, Kind, Layout, Param, Result, Value, View};
use opwright_abi::{Descriptor, Opaque, Scalar, Services, elements};

use crate::operand::Operand;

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
    /// One for each required parameter, or for every parameter of one of CANN's operators.
    pub(crate) given: &'a [Slot],
    /// The options struct, or null.
    pub(crate) options: *const Slot,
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
        let (required, optional) = definition.params.split_at(self.given.len());
        let mut inputs =
            Inputs { values: Vec::with_capacity(definition.params.len()), optional_outputs: Vec::new() };
        for (param, &slot) in required.iter().zip(self.given) {
            // SAFETY: the caller promises the slot's type.
            inputs.values.push(unsafe { argument(definition, param, slot, services) }?);
        }
        // SAFETY: the caller promises the struct.
        let mut members = unsafe { self.members(definition) }?.iter();
        for param in optional {
            inputs.values.push(match members.next() {
                // SAFETY: the struct has a member for each option, in order.
                Some(&slot) => unsafe { value(param, slot, false, services) }?,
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

    /// The groups among the arguments, whatever is wrong with the rest.
    ///
    /// # Safety
    /// As for [`Arguments::read`].
    pub(crate) unsafe fn groups(&self, definition: &Definition, services: &Services) -> Vec<Value<Operand>> {
        let given = definition.params.iter().zip(self.given);
        let handles = given.filter(|(param, _)| matches!(param.kind, Kind::Handle(_)));
        // SAFETY: the caller promises the slot's type.
        handles
            .filter_map(|(param, &slot)| unsafe { argument(definition, param, slot, services) }.ok())
            .collect()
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
        let known = (1 + definition.params.len() - self.given.len() + optional_outputs) * size_of::<Slot>();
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

/// One that is not among the options.
///
/// # Safety
/// `slot` must hold the C type of `param`.
unsafe fn argument(
    definition: &Definition,
    param: &Param,
    slot: Slot,
    services: &Services,
) -> Result<Value<Operand>> {
    let cann = definition.entry_point.is_some();
    // SAFETY: the caller promises it.
    unsafe {
        match param.kind {
            #[cfg(communicators)]
            Kind::Handle(_) if cann => crate::communicator::find(param, slot.pointer.cast(), services),
            _ => value(param, slot, cann, services),
        }
    }
}

/// A number with no default is passed by address, but to one of CANN's operators.
///
/// # Safety
/// `slot` must hold the C type of `param`.
unsafe fn value(param: &Param, mut slot: Slot, cann: bool, services: &Services) -> Result<Value<Operand>> {
    let is_number = matches!(param.kind, Kind::Int | Kind::Count | Kind::Float | Kind::Bool);
    let by_value = is_number && (cann || param.default.is_none_or(|default| default() != Value::Absent));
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
            kind if kind.is_list() => {
                let first = (services.tensor_list)(slot.pointer, &mut len);
                Value::Tensors(
                    operands(param, elements(param.name, first, len)?, services).collect::<Result<_>>()?,
                )
            }
            Kind::Tensor(_) | Kind::Updated(_) => {
                Value::Tensor(operands(param, &[slot.pointer], services).next().expect("there is one")?)
            }
            Kind::Scalar => scalar(param.name, (services.scalar)(slot.pointer))?,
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

/// The tensors of one argument.
///
/// # Safety
/// Each handle must be null or an `aclTensor`, for as long as the iterator is used.
unsafe fn operands(
    param: &Param,
    handles: &[Opaque],
    services: &Services,
) -> impl Iterator<Item = Result<Operand>> {
    // SAFETY: the caller promises it.
    let describe = |handle: &Opaque| (!handle.is_null()).then(|| unsafe { (services.tensor)(*handle) });
    let is_placeholder = |tensor: Descriptor| {
        let has_no_number = tensor.rank == 0 && tensor.data.is_null() && param.is_placeholder([&[0][..]]);
        has_no_number || param.is_placeholder([&tensor.dims.map(|extent| extent as usize)[..tensor.rank]])
    };
    let is_unused = handles.iter().all(|handle| describe(handle).is_some_and(is_placeholder));
    let coded = param.kind.accepts().is_some_and(|accepts| accepts.coded);
    handles.iter().map(move |handle| {
        // SAFETY: the caller promises it.
        let operand = unsafe { Operand::read(param.name, *handle, coded, services) };
        match describe(handle) {
            // The lowering may want an empty tensor as it is.
            Some(descriptor)
                if is_unused && !operand.as_ref().is_ok_and(|operand| operand.layout.is_empty()) =>
            {
                Operand::placeholder(descriptor, param)
            }
            _ => operand,
        }
    })
}

fn scalar(name: &str, Scalar { data_type, bytes }: Scalar) -> Result<Value<Operand>> {
    const DOUBLE: i32 = 11;
    /// `ACL_UINT16`, `ACL_UINT32`, `ACL_INT64` and `ACL_UINT64`: with the zeros after them, each is a word.
    const WORDS: [i32; 4] = [7, 8, 9, 10];
    let word = u128::from_le_bytes(bytes) as u64;
    let number = |dtype| Ok::<_, Error>(View::from_bytes(&bytes, Layout::new(dtype, &[])?)?.to_f64()[0]);
    Ok(match opwright_abi::dtype(data_type) {
        _ if data_type == DOUBLE => Value::Float(f64::from_bits(word)),
        _ if WORDS.contains(&data_type) => Value::Int(word as i64),
        Some(DType::Bool) => Value::Bool(word != 0),
        Some(dtype) if dtype.is_float() => Value::Float(number(dtype)?),
        Some(dtype) => Value::Int(number(dtype)? as i64),
        None => {
            let got = format!("aclDataType {data_type}, which is not supported");
            return Err(Error::new(ErrorKind::Type, name, Kind::Scalar, got));
        }
    })
}
