//! Block-sparse attention, as attention over lists of single keys.

use opwright_core::DType;
use opwright_core::reference::{Array, Expected};

use super::sequence;
use crate::BlockSparseAttentionBackward;
use crate::host::block_sparse::{Blocks, LowerSparse};
use crate::host::spec::{Batch, Lower, LowerBackward, Options, Paged, Spec, Upstream};

/// The same numbers as one sequence with one KV head. Each group of heads is a token, whose indices are rows of `k`.
struct Flattened {
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    q_ends: Array,
    indices: Array,
    scale: Option<f64>,
    returns_all: bool,
}

impl Flattened {
    fn new<'a>(args: &impl LowerSparse<&'a Array>) -> Self {
        let spec = args.spec();
        let Blocks { lists, size } = args.blocks();
        let kv_heads = lists.shape[1];
        let group = spec.q.shape[1] / kv_heads;
        let rows_seen = |(list, blocks): (usize, &[f64])| -> Vec<f64> {
            let found = (group > 0).then(|| sequence(&spec, &[list / kv_heads, list % kv_heads * group]));
            let (position, queries, rows) = found.flatten().unwrap_or_default();
            let is_past = |key: &usize| !spec.options.causal || key + queries <= position + rows.len();
            let keys_of = |&block: &f64| (0..rows.len()).filter(move |key| (key / size) as f64 == block);
            blocks.iter().flat_map(keys_of).filter(is_past).map(|key| rows[key] as f64).collect()
        };
        let mut seen: Vec<_> = lists.rows().enumerate().map(rows_seen).collect();
        let width = seen.iter().map(Vec::len).max().unwrap_or(0);
        seen.iter_mut().for_each(|rows| rows.resize(width, -1.0));

        let keys = spec.k.rows().count();
        let reshaped = |array: &Array, rows: &[usize]| Array {
            shape: [rows, &[array.width()]].concat(),
            ..array.clone()
        };
        let integers =
            |shape: &[usize], data| Array { dtype: DType::I64, shape: shape.to_vec(), data, quantised: None };
        Self {
            q: reshaped(spec.q, &[seen.len(), group]),
            k: reshaped(spec.k, &[1, keys, 1]),
            v: reshaped(spec.v, &[1, keys, 1]),
            table: integers(&[1, 1], vec![0.0]),
            lengths: integers(&[1], vec![keys as f64]),
            q_ends: integers(&[1], vec![seen.len() as f64]),
            indices: integers(&[seen.len(), width], seen.concat()),
            scale: spec.options.scale,
            returns_all: args.returns_all(),
        }
    }
}

impl<'a> Lower<&'a Array> for &'a Flattened {
    fn spec(&self) -> Spec<&'a Array> {
        let Flattened { q, k, v, table, lengths, q_ends, indices, scale, .. } = *self;
        let batch = Batch::Paged(Paged {
            table,
            lengths,
            q_ends: Some(q_ends),
            scales: None,
            indices: Some(indices),
        });
        Spec { q, k, v, batch, options: Options::plain(false, *scale), gate: None }
    }

    fn returns_all(&self) -> bool {
        self.returns_all
    }
}

struct Backward<'a>(&'a Flattened, Upstream<&'a Array>);

impl<'a> Lower<&'a Array> for Backward<'a> {
    fn spec(&self) -> Spec<&'a Array> {
        self.0.spec()
    }

    fn returns_all(&self) -> bool {
        false
    }
}

impl<'a> LowerBackward<&'a Array> for Backward<'a> {
    fn upstream(&self) -> Upstream<&'a Array> {
        self.1
    }
}

pub(crate) fn forward<'a>(args: &impl LowerSparse<&'a Array>) -> Vec<Vec<Expected>> {
    super::forward(&&Flattened::new(args))
}

pub(crate) fn backward(args: &BlockSparseAttentionBackward<&Array>) -> Vec<Vec<Expected>> {
    super::backward(&Backward(&Flattened::new(args), args.upstream()))
}
