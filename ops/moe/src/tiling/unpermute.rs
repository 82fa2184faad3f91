use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work};

use crate::Unpermute;

pub(crate) struct UnpermuteTiling {
    /// Over tokens. One thread adds all of a token's rows, which keeps the order of the sum fixed.
    pub(crate) split: Split,
}

pub(crate) fn unpermute(
    args: &Unpermute<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<UnpermuteTiling> {
    let work = Work::bytes(outputs[0].bytes().saturating_mul(args.slots.width() + 1));
    Ok(UnpermuteTiling { split: Split::even(args.slots.rows(), work, hardware) })
}

impl Tiling for UnpermuteTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("add rows", "gather", self.split)]
    }
}
