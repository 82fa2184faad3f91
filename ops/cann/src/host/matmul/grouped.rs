use std::sync::Arc;

use gmm::Activation;
use opwright_core::DType::{Bf16, F16, F32, I8, I32, I64, U8};
use opwright_core::{Accepts, DType, Result, ensure, expect};

use super::groups::{Encoding, Groups};
use super::layer::{Layer, Parts};
use super::product::{Product, Weights, sum_over_rows};
use super::{BIAS, SCALE, as_pairs};
use crate::host::{
    ANY, FLOAT32, HALVES, INT64, absent, only, or_scalar, present, selector, typed, unsupported, with_an_axis,
};
use crate::lowering::{List, Numbers, Operand, Steps};
use crate::reference;

const ROWS: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I8]);
const WEIGHT: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I8, U8, I32]).coded();
const RESULT: Accepts = Accepts::dtypes(&[F32, F16, Bf16, I8, I32]);

const ACTIVATIONS: [Option<Activation>; 6] = [
    None,
    Some(Activation::Relu),
    Some(Activation::GeluTanh),
    Some(Activation::Gelu),
    Some(Activation::QuickGelu),
    Some(Activation::Silu),
];

entry_points! {
    /// Many matrix products in one call.
    ///
    /// A list with something for each group mirrors the weights: one tensor with the axis G in front, or G
    /// tensors without it (`G?`). With floats for x, a weight may be codes that stand for `(code +
    /// antiquantOffset) * antiquantScale`, which may be rounded to x's dtype. Rows that `groupListOptional`
    /// does not cover are not written.
    ///
    /// | `groupType` | x | weight | out | `groupListOptional` |
    /// |---|---|---|---|---|
    /// | -1 | G of `[..., K]` | G of `[K, N]` | G of `[..., N]` | null |
    /// | 0 | `[M, K]` | `[G, K, N]`, or G of `[K, N]` | `[M, N]` | cuts M |
    /// | 0 | G of `[rows, K]` | G of `[K, N]` | `[all rows, N]` | null, or agrees |
    /// | 2 | `[M, K]` | `[K, N]` | `[G, M, N]` | cuts K |
    /// | 2 | `[M, K]` | G of `[part of K, N]` | G of `[M, N]` | null |
    struct GroupedMatmul, GroupedMatmulValues;
    formula: "out = x @ weight + bias\n\
              for x of i8, into f16 or bf16: activation((x @ weight + bias) * scale * perTokenScale)\n\
              into i8: i8((x @ weight + bias) * scale + its packed offset)\n\
              into i32: x @ weight + bias\n\
              for x of i8 and a weight of i4: activation(((x - 8) @ (weight * scale) + bias) * perTokenScale)",
    versions {
        GROUPED_MATMUL_V4 = "aclnnGroupedMatmulV4" in "aclnn_grouped_matmul_v4.h", Version::without("tuning");
        GROUPED_MATMUL_V5 = "aclnnGroupedMatmulV5" in "aclnn_grouped_matmul_v5.h";
    }
    parameters {
        /// The rows.
        x "x": tensors(ROWS),
        /// With any strides: of x's dtype, i8 or i4. An element of i32 holds eight of i4.
        weight "weight": tensors(WEIGHT),
        /// `[G?, N]`: of x's dtype, f32 for bf16, or i32 for i8. A floating one for i8 is added after the
        /// scales. For i8 times i4 it is f32.
        bias "biasOptional": tensors(BIAS) = null,
        /// For x of i8: `[G?, N]`. It is f32 for f16, bf16 or f32 for bf16, packed for i8, and null for i32.
        /// For a weight of i4 it may be `[G?, Q, N]` too, and has an f32 in the low half of each word.
        scale "scaleOptional": tensors(SCALE) = null,
        /// Null.
        offset "offsetOptional": tensors(ANY) = null => Reserved,
        /// `[G?, N]`, or `[G?, Q, N]` for Q equal runs of the weight's rows, of x's dtype.
        antiquant_scale "antiquantScaleOptional": tensors(HALVES) = null,
        /// Like those scales. It is added to the codes.
        antiquant_offset "antiquantOffsetOptional": tensors(HALVES) = null,
        /// For x of i8 into f16 or bf16: one tensor, with a number for each row of all groups.
        row_scale "perTokenScaleOptional": tensors(or_scalar(FLOAT32)) = null,
        /// `[G]`, or `[G, 2]` for pairs.
        group_list "groupListOptional": tensor(INT64) = null,
        /// Null.
        activation_input "activationInputOptional": tensors(ANY) = null => Reserved,
        /// Null.
        activation_scale "activationQuantScaleOptional": tensors(ANY) = null => Reserved,
        /// Null.
        activation_offset "activationQuantOffsetOptional": tensors(ANY) = null => Reserved,
        /// Whether `out` has a tensor for each group (0 or 1), or one for all (2 or 3).
        split_item "splitItem": value(usize),
        /// Whether the groups cut nothing (-1), M (0) or K (2).
        group_type "groupType": value(i64),
        /// Whether the list has cumulative ends (0), sizes (1), or pairs of a group and its size (2).
        list_type "groupListType": value(usize) = (0),
        /// For x of i8 into f16 or bf16: none (0), relu, gelu by tanh, gelu by erf, fastgelu or silu (5).
        activation "actType": value(usize) = (0),
        /// A hint, which is not needed.
        tuning "tuningConfigOptional" mut: value(Arc<[i64]>) = null => Ignored,
        /// Of x's dtype, unless that is i8.
        out "out" mut: outputs(RESULT),
        /// Null.
        activation_out "activationFeatureOutOptional" mut: outputs(ANY) = null => Reserved,
        /// Null.
        scale_out "dynQuantScaleOutOptional" mut: outputs(ANY) = null => Reserved,
    }
    lower: grouped_matmul,
    reference: reference::grouped::grouped_matmul,
    samples: reference::grouped::grouped_matmul_samples,
}

