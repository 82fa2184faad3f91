//! The tensors of attention for inference, as the native operators take them.

use opwright_core::{Error, ErrorKind, Result, ensure};

use super::{NsaLayout, tensor_of};
use crate::host::unsupported;
use crate::lowering::{Operand, Steps};

impl NsaLayout {
    /// The query or the result, with one token for each sequence, as `[B, heads, features]`.
    pub(super) fn by_sequence<'a>(
        self,
        name: &str,
        tensor: Operand<'a>,
        heads: usize,
    ) -> Result<Operand<'a>> {
        ensure!(heads > 0, Value, "heads", "1 or more", heads);
        match (self, tensor.shape()) {
            (Self::Tnd, &[batch, own, size]) | (Self::Bsnd, &[batch, 1, own, size]) if own == heads => {
                tensor.reshape(&[batch, heads, size])
            }
            (Self::Bsh, &[batch, 1, width]) if width.is_multiple_of(heads) => {
                tensor.reshape(&[batch, heads, width / heads])
            }
            (Self::Bsnd, &[_, (2..), _, _]) | (Self::Bsh, &[_, (2..), _]) => {
                Err(unsupported(name, "one query for each sequence", tensor))
            }
            _ => {
                let expected =
                    format!("the layout {} with {heads} heads, and one query for each sequence", self.name());
                Err(Error::new(ErrorKind::Shape, name, expected, tensor))
            }
        }
    }
}

/// A pool of pages as `[pages, P, Nkv, features]`.
pub(super) fn pool<'a>(
    name: &str,
    tensor: Operand<'a>,
    page_size: usize,
    kv_heads: usize,
) -> Result<Operand<'a>> {
    ensure!(kv_heads > 0, Value, "kv_heads", "1 or more", kv_heads);
    match *tensor.shape() {
        [_, page, heads, _] if [page, heads] == [page_size, kv_heads] => Ok(tensor),
        [pages, page, width] if page == page_size && width.is_multiple_of(kv_heads) => {
            tensor.reshape(&[pages, page, kv_heads, width / kv_heads])
        }
        _ => {
            let expected = format!(
                "the shape [pages, {page_size}, {kv_heads} * D] or [pages, {page_size}, {kv_heads}, D]"
            );
            Err(Error::new(ErrorKind::Shape, name, expected, tensor))
        }
    }
}

/// The block table and the lengths of the first `batch` sequences. Callers keep both at their largest batch.
pub(super) fn sequences<'a>(
    block_table: Operand<'a>,
    lengths: &[i64],
    batch: usize,
    steps: &mut Steps<'a>,
) -> Result<[Operand<'a>; 2]> {
    let has_rows = block_table.rank() == 2 && block_table.rows() >= batch;
    ensure!(has_rows, Shape, "block_table", format!("two axes, and {batch} rows or more"), block_table);
    ensure!(lengths.len() >= batch, Shape, "lengths", format!("{batch} lengths or more"), lengths.len());
    Ok([block_table.slice(0, 0..batch)?, tensor_of(&lengths[..batch], steps)?])
}

/// The lists of blocks as `[B, Nkv, n]`, which is `shape`.
pub(super) fn lists(tensor: Operand, shape @ [batch, kv_heads, count]: [usize; 3]) -> Result<Operand> {
    let fits = tensor.shape() == shape || tensor.shape() == [batch, 1, kv_heads, count];
    ensure!(
        fits,
        Shape,
        "blocks",
        format!("the shape {shape:?} or [{batch}, 1, {kv_heads}, {count}]"),
        tensor
    );
    tensor.reshape(&shape)
}
