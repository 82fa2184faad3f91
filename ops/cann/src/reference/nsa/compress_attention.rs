use opwright_core::DType::{Bool, F32, I32, U8};
use opwright_core::Draw;
use opwright_core::reference::{Array, Expected};

use super::{Attended, Attention, decoding_sample, runs, slots, training_sample};
use crate::host::nsa::compress_attention::{CompressAttentionInferValues, CompressAttentionValues};
use crate::reference::attention::mask;
use crate::reference::{Case, Results, Samples, case};

/// The choice among one sequence's blocks.
struct Choice {
    /// `s / d` and `l / d`.
    per_block: usize,
    per_window: usize,
    blocks: usize,
    count: usize,
}

impl Choice {
    /// `group` has each head's probabilities of the compressed keys at these `positions`. Where rounding may decide a
    /// place, it may hold anything between its contenders.
    fn choose(
        &self,
        group: &[Attended],
        positions: &[usize],
        is_forced: impl Fn(usize) -> bool,
    ) -> Vec<Expected> {
        let heads = || group.iter().map(|head| &head.softmax.probabilities);
        if !heads().all(|p| p.len() == positions.len() && p.iter().all(|p| (p.value + p.slack).is_finite())) {
            return vec![Expected::ANY; self.count];
        }
        let bounds = |block: usize| {
            let ways = |&position: &usize| {
                let sum = (block as i128 + 1) * self.per_block as i128 - position as i128;
                let least_a = (sum + 1 - self.per_window as i128).max(0);
                ((sum + 1).min(self.per_block as i128) - least_a).max(0) as f64
            };
            // A probability too small for f32 may vanish.
            let doubted =
                |p: &Expected| Expected { slack: p.slack + 2.0 * f64::from(f32::MIN_POSITIVE), ..*p };
            let terms = heads().flat_map(|p| p.iter().zip(positions.iter().map(ways)));
            let score = Expected::sum(terms.map(|(p, ways)| doubted(p).times(ways)));
            if is_forced(block) {
                [f64::INFINITY; 2]
            } else {
                [score.value - score.slack, score.value + score.slack]
            }
        };
        let bounds: Vec<_> = (0..self.blocks).map(bounds).collect();
        let beats =
            |a: usize, b: usize| bounds[a][0] > bounds[b][1] || (bounds[a][0] == bounds[b][1] && a < b);
        let mut contenders = vec![Vec::new(); self.count];
        for block in 0..self.blocks {
            let first = (0..self.blocks).filter(|&other| beats(other, block)).count();
            let end = (0..self.blocks).filter(|&other| !beats(block, other)).count();
            contenders.iter_mut().take(end).skip(first).for_each(|place| place.push(block as f64));
        }
        let between = |blocks: Vec<f64>| match blocks.first().zip(blocks.last()) {
            Some((low, high)) => Expected { value: (low + high) / 2.0, slack: (high - low) / 2.0 },
            None => Expected::exact(-1.0),
        };
        contenders.into_iter().map(between).collect()
    }
}

pub(crate) fn training(args: &CompressAttentionValues, results: &mut Results) {
    for (field, array, value) in [
        ("out", args.out, 0.0),
        ("max", args.max, 0.0),
        ("sum", args.sum, 0.0),
        ("blocks", args.blocks, -1.0),
    ] {
        results.put(field, 0, vec![value; array.data.len()]);
    }
    let attention = Attention::packed([args.q, args.k, args.v], args.scale);
    let heads = args.heads;
    let is_set = |mask: Option<&Array>, query: usize, column: usize| {
        mask.is_some_and(|mask| mask.row(query)[column] != 0.0)
    };
    for ((tokens, keys), blocks) in
        runs(&args.q_ends).into_iter().zip(runs(&args.kv_ends)).zip(runs(&args.block_ends))
    {
        // Later blocks have no keys near them, and come too late to win a tie.
        let blocks = blocks.len().min(keys.len() + 2 + args.count + args.forced.map_or(0, Array::width));
        let choice = Choice {
            per_block: args.block_size / args.stride,
            per_window: args.window / args.stride,
            blocks,
            count: args.count,
        };
        for (query, token) in tokens.clone().enumerate() {
            let positions: Vec<_> = (0..keys.len()).filter(|&key| !is_set(args.hidden, query, key)).collect();
            let seen: Vec<_> = positions.iter().map(|position| keys.start + position).collect();
            let attended: Vec<_> = (0..heads).map(|head| attention.attend(token, head, &seen)).collect();
            for (head, one) in attended.iter().enumerate().filter(|_| !keys.is_empty()) {
                results.put("out", (token * heads + head) * one.out.len(), one.out.clone());
                let stored = 8 * (tokens.start * heads + head * tokens.len() + query);
                let [max, sum] = one.statistics();
                results.put("max", stored, max);
                results.put("sum", stored, sum);
            }
            let groups = attended.chunks(heads / attention.k.count);
            let chosen = groups.flat_map(|group| {
                choice.choose(group, &positions, |block| is_set(args.forced, query, block))
            });
            results.put("blocks", token * attention.k.count * args.count, chosen);
        }
    }
}

