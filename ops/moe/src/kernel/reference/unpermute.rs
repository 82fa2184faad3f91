use opwright_core::reference::{Array, Expected, indices};

use crate::Unpermute;

pub(crate) fn unpermute(Unpermute { rows, slots, weights }: &Unpermute<&Array>) -> [Vec<Expected>; 1] {
    let element = |token: usize, column: usize| {
        let filled = slots.row(token).iter().enumerate().filter(|(_, row)| **row >= 0.0);
        Expected::sum(filled.map(|(choice, &row)| {
            weights.map_or(1.0, |weights| weights.at(&[token, choice])) * rows.at(&[row as usize, column])
        }))
    };
    [indices(&[slots.shape[0], rows.width()]).map(|index| element(index[0], index[1])).collect()]
}
