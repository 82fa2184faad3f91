//! What becomes of a call's weights before it is timed.

use anyhow::Result;
use opwright::{Context, Draw, Tensor};

use crate::call::{Call, Packer};

pub trait Packing {
    /// The name of its mode or format, if it quantises.
    fn quant(&self) -> Option<&'static str>;

    fn pack(&self, weight: &Tensor, draw: &mut Draw, context: &Context) -> Result<Tensor>;

    fn multiplies_integers(&self) -> bool {
        !matches!(self.quant(), None | Some("int8" | "int4" | "fp8"))
    }
}

/// `options` are those of `pack`, but that `quant` may also name a block format.
#[cfg_attr(not(feature = "gmm"), expect(unused_variables, reason = "such a build has no block formats"))]
pub fn packing(options: &[String], call: &Call) -> Result<Box<dyn Packing>> {
    #[cfg(feature = "gmm")]
    if let Some(format) = super::blocks::format(options, call)? {
        return Ok(Box::new(format));
    }
    Ok(Box::new(Packer::new(options)?))
}

/// It keeps or quantises the weights' values.
impl Packing for Packer {
    fn quant(&self) -> Option<&'static str> {
        self.quant()
    }

    fn pack(&self, weight: &Tensor, _: &mut Draw, context: &Context) -> Result<Tensor> {
        self.pack(weight, context)
    }
}
