use opwright_core::reference::{Array, Expected};

use crate::Permute;

pub(crate) fn permute(args: &Permute<&Array>) -> [Vec<Expected>; 3] {
    let Permute { x, ids, experts, capacity, pad, first_expert, local_experts } = *args;
    let (mut rows, mut slots, mut ends) = (Vec::new(), vec![-1.0; ids.data.len()], Vec::new());
    let (mut count, capacity) = (0, capacity.unwrap_or(usize::MAX));
    for expert in (first_expert..experts).take(local_experts.unwrap_or(experts)) {
        for slot in (0..slots.len()).filter(|&slot| ids.data[slot] == expert as f64).take(capacity) {
            rows.extend(x.row(slot / ids.width()));
            slots[slot] = count as f64;
            count += 1;
        }
        if pad {
            count = (ends.len() + 1) * capacity;
            rows.resize(count * x.width(), 0.0);
        }
        ends.push(count as f64);
    }
    if !pad {
        rows.resize(slots.len() * x.width(), 0.0);
    }
    [rows, slots, ends].map(|values| values.into_iter().map(Expected::exact).collect())
}
