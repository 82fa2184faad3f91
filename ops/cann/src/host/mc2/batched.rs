//! A batched product between an even all-to-all over `groupEp` and a collective over `groupTp`.
//!
//! Each expert takes C rows from each of the P ranks. The collectives read and write strided views of the experts' rows,
//! so no pass reorders them.

use opwright_core::DType::{F32, I64};
use opwright_core::{FLOAT, Handle, Result, ensure, expect};

use super::{check_size, leading_to, tensor_parallel};
use crate::host::{HALVES, like, selector, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

entry_points! {
    /// Sends equally many rows to each expert, joins the shards of them, and multiplies them by the experts' weights.
    ///
    /// `x(p, q)` is the x of the rank that is p in `groupEp` and q in `groupTp`, and r is the caller's rank in `groupEp`.
    /// The product is rounded before it is activated.
    struct GatherBatch, GatherBatchValues;
    formula: "shardType 0: y2[e, p * C + i, q * h + j] = x(p, q)[r * L + e, i, j]\n\
              shardType 1: y2[e, (p * Tp + q) * c + i] = x(p, q)[r * L + e, i]\n\
              y3[e] = y2[e] @ weight[e] + bias[e]\n\
              y1 = act(y3)",
    versions {
        ALLTO_ALL_ALL_GATHER_BATCH_MAT_MUL = "aclnnAlltoAllAllGatherBatchMatMul"
            in "aclnn_allto_all_all_gather_batch_mat_mul.h";
    }
    parameters {
        /// `[P * L, C, h]` with h = H / Tp, or for `shardType` 1 `[P * L, c, H]` with c = C / Tp.
        x "x": tensor(HALVES),
        /// `[L, H, M]` of that dtype, with any strides.
        weight "weight": tensor(HALVES.any_strides()),
        /// `[L, M]` or `[L, 1, M]`, of that dtype or f32.
        bias "biasOptional": tensor(FLOAT) = null,
        /// The ranks that share the experts.
        ep "groupEp": group(),
        /// The ranks that share each expert's weight, if there are several.
        tp "groupTp": group() = null,
        /// P, the size of `groupEp`.
        ep_size "epWorldSize": value(usize),
        /// Tp, the size of `groupTp`, or 0 or 1 without it.
        tp_size "tpWorldSize": value(usize) = (1),
        /// Whether the ranks of `groupTp` share the tokens' columns (0) or their rows (1).
        shard_type "shardType": value(usize) = (0),
        /// 0 for none, 1 for gelu, 2 for silu, 3 for relu, or 4 for fastgelu, which is `x * sigmoid(1.702 x)`.
        activation "actType": value(usize) = (0),
        /// `[L, P * C, M]`.
        out "y1": output(HALVES),
        /// `[L, P * C, H]`: the experts' rows.
        gathered "y2Optional": output(HALVES) = null,
        /// `[L, P * C, M]`: the product before the activation.
        product "y3Optional": output(HALVES) = null,
    }
    lower: gather_and_multiply,
    reference: reference::collectives::all_to_all::gather_batch,
    samples: reference::collectives::all_to_all::gather_batch_samples,
}

entry_points! {
    /// Multiplies the experts' rows, sums the products over `groupTp`, and sends each shard of the sum home.
    ///
    /// Each element goes back the way that `aclnnAlltoAllAllGatherBatchMatMul` brings it. With several ranks in
    /// `groupTp`, each one's product is rounded, and so is their sum. The rank that keeps an element adds the bias, once.
    struct ScatterBatch, ScatterBatchValues;
    formula: "y[e] = sum(x[e] @ weight[e] over groupTp)\n\
              shardType 0: out(p, q)[r * L + e, i, j] = y[e, p * C + i, q * h + j] + bias(r, q)[e, j]\n\
              shardType 1: out(p, q)[r * L + e, i] = y[e, (p * Tp + q) * c + i] + bias(r, q)[e]",
    versions {
        BATCH_MAT_MUL_REDUCE_SCATTER_ALLTO_ALL = "aclnnBatchMatMulReduceScatterAlltoAll"
            in "aclnn_batch_mat_mul_reduce_scatter_allto_all.h";
    }
    parameters {
        /// `[L, P * C, M]`.
        x "x": tensor(HALVES),
        /// `[L, M, H]` of that dtype, with any strides.
        weight "weight": tensor(HALVES.any_strides()),
        /// `[L, n]` or `[L, 1, n]`, where n is the width of `out`. It has x's dtype or is f32.
        bias "biasOptional": tensor(FLOAT) = null,
        /// The ranks that share the experts.
        ep "groupEp": group(),
        /// The ranks that share each expert's weight, if there are several.
        tp "groupTp": group() = null,
        /// P, the size of `groupEp`.
        ep_size "epWorldSize": value(usize),
        /// Tp, the size of `groupTp`, or 0 or 1 without it.
        tp_size "tpWorldSize": value(usize) = (1),
        /// Whether the ranks of `groupTp` share the tokens' columns (0) or their rows (1).
        shard_type "shardType": value(usize) = (0),
        /// `[P * L, C, h]` with h = H / Tp, or for `shardType` 1 `[P * L, c, H]` with c = C / Tp.
        out "out": output(HALVES),
    }
    lower: multiply_and_scatter,
    reference: reference::collectives::all_to_all::scatter_batch,
    samples: reference::collectives::all_to_all::scatter_batch_samples,
}

/// By `actType`.
const ACTIVATIONS: [Option<&str>; 5] = [None, Some("gelu"), Some("silu"), Some("relu"), Some("quick_gelu")];

fn gather_and_multiply<'a>(args: &GatherBatch<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &GatherBatch { x, weight, out, .. } = args;
    let sharding = Sharding::new(&args.ep, args.ep_size, args.tp.as_ref(), args.tp_size, args.shard_type)?;
    let activation = ACTIVATIONS[selector("activation", args.activation, ACTIVATIONS.len() - 1)?];
    let whole @ [local, rows, hidden] = sharding.joined(x)?;
    let [_, _, columns] = expect::axes("weight", &weight, ["L", "H", "M"])?;
    typed("weight", &weight, &[x.dtype()], &[local, hidden, columns])?;
    let bias = bias_matrix(args.bias, x, [local, columns])?;
    typed("out", &out, &[x.dtype()], &[local, rows, columns])?;
    args.product.iter().try_for_each(|product| like("product", product, &out))?;
    let gathered = args.gathered.map_or_else(|| steps.scratch(x.dtype(), &whole), Ok)?;
    typed("gathered", &gathered, &[x.dtype()], &whole)?;

    let shards = sharding.shards(gathered)?;
    let shape = &shards.shape()[1..];
    let arrived =
        if sharding.tp.is_some() { steps.scratch(x.dtype(), shape)? } else { shards.reshape(shape)? };
    leading_to(sharding.tp, steps, |steps| {
        steps.call(&mc2::ALL_TO_ALL, args![x: x.reshape(shape)?, group: sharding.ep], &[arrived])
    })?;
    if let Some(group) = sharding.tp {
        steps.call(&mc2::ALL_GATHER, args![x: arrived.with_axis(0)?, group], &[shards])?;
    }

    let product = args.product.unwrap_or(out);
    multiply([gathered, weight, product], bias, steps)?;
    match activation {
        Some(activation) => steps.call(&add::ACTIVATE, args![x: product, activation], &[out]),
        None if args.product.is_some() => steps.convert(product, out),
        None => Ok(()),
    }
}

