use opwright_core::reference::{Array, Expected};

use crate::Permute;

pub(crate) fn permute(Permute { x, ids, experts }: &Permute<&Array>) -> [Vec<Expected>; 3] {
    let (mut rows, mut slots, mut ends) = (Vec::new(), vec![-1.0; ids.data.len()], Vec::new());
    let mut count = 0.0;
    for expert in 0..*experts {
        for slot in (0..slots.len()).filter(|&slot| ids.data[slot] == expert as f64) {
            rows.extend(x.row(slot / ids.width()));
            slots[slot] = count;
            count += 1.0;
        }
        ends.push(count);
    }
    rows.resize(slots.len() * x.width(), 0.0);
    [rows, slots, ends].map(|values| values.into_iter().map(Expected::exact).collect())
}
