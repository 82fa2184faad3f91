use opwright_core::DType::{Bf16, Bool, F32, I8, I32, I64, U8};
use opwright_core::reference::{Array, Expected};
use opwright_core::{DType, Draw};

use super::attention::{Softmax, dot, extent, features, mask, sees, shape, template};
use super::weights::{scales, unpack};
use super::{Case, Results, Samples, case, code};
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

    fn stored<'v>(&self, array: &'v Array, [b, head, position]: [usize; 3]) -> &'v [f64] {
        let size = self.args.block_size;
        &array.data[match self.args.table {
            Some(table) => features(
                ["BSH", "BNSD"][array.shape.len() - 3],
                array,
                self.kv_heads,
                [table.row(b)[position / size] as usize, head, position % size],
            ),
            None => features(self.layout, array, self.kv_heads, [b, head, position]),
        }]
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
            let index =
                [if len == 1 { 0 } else { head * row.len() + d }, b * array.width() + position, head][mode];
            array.data[if own.0.is_some() { index } else { side * len + index }]
        };
        let element = |(d, &x): (usize, &f64)| match scale {
            Some(scale) => {
                Expected::exact((x + offset.map_or(0.0, |offset| number(offset, d))) * number(scale, d))
                    .rounded(args.q.dtype)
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
                self.decode(side, self.stored(array, [entry, head, position]), [b, head, position])
            });
            rows[0].extend(
                args.k_rope
                    .iter()
                    .flat_map(|rope| self.stored(rope, [b, head, position]))
                    .map(|&x| Expected::exact(x)),
            );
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
            let q: Vec<f64> = [Some(args.q), args.q_rope]
                .iter()
                .flatten()
                .flat_map(|q| q.data[features(layout, q, heads, index)].to_vec())
                .collect();
            let visible = |(j, (column, _)): &(usize, &(usize, _))| {
                let hides = |mask: &Array| match mask.shape.len() {
                    2 if decodes => mask.at(&[b, *column]),
                    3 => mask.at(&[b, row, *column]),
                    _ => mask.at(&[b, n, row, *column]),
                };
                let mode = if decodes { 1 } else { args.mode };
                args.mask.is_none_or(|mask| {
                    sees(mode, [args.pre, args.next, 0], [i, *j], [queries, tokens.len()], || {
                        hides(mask) != 0.0
                    })
                })
            };
            let seen: Vec<_> = tokens.iter().enumerate().filter(visible).map(|(_, token)| token).collect();
            let score = |(column, [key, _]): &&(usize, [Vec<Expected>; 2])| {
                Expected::sum([
                    dot(&q, key.clone()).times(args.scale),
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
                        .map(|(p, (_, [_, value]))| p.rounded(args.q.dtype).times(value[d])),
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

/// How a sample's keys and values are passed.
#[derive(Clone, Copy, PartialEq)]
enum Store {
    Tensor,
    List,
    EachSequence,
    /// Seven blocks of four tokens, in this layout.
    Pool(&'static str),
}

/// The sizes of a head, for queries and for values.
const SIZES: [usize; 2] = [12, 7];

/// A call of 4 heads over 2.
fn sample(
    draw: &mut Draw,
    name: &'static str,
    [batch, queries, keys]: [usize; 3],
    store: Store,
    stored: Option<DType>,
) -> Case {
    let (layout, out_layout) = name.split_once('_').unwrap_or((name, name));
    let sizes = if stored.is_some() { [SIZES[0]; 2] } else { SIZES };
    let [mut k, mut v] = sizes.map(|size| {
        let shapes = match store {
            Store::EachSequence => (0..batch).map(|b| shape(layout, [1, 2, keys - 2 * b, size])).collect(),
            Store::Pool(layout) => vec![shape(layout, [7, 2, 4, size])],
            _ => vec![shape(layout, [batch, 2, keys, size])],
        };
        Vec::from_iter(shapes.iter().map(|shape| {
            if stored.is_some() { draw.integers(I8, shape, -128..128) } else { draw.floats(shape) }
        }))
    });
    let case = case! {
        q: draw.floats(&shape(layout, [batch, 4, queries, sizes[0]])), heads: 4, kv_heads: 2, scale: 0.4,
        layout: name, out: draw.result(&shape(out_layout, [batch, 4, queries, sizes[1]])),
    };
    match store {
        Store::Tensor => case!(case; key: k.pop(), value: v.pop()),
        Store::Pool(_) => {
            case! {
                case;
                keys: k, values: v, block_size: 4, table: draw.exactly(I32, &[2, 3], &[5, 0, 3, 6, 2, -77]),
                kv_lengths: vec![11, 6],
            }
        }
        _ => case!(case; keys: k, values: v),
    }
}

/// Calls that the version for prompts takes, in its own form or that of the fused one.
fn prompts(draw: &mut Draw, store: Store) -> Vec<Case> {
    let of = |draw: &mut Draw, layout, extents| sample(draw, layout, extents, store, None);
    vec![
        case! {
            sample(draw, "BNSD", [2, 9, 6], store, Some(I8));
            q: draw.integers(I8, &[2, 4, 9, 12], -128..128), pse: draw.floats(&[1, 4, 9, 6]), mode: 0,
            deq_scale1: scales(draw, I64, &[1], 1e-4, 0), quant_scale1: scales(draw, F32, &[1], 80.0, 0),
            deq_scale2: scales(draw, F32, &[1], 1e-4, 0),
        },
        case!(of(draw, "BSH", [2, 3, 5]); pre: 0, next: 0),
        case!(of(draw, "BNSD", [2, 0, 3]); mode: 0),
        case!(of(draw, "BSND", [2, 2, 0]); mode: 0),
        case! {
            of(draw, "BNSD_BSND", [2, 10, 11]);
            mask: mask(draw, I8, &[2, 12, 13]), next: 2, pse: draw.floats(&[1, 4, 11, 15]),
            q_lengths: vec![9, 4, 99],
        },
        case! {
            of(draw, "BNSD", [2, 10, 11]);
            mask: template(draw), mode: 3, q_lengths: vec![10, 3], kv_lengths: vec![7],
        },
        case! {
            of(draw, "TND", [1, 14, 17]);
            mask: template(draw), mode: 4, pre: 3, next: 1, q_lengths: vec![2, 2, 12],
            kv_lengths: vec![5, 6, 17],
        },
        case! {
            of(draw, "BSH", [2, 3, 6]);
            mask: mask(draw, U8, &[3, 6]), mode: 1, q_lengths: vec![2], out: draw.output(I8, &[2, 3, 28]),
            out_scale: draw.between(F32, &[4, 7], 50.0, 250.0),
            out_offset: draw.between(F32, &[4, 7], -9.0, 9.0),
        },
    ]
}

/// Calls that the version for decoding takes, and so the fused one too.
fn decodings(draw: &mut Draw) -> Vec<Case> {
    let of = |draw: &mut Draw, layout, store, stored| sample(draw, layout, [2, 1, 11], store, stored);
    vec![
        case! {
            of(draw, "BSH", Store::List, None);
            mask: mask(draw, Bool, &[2, 11]), pse: draw.floats(&[2, 4, 1, 11]),
        },
        case!(of(draw, "BNSD", Store::EachSequence, None); mask: mask(draw, U8, &[2, 1, 1, 11])),
        case!(of(draw, "BSND", Store::Pool("BSH"), None); mask: mask(draw, Bool, &[2, 1, 12])),
        case! {
            of(draw, "BSND", Store::List, None);
            kv_lengths: vec![8, 3], kv_padding: draw.exactly(I64, &[1], &[2]), mask: mask(draw, I8, &[2, 11]),
        },
        case!(of(draw, "BSH", Store::Pool("BNSD"), Some(I8)); antiquant_scale: draw.scaled(&[2], 0.01)),
        case! {
            of(draw, "BNSD", Store::EachSequence, Some(I8));
            kv_lengths: vec![10, 9], antiquant_scale: draw.scaled(&[2, 2, 1, 12], 0.01),
            antiquant_offset: draw.scaled(&[2, 2, 1, 12], 9.0),
        },
    ]
}

fn fused_only(draw: &mut Draw) -> Vec<Case> {
    let with_lse = |draw: &mut Draw, case: Case, shape: &[usize]| {
        case! {
            case;
            returns_lse: true, lse: draw.output(F32, shape),
        }
    };
    let (ignoring, packed) = (
        sample(draw, "BSH_NBSD", [2, 1, 6], Store::List, None),
        sample(draw, "NTD_TND", [1, 13, 9], Store::List, None),
    );
    let (paged, padded) = (
        sample(draw, "TND_NTD", [1, 12, 0], Store::Pool("BSH"), None),
        sample(draw, "BSND_NBSD", [2, 10, 11], Store::List, None),
    );
    let coded = |draw: &mut Draw, queries, store| sample(draw, "BNSD", [2, queries, 11], store, Some(I8));
    let per_token = |draw: &mut Draw, shape: &[usize]| draw.between(F32, shape, -0.01, 0.01);
    vec![
        case!(ignoring; mode: 2, q_lengths: vec![0, 0], lse: draw.output(F32, &[3])),
        case! {
            with_lse(draw, packed, &[13, 4, 1]);
            q_lengths: vec![10, 12], kv_lengths: vec![9, 9], mask: template(draw), mode: 3,
        },
        case! {
            with_lse(draw, paged, &[12, 4, 1]);
            q_lengths: vec![10, 12], mask: template(draw), mode: 3,
            sinks: draw.between(Bf16, &[4], -2.0, 2.0),
        },
        case! {
            with_lse(draw, padded, &[2, 4, 10, 1]);
            q_lengths: vec![9, 2], kv_lengths: vec![4, 11], mask: mask(draw, Bool, &[10, 11]), next: 3,
            q_padding: draw.exactly(I64, &[1], &[1]), kv_padding: draw.exactly(I64, &[1], &[-5]),
        },
        case! {
            sample(draw, "BNSD_NBSD", [2, 1, 0], Store::Pool("BSH"), None); mask: template(draw), mode: 2,
            q_rope: draw.floats(&[2, 4, 1, 5]), k_rope: draw.floats(&[7, 4, 10]),
        },
        case! {
            sample(draw, "BSH", [2, 3, 5], Store::List, None);
            mask: template(draw), mode: 3, kv_lengths: vec![5, 1], pse: draw.floats(&[2, 4, 3, 9]),
            key_prefix: draw.floats(&[1, 6, 24]), value_prefix: draw.floats(&[1, 6, 14]), prefix_len: vec![4],
        },
        case! {
            coded(draw, 10, Store::Pool("BNSD"));
            antiquant_mode: 1, antiquant_scale: per_token(draw, &[2, 2, 12]),
        },
        case! {
            coded(draw, 2, Store::List);
            key_mode: 2, value_mode: 2, key_scale: draw.scaled(&[2], 0.01),
            value_scale: draw.scaled(&[2], 0.01),
        },
        case! {
            coded(draw, 1, Store::List);
            value_mode: 1, antiquant_scale: draw.floats(&[2]), kv_lengths: vec![4, 9],
            kv_padding: draw.exactly(I64, &[1], &[1]), key_scale: draw.scaled(&[24], 0.01),
            value_scale: per_token(draw, &[1, 2, 11]),
            value_offset: draw.between(F32, &[1, 2, 11], -9.0, 9.0),
        },
    ]
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    if draw.dtype == F32 {
        return Vec::new();
    }
    let groups =
        [prompts(draw, Store::Tensor), prompts(draw, Store::List), decodings(draw), fused_only(draw)];
    groups.into_iter().flatten().collect()
}