fn multiply_and_scatter<'a>(args: &ScatterBatch<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &ScatterBatch { x, weight, out, .. } = args;
    let sharding = Sharding::new(&args.ep, args.ep_size, args.tp.as_ref(), args.tp_size, args.shard_type)?;
    let [local, rows, inner] = expect::axes("x", &x, ["L", "P * C", "M"])?;
    let [_, _, hidden] = expect::axes("weight", &weight, ["L", "M", "H"])?;
    typed("weight", &weight, &[x.dtype()], &[local, inner, hidden])?;
    let [row_parts, column_parts] = sharding.parts();
    ensure!(
        rows.is_multiple_of(row_parts),
        Shape,
        "x",
        format!("rows that {row_parts} ranks can share equally"),
        x
    );
    let expected = || format!("columns that {column_parts} ranks can share equally");
    ensure!(hidden.is_multiple_of(column_parts), Shape, "weight", expected(), weight);
    let own_rows = rows / row_parts;
    let own_columns = hidden / column_parts;
    typed("out", &out, &[x.dtype()], &[sharding.ep_size.saturating_mul(local), own_rows, own_columns])?;
    let bias = bias_matrix(args.bias, x, [local, own_columns])?;

    let product = steps.scratch(x.dtype(), &[local, rows, hidden])?;
    multiply([x, weight, product], bias.filter(|_| sharding.tp.is_none()), steps)?;
    let shards = sharding.shards(product)?;
    let shape = &shards.shape()[1..];
    let sum = if sharding.tp.is_some() { steps.scratch(x.dtype(), shape)? } else { shards.reshape(shape)? };
    if let Some(group) = sharding.tp {
        leading_to(Some(sharding.ep), steps, |steps| {
            steps.call(&mc2::REDUCE_SCATTER, args![x: shards, group], &[sum.with_axis(0)?])
        })?;
        if let Some(bias) = bias {
            steps.rows("add the bias", [sum], &|row, [to]| {
                to.compute([to.numbers(), bias.row(row / own_rows % local)], |[sum, bias]| sum + bias)
            })?;
        }
    }
    steps.call(&mc2::ALL_TO_ALL, args![x: sum, group: sharding.ep], &[out.reshape(shape)?])
}

