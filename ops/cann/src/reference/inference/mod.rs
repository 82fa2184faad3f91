pub(crate) mod samples;

use opwright_core::DType::{self, F32};
use opwright_core::reference::{Array, Expected};

use super::attention::{Softmax, extent, features, given, sees};
use super::weights::unpack;
use super::{Results, code};
use crate::host::attention::inference::InferenceValues;

/// A call, with its layouts and its key heads worked out.
struct Call<'a> {
    args: &'a InferenceValues<'a>,
    layout: &'a str,
    kv_heads: usize,
}

/// The first position and the length of a sequence, in a tensor that has `room`.
fn span(
    lengths: Option<&[i64]>,
    cumulative: bool,
    padding: Option<&Array>,
    b: usize,
    room: usize,
) -> (usize, usize) {
    let Some(lengths) = lengths.filter(|lengths| !lengths.is_empty()) else { return (0, room) };
    let before = if cumulative && b > 0 { lengths[b - 1] as usize } else { 0 };
    let len = lengths[if lengths.len() == 1 { 0 } else { b }] as usize - before;
    (padding.map_or(before, |padding| room - padding.data[0].max(0.0) as usize - len), len)
}

impl Call<'_> {
    /// The tensor that has sequence `b`'s keys (0) or values (1), and its entry there.
    fn holder(&self, side: usize, b: usize) -> (&Array, usize) {
        match [self.args.keys, self.args.values][side] {
            Some(list) if list.len() > 1 => (list[b], 0),
            list => (
                list.map(|list| list[0])
                    .or([self.args.key, self.args.value][side])
                    .expect("a version has one"),
                b,
            ),
        }
    }

    /// The type to which the probabilities, and what comes from codes, may be rounded.
    fn precision(&self) -> DType {
        self.args.q_rope.unwrap_or(self.args.q).dtype
    }

    /// The block and the slot of a position, in a call that has pages.
    fn slot(&self, b: usize, position: usize) -> Option<[usize; 2]> {
        let size = self.args.block_size;
        self.args.table.map(|table| [table.row(b)[position / size] as usize, position % size])
    }

    fn stored(&self, array: &Array, [b, head, position]: [usize; 3]) -> Vec<f64> {
        let row = |layout, index| array.data[features(layout, array, self.kv_heads, index)].to_vec();
        match (self.slot(b, position), &array.shape[..]) {
            (None, _) => row(self.layout, [b, head, position]),
            (Some([block, slot]), &[_, _, strips, _, c]) => {
                (0..strips * c).map(|d| array.at(&[block, head, d / c, slot, d % c])).collect()
            }
            (Some([block, slot]), shape) => row(["BSH", "BNSD"][shape.len() - 3], [block, head, slot]),
        }
    }

    /// The features of an entry, a head and a position, with the rope's.
    fn query(&self, index: [usize; 3]) -> Vec<Expected> {
        let args = self.args;
        let own = |array: &Array| array.data[features(self.layout, array, args.heads, index)].to_vec();
        let scale = args.q_scale.map(|scales| {
            let mut shape = args.q.shape.clone();
            shape.pop();
            shape.push(if self.layout == "BSH" { args.heads } else { 1 });
            own(&Array { shape, ..scales.clone() })[0]
        });
        let decode = |x: f64| match scale {
            Some(scale) => Expected::exact(x * scale).rounded(F32).rounded(self.precision()),
            None => Expected::exact(x),
        };
        [Some(args.q), args.q_rope].into_iter().flatten().flat_map(own).map(decode).collect()
    }

    fn decode(&self, side: usize, row: &[f64], [b, head, position]: [usize; 3]) -> Vec<Expected> {
        let args = self.args;
        if let Some(((first, probabilities), second)) =
            args.deq_scale1.zip(args.quant_scale1).zip(args.deq_scale2)
        {
            let factor = [unpack(first, 0)[0], probabilities.data[0] * unpack(second, 0)[0]][side];
            return row.iter().map(|code| Expected::sum([code * factor])).collect();
        }
        let own = [
            (args.key_scale, args.key_offset, args.key_mode),
            (args.value_scale, args.value_offset, args.value_mode),
        ][side];
        let (scale, offset, mode) = if own.0.is_some() {
            own
        } else {
            (args.antiquant_scale, args.antiquant_offset, args.antiquant_mode)
        };
        let number = |array: &Array, d: usize| {
            let len = array.data.len() / if own.0.is_some() { 1 } else { 2 };
            let [block, slot] = self.slot(b, position).unwrap_or_default();
            let index = match mode {
                0 if len == 1 => 0,
                0 => head * row.len() + d,
                1 => b * array.width() + position,
                2 => head,
                3 => (b * self.kv_heads + head) * array.width() + position,
                4 => block * args.block_size + slot,
                _ => (block * self.kv_heads + head) * args.block_size + slot,
            };
            array.data[if own.0.is_some() { index } else { side * len + index }]
        };
        let element = |(d, &x): (usize, &f64)| match scale {
            Some(scale) => {
                Expected::exact((x + offset.map_or(0.0, |offset| number(offset, d))) * number(scale, d))
                    .rounded(self.precision())
            }
            None => Expected::exact(x),
        };
        row.iter().enumerate().map(element).collect()
    }

    /// Each key of a sequence and a head: its column in the masks, its features with the rope's, and its value.
    fn tokens(&self, b: usize, head: usize) -> Vec<(usize, [Vec<Expected>; 2])> {
        let (args, layout, mut tokens) = (self.args, self.layout, Vec::new());
        if let Some((keys, values)) = args.key_prefix.zip(args.value_prefix) {
            for j in 0..span(args.prefix_len.as_deref(), false, None, 0, extent(layout, keys, 'S')).1 {
                let row = |side, array: &Array| {
                    self.decode(
                        side,
                        &array.data[features(layout, array, self.kv_heads, [0, head, j])],
                        [b, head, j],
                    )
                };
                tokens.push((j, [row(0, keys), row(1, values)]));
            }
        }
        let (shared, packed) = (tokens.len(), layout.contains('T') && args.table.is_none());
        let room = if args.table.is_some() { 0 } else { extent(layout, self.holder(0, b).0, 'S') };
        let (first, len) = span(args.kv_lengths.as_deref(), packed, args.kv_padding, b, room);
        for position in first..first + len {
            let mut rows = [0, 1].map(|side| {
                let (array, entry) = self.holder(side, b);
                self.decode(side, &self.stored(array, [entry, head, position]), [b, head, position])
            });
            let rope_scale = args.q_scale.and(args.key_scale).map_or(1.0, |scale| scale.data[0]);
            let rope = args.k_rope.iter().flat_map(|rope| self.stored(rope, [b, head, position]));
            rows[0].extend(rope.map(|x| Expected::exact(x * rope_scale)));
            tokens.push((shared + position - if packed { first } else { 0 }, rows));
        }
        tokens
    }
}

