//! Both phases of every C entry point, on a changed sample whose descriptors are then falsified.
//!
//! Memory is mapped for whatever a descriptor ends up saying, so the caller keeps its side of the
//! contract. One that says too much for that is only planned.

use std::any::Any;
use std::ffi::{CStr, CString};

use opwright::{DType, Definition, Kind, Layout, Param, Value, ViewMut};
use opwright_abi::Status;
use opwright_tests::cases::{Case, Dice, EXTENTS, INTEGERS, MOST_ELEMENTS, Operand, Strides};
use opwright_tests::guarded::{Flush, Guarded};

use crate::acl::*;

const MOST_BYTES: usize = 4 << 20;
const INT4: i32 = 29;
const DOUBLE: i32 = 11;
const ND: i32 = 2;
const FRACTAL_NZ: i32 = 29;

pub fn run(input: &[u8]) -> bool {
    let mut dice = Dice::new(input);
    let definition = dice.pick(&opwright::definitions().collect::<Vec<_>>());
    let entry = ENTRIES.iter().find(|entry| entry.name == definition.name).unwrap();
    let case = Case::draw(definition, 3000, &mut dice);
    let mut caller = Caller { dice, handles: Vec::new(), kept: Vec::new(), can_run: true };
    let (mut words, mut size, mut executor) = (caller.arguments(&case), u64::MAX, u64::MAX);
    words.extend([address(&raw mut size), address(&raw mut executor)]);

    // SAFETY: each word is null or of its parameter's type, and `caller` keeps what they point to.
    if !succeeded(unsafe { (entry.plan)(&words) }) {
        assert_eq!(executor, 0);
        return false;
    }
    if !caller.can_run || size > MOST_BYTES as u64 {
        return succeeded(aclDestroyAclOpExecutor(executor));
    }
    let workspace = Guarded::new(size as usize, Flush::End);
    // SAFETY: the workspace and every tensor are mapped until the stream has been waited for.
    succeeded(unsafe { (entry.run)(workspace.as_ptr(), size, executor, 0) })
        & succeeded(aclrtSynchronizeStream(0))
}

/// A failure must have a message, and must not be a panic that was caught.
fn succeeded(status: Status) -> bool {
    if status != Status::SUCCESS {
        assert_ne!(status, Status::INNER);
        let message = aclGetRecentErrMsg();
        // SAFETY: it is a C string unless it is null.
        assert!(!message.is_null() && !unsafe { CStr::from_ptr(message) }.is_empty());
    }
    status == Status::SUCCESS
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

type Destroy = unsafe extern "C" fn(u64) -> Status;

/// What a C program holds while it makes one call.
struct Caller<'a> {
    dice: Dice<'a>,
    handles: Vec<(u64, Destroy)>,
    kept: Vec<Box<dyn Any>>,
    /// Whether every tensor has its memory.
    can_run: bool,
}

