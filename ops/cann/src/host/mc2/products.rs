//! Matrix products that are summed over the ranks, or whose rows are gathered from them.

use mc2::Group;
use mc2::variants::{GatherTiling, ReduceTiling, all_gather, all_reduce, reduce_scatter};
use opwright_core::{Handle, Result, choice, ensure, expect};

use crate::host::{HALVES, like, typed};
use crate::lowering::{Operand, Steps};
use crate::reference;

choice! {
    /// How the ranks' products are joined.
    pub enum Reduction {
        /// They are added.
        Sum = "sum",
    }
}

entry_points! {
    /// Multiplies on every rank, and gives every rank the sum.
    ///
    /// Each rank adds its own bias, so the same one on all counts W times. The sum is kept in f32, in rank
    /// order.
    struct AllReduce, AllReduceValues;
    formula: "output = sum(x1[r] @ x2[r] + bias[r] for r in ranks)",
    versions {
        MATMUL_ALL_REDUCE = "aclnnMatmulAllReduce" in "aclnn_matmul_all_reduce.h";
    }
    parameters {
        /// `[m, k]` or `[b, s, k]`.
        x "x1": tensor(HALVES),
        /// `[k, n]` of that dtype, with any strides.
        weight "x2": tensor(HALVES.any_strides()),
        /// `[n]`, of that dtype.
        bias "bias": tensor(HALVES) = null,
        /// The ranks.
        group "group": group(),
        /// How the products are joined.
        reduction "reduceOp": value(Reduction) = (Reduction::Sum) => Reserved,
        /// A hint, which is not needed.
        turns "commTurn": value(i64) = (0) => Ignored,
        /// 1.
        stream_mode "streamMode": value(i64) = (1) => Reserved,
        /// Like x1, with n for k.
        out "output": output(HALVES),
    }
    lower: matmul_all_reduce,
    reference: reference::collectives::products::all_reduce,
    samples: reference::collectives::products::all_reduce_samples,
}

entry_points! {
    /// Multiplies on every rank, and gives each rank its block of the rows of the sum.
    ///
    /// Each rank adds its own bias, so the same one on all counts W times. The sum is kept in f32, in rank
    /// order.
    struct ReduceScatter, ReduceScatterValues;
    formula: "output = split(sum(x1[r] @ x2[r] + bias[r] for r in ranks), W)[rank]",
    versions {
        MATMUL_REDUCE_SCATTER = "aclnnMatmulReduceScatter" in "aclnn_matmul_reduce_scatter.h";
    }
    parameters {
        /// `[m, k]`, where W divides m.
        x "x1": tensor(HALVES),
        /// `[k, n]` of that dtype, with any strides.
        weight "x2": tensor(HALVES.any_strides()),
        /// `[n]`, of that dtype.
        bias "bias": tensor(HALVES) = null,
        /// The ranks.
        group "group": group(),
        /// How the products are joined.
        reduction "reduceOp": value(Reduction) = (Reduction::Sum) => Reserved,
        /// A hint, which is not needed.
        turns "commTurn": value(i64) = (0) => Ignored,
        /// 1.
        stream_mode "streamMode": value(i64) = (1) => Reserved,
        /// `[m / W, n]`.
        out "output": output(HALVES),
    }
    lower: matmul_reduce_scatter,
    reference: reference::collectives::products::reduce_scatter,
    samples: reference::collectives::products::reduce_scatter_samples,
}

entry_points! {
    /// Stacks the rows of every rank, and multiplies them by this rank's weight.
    struct AllGather, AllGatherValues;
    formula: "gatherOut = concat(x1[r] for r in ranks)\noutput = gatherOut @ x2 + bias",
    versions {
        ALL_GATHER_MATMUL = "aclnnAllGatherMatmul" in "aclnn_all_gather_matmul.h";
    }
    parameters {
        /// `[m, k]`.
        x "x1": tensor(HALVES),
        /// `[k, n]` of that dtype, with any strides.
        weight "x2": tensor(HALVES.any_strides()),
        /// `[n]`, of that dtype.
        bias "bias": tensor(HALVES) = null,
        /// The ranks.
        group "group": group(),
        /// 0.
        gather_index "gatherIndex": value(i64) = (0) => Reserved,
        /// A hint, which is not needed.
        turns "commTurn": value(i64) = (0) => Ignored,
        /// 1.
        stream_mode "streamMode": value(i64) = (1) => Reserved,
        /// `[W * m, n]`.
        out "output": output(HALVES),
        /// `[W * m, k]`. An empty one is as null.
        gathered "gatherOut": output(HALVES) = null,
    }
    lower: all_gather_matmul,
    reference: reference::collectives::products::all_gather,
    samples: reference::collectives::products::all_gather_samples,
}

