//! What stands for a tensor while calls are recorded.
//!
//! A slot is a view of addresses that no memory has, on [`Device::Program`]. So typed calls take it as they take any
//! view, slicing needs no rules of its own, and a plan's check for overlap holds for it too.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::dtype::Device;
use crate::error::Result;
use crate::layout::Layout;
use crate::view::{View, ViewMut};

/// The addresses of all slots. No processor maps them.
const ADDRESSES: Range<usize> = 1 << 62..1 << 63;
/// Each recorder has so many of them.
const SHARE: usize = 1 << 48;

/// A recorder's share. They are dealt in turn, so that another recorder's slot is told from one's own.
pub(super) fn next_addresses() -> Range<usize> {
    static DEALT: AtomicUsize = AtomicUsize::new(0);
    let start = ADDRESSES.start + DEALT.fetch_add(1, Relaxed) % (ADDRESSES.len() / SHARE) * SHARE;
    start..start + SHARE
}

/// A tensor of a program that is being recorded. It dereferences to its [`Layout`], and has no contents.
#[derive(Clone, Copy)]
pub struct Slot(View<'static>);

impl Slot {
    pub(super) fn new(address: usize, layout: Layout) -> Self {
        // SAFETY: nothing reads or writes a view on this device.
        Self(unsafe { View::from_raw(std::ptr::without_provenance(address), layout.on(Device::Program)) })
    }

    /// The slot that `view` describes, if its address is one's. C describes a slot as it does host memory.
    #[doc(hidden)]
    pub fn of(view: &View) -> Option<Self> {
        let address = view.as_ptr().addr();
        (view.device() == Device::Program || ADDRESSES.contains(&address))
            .then(|| Self::new(address, *view.layout()))
    }

    /// The view that a recorded call takes for it.
    pub fn view(self) -> View<'static> {
        self.0
    }

    /// See [`Layout::transpose`].
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        self.0.transpose(first, second).map(Self)
    }

    /// See [`Layout::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// Keeps `range` of one axis.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.slice(axis, range).map(Self)
    }

    pub(super) fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }
}

impl Deref for Slot {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        self.0.layout()
    }
}

impl From<Slot> for View<'_> {
    fn from(slot: Slot) -> Self {
        slot.0
    }
}

impl From<Slot> for ViewMut<'_> {
    fn from(slot: Slot) -> Self {
        // SAFETY: nothing reads or writes a view on this device.
        unsafe { ViewMut::unchecked(slot.0) }
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