impl Caller<'_> {
    /// The words before the two results.
    fn arguments(&mut self, Case { definition, args }: &Case) -> Vec<u64> {
        let layouts = args.iter().map(|value| value.try_map(|x| Layout::new(x.stored.dtype, &x.shape)));
        let inferred = layouts.collect::<Result<Vec<_>, _>>().and_then(|layouts| definition.infer(&layouts));
        let (mut inferred, scalar) =
            (inferred.unwrap_or_default().into_iter(), Layout::new(DType::F32, &[]).unwrap());
        let mut outputs = Vec::new();
        for output in definition.outputs_for(args) {
            let tensor = self.tensor(&Operand::blank(&inferred.next().unwrap_or(scalar)), false);
            outputs.push((output.when, self.own(tensor, aclDestroyTensor)));
        }
        let asked_by =
            |flag| outputs.iter().filter(move |(when, _)| *when == flag).map(|(_, tensor)| *tensor);

        let (mut words, mut options) = (Vec::new(), vec![0]);
        for (param, value) in definition.params.iter().zip(args) {
            let word = self.argument(definition, param, value);
            if definition.entry_point.is_some() || param.default.is_none() {
                words.push(word);
                continue;
            }
            options.push(word);
            if definition.outputs.iter().any(|output| output.when == Some(param.name)) {
                options.push(asked_by(Some(param.name)).next().unwrap_or(0));
            }
        }
        if definition.entry_point.is_none() {
            // A program with an older header has a shorter struct, and one with a newer header a longer one.
            let is_stale = self.dice.one_in(16);
            options.resize(if is_stale { 1 + self.dice.below(20) } else { options.len() }, 0);
            options[0] = size_of_val(&options[..]) as u64 - u64::from(is_stale && self.dice.one_in(4));
            words.push(self.keep(options));
        }
        words.into_iter().chain(asked_by(None)).collect()
    }

    fn argument(&mut self, definition: &Definition, param: &Param, value: &Value<Operand>) -> u64 {
        let (is_native, coded) =
            (definition.entry_point.is_none(), param.kind.accepts().is_some_and(|accepts| accepts.coded));
        let by_address = is_native && param.default_value::<Layout>() == Ok(Value::Absent);
        let mut number = |word: u64, data_type: i32| match param.kind {
            Kind::Scalar => {
                let data_type = if self.dice.one_in(4) { self.dice.below(40) as i32 } else { data_type };
                // SAFETY: no type has more than these 16 bytes.
                self.own(unsafe { aclCreateScalar([word; 2].as_ptr().cast(), data_type) }, aclDestroyScalar)
            }
            _ if by_address => self.keep(vec![word]),
            _ => word,
        };
        match value {
            Value::Int(int) => number(*int as u64, opwright_abi::data_type(DType::I64)),
            Value::Float(float) => number(float.to_bits(), DOUBLE),
            Value::Bool(flag) => number((*flag).into(), opwright_abi::data_type(DType::Bool)),
            Value::Tensor(operand) => {
                let tensor = self.tensor(operand, coded);
                self.own(tensor, aclDestroyTensor)
            }
            Value::Tensors(operands) => {
                let mut members: Vec<_> =
                    operands.iter().map(|operand| self.tensor(operand, coded)).collect();
                if self.dice.one_in(16) {
                    members.push(self.dice.pick(&[0, members.first().copied().unwrap_or(0)]));
                }
                // SAFETY: the members are live or null, and the list takes them over.
                self.own(
                    unsafe { aclCreateTensorList(members.as_ptr(), members.len() as u64) },
                    aclDestroyTensorList,
                )
            }
            Value::Ints(ints) => {
                // SAFETY: the pointer and the length are a slice's.
                self.own(unsafe { aclCreateIntArray(ints.as_ptr(), ints.len() as u64) }, aclDestroyIntArray)
            }
            Value::Choice(name) => {
                let mut text = CString::new(*name).unwrap().into_bytes_with_nul();
                if !name.is_empty() && self.dice.one_in(16) {
                    text[self.dice.below(name.len())] = self.dice.below(256) as u8;
                }
                self.keep(text)
            }
            Value::Handle(handle) if is_native => self.keep(vec![handle.clone()]),
            Value::Handle(_) => {
                let (mut comm, mut name) = (0, vec![0; 128]);
                // SAFETY: there is room for one rank and for its name.
                unsafe { (HcclCommInitAll(1, &0, &raw mut comm), HcclGetCommName(comm, name.as_mut_ptr())) };
                self.own(comm, HcclCommDestroy);
                self.keep(name)
            }
            _ => 0,
        }
    }

    /// An `aclTensor` for the caller to destroy, or null if the runtime refuses to make it.
    fn tensor(&mut self, operand: &Operand, coded: bool) -> u64 {
        let (values, dice) = (operand.tensor(), &mut self.dice);
        let Ok(values) = values else { return 0 };
        let kind = if values.dtype() == DType::U8 { Strides::Dense } else { Strides::Forward };
        let stored =
            Layout::strided(values.dtype(), values.shape(), &kind.draw(values.shape(), dice)).unwrap();
        let stride = |(&extent, &stride): (&usize, &isize)| if extent == 1 { 0 } else { stride as i64 };
        let mut told = Told {
            dims: operand.shape.iter().map(|&extent| extent as i64).collect(),
            strides: stored.shape().iter().zip(stored.strides()).map(stride).collect(),
            offset: 0,
            data_type: opwright_abi::data_type(values.dtype()),
            format: if coded && values.rank() > 3 { FRACTAL_NZ } else { ND },
        };
        if coded && values.dtype() == DType::U8 && values.rank() > 0 {
            let last = values.rank() - 1;
            told.strides.iter_mut().for_each(|stride| *stride *= 2);
            (told.data_type, told.dims[last], told.strides[last]) =
                (INT4, told.dims[last].saturating_mul(2), 1);
        }
        while dice.one_in(12) {
            told.falsify(dice);
        }

        self.can_run &= told.bytes().is_some();
        let mut memory = Guarded::new(told.bytes().unwrap_or(0), dice.pick(&[Flush::End, Flush::Start]));
        if ViewMut::from_bytes(memory.as_bytes_mut(), stored)
            .and_then(|mut to| to.copy_from(values.view()))
            .is_err()
        {
            memory.as_bytes_mut().iter_mut().zip(values.as_bytes()).for_each(|(to, from)| *to = *from);
        }
        let data = if dice.one_in(200) { std::ptr::null_mut() } else { memory.as_ptr() };
        self.kept.push(Box::new(memory));
        let Told { dims, strides, offset, data_type, format } = told;
        let (rank, dims) = (dims.len() as u64, dims.as_ptr());
        // SAFETY: each array has `rank` elements.
        unsafe { aclCreateTensor(dims, rank, data_type, strides.as_ptr(), offset, format, dims, rank, data) }
    }

    fn own(&mut self, handle: u64, destroy: Destroy) -> u64 {
        self.handles.push((handle, destroy));
        handle
    }

    fn keep<T: 'static>(&mut self, values: Vec<T>) -> u64 {
        let first = address(values.as_ptr());
        self.kept.push(Box::new(values));
        first
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        // SAFETY: each handle is null or live, and is listed once.
        self.handles.iter().for_each(|(handle, destroy)| _ = unsafe { destroy(*handle) });
        aclGetRecentErrMsg();
    }
}

