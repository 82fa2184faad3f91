//! Giving the tensors of an executor other addresses.

use std::ffi::c_void;
use std::sync::Arc;

use opwright_abi::{Binding, Descriptor, Failure, Opaque, Status};

use crate::errors::status;
use crate::executor;
use crate::handles::lock;
use crate::tensor::Tensor;

pub(crate) struct Bindings {
    all: Vec<Binding>,
    /// One for each that has a tensor. A run that waits on a stream keeps those that it was started with.
    addresses: Arc<[usize]>,
}

// SAFETY: the addresses in it are only passed on.
unsafe impl Send for Bindings {}

/// The tensors that an index counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Inputs,
    Outputs,
    Both,
}

/// Which of them it names.
#[derive(Clone, Copy)]
enum Index {
    Flat(usize),
    /// A parameter, and a member of its list.
    Listed(usize, usize),
}

impl Bindings {
    pub(crate) fn new(all: &[Binding]) -> Self {
        let tensors = all.iter().map(|binding| binding.tensor).filter(|tensor| tensor.serial != 0);
        Self { all: all.into(), addresses: tensors.map(|tensor| tensor.data.expose_provenance()).collect() }
    }

    pub(crate) fn addresses(&self) -> Arc<[usize]> {
        self.addresses.clone()
    }

    fn rebind(
        &mut self,
        side: Side,
        index: Index,
        tensor: &Descriptor,
        address: *mut c_void,
    ) -> Result<(), Failure> {
        let is_own = |binding: &Binding| binding.tensor.serial == tensor.serial;
        let places: Vec<usize> = match self.all.iter().any(is_own) {
            true => (0..self.all.len()).filter(|&place| is_own(&self.all[place])).collect(),
            false => vec![self.find(side, index)?],
        };
        let shape =
            |tensor: &Descriptor| (tensor.data_type, tensor.offset, tensor.rank, tensor.dims, tensor.strides);
        if places.iter().any(|&place| shape(&self.all[place].tensor) != shape(tensor)) {
            let expected = "the dtype, shape, strides and offset that the call was planned with";
            return Err(Failure::refusal(Status::PARAM_INVALID, "tensor", expected, "others"));
        }
        places.into_iter().for_each(|place| self.all[place].tensor.data = address);
        *self = Self::new(&self.all);
        Ok(())
    }

    fn find(&self, side: Side, index: Index) -> Result<usize, Failure> {
        let inputs = (0..self.all.len()).filter(|&place| self.all[place].input && side != Side::Outputs);
        let outputs = (0..self.all.len()).filter(|&place| self.all[place].output && side != Side::Inputs);
        let mut counted = inputs.chain(outputs);
        let (argument, number, place) = match index {
            Index::Flat(index) => ("index", index, counted.nth(index)),
            Index::Listed(parameter, member) => {
                let first = counted.filter(|&place| self.all[place].member == 0).nth(parameter);
                let is_member = |&place: &usize| self.all.get(place).is_some_and(|it| it.member == member);
                ("irIndex", parameter, first.map(|first| first + member).filter(is_member))
            }
        };
        let expected = "that of a tensor which the call was planned with";
        let place = place.filter(|&place| self.all[place].tensor.serial != 0);
        place.ok_or_else(|| Failure::refusal(Status::PARAM_INVALID, argument, expected, number))
    }
}

fn set(
    executor: Opaque,
    side: Side,
    index: Index,
    tensor: Option<&mut Tensor>,
    address: *mut c_void,
) -> Result<(), Failure> {
    let executor = executor::find(executor, Status::INNER_NULLPTR)?;
    let descriptor = &mut Failure::unless_null(Status::INNER_NULLPTR, "tensor", tensor)?.descriptor;
    lock(&executor.bindings).rebind(side, index, descriptor, address)?;
    descriptor.data = address;
    Ok(())
}

macro_rules! setters {
    ($($side:ident: $($flat:ident, $listed:ident),+;)+) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $flat(
            executor: Opaque,
            index: usize,
            tensor: Option<&mut Tensor>,
            address: *mut c_void,
        ) -> Status {
            status(stringify!($flat), || set(executor, Side::$side, Index::Flat(index), tensor, address))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $listed(
            executor: Opaque,
            parameter: usize,
            member: usize,
            list: Option<&Vec<Opaque>>,
            address: *mut c_void,
        ) -> Status {
            status(stringify!($listed), || {
                let list = Failure::unless_null(Status::INNER_NULLPTR, "tensors", list)?;
                let expected = format_args!("one below {}", list.len());
                let outside = || Failure::refusal(Status::PARAM_INVALID, "relativeIndex", expected, member);
                // SAFETY: a list's members are null or live handles.
                let tensor = unsafe { list.get(member).ok_or_else(outside)?.cast::<Tensor>().cast_mut().as_mut() };
                set(executor, Side::$side, Index::Listed(parameter, member), tensor, address)
            })
        }
    )+)+};
}
setters! {
    Inputs: aclSetInputTensorAddr, aclSetDynamicInputTensorAddr,
        AclSetInputTensorAddr, AclSetDynamicInputTensorAddr;
    Outputs: aclSetOutputTensorAddr, aclSetDynamicOutputTensorAddr,
        AclSetOutputTensorAddr, AclSetDynamicOutputTensorAddr;
    Both: aclSetTensorAddr, aclSetDynamicTensorAddr,
        AclSetTensorAddr, AclSetDynamicTensorAddr;
}