/// The operands that all of them have.
pub(super) struct Product<'a, 'g> {
    pub(super) x: Operand<'a>,
    /// `[n, k]`.
    pub(super) weight: Operand<'a>,
    bias: Option<Operand<'a>>,
    group: &'g Handle,
    ranks: usize,
}

impl<'a, 'g> Product<'a, 'g> {
    pub(super) fn new(
        [x, weight]: [Operand<'a>; 2],
        bias: Option<Operand<'a>>,
        group: &'g Handle,
    ) -> Result<Self> {
        ensure!(matches!(x.rank(), 2 | 3), Shape, "x", "two or three axes", x);
        typed("weight", &weight, &[x.dtype()], &[x.width(), weight.width()])?;
        bias.iter().try_for_each(|bias| typed("bias", bias, &[x.dtype()], &[weight.width()]))?;
        Ok(Self {
            x,
            weight: weight.transpose(0, 1)?,
            bias,
            group,
            ranks: Group::from_handle(group)?.world_size(),
        })
    }

    pub(super) fn reduce(&self, scatters: bool, out: Operand, steps: &mut Steps) -> Result<()> {
        let &Self { ref x, ref weight, ref bias, group, ranks } = self;
        let tile = |hardware: &_| ReduceTiling::with_every_bias([x, weight], ranks, scatters, hardware);
        steps.kernel([out], tile, |tiling, out, context, workspace| {
            let (x, weight, group) = (x.view(), weight.view(), group.clone());
            if scatters {
                let call = bias
                    .iter()
                    .fold(mc2::matmul_reduce_scatter(x, weight, group), |call, bias| call.bias(bias.view()));
                return reduce_scatter(&call, out, tiling, context, workspace);
            }
            let call = bias
                .iter()
                .fold(mc2::matmul_all_reduce(x, weight, group), |call, bias| call.bias(bias.view()));
            all_reduce(&call, out, tiling, context, workspace)
        })
    }
}

fn matmul_all_reduce<'a>(
    &AllReduce { x, weight, bias, ref group, out, .. }: &AllReduce<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let product = Product::new([x, weight], bias, group)?;
    like("out", &out, &x.with_width(weight.width())?)?;
    product.reduce(false, out, steps)
}

fn matmul_reduce_scatter<'a>(
    &ReduceScatter { x, weight, bias, ref group, out, .. }: &ReduceScatter<'a>,
    steps: &mut Steps<'a>,
) -> Result<()> {
    let (product, [rows, _]) = (Product::new([x, weight], bias, group)?, expect::axes("x", &x, ["m", "k"])?);
    let fits = rows.is_multiple_of(product.ranks) && u32::try_from(rows).is_ok();
    ensure!(
        fits,
        Shape,
        "x",
        format!("fewer than 2^32 rows, and a multiple of the {} ranks", product.ranks),
        x
    );
    typed("out", &out, &[x.dtype()], &[rows / product.ranks, weight.width()])?;
    product.reduce(true, out, steps)
}

fn all_gather_matmul<'a>(args: &AllGather<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let Product { x, weight, bias, group, ranks } =
        Product::new([args.x, args.weight], args.bias, &args.group)?;
    let ([rows, inner], gathered) = (expect::axes("x", &x, ["m", "k"])?, args.gathered);
    typed("out", &args.out, &[x.dtype()], &[ranks.saturating_mul(rows), weight.rows()])?;
    gathered
        .iter()
        .try_for_each(|gathered| typed("gathered", gathered, &[x.dtype()], &[ranks * rows, inner]))?;
    let outputs = [args.out, gathered.map_or_else(|| steps.scratch(x.dtype(), &[0]), Ok)?];
    steps.kernel(
        outputs,
        |hardware| GatherTiling::new([&x, &weight], ranks, hardware),
        |tiling, outputs, context, workspace| {
            let call = bias
                .iter()
                .fold(mc2::all_gather_matmul(x.view(), weight.view(), group.clone()), |call, bias| {
                    call.bias(bias.view())
                });
            all_gather(&call, &mut outputs[..1 + usize::from(gathered.is_some())], tiling, context, workspace)
        },
    )
}
