//! The packed left operand of a matrix unit.
//!
//! A block of rows is a run of *micro-panels*, each of MR rows but for a shorter last one. A micro-panel is
//! `[chunk][row]`, where a *chunk* is the KR steps of one row that an instruction takes: 64 bytes for AMX,
//! and 8 for Arm. So the operand of each instruction is contiguous, and the kernel reads one stream.
//!
//! Rows are not padded. An instruction that takes more rows than there are reads on into the next chunk, and
//! its sums for those rows are dropped. One row of K elements thus takes no more cache than K elements.

use opwright_core::Token;
use opwright_simd::{Span, SpanMut, dispatch};

use super::Microkernel;

/// The bytes that a row has for each step of a matrix unit.
pub(crate) const STEP_BYTES: usize = 4;
/// No kernel has a greater MR.
const MAX_ROWS: usize = 32;

impl Microkernel {
    pub(super) fn chunk_bytes(&self) -> usize {
        self.kr * STEP_BYTES
    }

    /// The room that a packed row of `steps` takes. A last chunk that is not full keeps its size.
    pub(crate) fn packed_row_bytes(&self, steps: usize) -> usize {
        steps.div_ceil(self.kr).saturating_mul(self.chunk_bytes())
    }

    /// How far the kernel may read past the last micro-panel.
    pub(crate) fn packed_overrun(&self) -> usize {
        (self.row_multiple - 1) * self.chunk_bytes()
    }

    /// Writes one micro-panel. Panics unless the rows are equally long, at most MR, and fit `to`.
    pub(crate) fn pack_left<'a>(
        &self,
        token: Token,
        rows: impl Iterator<Item = Span<'a, u8>>,
        to: SpanMut<u8>,
    ) {
        let mut spans = [Span::from(&[][..]); MAX_ROWS];
        let height = rows.enumerate().map(|(index, row)| spans[index] = row).count();
        match self.chunk_bytes() {
            64 => dispatch!(token, |_simd| interleave::<[f32; 16]>(&spans[..height], to)),
            8 => interleave::<u64>(&spans[..height], to),
            bytes => unreachable!("no kernel takes chunks of {bytes} bytes"),
        }
    }
}

#[inline(always)]
fn interleave<Chunk: bytemuck::Pod>(rows: &[Span<u8>], to: SpanMut<u8>) {
    let bytes = rows.first().map_or(0, |row| row.len());
    let whole = bytes / size_of::<Chunk>();
    for chunk in 0..whole {
        for (index, row) in rows.iter().enumerate() {
            to.cast::<Chunk>().set(chunk * rows.len() + index, row.cast().get(chunk));
        }
    }
    if bytes > whole * size_of::<Chunk>() {
        for (index, row) in rows.iter().enumerate() {
            let rest = row.slice(whole * size_of::<Chunk>()..bytes);
            let at = (whole * rows.len() + index) * size_of::<Chunk>();
            to.slice(at..at + rest.len()).copy_from(rest);
        }
    }
}
