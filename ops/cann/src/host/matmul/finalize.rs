use std::sync::Arc;

use opwright_core::DType::{I8, I32, I64, U8};
use opwright_core::{Accepts, INDEX, Result, ensure, expect};

use super::groups::{Encoding, Groups};
use super::layer::{Layer, Parts};
use super::product::{Product, Weights};
use super::{SCALE, as_pairs};
use crate::host::moe::index_in;
use crate::host::{ANY, FLOAT32, HALVES, INT8, INT64, absent, or_scalar, selector, with_an_axis};
use crate::lowering::{Numbers, Operand, Steps};
use crate::reference;

const WEIGHT: Accepts = Accepts::dtypes(&[I8, U8, I32]).any_strides().coded();

entry_points! {
    /// A grouped product of integers, whose rows are weighted and added up for their tokens.
    ///
    /// A token's sum is kept in f32, in the order of the rows. Rows past the last group do not count, and neither do
    /// their indices. Every version takes weights in either format.
    struct FinalizeRouting, FinalizeRoutingValues;
    formula: "c[m] = (x[m] @ weight[g]) * scale[g] * perTokenScale[m]\n\
              for i4: c[m] = ((x[m] - 8) @ (weight[g] * scale[g]) + bias[g] + sum(x[m]) * offset[g]) * perTokenScale[m]\n\
              out = 0\n\
              out[sharedInputOffset + i] += sharedInputWeight * sharedInput[i]\n\
              out[rowIndex[m]] += logit[m] * c[m]",
    versions {
        GROUPED_MATMUL_FINALIZE_ROUTING_V2 = "aclnnGroupedMatmulFinalizeRoutingV2"
            in "aclnn_grouped_matmul_finalize_routing_v2.h",
            Version::without("tuning");
        GROUPED_MATMUL_FINALIZE_ROUTING_V3 = "aclnnGroupedMatmulFinalizeRoutingV3"
            in "aclnn_grouped_matmul_finalize_routing_v3.h";
        GROUPED_MATMUL_FINALIZE_ROUTING_WEIGHT_NZ = "aclnnGroupedMatmulFinalizeRoutingWeightNz"
            in "aclnn_grouped_matmul_finalize_routing_weight_nz.h",
            Version::without("offset antiquant_scale antiquant_offset tuning");
        GROUPED_MATMUL_FINALIZE_ROUTING_WEIGHT_NZ_V2 = "aclnnGroupedMatmulFinalizeRoutingWeightNzV2"
            in "aclnn_grouped_matmul_finalize_routing_weight_nz_v2.h";
    }
    parameters {
        /// `[M, K]`.
        x "x": tensor(INT8),
        /// `[G, K, N]` of i8, which may be `FRACTAL_NZ`, or of i4. An element of i32 holds eight of i4.
        weight "weight": tensor(WEIGHT),
        /// `[G, N]` or `[G, 1, N]`. For i4 it has an f32 in the low half of each word, and may be `[G, Q, N]` for Q
        /// equal runs of K.
        scale "scale": tensor(SCALE),
        /// For i4: `[G, N]`.
        bias "biasOptional": tensor(FLOAT32) = null,
        /// For i4: `[G, N]` or `[G, 1, N]`.
        offset "offsetOptional": tensor(FLOAT32) = null,
        /// Null.
        antiquant_scale "antiquantScaleOptional": tensor(ANY) = null => Reserved,
        /// Null.
        antiquant_offset "antiquantOffsetOptional": tensor(ANY) = null => Reserved,
        /// `[M]`.
        row_scale "perTokenScaleOptional": tensor(or_scalar(FLOAT32)) = null,
        /// `[G]`.
        group_list "groupList": tensor(INT64),
        /// `[Bs, N]`: the results of shared experts, for some consecutive tokens.
        shared "sharedInputOptional": tensor(HALVES) = null,
        /// `[M]`: the weight of each row.
        logit "logit": tensor(FLOAT32),
        /// `[M]`: the token of each row.
        tokens "rowIndex": tensor(INDEX),
        /// 0, for an output of f32.
        dtype "dtype": value(i64) = (0) => Reserved,
        /// The factor of the shared results.
        shared_weight "sharedInputWeight" float: value(f64) = (1.0),
        /// Their first token.
        shared_offset "sharedInputOffset": value(i64) = (0),
        /// False.
        transpose_x "transposeX": value(bool) = (false) => Reserved,
        /// False. The weight may have any strides.
        transpose_weight "transposeW": value(bool) = (false) => Reserved,
        /// Whether the list has cumulative ends (0) or sizes (1).
        list_type "groupListType": value(usize) = (1),
        /// A hint, which is not needed.
        tuning "tuningConfigOptional": value(Arc<[i64]>) = null => Ignored,
        /// `[B, N]`.
        out "out" mut: output(FLOAT32),
    }
    lower: finalize_routing,
    reference: reference::finalize::finalize_routing,
    samples: reference::finalize::samples,
}

