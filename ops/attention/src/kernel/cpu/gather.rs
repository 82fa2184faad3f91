//! Dense copies of one block of keys or values, where the kernels cannot read them in place: their features are
//! strided or in strips, or the keys' two parts differ in type or meet within a line.

use std::ops::Range;

use opwright_core::{DType, Token, with_element, with_float};
use opwright_simd::{SpanMut, dispatch};

use super::cache::Cache;

/// A strip of CANN's NZ pages, which a copy of a fixed size moves without a call.
type Strip = [u8; 32];

/// Room for one head's rows of a block.
pub(super) struct Gather<'a> {
    pub(super) token: Token,
    pub(super) head: usize,
    pub(super) block: Range<usize>,
    /// The type of the copies. Codes become numbers if it is a floating one.
    pub(super) dtype: DType,
    pub(super) room: SpanMut<'a, u8>,
}

impl<'a> Gather<'a> {
    /// Copies the rows of `first`, each followed by that of `second`, into the room that is left.
    pub(super) fn join(&mut self, first: &Cache, second: Option<&Cache>) -> Cache<'a> {
        let width = first.width + second.map_or(0, |second| second.width);
        let bytes = self.block.len() * width * self.dtype.size();
        let rows = self.room.slice(0..bytes);
        self.room = self.room.slice(bytes..self.room.len());
        self.copy(first, rows, width, 0);
        if let Some(second) = second {
            self.copy(second, rows, width, first.width);
        }
        Cache::gathered(*rows, self.dtype, width, self.block.clone())
    }

    /// Copies into `rows` of `width` features, from the feature `first` on.
    fn copy(&self, from: &Cache, rows: SpanMut<u8>, width: usize, first: usize) {
        let size = self.dtype.size();
        let strip = from.strip();
        let block = self.block.clone();
        let to = |key: usize, feature: usize, bytes: usize| {
            let start = (key * width + first + feature) * size;
            rows.slice(start..start + bytes)
        };
        if from.dtype != self.dtype {
            assert!(from.dtype == DType::I8);
            with_float!(self.dtype, T => dispatch!(self.token, |simd| from.for_each_strip(
                self.head,
                block,
                #[inline(always)]
                |key, feature, codes| to(key, feature, strip * size).cast::<T>().convert_from(simd, codes.cast::<i8>()),
            )));
        } else if strip == 1 {
            with_element!(self.dtype, T => from.for_each_strip(self.head, block, |key, feature, bytes| {
                rows.cast::<T>().set(key * width + first + feature, bytes.cast().get(0));
            }));
        } else if strip * size == size_of::<Strip>() {
            from.for_each_strip(self.head, block, |key, feature, bytes| {
                to(key, feature, size_of::<Strip>()).cast::<Strip>().set(0, bytes.cast().get(0));
            });
        } else {
            from.for_each_strip(self.head, block, |key, feature, bytes| {
                to(key, feature, bytes.len()).copy_from(bytes)
            });
        }
    }
}
