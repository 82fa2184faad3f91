use opwright_core::{Hardware, Layout, Phase, Result, Split, Tiling, Work};

use crate::Unpermute;

/// The tiling of [`unpermute`](crate::unpermute()).
pub struct UnpermuteTiling {
    /// Over tokens. One thread adds all of a token's rows, which keeps the order of the sum fixed.
    pub(crate) split: Split,
}

pub(crate) fn unpermute(
    args: &Unpermute<Layout>,
    outputs: &[Layout],
    hardware: &Hardware,
) -> Result<UnpermuteTiling> {
    Ok(UnpermuteTiling::new(&args.slots, &outputs[0], hardware))
}

impl UnpermuteTiling {
    /// For these slots and this output.
    pub fn new(slots: &Layout, out: &Layout, hardware: &Hardware) -> Self {
        let work = Work::bytes(out.bytes().saturating_mul(slots.width() + 1));
        Self { split: Split::even(if out.is_empty() { 0 } else { slots.rows() }, work, hardware) }
    }
}

impl Tiling for UnpermuteTiling {
    fn phases(&self) -> Vec<Phase> {
        vec![Phase::new("add rows", "gather", self.split)]
    }
}
