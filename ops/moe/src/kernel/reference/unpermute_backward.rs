use opwright_core::reference::{Array, Expected, indices};

use crate::UnpermuteBackward;

pub(crate) fn unpermute_backward(
    UnpermuteBackward { grad, rows, slots, weights }: &UnpermuteBackward<&Array>,
) -> [Vec<Expected>; 2] {
    let of_row = |index: Vec<usize>| {
        let own = slots.data.iter().enumerate().filter(|(_, row)| **row == index[0] as f64);
        Expected::sum(own.map(|(slot, _)| {
            weights.map_or(1.0, |weights| weights.data[slot]) * grad.row(slot / slots.width())[index[1]]
        }))
    };
    let of_weight = |slot: Vec<usize>| match slots.at(&slot) {
        -1.0 => Expected::exact(0.0),
        row => Expected::sum(grad.row(slot[0]).iter().zip(rows.row(row as usize)).map(|(a, b)| a * b)),
    };
    [indices(&rows.shape).map(of_row).collect(), indices(&slots.shape).map(of_weight).collect()]
}
