//! The engine writes each chunk of f32 products straight into the outbox. It is summed one step later,
//! when the other ranks have had a whole product's time to deliver theirs.

use std::ops::Range;

use opwright_comm::{Group, Inbox, Session};
use opwright_core::{Arena, Context, DType, Definition, Element, Layout, Result, View, ViewMut, with_float};
use opwright_gemm::{Operands, Weight};
use opwright_simd::{Span, SpanMut, dispatch};

use super::streams::{for_runs, sum_in_rank_order};
use crate::kernel::check_biases;
use crate::tiling::reduce::{NormTiling, ReduceTiling, Scheme, relayed_share};
use crate::{
    MATMUL_ALL_REDUCE, MATMUL_ALL_REDUCE_ADD_RMS_NORM, MATMUL_REDUCE_SCATTER, MatmulAllReduce,
    MatmulAllReduceAddRmsNorm, MatmulReduceScatter,
};

const F32: usize = size_of::<f32>();

/// The kernel of [`matmul_all_reduce`](crate::matmul_all_reduce()).
pub fn all_reduce(
    args: &MatmulAllReduce<View>,
    outputs: &mut [ViewMut],
    tiling: &ReduceTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    Reduction { tiling, context, out: &outputs[0] }.run(&MATMUL_ALL_REDUCE, args, workspace.reborrow())
}

/// The kernel of [`matmul_reduce_scatter`](crate::matmul_reduce_scatter()).
pub fn reduce_scatter(
    args: &MatmulReduceScatter<View>,
    outputs: &mut [ViewMut],
    tiling: &ReduceTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let product =
        MatmulAllReduce { x: args.x, weight: args.weight, group: args.group.clone(), bias: args.bias };
    Reduction { tiling, context, out: &outputs[0] }.run(
        &MATMUL_REDUCE_SCATTER,
        &product,
        workspace.reborrow(),
    )
}

pub(crate) fn all_reduce_norm(
    args: &MatmulAllReduceAddRmsNorm<View>,
    outputs: &mut [ViewMut],
    NormTiling { reduced: (region, layout), norm: (scratch, norm), reduce: tiling }: &NormTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let out = ViewMut::from_bytes(workspace.take(*region), *layout)?;
    let scratch = workspace.take(*scratch);
    let product =
        MatmulAllReduce { x: args.x, weight: args.weight, group: args.group.clone(), bias: args.bias };
    Reduction { tiling, context, out: &out }.run(
        &MATMUL_ALL_REDUCE_ADD_RMS_NORM,
        &product,
        workspace.reborrow(),
    )?;
    norm.run_values(context, &args.norm_of(out.view()), outputs, scratch)
}

struct Reduction<'a> {
    tiling: &'a ReduceTiling,
    context: &'a Context<'a>,
    /// Written by this reduction alone.
    out: &'a ViewMut<'a>,
}

