//! What the options of `pack` mean together.

use opwright_core::{DType, Layout, Result, ensure, expect};
use opwright_gemm::{Affine, Given, Quant, Quantisation, WeightShape};

use crate::Pack;

/// The checked options of one call.
pub(crate) struct Options {
    /// The weight as it is given.
    pub(crate) weight: WeightShape,
    pub(crate) quantisation: Option<Quantisation>,
    /// Given scales and offsets as `[E, rows, groups]`. Either of the first two may be 1.
    pub(crate) scale_extents: [usize; 3],
}

impl Pack<Layout> {
    pub(crate) fn options(&self) -> Result<Options> {
        self.check_companions()?;
        let weight = WeightShape::plain_layout("weight", &self.weight)?;
        let Some(quant) = self.quant else {
            return Ok(Options { weight, quantisation: None, scale_extents: [0; 3] });
        };
        let given = self.scales.map(|scales| Given {
            codes: self.weight.dtype(),
            scales: scales.dtype(),
            offsets: self.offsets.map(|offsets| offsets.dtype()),
            permuted: self.group_indices.is_some(),
        });
        let has_one_scale = |scales: Layout| scales.rank() < self.weight.rank() || scales.width() == 1;
        let has_groups =
            quant == Quant::Int4 || quant == Quant::W4a8 && !self.scales.is_some_and(has_one_scale);
        let group = self.group_size.or(has_groups.then_some(Affine::GROUPS[0]));
        let quantisation = Quantisation::new(quant, group, weight.inner, given)?;

        let mut scale_extents = [0; 3];
        if let Some(scales) = &self.scales {
            scale_extents = self.scale_extents(scales, &weight, quantisation.groups(weight.inner))?;
            self.offsets.iter().try_for_each(|offsets| expect::shape("offsets", offsets, scales.shape()))?;
        }
        if let Some(indices) = &self.group_indices {
            let shape = [weight.groups, weight.inner];
            let is_shared = indices.rank() == 1 || !weight.grouped;
            expect::shape("group_indices", indices, &shape[usize::from(is_shared)..])?;
            ensure!(u32::try_from(weight.inner).is_ok(), Shape, "group_indices", "a K below 2^32", indices);
        }
        Ok(Options { weight, quantisation: Some(quantisation), scale_extents })
    }

    /// Checks that each option comes with those that it needs.
    fn check_companions(&self) -> Result<()> {
        let has_scales = self.scales.is_some();
        for (name, is_given) in [("group_size", self.group_size.is_some()), ("scales", has_scales)] {
            ensure!(self.quant.is_some() || !is_given, Value, name, "quant to be set with it", "no quant");
        }
        let is_fp8 = self.quant == Some(Quant::Fp8);
        let dtype = self.weight.dtype();
        let (fits, expected) = match (has_scales, is_fp8) {
            (false, _) => (dtype.is_float(), "a floating tensor, or codes with scales"),
            (true, false) => (!dtype.is_float(), "codes of i8 or u8, to go with scales"),
            (true, true) => (dtype == DType::U8, "the bits of fp8 codes as u8, to go with scales"),
        };
        ensure!(fits, Type, "weight", expected, self.weight);
        for (name, is_given) in [
            ("offsets", self.offsets.is_some()),
            ("group_indices", self.group_indices.is_some()),
            ("group_rows", self.group_rows.is_some()),
        ] {
            ensure!(has_scales || !is_given, Value, name, "scales to be given with it", "no scales");
        }
        ensure!(
            !is_fp8 || self.offsets.is_none(),
            Value,
            "offsets",
            "none, since fp8 has no zero points",
            "some"
        );
        ensure!(self.group_rows != Some(0), Value, "group_rows", "at least 1", 0);
        Ok(())
    }

    fn scale_extents(&self, scales: &Layout, weight: &WeightShape, groups: usize) -> Result<[usize; 3]> {
        let is_ungrouped = self.group_size.is_none() && self.group_rows.is_none();
        if self.quant == Some(Quant::Fp8) && is_ungrouped && scales.rank() <= self.weight.rank() {
            let matrices = scales.len();
            if matrices == 1 || weight.grouped && matrices == weight.groups && scales.shape()[0] == matrices {
                return Ok([matrices, 1, 1]);
            }
        }
        let extents = [weight.groups, weight.columns.div_ceil(self.group_rows.unwrap_or(1)), groups];
        let full = &extents[usize::from(!weight.grouped)..];
        let lacks_last_axis = groups == 1 && self.quant != Some(Quant::Int4) && scales.rank() < full.len();
        let shape = &full[..full.len() - usize::from(lacks_last_axis)];
        let expected = || match self.quant {
            Some(Quant::Fp8) if is_ungrouped => format!(
                "the shape {shape:?}, or one number for each matrix, or group_size and group_rows for blocks"
            ),
            Some(Quant::Fp8) if self.group_rows.is_none() => {
                format!("the shape {shape:?}, or group_rows for blocks of several channels")
            }
            _ => format!("the shape {shape:?}"),
        };
        ensure!(scales.shape() == shape, Shape, "scales", expected(), scales);
        Ok(extents)
    }
}