pub(crate) fn inference(args: &CompressAttentionInferValues, results: &mut Results) {
    let CompressAttentionInferValues { heads, kv_heads, window, stride, block_size, count, .. } = *args;
    let attention = Attention::paged(
        [args.q, args.k_cache, args.v_cache],
        args.layout.name(),
        [heads, kv_heads],
        args.scale,
    );
    for (sequence, &length) in args.lengths[..args.q.shape[0]].iter().enumerate() {
        let seen = slots(args.block_table, sequence, length, args.page_size);
        let attended: Vec<_> = (0..heads).map(|head| attention.attend(sequence, head, &seen)).collect();
        results.put(
            "out",
            sequence * heads * attention.v.size,
            attended.iter().flat_map(|one| one.out.clone()),
        );

        let tokens = if length == 0 { 0 } else { (length as u128 - 1) * stride as u128 + window as u128 };
        let blocks = tokens.div_ceil(block_size as u128) as usize;
        let choice = Choice { per_block: block_size / stride, per_window: window / stride, blocks, count };
        let positions = Vec::from_iter(0..seen.len());
        let groups = attended.chunks(heads / kv_heads);
        let chosen = groups
            .flat_map(|group| choice.choose(group, &positions, |block| block == 0 || block + 2 >= blocks));
        results.put("blocks", sequence * kv_heads * count, chosen);
    }
}

pub(crate) fn training_samples(draw: &mut Draw) -> Vec<Case> {
    let sample = |draw: &mut Draw, [q_ends, kv_ends, block_ends]: [&[i64]; 3], spare| {
        let (case, tokens) = training_sample(draw, [q_ends, kv_ends], spare);
        case! {
            case; block_ends: block_ends.to_vec(), window: 4, stride: 2, block_size: 6, count: 3,
            max: draw.output(F32, &[tokens, 4, 8]), sum: draw.output(F32, &[tokens, 4, 8]),
            out: draw.result(&[tokens, 4, 7]), blocks: draw.output(I32, &[tokens, 2, 3]),
        }
    };
    let batch: [&[i64]; 3] = [&[3, 3, 13, 15], &[2, 9, 28, 28], &[1, 4, 11, 11]];
    let causal = draw.tensor(Bool, &[10, 20], |_, i| f64::from(i % 20 >= 2 * (i / 20)));
    vec![
        sample(draw, [&[0]; 3], 0),
        case!(sample(draw, batch, 0); mode: 0),
        case!(sample(draw, batch, 1); hidden: mask(draw, U8, &[10, 19]), forced: mask(draw, U8, &[10, 7])),
        case!(sample(draw, batch, 0); hidden: causal),
    ]
}

pub(crate) fn inference_samples(draw: &mut Draw) -> Vec<Case> {
    let batches: [(_, &[i64]); 4] = [("TND", &[]), ("TND", &[23, 0, 1]), ("BSND", &[9, 30]), ("BSH", &[17])];
    let sample = |(layout, lengths): (_, &[i64])| {
        let blocks: &[usize] =
            if layout == "BSND" { &[lengths.len(), 1, 2, 6] } else { &[lengths.len(), 2, 6] };
        case! {
            decoding_sample(draw, layout, lengths);
            block_size: 6, count: 6, window: 4, stride: 2, blocks: draw.output(I32, blocks),
        }
    };
    batches.map(sample).into()
}