impl Reduction<'_> {
    fn run<'a>(
        &self,
        operator: &Definition,
        args: &MatmulAllReduce<View<'a>>,
        mut workspace: Arena<'a>,
    ) -> Result<()> {
        let (Self { tiling, context, out }, group) = (self, Group::from_handle(&args.group)?);
        let weight = Weight::new("weight", args.weight)?;
        let (dtype, rows, columns) = (out.dtype(), args.x.rows(), out.width());
        let terms = format_args!("{} with a product of {dtype}[{rows}, {columns}]", operator.name);
        let mut session = group.begin(terms, (args.bias.is_some() && !tiling.every_bias).into())?;

        let input = tiling.input.prepare(context, args.x, &mut workspace)?;
        let (picks, chunks) = (workspace.take(tiling.picks), tiling.chunks);
        let bias = args.bias.filter(|_| tiling.every_bias || group.rank() == 0);
        for step in 0..chunks.count() + 2 {
            let chunk = |behind: usize| step.checked_sub(behind).filter(|&chunk| chunk < chunks.count());
            if let Some(own) = chunk(0).map(|chunk| chunks.rows(chunk)) {
                let (input, rows) = if tiling.scheme == Scheme::Scattered {
                    let rows = (0..tiling.ranks)
                        .flat_map(|rank| own.clone().map(move |row| rank * out.rows() + row));
                    let count = picks.iter_mut().zip(rows).map(|(pick, row)| *pick = row as u32).count();
                    (input.gather(&picks[..count]), count)
                } else {
                    (input.slice(own.clone())?, own.len())
                };
                let mut products =
                    ViewMut::from_bytes(session.outbox()?, Layout::new(DType::F32, &[rows, columns])?)?;
                let operands = Operands::new(input, weight).bias(bias);
                tiling.product.run(context, &operands, &mut products, &mut workspace.reborrow());
            }
            if step == 0 {
                check_biases(&mut session)?;
            }
            if let Some(chunk) = chunk(0) {
                session.post(|_, to| bytes(self.share(chunk, to), F32))?;
            }
            if let Some(chunk) = chunk(1) {
                self.sum(&mut session, chunk, group.rank())?;
            }
            if let Some(chunk) = chunk(2).filter(|_| tiling.scheme == Scheme::Relayed) {
                self.collect(session.receive()?, chunk);
            }
        }
        session.finish()
    }

    /// The elements of a chunk's products that `rank` sums.
    fn share(&self, chunk: usize, rank: usize) -> Range<usize> {
        let len = self.tiling.chunks.rows(chunk).len() * self.out.width();
        match self.tiling.scheme {
            Scheme::Everyone => 0..len,
            Scheme::Scattered => rank * len..(rank + 1) * len,
            Scheme::Relayed => relayed_share(len, rank, self.tiling.ranks),
        }
    }

    fn sum(&self, session: &mut Session, chunk: usize, rank: usize) -> Result<()> {
        let (len, dtype) = (self.share(chunk, rank).len(), self.out.dtype());
        if self.tiling.scheme != Scheme::Relayed {
            let first = self.tiling.chunks.rows(chunk).start * self.out.width();
            self.sum_into(session.receive()?, self.out, first..first + len);
            return Ok(());
        }
        let (inbox, outbox) = session.receive_with_outbox()?;
        self.sum_into(inbox, &ViewMut::from_bytes(outbox, Layout::new(dtype, &[len])?)?, 0..len);
        session.post(|from, _| 0..self.share(chunk, from).len() * dtype.size())
    }

    fn sum_into(&self, inbox: Inbox, to: &ViewMut, elements: Range<usize>) {
        with_float!(to.dtype(), T => self.for_runs::<T>(to, elements, self.tiling.ranks, |first, run| {
            dispatch!(self.context.token(), |simd| sum_in_rank_order::<_, f32, T>(simd, inbox, first, run))
        }))
    }

    /// Copies the shares that the ranks have summed into the output.
    fn collect(&self, inbox: Inbox, chunk: usize) {
        let start = self.tiling.chunks.rows(chunk).start * self.out.width();
        for (rank, part) in inbox.parts().enumerate() {
            let share = self.share(chunk, rank);
            with_float!(self.out.dtype(), T => {
                self.for_runs::<T>(self.out, start + share.start..start + share.end, 0, |first, run| {
                    run.copy_from(Span::from(part).cast().slice(first..first + run.len()));
                })
            });
        }
    }

    /// [`for_runs`] for elements that are each made from `terms` of f32.
    fn for_runs<T: Element>(
        &self,
        to: &ViewMut,
        elements: Range<usize>,
        terms: usize,
        fill: impl Fn(usize, SpanMut<T>) + Sync,
    ) {
        let split = self.tiling.split(elements.len(), terms);
        // SAFETY: `to` is this reduction's output or its outbox, and nothing else writes either.
        unsafe { for_runs(self.context, split, to, elements, fill) }
    }
}

fn bytes(elements: Range<usize>, size: usize) -> Range<usize> {
    elements.start * size..elements.end * size
}
