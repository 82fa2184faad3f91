use add::variants::reference::quantize_row;
use opwright_core::reference::{Array, Expected};

use crate::{Permute, PermuteByMap, QuantizedPermute};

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

pub(crate) fn quantized_permute(args: &QuantizedPermute<&Array>) -> [Vec<Expected>; 4] {
    let [rows, slots, ends] = permute(&args.permute());
    let count = if args.pad { ends.last().map_or(0, |end| end.value as usize) } else { slots.len() };
    let mut codes = vec![Expected::exact(0.0); rows.len()];
    let mut scales = vec![Expected::exact(0.0); count];
    for (slot, row) in slots.iter().enumerate().filter(|(_, row)| row.value >= 0.0) {
        let row = row.value as usize;
        let expert = args.ids.data[slot] as usize - args.first_expert;
        let [smooth, offset] =
            [args.smooth, args.offset].map(|table| table.map(|table| table.row(expert % table.shape[0])));
        let (rounded, scale) = quantize_row(args.x.row(slot / args.ids.width()), smooth, args.scale, offset);
        codes[row * rounded.len()..][..rounded.len()].copy_from_slice(&rounded);
        scales[row] = scale;
    }
    [codes, scales, slots, ends]
}

pub(crate) fn permute_by_map(args: &PermuteByMap<&Array>) -> [Vec<Expected>; 5] {
    let PermuteByMap { x, routing_map, row_count, weights, drop_and_pad } = *args;
    let experts = routing_map.width();
    let mut slots = vec![-1.0; routing_map.data.len()];
    let [mut rows, mut ends, mut tokens, mut row_weights] = [const { Vec::new() }; 4];
    for expert in 0..experts {
        let (mut own, unmarked): (Vec<_>, Vec<_>) =
            (0..x.shape[0]).partition(|&token| routing_map.at(&[token, expert]) != 0.0);
        if drop_and_pad {
            own.extend(unmarked);
            own.truncate(row_count / experts);
        }
        for token in own {
            slots[token * experts + expert] = tokens.len() as f64;
            rows.extend(x.row(token));
            tokens.push(token as f64);
            row_weights.push(weights.map_or(1.0, |weights| weights.at(&[token, expert])));
        }
        ends.push(tokens.len() as f64);
    }
    rows.resize(row_count * x.width(), 0.0);
    tokens.resize(row_count, -1.0);
    row_weights.resize(row_count, 0.0);
    [rows, slots, ends, tokens, row_weights].map(|values| values.into_iter().map(Expected::exact).collect())
}