pub(crate) fn inference(args: &InferenceValues, results: &mut Results) {
    let (name, heads) = (args.layout.name(), args.heads);
    let (layout, out_layout) = name.split_once('_').unwrap_or((name, name));
    let call = Call { args, layout, kv_heads: if args.kv_heads == 0 { heads } else { args.kv_heads } };
    let (packed, room) = (layout.contains('T'), extent(layout, args.q, 'S'));
    let decodes = args.keys.is_some() && room == 1 && !packed && args.q_rope.is_none();
    if args.q.shape[..args.q.shape.len() - 1].contains(&0) {
        return;
    }
    let lse = args.lse.filter(|_| args.returns_lse);
    results.put("out", 0, vec![0.0; args.out.data.len()]);
    lse.iter().for_each(|lse| results.put("lse", 0, vec![f64::INFINITY; lse.data.len()]));

    let count = args
        .q_lengths
        .as_ref()
        .filter(|_| packed)
        .map_or_else(|| extent(layout, args.q, 'B'), |ends| ends.len());
    for (b, n) in (0..count).flat_map(|b| (0..heads).map(move |n| (b, n))) {
        let (first, queries) =
            span(args.q_lengths.as_deref().filter(|_| !decodes), packed, args.q_padding, b, room);
        let tokens = call.tokens(b, n / (heads / call.kv_heads));
        for i in 0..queries {
            let (index, row) = ([b, n, first + i], if packed { i } else { first + i });
            let q = call.query(index);
            let visible = |(j, (column, _)): &(usize, &(usize, _))| {
                let hides = |mask: &Array| match mask.shape.len() {
                    2 if decodes => mask.at(&[b, *column]),
                    3 => mask.at(&[b, row, *column]),
                    _ => mask.at(&[b, n, row, *column]),
                };
                let mode = if decodes { 1 } else { args.mode };
                given(args.mask, mode).is_none_or(|mask| {
                    sees(mode, [args.pre, args.next, 0], [i, *j], [queries, tokens.len()], || {
                        hides(mask) != 0.0
                    })
                })
            };
            let seen: Vec<_> = tokens.iter().enumerate().filter(visible).map(|(_, token)| token).collect();
            let score = |(column, [key, _]): &&(usize, [Vec<Expected>; 2])| {
                Expected::sum([
                    Expected::sum(q.iter().zip(key).map(|(&q, key)| key.times(q))).times(args.scale),
                    args.pse.map_or(0.0, |pse| pse.at(&[b, n, row, *column])).into(),
                ])
            };
            let Softmax { greatest, total, probabilities } =
                Softmax::new(&Vec::from_iter(seen.iter().map(score)), args.sinks.map(|sinks| sinks.data[n]));
            // Scores that are all -inf count as hidden, and a scale that is not finite may make them so.
            let is_defined = seen.is_empty() || !total.value.is_nan() && greatest.value.is_finite();
            let out = features(out_layout, args.out, heads, index);
            let element = |d: usize| {
                let sum = Expected::sum(
                    probabilities
                        .iter()
                        .zip(&seen)
                        .map(|(p, (_, [_, value]))| p.rounded(call.precision()).times(value[d])),
                );
                let own = |array: &Array| array.data[(n * out.len() + d) % array.data.len()];
                args.out_scale.map_or(sum, |scale| {
                    code(Expected::sum([sum.times(own(scale)), args.out_offset.map_or(0.0, own).into()]))
                })
            };
            results.put(
                "out",
                out.start,
                (0..out.len()).map(|d| if is_defined { element(d) } else { Expected::ANY }),
            );
            if let Some(lse) = lse.filter(|_| total.value > 0.0 || !is_defined) {
                let logarithm = Expected { value: total.value.ln(), slack: total.slack / total.value };
                results.put(
                    "lse",
                    features(if packed { "TND" } else { "BNSD" }, lse, heads, index).start,
                    [if is_defined { Expected::sum([greatest, logarithm]) } else { Expected::ANY }],
                );
            }
        }
    }
}
