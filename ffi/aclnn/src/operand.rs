//! From an `aclTensor` to a view.

use opwright::{DType, Error, ErrorKind, Layout, MAX_RANK, Param, Result, View, ViewMut};
use opwright_abi::{Descriptor, Opaque, Services};

/// The `aclFormat`s that only label the axes of a strided tensor.
const PLAIN_FORMATS: [i32; 8] = [0, 1, 2, 16, 27, 30, 35, 47];
const FRACTAL_NZ: i32 = 29;
const UINT64: i32 = 10;
const INT4: i32 = 29;

/// A copy of a tensor's descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub(crate) descriptor: Descriptor,
    /// The bytes before the first element.
    skip: usize,
    pub(crate) layout: Layout,
    is_placeholder: bool,
}

impl Operand {
    /// See [`Accepts::coded`](opwright::Accepts#structfield.coded).
    ///
    /// # Safety
    /// `handle` must be null or an `aclTensor`.
    pub(crate) unsafe fn read(name: &str, handle: Opaque, coded: bool, services: &Services) -> Result<Self> {
        if handle.is_null() {
            return Err(Error::new(ErrorKind::Missing, name, "a tensor", "null"));
        }
        // SAFETY: the caller promises it.
        let descriptor = unsafe { (services.tensor)(handle) };
        Self::new(descriptor, coded).map_err(|error| error.of_argument(name))
    }

    /// One that stands for null. Its dtype, format and address may be anything.
    pub(crate) fn placeholder(descriptor: Descriptor, param: &Param) -> Result<Self> {
        let shape: &[usize] = if param.is_placeholder([&[0][..]]) { &[0] } else { &[] };
        Ok(Self { descriptor, skip: 0, layout: Layout::new(DType::U8, shape)?, is_placeholder: true })
    }

    fn new(descriptor: Descriptor, coded: bool) -> Result<Self> {
        let mut tensor = descriptor;
        let dtype = match (tensor.data_type, opwright_abi::dtype(tensor.data_type)) {
            (UINT64, _) if coded => DType::I64,
            (INT4, _) if coded => pair_nibbles(&mut tensor).map(|()| DType::U8)?,
            (_, Some(DType::U8)) if coded => {
                return Err(unsupported(ErrorKind::Type, "a signed type", "u8".into()));
            }
            (_, Some(dtype)) => dtype,
            (other, None) => {
                let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
                let expected = format!("one of {}", names.join(", "));
                return Err(unsupported(ErrorKind::Type, &expected, format!("aclDataType {other}")));
            }
        };
        let shape: [usize; MAX_RANK] = tensor.dims.map(|extent| extent as usize);
        let strides = tensor.strides.map(|stride| stride as isize);
        let mut layout = Layout::strided(dtype, &shape[..tensor.rank], &strides[..tensor.rank])?;
        if coded
            && (dtype == DType::I8 || dtype.is_float() && dtype.size() == 2)
            && tensor.format == FRACTAL_NZ
        {
            layout = tiles(layout)?;
        } else if !PLAIN_FORMATS.contains(&tensor.format) {
            return Err(unsupported(
                ErrorKind::Unsupported,
                "ACL_FORMAT_ND",
                format!("aclFormat {}", tensor.format),
            ));
        }
        let skip = (tensor.offset as usize).saturating_mul(dtype.size());
        if tensor.data.addr().saturating_add(skip).saturating_add(layout.reach().len()) == usize::MAX {
            return Err(Error::new(ErrorKind::Shape, "", "an offset that fits in memory", descriptor.offset));
        }
        Ok(Self { descriptor, skip, layout, is_placeholder: false })
    }

    /// The first element.
    fn first(&self, name: &str) -> Result<*mut u8> {
        // Only a mask's placeholder has an element, which is never written.
        static UNUSED: u8 = 0;
        if self.is_placeholder {
            return Ok((&raw const UNUSED).cast_mut());
        }
        if self.descriptor.data.is_null() && !self.layout.is_empty() {
            return Err(Error::new(ErrorKind::Missing, name, format!("the data of {}", self.layout), "null"));
        }
        Ok(self.descriptor.data.cast::<u8>().wrapping_add(self.skip))
    }

    /// # Safety
    /// Whenever the view is used, the elements must be readable, and writable if `updated`.
    pub(crate) unsafe fn view(&self, name: &str, updated: bool) -> Result<View<'static>> {
        // SAFETY: the caller promises it, and the view goes to one parameter of one plan.
        unsafe {
            Ok(if updated {
                self.view_mut(name)?.into_updated()
            } else {
                View::from_raw(self.first(name)?, self.layout)
            })
        }
    }

    /// # Safety
    /// Whenever the view is used, the elements must be writable.
    pub(crate) unsafe fn view_mut(&self, name: &str) -> Result<ViewMut<'static>> {
        // SAFETY: the caller promises it, and a plan checks for overlap before it runs.
        unsafe { ViewMut::from_raw(self.first(name)?, self.layout) }.map_err(|error| error.of_argument(name))
    }
}

fn unsupported(kind: ErrorKind, expected: &str, got: String) -> Error {
    Error::new(kind, "", expected, got + ", which is not supported")
}

/// Recounts a tensor of 4-bit codes in bytes. Its consecutive axis, one of the last two, is halved.
fn pair_nibbles(tensor: &mut Descriptor) -> Result<()> {
    let (rank, Descriptor { dims, strides, offset, .. }) = (tensor.rank, *tensor);
    let paired = (0..rank).rev().take(2).find(|&axis| strides[axis] == 1 && dims[axis] % 2 == 0);
    let is_whole = |axis: usize| Some(axis) == paired || dims[axis] < 2 || strides[axis] % 2 == 0;
    let Some(paired) = paired.filter(|_| offset % 2 == 0 && (0..rank).all(is_whole)) else {
        let got = format!("{:?} with strides {:?} and offset {offset}", &dims[..rank], &strides[..rank]);
        return Err(Error::new(
            ErrorKind::Shape,
            "",
            "i4 in runs of whole bytes along one of the last two axes",
            got,
        ));
    };
    (tensor.strides, tensor.offset) = (strides.map(|stride| stride / 2), offset / 2);
    (tensor.dims[paired], tensor.strides[paired]) = (dims[paired] / 2, 1);
    Ok(())
}

/// `[..., K, N]` as it is stored: `[..., N / C, K / 16, 16, C]`, where C elements are 32 bytes. A view may have those
/// axes already.
fn tiles(layout: Layout) -> Result<Layout> {
    let width = 32 / layout.dtype().size();
    match *layout.shape() {
        [.., _, _, 16, last] if last == width => Ok(layout),
        [ref groups @ .., inner, columns] if layout.is_dense() && inner % 16 == 0 && columns % width == 0 => {
            Layout::new(layout.dtype(), &[groups, &[columns / width, inner / 16, 16, width]].concat())
        }
        _ => Err(unsupported(
            ErrorKind::Unsupported,
            &format!("whole FRACTAL_NZ tiles of 16 by {width}"),
            format!("{layout:?}"),
        )),
    }
}