/// How the experts' rows are shared among the ranks of both groups.
struct Sharding<'g> {
    ep: &'g Handle,
    ep_size: usize,
    /// `None` if it has one rank.
    tp: Option<&'g Handle>,
    tp_size: usize,
    /// Whether the ranks of `tp` share the rows, and not the columns.
    by_rows: bool,
}

impl<'g> Sharding<'g> {
    fn new(
        ep: &'g Handle,
        ep_size: usize,
        tp: Option<&'g Handle>,
        tp_size: usize,
        shard_type: usize,
    ) -> Result<Self> {
        check_size("ep_size", ep, ep_size)?;
        let tp = tensor_parallel(tp, tp_size, ep)?;
        let by_rows = selector("shard_type", shard_type, 1)? == 1;
        Ok(Self { ep, ep_size, tp, tp_size: tp_size.max(1), by_rows })
    }

    /// Into how many shards an expert's rows and its columns are cut.
    fn parts(&self) -> [usize; 2] {
        if self.by_rows { [self.ep_size * self.tp_size, 1] } else { [self.ep_size, self.tp_size] }
    }

    /// `[L, P * C, H]`, for one rank's shards of all experts.
    fn joined(&self, x: Operand) -> Result<[usize; 3]> {
        let [experts, rows, columns] = expect::axes("x", &x, ["P * L", "C", "H"])?;
        let ranks = self.ep_size;
        ensure!(
            experts.is_multiple_of(ranks),
            Shape,
            "x",
            format!("experts that {ranks} ranks can share equally"),
            x
        );
        let [row_parts, column_parts] = self.parts();
        Ok([experts / ranks, rows.saturating_mul(row_parts), columns.saturating_mul(column_parts)])
    }

    /// A view of `[L, P * C, H]` as `[Tp, P, L, rows, columns]`, in which each rank of the two groups has a block.
    fn shards<'a>(&self, whole: Operand<'a>) -> Result<Operand<'a>> {
        let &Self { ep_size, tp_size, .. } = self;
        let [local, rows, columns] = expect::axes("x", &whole, ["L", "P * C", "H"])?;
        if self.by_rows {
            return whole
                .reshape(&[local, ep_size, tp_size, rows / ep_size / tp_size, columns])?
                .transpose(0, 2);
        }
        whole
            .reshape(&[local, ep_size, rows / ep_size, tp_size, columns / tp_size])?
            .transpose(0, 3)?
            .transpose(2, 3)
    }
}

/// A bias for products of x, without its middle axis.
fn bias_matrix<'a>(
    bias: Option<Operand<'a>>,
    x: Operand,
    shape @ [local, columns]: [usize; 2],
) -> Result<Option<Operand<'a>>> {
    let Some(bias) = bias else { return Ok(None) };
    let with_middle_axis = [local, 1, columns];
    typed("bias", &bias, &[x.dtype(), F32], if bias.rank() == 3 { &with_middle_axis } else { &shape })?;
    bias.reshape(&shape).map(Some)
}

/// `out[e] = x[e] @ weight[e] + bias[e]`, as a grouped product with equal groups.
fn multiply<'a>(
    [x, weight, out]: [Operand<'a>; 3],
    bias: Option<Operand<'a>>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let [local, rows, columns] = expect::axes("out", &out, ["L", "P * C", "M"])?;
    let ends = steps.scratch(I64, &[local])?;
    steps.rows("find where the experts end", [ends], &|_, [ends]| {
        (0..local).for_each(|expert| ends.set_integer(expert, ((expert + 1) * rows) as i64));
    })?;
    let x = steps.reshaped(x, &[x.rows(), x.width()])?;
    let args = args![x, weight: weight.transpose(1, 2)?, ends, bias];
    let shape = [out.rows(), columns];
    if out.is_dense() {
        return steps.call(&gmm::GROUPED_LINEAR, args, &[out.reshape(&shape)?]);
    }
    let dense = steps.scratch(out.dtype(), &shape)?;
    steps.call(&gmm::GROUPED_LINEAR, args, &[dense])?;
    steps.convert(dense, out)
}
