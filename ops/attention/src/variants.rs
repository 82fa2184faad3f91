//! The CPU kernels, with the parameters that no native operator has. They are for the crate `cann`.
//!
//! Only the pages are checked: they panic on other faults, and on rows that are not dense.

use std::ops::Range;

use opwright_core::{Arena, Context, Hardware, Layout, Result, View, ViewMut};

use crate::host::spec::{Batch, Lower, LowerBackward, Options, Spec, Upstream};
pub use crate::sparse_variant::BlockSparseCall;
pub use crate::tiling::backward::BackwardTiling;
pub use crate::tiling::forward::ForwardTiling;
use crate::{kernel, tiling};

/// Attention over sequences that each have a part of the tensors.
#[derive(Clone, Copy)]
pub struct Call<T> {
    /// `q`, `k` and `v` as `[B, heads, S, D]`. If B is 1, the sequences share that entry, in their order.
    pub qkv: [T; 3],
    /// Where the sequences are, and what hides their keys.
    pub batch: Ragged<T>,
    /// The factor of the scores.
    pub scale: f64,
    /// Whether a query sees no key after the diagonal, and where that is.
    pub diagonal: Option<Corner>,
    /// Keeps only this many keys up to the diagonal.
    pub window: Option<usize>,
    /// As for `attention`.
    pub sinks: Option<T>,
}

/// Which query lines up with which key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Corner {
    /// The first with the first.
    TopLeft,
    /// The last with the last.
    BottomRight,
}

/// The sequences of a [`Call`].
#[derive(Clone, Copy)]
pub struct Ragged<T> {
    /// A row of `i64` for each, which holds its [`Place`].
    pub places: T,
    /// The most queries, and the most keys, in one.
    pub longest: [usize; 2],
    /// Those in all.
    pub total: [usize; 2],
    /// With it, `k` and `v` are pages, as for `paged_attention`. Pages of five axes have their features in
    /// strips: `[pages, page_size, kv_heads, strips, features of a strip]`.
    pub table: Option<T>,
    /// `[B, kv_heads, S, 1]` of `f32`, or in pages `[pages, page_size, kv_heads]`, for keys and values that are `i8`.
    pub scales: Option<[T; 2]>,
    /// More features of the keys, of q's dtype and stored as those are. The last of `q` multiply them, and a key's
    /// scale covers them too.
    pub rope: Option<T>,
    /// `[sequences, heads, rows or 1, columns]` of floats, which are added to the scores times this factor.
    pub added: Option<(T, f32)>,
    /// Likewise, of bytes that hide a key unless they are zero.
    pub hidden: Option<T>,
    /// Moves the diagonal towards later keys.
    pub shift: i64,
    /// A bit for each sequence, head, query and key, which is 1 to keep that probability; and their expected share.
    pub dropout: Option<(T, f32)>,
}

/// One sequence.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// The position of its first query.
    pub first_query: usize,
    /// How many it has.
    pub queries: usize,
    /// The position of its first key.
    pub first_key: usize,
    /// How many it has.
    pub keys: usize,
    /// How many keys every query sees, whatever the diagonal.
    pub prefix: usize,
    /// The row of the masks for its first query.
    pub mask_row: usize,
    /// Their column for its first key.
    pub mask_column: usize,
    /// Its first bit of dropout.
    pub first_bit: usize,
}

impl Place {
    /// The length of a row of [`Ragged::places`].
    pub const WORDS: usize = 8;

    /// That row.
    pub fn to_words(self) -> [i64; Self::WORDS] {
        let Self { first_query, queries, first_key, keys, prefix, mask_row, mask_column, first_bit } = self;
        [first_query, queries, first_key, keys, prefix, mask_row, mask_column, first_bit]
            .map(|word| word as i64)
    }

    /// Reads one of the rows.
    pub fn read(places: &View, index: usize) -> Self {
        let [first_query, queries, first_key, keys, prefix, mask_row, mask_column, first_bit] =
            places.row::<i64>(index).cast::<[i64; Self::WORDS]>().get(0).map(|word| word as usize);
        Self { first_query, queries, first_key, keys, prefix, mask_row, mask_column, first_bit }
    }

    /// The positions of its queries, and of its keys.
    pub fn tokens(self) -> [Range<usize>; 2] {
        [self.first_query..self.first_query + self.queries, self.first_key..self.first_key + self.keys]
    }
}