/// `[G, 1, N]` as `[G, N]`.
fn without_runs(tensor: Operand) -> Result<Operand> {
    if let &[groups, 1, columns] = tensor.shape() { tensor.reshape(&[groups, columns]) } else { Ok(tensor) }
}

impl<'a> FinalizeRouting<'a> {
    fn layer(&self, inner: usize) -> Result<Layer<'a>> {
        if self.weight.dtype() == I8 {
            absent("bias", &self.bias, " unless the weight is i4")?;
            absent("offset", &self.offset, " unless the weight is i4")?;
        }
        let parts = Parts {
            stacked: true,
            weight: ("weight", as_pairs(self.weight)?),
            bias: ("bias", self.bias),
            scale: ("scale", Some(without_runs(self.scale)?)),
            antiquant: [("", None); 2],
        };
        parts.check(I8, inner)
    }

    /// Links each token's rows in ascending order. Returns each token's first row and each row's next, or -1.
    fn link_rows(&self, groups: Groups, steps: &mut Steps<'a>) -> Result<[Operand<'a>; 2]> {
        let lists = [steps.scratch(I64, &[self.out.rows()])?, steps.scratch(I64, &[self.x.rows()])?];
        steps.serial("list each token's rows", lists, |[first, next]| {
            let (first, next) = (first.as_mut_slice::<i64>(), next.as_mut_slice::<i64>());
            first.fill(-1);
            for row in (0..next.len()).rev().filter(|&row| Groups::of(&Some(groups), row).is_some()) {
                let token = index_in("tokens", &self.tokens, row, 0..first.len() as i64)?;
                next[row] = std::mem::replace(&mut first[token as usize], row as i64);
            }
            Ok(())
        })?;
        Ok(lists)
    }
}

fn finalize_routing<'a>(args: &FinalizeRouting<'a>, steps: &mut Steps<'a>) -> Result<()> {
    let &FinalizeRouting { x, shared, logit, out, .. } = args;
    let row_scale = args.row_scale.map(with_an_axis).transpose()?;
    let [rows, inner] = expect::axes("x", &x, ["M", "K"])?;
    let [tokens, _] = expect::axes("out", &out, ["B", "N"])?;
    let layer = args.layer(inner)?;
    let columns = layer.columns;
    expect::shape("out", &out, &[tokens, columns])?;
    for (name, tensor) in [("row_scale", row_scale), ("logit", Some(logit)), ("tokens", Some(args.tokens))] {
        tensor.iter().try_for_each(|tensor| expect::shape(name, tensor, &[rows]))?;
    }
    let offset = args.offset.map(without_runs).transpose()?;
    offset.iter().try_for_each(|offset| expect::shape("offset", offset, &[layer.groups(), columns]))?;
    if let Some(shared) = shared {
        expect::shape("shared", &shared, &[shared.rows(), columns])?;
        let fits = (0..=tokens as i64 - shared.rows() as i64).contains(&args.shared_offset);
        let expected = || format!("a first token that leaves room for {} of {tokens}", shared.rows());
        ensure!(fits, Value, "shared_offset", expected(), args.shared_offset);
    }

    let encoding = [Encoding::Ends, Encoding::Sizes][selector("list_type", args.list_type, 1)?];
    let groups =
        Groups::read(("group_list", args.group_list), encoding, [layer.groups(), rows], false, steps)?;
    let [first, next] = args.link_rows(groups, steps)?;
    let product = Product { x, weights: Weights::Stack(&layer), groups: Some(groups) };
    let values = product.scaled(columns, row_scale, steps)?;
    if let Some(offset) = offset {
        product.for_rows("add the offsets", [values], steps, |row, _, group, [values]| {
            let sum: i64 = x.view().row::<i8>(row).iter().map(i64::from).sum();
            let factor = sum as f32 * row_scale.map_or(1.0, |scales| scales.float(row));
            values.compute([values.numbers(), offset.row(group)], |[value, offset]| value + factor * offset);
        })?;
    }
    steps.rows("add up each token's rows", [out], &|token, [total]| {
        let own = shared.as_ref().zip(token.checked_sub(args.shared_offset as usize));
        match own.filter(|(shared, row)| *row < shared.rows()) {
            Some((shared, row)) => {
                total.compute([shared.row(row)], |[value]| value * args.shared_weight as f32)
            }
            None => total.clear(),
        }
        let mut link = first.integer(token);
        while let Ok(row) = usize::try_from(link) {
            let weight = Numbers::all(logit.float(row));
            total.compute([total.numbers(), values.row(row), weight], |[total, value, weight]| {
                total + value * weight
            });
            link = next.integer(row);
        }
    })
}
