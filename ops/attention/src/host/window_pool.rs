use opwright_core::{FLOAT, INDEX, Layout, Output, Result, ensure, expect, operator};

use super::samples::window_pool as samples;
use super::spec::Paged;
use crate::{kernel, tiling};

operator! {
    /// Compresses keys or values by a weighted sum over each sliding window of tokens, as Native Sparse Attention does.
    ///
    /// A sequence of L tokens has `(L - window) / stride + 1` windows, or none if it is shorter than one. The results of
    /// all sequences lie end to end.
    pub fn window_pool -> WindowPool, WINDOW_POOL;
    formula: "out[c, h] = sum(weight[i, h] * x[c * stride + i, h] for i < window), within each sequence",
    required {
        /// `[T, heads, D]`: sequences that lie end to end.
        x: tensor(FLOAT),
        /// `[window, heads]`, of x's dtype or f32.
        weight: tensor(FLOAT.any_strides()),
        /// `[B]`: the tokens of each sequence and all before it, with no leading zero.
        ends: tensor(INDEX),
        /// The tokens from one window to the next.
        stride: value(usize),
        /// The rows of the output: at least the windows of all sequences.
        rows: value(usize),
    }
    optional {}
    outputs {
        /// `[rows, heads, D]`. Rows past the last window are zero.
        out: Output::new("x", "[rows, *x.shape[1:]]"),
    }
    infer: infer,
    tiling: tiling::window_pool::forward,
    cpu: kernel::cpu::window_pool::forward,
    reference: kernel::reference::window_pool::forward,
    samples: samples::forward,
}

operator! {
    /// `window_pool` for decoding: pools the window that each sequence's last token has completed, if it has.
    ///
    /// A sequence that has completed none writes nothing, and its slot is not read. If two name one slot, the later wins.
    pub fn paged_window_pool -> PagedWindowPool, PAGED_WINDOW_POOL;
    formula: "x[j] = cache[block_table[b, j / page_size], j % page_size], and first = lengths[b] - window\n\
              pooled[slots[b], h] = sum(weight[i, h] * x[first + i, h] for i < window), if first >= 0 and first % stride == 0",
    needs: ["write_cache"],
    required {
        /// `[pages, page_size, heads, D]`: keys or values.
        cache: tensor(FLOAT.picked_by(&["block_table"])),
        /// `[window, heads]`, of the cache's dtype or f32.
        weight: tensor(FLOAT.any_strides()),
        /// `[B, most_pages]`: the pages of each sequence, in order.
        block_table: tensor(INDEX),
        /// `[B]`: the tokens of each sequence, its newest included.
        lengths: tensor(INDEX),
        /// `[slots, heads, D]`, or pages of slots as in `write_cache`, of the cache's dtype.
        pooled: updated(FLOAT.picked_by(&["slots"])),
        /// `[B]`: where each sequence's result goes, or -1 to skip it.
        slots: tensor(INDEX),
        /// The tokens from one window to the next.
        stride: value(usize),
    }
    optional {}
    outputs {}
    infer: infer_paged,
    tiling: tiling::window_pool::paged,
    cpu: kernel::cpu::window_pool::paged,
    reference: kernel::reference::window_pool::paged,
    samples: samples::paged,
}

operator! {
    /// The gradients of `window_pool`.
    ///
    /// Tokens that are in no window get zeros.
    pub fn window_pool_backward -> WindowPoolBackward, WINDOW_POOL_BACKWARD;
    formula: "grad_x[t, h] = sum(weight[i, h] * grad[c, h] for each c and i with c * stride + i = t)\n\
              grad_weight[i, h] = sum(grad[c, h] . x[c * stride + i, h] for each window c of each sequence)",
    required {
        /// `[rows, heads, D]`: the gradient of the forward pass's result.
        grad: tensor(FLOAT),
        /// As in the forward pass.
        x: tensor(FLOAT),
        /// As in the forward pass.
        weight: tensor(FLOAT.any_strides()),
        /// As in the forward pass.
        ends: tensor(INDEX),
        /// As in the forward pass.
        stride: value(usize),
    }
    optional {}
    outputs {
        /// The gradient of `x`.
        grad_x: Output::new("x", "x.shape"),
        /// The gradient of `weight`.
        grad_weight: Output::new("weight", "weight.shape"),
    }
    infer: infer_backward,
    tiling: tiling::window_pool::backward,
    cpu: kernel::cpu::window_pool::backward,
    reference: kernel::reference::window_pool::backward,
    samples: samples::backward,
}

/// For tokens whose last two axes are the heads and their features.
fn check_windows(tokens: &Layout, weight: &Layout, stride: usize) -> Result<()> {
    let [window, _] = expect::axes("weight", weight, ["window", "heads"])?;
    expect::parameter("weight", weight, tokens.dtype(), &[window, tokens.shape()[tokens.rank() - 2]])?;
    ensure!(window > 0, Shape, "weight", "a window of 1 or more", weight);
    ensure!(stride > 0, Value, "stride", "1 or more", stride);
    Ok(())
}

fn infer(args: &WindowPool<Layout>) -> Result<[Layout; 1]> {
    let [_, heads, size] = expect::axes("x", &args.x, ["T", "heads", "D"])?;
    check_windows(&args.x, &args.weight, args.stride)?;
    expect::axes("ends", &args.ends, ["B"])?;
    Ok([Layout::new(args.x.dtype(), &[args.rows, heads, size]).map_err(|error| error.of_argument("rows"))?])
}

fn infer_paged(args: &PagedWindowPool<Layout>) -> Result<[Layout; 0]> {
    let PagedWindowPool { cache, pooled, slots, .. } = args;
    let [_, page_size, heads, size] = expect::axes("cache", cache, ["pages", "page_size", "heads", "D"])?;
    check_windows(cache, &args.weight, args.stride)?;
    let [sequences, _] = expect::axes("block_table", &args.block_table, ["B", "most_pages"])?;
    expect::shape("slots", slots, &[sequences])?;
    let batch =
        Paged { table: args.block_table, lengths: args.lengths, q_ends: None, scales: None, indices: None };
    batch.check(slots, page_size)?;
    expect::dtype("pooled", pooled, cache.dtype())?;
    let fits = (3..=4).contains(&pooled.rank()) && pooled.shape().ends_with(&[heads, size]);
    ensure!(
        fits,
        Shape,
        "pooled",
        format!("the shape [slots, {heads}, {size}], or pages of such slots"),
        pooled
    );
    Ok([])
}

fn infer_backward(args: &WindowPoolBackward<Layout>) -> Result<[Layout; 2]> {
    let WindowPoolBackward { grad, x, weight, ends, stride } = *args;
    let [rows, ..] = expect::axes("grad", &grad, ["rows", "heads", "D"])?;
    expect::dtype("x", &x, grad.dtype())?;
    let [_, heads, size] = expect::axes("x", &x, ["T", "heads", "D"])?;
    expect::shape("grad", &grad, &[rows, heads, size])?;
    check_windows(&x, &weight, stride)?;
    expect::axes("ends", &ends, ["B"])?;
    Ok([x.dense(), weight.dense()])
}
