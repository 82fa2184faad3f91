use opwright_core::{
    Accepts, Context, DType, Draw, Error, ErrorKind, FLOAT, Layout, Output, Result, Serial, Tensor, Token,
    expect, operator,
};

use super::receipt::Receipt;
use super::world_size;
use crate::{MoeDispatch, kernel, moe_dispatch, tiling};

operator! {
    /// Sends the experts' results back the way that `moe_dispatch` brought their rows, and adds up
    /// each token's.
    ///
    /// Results travel in their own dtype and are summed as by `unpermute`: in f32, in the order of the
    /// slots. So the bits do not depend on which rank an expert is on.
    pub fn moe_combine -> MoeCombine, MOE_COMBINE;
    formula: "out[t] = sum(weights[t, j] * result(t, j) for j in range(k))",
    needs: ["moe_dispatch"],
    required {
        /// `[R, H]`: a result for each row that arrived, in the same order. Further rows are ignored.
        rows: tensor(FLOAT),
        /// From this rank's `moe_dispatch`.
        handle: tensor(Accepts::dtypes(&[DType::I32])),
        /// `[T, k]`, like the ids that were dispatched, of the rows' dtype or f32.
        weights: tensor(FLOAT),
        /// The ranks.
        group: handle("Group"),
    }
    optional {}
    outputs {
        /// `[T, H]`: a row for each of this rank's tokens.
        out: Output::new("rows", "[weights.shape[0], rows.shape[1]]"),
    }
    infer: infer,
    tiling: tiling::experts::combine,
    cpu: kernel::cpu::experts::combine,
    ascend: tiling::ascend::combine,
    reference: kernel::reference::combine,
    samples: samples,
}

impl MoeCombine<Layout> {
    pub(crate) fn receipt(&self) -> Result<Receipt> {
        let (slots, ranks) = (expect::axes("weights", &self.weights, ["T", "k"])?, world_size(&self.group)?);
        let receipt = Receipt::with_len(self.handle.len(), ranks, slots).filter(|_| self.handle.rank() == 1);
        let expected = || format!("what moe_dispatch returned for ids of the weights' shape {slots:?}");
        receipt.ok_or_else(|| Error::new(ErrorKind::Shape, "handle", expected(), self.handle))
    }
}

fn infer(args: &MoeCombine<Layout>) -> Result<[Layout; 1]> {
    let [_, hidden] = expect::axes("rows", &args.rows, ["R", "H"])?;
    expect::dtype_or_f32("weights", &args.weights, args.rows.dtype())?;
    Ok([Layout::new(args.rows.dtype(), &[args.receipt()?.tokens, hidden])?])
}

fn samples(draw: &mut Draw) -> Vec<MoeCombine<Tensor>> {
    let (dispatches, context) =
        (super::moe_dispatch::samples(draw), Context::with_token(&Serial, Token::best()));
    let case = |MoeDispatch { x, ids, experts, group, capacity }: MoeDispatch<Tensor>| {
        let dispatched = moe_dispatch(&x, &ids, experts, group.clone()).capacity(capacity).run(&context);
        let (rows, _, handle) = dispatched.expect("the samples of moe_dispatch are valid");
        MoeCombine::new(draw.floats(rows.shape()), handle, draw.parameter(ids.shape()), group)
    };
    dispatches.into_iter().map(case).collect()
}
