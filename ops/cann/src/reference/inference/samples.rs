use opwright_core::DType::{Bf16, Bool, F32, I8, I32, I64, U8};
use opwright_core::{DType, Draw, Tensor};

use crate::reference::attention::{mask, shape, template};
use crate::reference::weights::scales;
use crate::reference::{Case, Samples, case};

/// How a sample's keys and values are passed.
#[derive(Clone, Copy, PartialEq)]
enum Store {
    Tensor,
    List,
    EachSequence,
    /// Seven blocks of four tokens, in this layout.
    Pool(&'static str),
    /// Likewise, with this many features in a strip.
    Strips(usize),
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
    let sizes = if stored.is_some() || matches!(store, Store::Strips(_)) { [SIZES[0]; 2] } else { SIZES };
    let [mut k, mut v] = sizes.map(|size| {
        let shapes = match store {
            Store::EachSequence => (0..batch).map(|b| shape(layout, [1, 2, keys - 2 * b, size])).collect(),
            Store::Pool(layout) => vec![shape(layout, [7, 2, 4, size])],
            Store::Strips(strip) => vec![vec![7, 2, size / strip, 4, strip]],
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
        Store::Pool(_) | Store::Strips(_) => {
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
        case!(of(draw, "BSH", Store::Strips(4), None); mask: template(draw)),
        case!(of(draw, "BSND", Store::Strips(3), Some(I8)); antiquant_scale: draw.scaled(&[2, 2, 12], 0.01)),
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
        case!(ignoring; mode: 2, q_lengths: vec![0, 0], lse: draw.result(&[3])),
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
        case! {
            coded(draw, 1, Store::List);
            key_mode: 3, value_mode: 3, key_scale: per_token(draw, &[2, 2, 11]),
            value_scale: per_token(draw, &[2, 2, 11]),
        },
        case! {
            coded(draw, 1, Store::Strips(6));
            key_mode: 4, value_mode: 4, key_scale: per_token(draw, &[7, 4]), value_scale: per_token(draw, &[7, 4]),
        },
        case! {
            coded(draw, 1, Store::Pool("BSH"));
            key_mode: 5, value_mode: 5, key_scale: per_token(draw, &[7, 2, 4]),
            key_offset: draw.between(F32, &[7, 2, 4], -9.0, 9.0), value_scale: per_token(draw, &[7, 2, 4]),
        },
    ]
}

/// Latent attention of 4 heads, over pools of these shapes. The keys have 32 features, which the kernels read in place.
fn latent(draw: &mut Draw) -> Vec<Case> {
    let call = |draw: &mut Draw, queries: usize, cache: &dyn Fn(&mut Draw) -> Tensor, rope: &[usize]| {
        case! {
            q: draw.floats(&[queries, 4, 32]), keys: vec![cache(draw)], values: vec![cache(draw)],
            q_rope: draw.floats(&[queries, 4, 16]), k_rope: draw.floats(rope), heads: 4, kv_heads: 1, scale: 0.2,
            layout: "TND", block_size: 4, table: draw.exactly(I32, &[3, 3], &[5, 0, 3, 6, 2, -77, -77, -77, -77]),
            q_lengths: vec![1, queries as i64 - 1], kv_lengths: vec![6, 7], mask: template(draw), mode: 3,
            out: draw.result(&[queries, 4, 32]),
        }
    };
    let codes = |draw: &mut Draw| draw.integers(I8, &[7, 1, 1, 4, 32], -128..128);
    let scale = |draw: &mut Draw, shape: &[usize]| draw.between(F32, shape, 0.005, 0.01);
    vec![
        call(draw, 8, &|draw| draw.floats(&[7, 1, 4, 32]), &[7, 1, 4, 16]),
        call(draw, 8, &|draw| draw.floats(&[7, 1, 2, 4, 16]), &[7, 1, 1, 4, 16]),
        case!(call(draw, 3, &codes, &[7, 4, 16]); mask: None::<Tensor>, antiquant_scale: draw.scaled(&[2], 0.01)),
        case! {
            call(draw, 8, &codes, &[0]);
            q: draw.integers(I8, &[8, 4, 32], -128..128), q_scale: scale(draw, &[8, 4]), q_mode: 3,
            q_rope: draw.between(Bf16, &[8, 4, 16], -99.0, 99.0),
            k_rope: draw.between(Bf16, &[7, 1, 1, 4, 16], -99.0, 99.0),
            key_scale: scale(draw, &[1]), value_scale: scale(draw, &[1]),
        },
        case! {
            sample(draw, "BSH_BNSD", [2, 3, 5], Store::List, Some(I8));
            q: draw.integers(I8, &[2, 3, 48], -128..128), q_scale: scale(draw, &[2, 3, 4, 1]), q_mode: 3,
            key_scale: scale(draw, &[1]), value_scale: scale(draw, &[1]),
        },
        case! {
            sample(draw, "NTD", [1, 13, 9], Store::List, None);
            q_lengths: vec![10, 12], kv_lengths: vec![7, 9, 0], q_rope: draw.floats(&[4, 13, 5]),
            k_rope: draw.floats(&[2, 9, 5]),
        },
    ]
}

pub(crate) fn samples(draw: &mut Draw) -> Vec<Case> {
    if draw.dtype == F32 {
        return Vec::new();
    }
    let groups = [
        prompts(draw, Store::Tensor),
        prompts(draw, Store::List),
        decodings(draw),
        fused_only(draw),
        latent(draw),
    ];
    groups.into_iter().flatten().collect()
}