entry_points! {
    /// Adds a weight's gradient for each group of rows to what is there.
    struct MatmulAdd, MatmulAddValues;
    formula: "yRef[g] += x[rows of g]^T @ weight[rows of g]",
    versions {
        GROUPED_MATMUL_ADD = "aclnnGroupedMatmulAdd" in "aclnn_grouped_matmul_add.h";
    }
    parameters {
        /// `[K, M]`.
        x "x": tensor(HALVES),
        /// `[K, N]`, of x's dtype.
        weight "weight": tensor(HALVES),
        /// `[G]`: cumulative ends along K.
        group_list "groupList": tensor(INT64),
        /// `[G, M, N]` or `[G * M, N]`.
        y "yRef" mut: updated(FLOAT32),
        /// True.
        transpose_x "transposeX": value(bool) = (true) => Reserved,
        /// False.
        transpose_weight "transposeWeight": value(bool) = (false) => Reserved,
        /// 2.
        group_type "groupType": value(i64) = (2) => Reserved,
    }
    lower: matmul_add,
    reference: reference::grouped::matmul_add,
    samples: reference::grouped::matmul_add_samples,
}

/// A call whose lists have been checked, and have dense rows.
struct Call<'a> {
    dtype: DType,
    weight: List<'a>,
    /// The bias, the scales, and the antiquant scales and offsets.
    others: [Option<List<'a>>; 4],
    row_scale: Option<Operand<'a>>,
    activation: Option<Activation>,
}

const OTHERS: [&str; 4] = ["bias", "scale", "antiquant_scale", "antiquant_offset"];

fn one<'a>(name: &str, list: List<'a>) -> Result<Operand<'a>> {
    has_len(name, list, 1).map(|()| list.get(0))
}

fn has_len(name: &str, list: List, len: usize) -> Result<()> {
    ensure!(list.len() == len, Shape, name, format!("a list of {len}"), format!("one of {}", list.len()));
    Ok(())
}

/// Adds the extents of a list's members.
fn add_up(total: usize, extent: Result<usize>) -> Result<usize> {
    let total = total + extent?;
    ensure!(isize::try_from(total).is_ok(), Shape, "x", "sizes whose sum fits 63 bits", total);
    Ok(total)
}

