//! The order that brings together the codes of each group, where groups are scattered along K.

use opwright_core::{Result, View, ViewMut, ensure};
use opwright_simd::Span;

use crate::quantisation::Quantisation;
use crate::shape::WeightShape;

/// For each stored code, the k that it belongs to.
#[derive(Clone, Copy)]
pub struct Permutation<'a> {
    /// K for each matrix, or K that all of them share.
    order: &'a [u32],
    inner: usize,
}

impl<'a> Permutation<'a> {
    /// Sorts the values of k by `group_indices`, `[K]` or `[E, K]` with dense rows. It fails unless every group
    /// has as many members as a consecutive one would. `order` has room for the indices, and `cursors` for the groups.
    pub fn new(
        group_indices: &View,
        quantisation: Quantisation,
        order: &'a mut [u32],
        cursors: &mut [usize],
    ) -> Result<Self> {
        let inner = group_indices.width();
        let size = quantisation.group.unwrap_or(inner);
        let groups = cursors.len();
        assert!(order.len() == group_indices.len() && groups == quantisation.groups(inner));
        for (row, order) in order.chunks_mut(inner.max(1)).enumerate() {
            let indices = group_indices.indices(row);
            let place = || if group_indices.rank() > 1 { format!(" in row {row}") } else { String::new() };
            cursors.fill(0);
            for (k, group) in indices.iter().enumerate() {
                let expected = || format!("groups from 0 and below {groups}");
                let got = || format!("{group} at {k}{}", place());
                ensure!((0..groups as i64).contains(&group), Index, "group_indices", expected(), got());
                cursors[group as usize] += 1;
            }
            for (group, cursor) in cursors.iter_mut().enumerate() {
                let members = size.min(inner - group * size);
                let expected = || format!("{members} values of k in group {group}");
                ensure!(
                    *cursor == members,
                    Value,
                    "group_indices",
                    expected(),
                    format!("{cursor}{}", place())
                );
                *cursor = group * size;
            }
            for (k, group) in indices.iter().enumerate() {
                let cursor = &mut cursors[group as usize];
                order[*cursor] = k as u32;
                *cursor += 1;
            }
        }
        Ok(Self { order, inner })
    }

    pub(super) fn of(self, matrix: usize) -> &'a [u32] {
        if self.order.len() == self.inner {
            self.order
        } else {
            &self.order[matrix * self.inner..][..self.inner]
        }
    }

    /// Writes it after the panels of `out`.
    pub(super) fn write(self, shape: &WeightShape, out: &mut ViewMut) -> Result<()> {
        let len = out.len();
        let mut out = out.reborrow().reshape(&[len])?;
        let to = out.row::<u8>(0).slice(shape.permutation_offset()..len).cast::<u32>();
        for matrix in 0..shape.groups {
            to.slice(matrix * self.inner..(matrix + 1) * self.inner).copy_from(Span::from(self.of(matrix)));
        }
        Ok(())
    }
}