impl Ragged<View<'_>> {
    pub(crate) fn place(&self, index: usize) -> Place {
        Place::read(&self.places, index)
    }
}

impl<T: Copy> Call<T> {
    /// Replaces each tensor.
    pub fn map<U>(&self, convert: impl Fn(T) -> U + Copy) -> Call<U> {
        let Self { qkv, batch, scale, diagonal, window, sinks } = *self;
        let Ragged { places, longest, total, table, scales, rope, added, hidden, shift, dropout } = batch;
        let [added, dropout] =
            [added, dropout].map(|pair| pair.map(|(tensor, number)| (convert(tensor), number)));
        let [table, rope, hidden, sinks] = [table, rope, hidden, sinks].map(|tensor| tensor.map(convert));
        let (places, scales) = (convert(places), scales.map(|scales| scales.map(convert)));
        let batch = Ragged { places, longest, total, table, scales, rope, added, hidden, shift, dropout };
        Call { qkv: qkv.map(convert), batch, scale, diagonal, window, sinks }
    }
}

impl Call<Layout> {
    /// Tiles the forward pass.
    pub fn tile(&self, hardware: &Hardware) -> Result<ForwardTiling> {
        tiling::forward(self, &[], hardware)
    }

    /// Tiles the backward pass. See [`Call::differentiate`] for `upstream`.
    pub fn tile_backward(&self, upstream: [Layout; 3], hardware: &Hardware) -> Result<BackwardTiling> {
        tiling::backward(&Backward(*self, upstream), &[], hardware)
    }
}

impl<'a> Call<View<'a>> {
    /// Writes the rows of the sequences' queries in the first output. A second one, with rows of two `f32`,
    /// gets each query's greatest score and the sum of its weights relative to that.
    pub fn attend(
        &self,
        outputs: &mut [ViewMut],
        tiling: &ForwardTiling,
        context: &Context,
        workspace: Arena,
    ) -> Result<()> {
        kernel::cpu::forward(self, outputs, tiling, context, workspace)
    }

    /// Writes the sequences' rows in the gradients of `q`, `k` and `v`. `upstream` is the gradient of the
    /// result, the result and its log-sum-exp. A fourth output that is not empty, `[sequences, heads, queries or 1,
    /// keys]` of `f32`, has the gradients of the scores added to it.
    pub fn differentiate(
        &self,
        upstream: [View<'a>; 3],
        [outputs @ .., grad_scores]: &mut [ViewMut; 4],
        tiling: &BackwardTiling,
        context: &Context,
        workspace: Arena,
    ) -> Result<()> {
        let grad_scores = Some(&*grad_scores).filter(|grad| !grad.is_empty());
        kernel::cpu::backward_with_scores(
            &Backward(*self, upstream),
            outputs,
            grad_scores,
            tiling,
            context,
            workspace,
        )
    }
}

impl<T: Copy> Lower<T> for Call<T> {
    fn spec(&self) -> Spec<T> {
        let Self { qkv: [q, k, v], batch, scale, diagonal, window, sinks } = *self;
        let (causal, causal_offset) = (diagonal.is_some(), (diagonal == Some(Corner::TopLeft)).then_some(0));
        let options = Options { causal_offset, window, sinks, ..Options::plain(causal, Some(scale)) };
        Spec { q, k, v, batch: Batch::Ragged(batch), options, gate: None }
    }

    fn returns_all(&self) -> bool {
        false
    }
}

struct Backward<T>(Call<T>, [T; 3]);

impl<T: Copy> Lower<T> for Backward<T> {
    fn spec(&self) -> Spec<T> {
        self.0.spec()
    }

    fn returns_all(&self) -> bool {
        false
    }
}

impl<T: Copy> LowerBackward<T> for Backward<T> {
    fn upstream(&self) -> Upstream<T> {
        let [grad, out, lse] = self.1;
        Upstream { grad, out, lse, grad_lse: None }
    }
}

/// The kernel of `mla_prologue`, with CANN's weights, its scales and its two caches.
pub mod prologue {
    pub use crate::kernel::cpu::prologue::{
        CachePart, Compression, Norm, Projection, Prologue, Queries, Results,
    };
    pub use crate::kernel::reference::prologue::{normalise, rotate};
    pub use crate::tiling::prologue::{PrologueShape, PrologueTiling};
}
