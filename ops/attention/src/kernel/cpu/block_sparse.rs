//! The forward pass of block-sparse attention. Each list becomes a sequence of one query and one KV head, whose keys are
//! exactly those that it sees. So the kernels need no mask, and read each block in place.

use std::ops::Range;

use bytemuck::Pod;
use opwright_core::{Arena, Context, Result, View, ViewMut, ensure};

use super::problem::{Problem, Sequence};
use crate::host::block_sparse::{Blocks, LowerSparse};
use crate::tiling::block_sparse::BlockSparseTiling;
use crate::tiling::geometry::Geometry;

/// What -1 becomes. It sorts last.
pub(super) const NO_BLOCK: usize = usize::MAX;

pub(crate) fn forward<'a>(
    args: &impl LowerSparse<View<'a>>,
    outputs: &mut [ViewMut],
    tiling: &BlockSparseTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let spec = args.spec();
    let blocks = args.blocks();
    let batch = Problem::new(&spec, &tiling.batch, context.token())?;
    blocks.check_contents(&batch)?;

    let width = blocks.lists.width();
    let sorted = workspace.take(tiling.sorted);
    let shared = share(sorted)?;
    context.for_each(tiling.sort, |lists| {
        for list in lists {
            // SAFETY: no other task has this list.
            let to = unsafe { claim(&shared, list * width..(list + 1) * width) };
            to.iter_mut().zip(blocks.list(list)).for_each(|(to, block)| *to = block);
            to.sort_unstable();
        }
    });

    let extents = &tiling.attention.extents;
    let selection = Selection {
        batch: &batch,
        tokens: batch.tokens(),
        sorted,
        width,
        block_size: blocks.size,
        model: extents.longest,
    };
    let workspace = Arena::new(workspace.take(tiling.attention_workspace));
    super::forward::run(
        &batch.of_selection(&selection, extents)?,
        outputs,
        &tiling.attention,
        context,
        workspace,
    )
}

impl Blocks<View<'_>> {
    /// Checks the list of every token that is in a sequence.
    pub(super) fn check_contents(&self, batch: &Problem) -> Result<()> {
        let kv_heads = batch.extents.kv_heads;
        for sequence in 0..batch.extents.sequences {
            let count = batch.geometry(sequence).keys.div_ceil(self.size) as i64;
            let tokens = batch.tokens_of(sequence);
            for list in tokens.start * kv_heads..tokens.end * kv_heads {
                for (place, block) in self.lists.indices(list).iter().enumerate() {
                    let expected = || format!("a block below its sequence's {count}, or -1");
                    let got = || format!("{block} at [{}, {}, {place}]", list / kv_heads, list % kv_heads);
                    ensure!((-1..count).contains(&block), Index, "blocks", expected(), got());
                }
            }
        }
        Ok(())
    }

    /// One list, counted over tokens and KV heads.
    pub(super) fn list(&self, list: usize) -> impl Iterator<Item = usize> {
        self.lists.indices(list).iter().map(|block| block.try_into().unwrap_or(NO_BLOCK))
    }
}

/// Lets tasks [`claim`] parts of a region of the workspace.
pub(super) fn share<T: Pod>(region: &mut [T]) -> Result<ViewMut<'_>> {
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(region);
    let len = bytes.len();
    ViewMut::new(bytes, &[len])
}

/// # Safety
/// The view must be from [`share`] with this type, and nothing else may touch `part` while the slice lives.
#[expect(clippy::mut_from_ref, reason = "threads share the view, and each claims its own part")]
pub(super) unsafe fn claim<'a, T: Pod>(shared: &'a ViewMut, part: Range<usize>) -> &'a mut [T] {
    // SAFETY: the elements were a slice of `T`, so they are aligned. The caller rules out other uses.
    unsafe {
        let span = shared.claim_row::<u8>(0).cast::<T>().slice(part);
        std::slice::from_raw_parts_mut(span.as_mut_ptr(), span.len())
    }
}

/// The sequences that the lists make of a batch. They go KV head by KV head, so that neighbours read the same blocks.
pub(super) struct Selection<'a> {
    batch: &'a Problem<'a>,
    tokens: usize,
    sorted: &'a [usize],
    /// The length of a list.
    width: usize,
    block_size: usize,
    /// Of a sequence whose query sees every key.
    model: Geometry,
}

/// Where one of those sequences is in the batch.
struct Source<'a> {
    sequence: usize,
    query: usize,
    kv_head: usize,
    keys: SelectedKeys<'a>,
}

impl<'a> Selection<'a> {
    pub(super) fn sequences(&self) -> Range<usize> {
        0..self.tokens * self.batch.extents.kv_heads
    }

    fn source(&self, index: usize) -> Source<'a> {
        let kv_head = index / self.tokens;
        let token = index % self.tokens;
        let sequence = self.batch.sequence_of(token);
        let query = token - self.batch.tokens_of(sequence).start;
        let list = &self.sorted[(token * self.batch.extents.kv_heads + kv_head) * self.width..][..self.width];
        let end = self.batch.geometry(sequence).visible_from(query).end;
        Source { sequence, query, kv_head, keys: SelectedKeys::new(list, self.block_size, end) }
    }

    pub(super) fn geometry(&self, index: usize) -> Geometry {
        self.model.with_lengths(1, self.source(index).keys.count)
    }

    pub(super) fn sequence(&self, index: usize) -> Sequence<'a> {
        let Source { sequence, query, kv_head, keys } = self.source(index);
        self.batch.sequence(sequence).select(query, kv_head, keys, self.model.with_lengths(1, keys.count))
    }
}

/// The keys of a list that lie before a position, end to end: its whole blocks, and then the block which that position
/// cuts short, as often as it is listed.
#[derive(Clone, Copy)]
pub(super) struct SelectedKeys<'a> {
    whole_blocks: &'a [usize],
    block_size: usize,
    end: usize,
    count: usize,
}

impl<'a> SelectedKeys<'a> {
    fn new(sorted: &'a [usize], block_size: usize, end: usize) -> Self {
        let cut = end / block_size;
        let (whole_blocks, rest) = sorted.split_at(sorted.partition_point(|&block| block < cut));
        let repeats = rest.partition_point(|&block| block == cut);
        let count = whole_blocks.len() * block_size + repeats * (end % block_size);
        Self { whole_blocks, block_size, end, count }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// All their positions are below this.
    pub(super) fn end(&self) -> usize {
        self.end
    }

    /// The positions of the first of some keys, and of those after it in its block.
    #[inline]
    pub(super) fn first_run(&self, keys: Range<usize>) -> Range<usize> {
        let Self { whole_blocks, block_size, end, .. } = *self;
        let (first, block_end) = match whole_blocks.get(keys.start / block_size) {
            Some(block) => (block * block_size + keys.start % block_size, (block + 1) * block_size),
            None => {
                let short = end % block_size;
                (end - short + (keys.start - whole_blocks.len() * block_size) % short, end)
            }
        };
        // The kernels read these positions through pointers.
        assert!(block_end <= end);
        first..block_end.min(first + keys.len())
    }
}
