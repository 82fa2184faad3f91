//! A tensor's values while a case is being changed, and then its place in memory.

use opwright::{DType, Draw, Layout, Result, Tensor, View, ViewMut};
use opwright_core::reference::Array;

use super::{Dice, MOST_ELEMENTS};
use crate::guarded::{Flush, Guarded};

/// A tensor of any size, of which only a small part need be stored.
#[derive(Clone, Debug)]
pub struct Operand {
    /// What the operator is told.
    pub shape: Vec<usize>,
    /// Along an axis of one, it is broadcast to `shape`.
    pub stored: Array,
}

impl Operand {
    /// A copy of `tensor`.
    pub fn new(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), stored: Array::new(&tensor.view()) }
    }

    /// An output that has not been written.
    pub fn blank(layout: &Layout) -> Self {
        let poison = if layout.dtype().is_float() { f64::NAN } else { -1.0 };
        let scalar = Tensor::from_fn(layout.dtype(), &[], |_| poison).unwrap();
        Self::new(&scalar).resized(layout.shape().to_vec())
    }

    /// Values wrap around along an axis that grows, and floats vary a little, as the bounds assume
    /// roundings that do not conspire. A list of integers repeats its last, so that ends stay in order.
    #[must_use]
    pub fn resized(&self, shape: Vec<usize>) -> Self {
        let is_small = shape.iter().fold(1usize, |len, &n| len.saturating_mul(n.max(1))) <= MOST_ELEMENTS;
        self.stored_as(
            shape.iter().map(|&extent| if is_small { extent } else { extent.min(1) }).collect(),
            shape,
        )
    }

    /// The same shape, with a stride of zero along `axis`.
    #[must_use]
    pub fn broadcast_along(&self, axis: usize) -> Self {
        let mut kept = self.stored.shape.clone();
        kept.iter_mut().skip(axis).take(1).for_each(|extent| *extent = (*extent).min(1));
        self.stored_as(kept, self.shape.clone())
    }

    fn stored_as(&self, kept: Vec<usize>, shape: Vec<usize>) -> Self {
        let (old, mut draw) = (&self.stored, Draw::new(DType::F32, 5));
        let is_list = !old.dtype.is_float() && old.shape.len() == 1;
        let element = |mut flat: usize| {
            let (mut at, mut stride, mut is_new) = (0, 1, false);
            for (&new, &extent) in kept.iter().rev().zip(old.shape.iter().rev()) {
                let i = flat % new;
                at += stride * if is_list { i.min(extent - 1) } else { i % extent };
                (flat, stride, is_new) = (flat / new, stride * extent, is_new || i >= extent);
            }
            old.data[at] * if is_new && old.dtype.is_float() { 0.75 + draw.number() / 4.0 } else { 1.0 }
        };
        let len = kept.iter().product();
        let data = if old.data.is_empty() { vec![1.0; len] } else { (0..len).map(element).collect() };
        Self { shape, stored: Array { dtype: old.dtype, shape: kept, data, quantised: None } }
    }

    /// The stored values.
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_fn(self.stored.dtype, &self.stored.shape, |i| self.stored.data[i])
    }
}

/// How freely the strides of a tensor are drawn.
#[derive(Clone, Copy, PartialEq)]
pub enum Strides {
    /// Row-major, with no gaps.
    Dense,
    /// Axes in any order and with gaps, as C can describe them.
    Forward,
    /// Backwards too.
    Any,
    /// With dense rows, and the ends of one other axis over 2^32 elements apart.
    Far,
}

impl Strides {
    /// Strides for `shape` that keep its elements apart.
    pub fn draw(self, shape: &[usize], dice: &mut Dice) -> Vec<isize> {
        let mut fastest_first: Vec<usize> = (0..shape.len()).rev().collect();
        let is_awkward = matches!(self, Self::Forward | Self::Any) && dice.one_in(2);
        if is_awkward && shape.len() > 1 && dice.one_in(2) {
            fastest_first.swap(dice.below(shape.len()), dice.below(shape.len()));
        }
        let (mut strides, mut stride) = (vec![0; shape.len()], 1);
        for axis in fastest_first {
            stride += if is_awkward && dice.one_in(3) { dice.pick(&[1, 3, 16]) } else { 0 };
            strides[axis] = if is_awkward && self == Self::Any && dice.one_in(6) { -stride } else { stride };
            stride *= shape[axis].max(1) as isize;
        }
        let long: Vec<_> = (0..shape.len().saturating_sub(1)).filter(|&axis| shape[axis] > 1).collect();
        if self == Self::Far && !long.is_empty() {
            let axis = dice.pick(&long);
            strides[axis] = (1 << 32) / (shape[axis] as isize - 1) + 1;
        }
        strides
    }
}

/// A tensor against a guard page, with poison in its gaps.
pub struct Placed {
    memory: Guarded,
    /// Of the elements that are stored.
    stored: Layout,
    /// With the broadcast axes.
    layout: Layout,
}

impl Placed {
    /// Fails only for a shape that no tensor can have.
    pub fn new(values: &Tensor, shape: &[usize], strides: Strides, dice: &mut Dice) -> Result<Self> {
        let stored = Layout::strided(values.dtype(), values.shape(), &strides.draw(values.shape(), dice))?;
        let flush = dice.pick(&[Flush::End, Flush::End, Flush::Start, Flush::Odd]);
        let mut memory = Guarded::new(stored.reach().len(), flush);
        ViewMut::from_bytes(memory.as_bytes_mut(), stored)?.copy_from(values.view())?;
        Ok(Self { memory, stored, layout: stored.broadcast_to(shape)? })
    }

    /// The start of the memory, which is the lowest element.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_> {
        View::from_bytes(self.memory.as_bytes(), self.layout).unwrap()
    }

    /// Borrows it for writing, which fails if it is broadcast.
    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        ViewMut::from_bytes(self.memory.as_bytes_mut(), self.layout)
    }

    /// A copy of the memory, gaps and all, unless it is too large to have been poisoned.
    pub fn snapshot(&self) -> Option<Vec<u8>> {
        self.memory.is_poisoned().then(|| self.memory.as_bytes().to_vec())
    }

    /// Whether nothing but its own elements differs from a snapshot.
    pub fn has_gaps_of(&self, snapshot: Option<Vec<u8>>) -> bool {
        let Some(mut snapshot) = snapshot else { return true };
        let elements = View::from_bytes(self.memory.as_bytes(), self.stored).unwrap();
        ViewMut::from_bytes(&mut snapshot, self.stored).unwrap().copy_from(elements).unwrap();
        snapshot == self.memory.as_bytes()
    }
}