/// What a descriptor says.
struct Told {
    dims: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
    data_type: i32,
    format: i32,
}

impl Told {
    fn falsify(&mut self, dice: &mut Dice) {
        let number = if dice.one_in(2) { dice.pick(&INTEGERS) } else { dice.pick(&EXTENTS) as i64 };
        let axis = dice.below(self.dims.len());
        match dice.below(7) {
            0 if axis < self.dims.len() => self.dims[axis] = number,
            1 if axis < self.dims.len() => self.strides[axis] = number,
            2 if axis < self.dims.len() => _ = (self.dims.remove(axis), self.strides.remove(axis)),
            3 => self.offset = number,
            4 => self.data_type = dice.below(42) as i32 - 1,
            5 => self.format = dice.pick(&[FRACTAL_NZ, 0, 3, 30, -1]),
            _ => {
                let added = dice.pick(&[1, 8]);
                self.dims.splice(axis..axis, vec![1; added]);
                self.strides.splice(axis..axis, vec![number; added]);
            }
        }
    }

    /// The memory that it needs, if it is small enough to be run.
    fn bytes(&self) -> Option<usize> {
        if self.dims.contains(&0) {
            return Some(0);
        }
        let (mut len, mut last) = (1usize, usize::try_from(self.offset).ok()?);
        for (&extent, &stride) in self.dims.iter().zip(&self.strides) {
            let (extent, stride) = (usize::try_from(extent).ok()?, usize::try_from(stride).ok()?);
            (len, last) = (len.checked_mul(extent)?, last.checked_add(stride.checked_mul(extent - 1)?)?);
        }
        let bits = if self.data_type == INT4 { 4 } else { 8 * aclDataTypeSize(self.data_type) };
        let bytes = last.checked_add(1)?.checked_mul(bits)?.div_ceil(8);
        (len <= MOST_ELEMENTS && bytes <= MOST_BYTES).then_some(bytes)
    }
}