impl<'a> Call<'a> {
    fn new(args: &GroupedMatmul<'a>, out: DType, steps: &mut Steps<'a>) -> Result<Self> {
        let (dtype, weight) = (args.x.get(0).dtype(), args.weight);
        ensure!(weight.len() > 0, Shape, "weight", "at least one tensor", "an empty list");
        weight
            .iter()
            .try_for_each(|member| typed("weight", &member, &[weight.get(0).dtype()], member.shape()))?;
        let mut others = [args.bias, args.scale, args.antiquant_scale, args.antiquant_offset];
        for (name, list) in OTHERS.into_iter().zip(&mut others) {
            *list = list
                .map(|list| has_len(name, list, weight.len()).and_then(|()| steps.densify(name, list)))
                .transpose()?;
        }

        let [bias, scale] = [0, 1].map(|index| others[index].map(|list| list.get(0)));
        let is_i4 = dtype == I8 && matches!(weight.get(0).dtype(), U8 | I32);
        let scales: &[DType] = match out {
            _ if is_i4 => &[I64],
            F16 => &[F32],
            Bf16 => &[Bf16, F32],
            I8 => &[I64],
            _ => &[],
        };
        let outs = match dtype {
            I8 if is_i4 => &[F16, Bf16][..],
            I8 => &[F16, Bf16, I8, I32],
            _ => &[dtype],
        };
        typed("out", &args.out.get(0), outs, args.out.get(0).shape())?;
        if dtype == I8 && out == I32 {
            absent("scale", &scale, " for an output of i32")?;
        } else if dtype == I8 {
            present("scale", scale, "for x of i8")
                .and_then(|scale| typed("scale", &scale, scales, scale.shape()))?;
        }
        let row_scale = args
            .row_scale
            .map(|list| {
                steps
                    .densify("row_scale", list)
                    .and_then(|list| one("row_scale", list))
                    .and_then(with_an_axis)
            })
            .transpose()?;
        let activation = ACTIVATIONS[selector("activation", args.activation, 5)?];
        if dtype != I8 || !out.is_float() {
            absent("row_scale", &row_scale, " unless x is i8 and out is floating")?;
            only("activation", args.activation, 0)?;
        }
        if let Some(bias) = bias.filter(|_| !out.is_float()) {
            typed("bias", &bias, &[I32], bias.shape())?;
        }
        Ok(Self { dtype, weight, others, row_scale, activation })
    }

