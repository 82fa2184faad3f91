//! Lists that cut rows into groups. They are tensors, so they are checked and read when the call runs.

use std::ops::Range;

use opwright_core::DType::I64;
use opwright_core::{Result, ensure};

use crate::host::moe::index_in;
use crate::lowering::{Operand, Steps};

/// What a list holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Ends,
    Sizes,
    /// Groups with their sizes, in the order of their rows.
    Pairs,
}

#[derive(Clone, Copy)]
pub(super) struct Groups<'a> {
    /// Where each group's rows start and end.
    bounds: Operand<'a>,
    /// The group of each row, or -1.
    of_row: Operand<'a>,
    /// Whether each group's rows follow those of the one before.
    pub(super) in_order: bool,
}

impl<'a> Groups<'a> {
    /// Reads the argument `name`, which has `count` groups of `rows` rows or, unless it must be `whole`,
    /// fewer.
    pub(super) fn read(
        (name, list): (&str, Operand),
        encoding: Encoding,
        [count, rows]: [usize; 2],
        whole: bool,
        steps: &mut Steps<'a>,
    ) -> Result<Self> {
        let pairs = encoding == Encoding::Pairs;
        opwright_core::expect::shape(name, &list, &[count, 2][..1 + usize::from(pairs)])?;
        // Each pair gets a tiling of its own, and a tensor that is empty or broadcast may claim any number.
        ensure!(!pairs || count <= 1 << 16, Shape, name, "at most 2^16 pairs", count);
        let (bounds, of_row) = (steps.scratch(I64, &[count, 2])?, steps.scratch(I64, &[rows])?);
        steps.serial("read the groups", [bounds, of_row], |[bounds, of_row]| {
            let (bounds, of_row) =
                (bounds.as_mut_slice::<i64>().as_chunks_mut().0, of_row.as_mut_slice::<i64>());
            let (mut start, rows) = (0, rows as i64);
            bounds.fill([0, 0]);
            for entry in 0..count {
                let size = |at| index_in(name, &list, at, 0..rows - start + 1);
                let (group, end) = match encoding {
                    Encoding::Ends => (entry, index_in(name, &list, entry, start..rows + 1)?),
                    Encoding::Sizes => (entry, start + size(entry)?),
                    Encoding::Pairs if size(2 * entry + 1)? == 0 => continue,
                    Encoding::Pairs => (
                        index_in(name, &list, 2 * entry, 0..count as i64)? as usize,
                        start + size(2 * entry + 1)?,
                    ),
                };
                ensure!(bounds[group] == [0, 0], Index, name, "each group once", format!("{group} twice"));
                of_row[start as usize..end as usize].fill(group as i64);
                (bounds[group], start) = ([start, end], end);
            }
            ensure!(!whole || start == rows, Index, name, format!("groups of {rows} rows in all"), start);
            of_row[start as usize..].fill(-1);
            Ok(())
        })?;
        Ok(Self { bounds, of_row, in_order: !pairs })
    }

    pub(super) fn count(&self) -> usize {
        self.bounds.rows()
    }

    pub(super) fn rows(&self, group: usize) -> Range<usize> {
        self.bounds.integer(2 * group) as usize..self.bounds.integer(2 * group + 1) as usize
    }

    /// The group of a row, if it has one. Without groups, every row is in the first.
    pub(super) fn of(groups: &Option<Self>, row: usize) -> Option<usize> {
        groups.as_ref().map_or(Some(0), |groups| groups.of_row.integer(row).try_into().ok())
    }
}
