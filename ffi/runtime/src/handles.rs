//! Handles that are numbers, never given out again, instead of addresses. Using one after it has been
//! destroyed is an easy mistake, and this way it is an error instead of a crash.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use opwright_abi::Opaque;

/// Not zero, and not that of any other object.
pub(crate) fn fresh_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Nothing here is left half-changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The live objects of one type. None is dropped while the table is locked.
pub(crate) struct Handles<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Handles<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(crate) fn add(&self, object: T) -> Opaque {
        let number = fresh_number();
        lock(&self.0).insert(number, object);
        std::ptr::without_provenance(number)
    }

    pub(crate) fn get(&self, handle: Opaque) -> Option<T> {
        lock(&self.0).get(&handle.addr()).cloned()
    }

    pub(crate) fn remove(&self, handle: Opaque) -> Option<T> {
        lock(&self.0).remove(&handle.addr())
    }

    pub(crate) fn all(&self) -> Vec<T> {
        lock(&self.0).values().cloned().collect()
    }
}