    /// The weight with this index, to multiply rows that are `inner` long.
    fn layer(&self, index: usize, stacked: bool, inner: usize) -> Result<Layer<'a>> {
        let [bias, scale, scales, offsets] =
            std::array::from_fn(|which| (OTHERS[which], self.others[which].map(|list| list.get(index))));
        let weight = as_pairs(self.weight.get(index))?;
        Parts { stacked, weight: ("weight", weight), bias, scale, antiquant: [scales, offsets] }
            .check(self.dtype, inner)
    }

    /// The rows of `x` are those from `first` on among all.
    fn multiply(
        &self,
        product: Product<'a, '_>,
        first: usize,
        out: Operand,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        if self.dtype != I8 {
            return product.lower(out, steps);
        }
        if out.dtype() == I32 {
            return product.exact(out, steps);
        }
        let row_scale =
            self.row_scale.map(|scales| scales.slice(0, first..first + out.rows())).transpose()?;
        let values = product.scaled(out.width(), row_scale, steps)?;
        product.for_rows("activate and round", [values, out], steps, |_, layer, place, [values, out]| {
            self.activation.into_iter().for_each(|activation| values.activate(activation));
            let offsets = layer
                .scale
                .as_ref()
                .filter(|scale| scale.dtype() == I64)
                .map(|scale| scale.row(place).offsets());
            out.compute([values.numbers(), offsets.unwrap_or(Numbers::all(-0.0))], |[value, offset]| {
                value + offset
            });
        })
    }

    /// The product of one group, whose shapes alone say where it is.
    fn multiply_one(
        &self,
        group: usize,
        x: Operand<'a>,
        first: usize,
        out: Operand,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let layer = self.layer(group, false, x.width())?;
        expect::shape("out", &out, x.with_width(layer.columns)?.shape())?;
        self.multiply(Product { x, weights: Weights::Stack(&layer), groups: None }, first, out, steps)
    }

    fn check_rows(&self, rows: usize) -> Result<()> {
        self.row_scale.iter().try_for_each(|scales| expect::shape("row_scale", scales, &[rows]))
    }

    /// One x, whose rows a list cuts.
    fn cut_rows(
        &self,
        x: Operand<'a>,
        (list, encoding): (Operand, Encoding),
        out: Operand,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let [rows, inner] = expect::axes("x", &x, ["M", "K"])?;
        let stacked = self.weight.len() == 1 && self.weight.get(0).rank() % 2 == 1;
        let (first, each) = (self.layer(0, stacked, inner)?, |group| self.layer(group, false, inner));
        expect::shape("out", &out, &[rows, first.columns])?;
        for group in 1..self.weight.len() {
            ensure!(
                each(group)?.columns == first.columns,
                Shape,
                "weight",
                format!("{} columns in each", first.columns),
                self.weight.get(group)
            );
        }
        self.check_rows(rows)?;
        let (weights, count) = if stacked {
            (Weights::Stack(&first), first.groups())
        } else {
            (Weights::Each(&each), self.weight.len())
        };
        let groups = Some(Groups::read(("group_list", list), encoding, [count, rows], false, steps)?);
        self.multiply(Product { x, weights, groups }, 0, out, steps)
    }

    /// An x for each group, whose results are joined.
    fn join_rows(
        &self,
        x: List<'a>,
        list: Option<(Operand, Encoding)>,
        out: Operand,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        has_len("x", x, self.weight.len())?;
        let rows =
            x.iter().map(|x| expect::axes("x", &x, ["M", "K"]).map(|[rows, _]| rows)).try_fold(0, add_up)?;
        expect::shape("out", &out, &[rows, out.width()])?;
        self.check_rows(rows)?;
        let starts =
            || x.iter().scan(0, |next, x| Some((std::mem::replace(next, *next + x.rows()), x))).enumerate();
        if let Some((list, encoding)) = list {
            let groups = Groups::read(("group_list", list), encoding, [x.len(), rows], true, steps)?;
            steps.serial("compare the groups", [], |[]| {
                starts().try_for_each(|(group, (first, x))| {
                    let (own, listed) = (first..first + x.rows(), groups.rows(group));
                    let agree = own == listed || own.is_empty() && listed.is_empty();
                    ensure!(
                        agree,
                        Index,
                        "group_list",
                        format!("the rows {own:?} for group {group}, as in x"),
                        format!("{listed:?}")
                    );
                    Ok(())
                })
            })?;
        }
        starts().try_for_each(|(group, (first, x))| {
            self.multiply_one(group, x, first, out.slice(0, first..first + x.rows())?, steps)
        })
    }

    /// One x, whose columns a list cuts, as it does the rows of one weight.
    fn cut_inner(
        &self,
        x: Operand<'a>,
        (list, encoding): (Operand, Encoding),
        out: Operand,
        steps: &mut Steps<'a>,
    ) -> Result<()> {
        let ([rows, inner], weight) = (expect::axes("x", &x, ["M", "K"])?, one("weight", self.weight)?);
        if !weight.dtype().is_float() {
            return Err(unsupported("weight", "floats, where a list cuts K", weight));
        }
        let (columns, count) =
            (self.layer(0, false, inner)?.columns, list.shape().first().copied().unwrap_or(0));
        expect::shape("out", &out, &[count, rows, columns])?;
        let groups = Groups::read(("group_list", list), encoding, [count, inner], false, steps)?;
        let operands =
            [steps.reshaped(x.transpose(0, 1)?, &[inner, rows])?, steps.reshaped(weight, &[inner, columns])?];
        sum_over_rows(operands, groups, false, out, steps)
    }

    /// One x, whose columns the rows of the weights cut.
    fn split_inner(&self, x: Operand<'a>, out: List<'a>, steps: &mut Steps<'a>) -> Result<()> {
        let [rows, inner] = expect::axes("x", &x, ["M", "K"])?;
        has_len("out", out, self.weight.len())?;
        self.check_rows(rows)?;
        let depth = |weight: Operand| expect::axes("weight", &weight, ["K", "N"]).map(|[depth, _]| depth);
        let total = self.weight.iter().map(depth).try_fold(0, add_up)?;
        ensure!(total == inner, Shape, "weight", format!("{inner} rows in all, like x's columns"), total);
        let (x, mut first) = (steps.reshaped(x, x.shape())?, 0);
        for (group, weight) in self.weight.iter().enumerate() {
            self.multiply_one(group, x.slice(1, first..first + weight.rows())?, 0, out.get(group), steps)?;
            first += weight.rows();
        }
        Ok(())
    }
}

