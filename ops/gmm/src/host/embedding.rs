use opwright_core::{DType, Draw, INDEX, Layout, MAX_RANK, Output, Result, Tensor, WEIGHT, ensure, operator};
use opwright_gemm::WeightShape;

use crate::{kernel, tiling};

operator! {
    /// Looks up rows of a table, which may be packed or quantised.
    ///
    /// So a table that is tied to the output layer is held once, in the form that `linear` reads. Only
    /// the rows that are asked for are read. Their values are those of `unpack`, rounded once if
    /// `dtype` cannot hold them.
    pub fn embedding -> Embedding, EMBEDDING;
    formula: "out[..., :] = weight[ids[...], :]",
    needs: ["pack", "pack_blocks", "unpack"],
    required {
        /// Of any shape. Each is from 0 to N - 1.
        ids: tensor(INDEX),
        /// `[N, K]`, with any strides, or packed.
        weight: tensor(WEIGHT),
    }
    optional {
        /// The dtype of the result. Without it, that of the weight, or f32 if it is quantised.
        dtype: value(DType),
    }
    outputs {
        /// `[*ids.shape, K]`.
        out: Output::new("", ""),
    }
    infer: infer,
    tiling: tiling::embedding,
    cpu: kernel::cpu::embedding,
    cuda: tiling::cuda::embedding => kernel::cuda::embedding,
    reference: kernel::reference::embedding,
    samples: samples,
}

fn infer(Embedding { ids, weight, dtype }: &Embedding<Layout>) -> Result<[Layout; 1]> {
    let expected = "the shape [N, K]";
    ensure!(weight.rank() == 2 || !weight.dtype().is_float(), Shape, "weight", expected, weight);
    let table = WeightShape::new("weight", weight)?;
    ensure!(!table.grouped, Shape, "weight", expected, table);
    let most = MAX_RANK - 1;
    ensure!(
        ids.rank() <= most,
        Shape,
        "ids",
        format!("at most {most} axes, as the result has one more"),
        ids
    );
    let out = Layout::new(dtype.unwrap_or(table.dtype), &[ids.shape(), &[table.inner]].concat());
    Ok([out.map_err(|error| error.of_argument("ids"))?])
}

fn samples(draw: &mut Draw) -> Vec<Embedding<Tensor>> {
    // The shape of the ids, N and K: around a panel's 16 rows, a step's values of k, a group and a superblock.
    let problems: [(&[usize], usize, usize); 9] = [
        (&[0], 0, 4),
        (&[2], 3, 0),
        (&[], 1, 1),
        (&[5], 15, 31),
        (&[1, 9], 16, 32),
        (&[2, 1, 3], 17, 33),
        (&[40], 35, 131),
        (&[3], 17, 256),
        (&[3, 7], 48, 70),
    ];
    let dtypes = [DType::F16, draw.dtype, DType::F32];
    let mut cases = Vec::new();
    for ((shape, rows, width), &dtype) in problems.into_iter().zip(dtypes.iter().cycle()) {
        for dtype in [None, Some(dtype)] {
            // The first id is the last row.
            let id = |index| if index == 0 { rows - 1 } else { draw.below(rows) } as i64;
            let ids: Vec<_> = (0..shape.iter().product()).map(id).collect();
            cases.push(Embedding::new(draw.indices(shape, &ids), draw.floats(&[rows, width])).dtype(dtype));
        }
    }
    cases
}