fn grouped_matmul<'a>(args: &GroupedMatmul<'a>, steps: &mut Steps<'a>) -> Result<()> {
    // Where the groups cut K, x is usually a transposed view, which suits that product as it is.
    let x = if args.group_type == 2 && args.x.len() == 1 { args.x } else { steps.densify("x", args.x)? };
    let out = steps.densify("out", args.out)?;
    let call = Call::new(args, out.get(0).dtype(), steps)?;
    let encoding =
        [Encoding::Ends, Encoding::Sizes, Encoding::Pairs][selector("list_type", args.list_type, 2)?];
    let (list, joined) =
        (args.group_list.map(|list| (list, encoding)), selector("split_item", args.split_item, 3)? >= 2);
    if args.group_type == 2 {
        absent("bias", &call.others[0], " where the groups cut K")?;
        selector("list_type", args.list_type, 1)?;
    }
    match (args.group_type, joined, list) {
        (-1, false, None) => {
            has_len("x", x, call.weight.len())?;
            has_len("out", out, x.len())?;
            call.check_rows(x.iter().map(|x| Ok(x.rows())).try_fold(0, add_up)?)?;
            let mut first = 0;
            for (group, x) in x.iter().enumerate() {
                ensure!(x.rank() >= 2, Shape, "x", "at least two axes", x);
                call.multiply_one(group, x, first, out.get(group), steps)?;
                first += x.rows();
            }
        }
        (0, true, Some(list)) if x.len() == 1 => call.cut_rows(x.get(0), list, one("out", out)?, steps)?,
        (0, true, None) if x.len() == 1 && (call.weight.len() > 1 || call.weight.get(0).rank() % 2 == 1) => {
            present("group_list", None, "to cut the rows of one x")?
        }
        (0, true, _) => call.join_rows(x, list, one("out", out)?, steps)?,
        (2, true, _) => call.cut_inner(
            one("x", x)?,
            present("group_list", list, "to cut K for one output")?,
            one("out", out)?,
            steps,
        )?,
        (2, false, None) => call.split_inner(one("x", x)?, out, steps)?,
        (-1 | 2, false, Some(_)) => absent("group_list", &list, " for an output of each group")?,
        (-1, true, _) => {
            return Err(unsupported("split_item", "0 or 1, for a groupType of -1", args.split_item));
        }
        (0, false, _) => {
            return Err(unsupported("split_item", "2 or 3, for a groupType of 0", args.split_item));
        }
        (other, ..) => return Err(unsupported("group_type", "-1, 0 or 2", other)),
    }
    steps.write_back(out)
}

fn matmul_add<'a>(args: &MatmulAdd<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &MatmulAdd { x, weight, group_list, y, .. } = args;
    let ([inner, rows], [count]) =
        (expect::axes("x", &x, ["K", "M"])?, expect::axes("group_list", &group_list, ["G"])?);
    expect::shape("weight", &weight, &[inner, weight.width()])?;
    if y.shape() != [count.saturating_mul(rows), weight.width()] {
        expect::shape("y", &y, &[count, rows, weight.width()])?;
    }
    let groups = Groups::read(("group_list", group_list), Encoding::Ends, [count, inner], false, steps)?;
    sum_over_rows([x, weight], groups, true, y, steps)
}
