//! Each chunk of `x` is posted one step before it is multiplied.

use opwright_comm::{Group, Inbox, Session};
use opwright_core::{Arena, Context, Layout, Result, View, ViewMut, with_float};
use opwright_gemm::{Operands, Weight};
use opwright_simd::{Span, dispatch};

use crate::AllGatherMatmul;
use crate::tiling::gather::GatherTiling;

/// A second output gets the rows that were gathered.
pub fn all_gather(
    args: &AllGatherMatmul<View>,
    outputs: &mut [ViewMut],
    tiling: &GatherTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let (group, x, chunks) = (Group::from_handle(&args.group)?, args.x, tiling.chunks);
    let weight = Weight::new("weight", args.weight)?;
    let mut session = group.begin(format_args!("all_gather_matmul with an x of {}", *x), 0)?;
    let [out, gathered @ ..] = outputs else { unreachable!("there is one output or two") };
    let by_rank = [group.world_size(), x.rows(), out.width()];
    let mut out = out.reborrow().reshape(&by_rank)?;

    for step in 0..=chunks.count() {
        if step < chunks.count() {
            send(&mut session, x.slice(0, chunks.rows(step))?, tiling, context)?;
        }
        if let Some(rows) = step.checked_sub(1).map(|chunk| chunks.rows(chunk)) {
            let (inbox, part, mut workspace) =
                (session.receive()?, x.slice(0, rows.clone())?, workspace.reborrow());
            if let Some(gathered) = gathered.first_mut() {
                let to = gathered.reborrow().reshape(&[by_rank[0], x.rows(), x.width()])?;
                stack(inbox, &part, to.slice(1, rows.clone())?, tiling, context);
            }
            let input = tiling
                .gathered
                .fill(context, x.width(), &mut workspace, |to, _| stack(inbox, &part, to, tiling, context))?;
            let operands = Operands::new(input.slice(0..by_rank[0] * rows.len())?, weight).bias(args.bias);
            tiling.product.run(context, &operands, &mut out.reborrow().slice(1, rows)?, &mut workspace);
        }
    }
    session.finish()
}

fn send(session: &mut Session, rows: View, tiling: &GatherTiling, context: &Context) -> Result<()> {
    let mut outbox = ViewMut::from_bytes(session.outbox()?, rows.dense())?;
    context.for_rows(tiling.split(rows.rows()), [&mut outbox], |own, [to]| {
        with_float!(rows.dtype(), T => own.for_each(|row| to.row::<T>(row).copy_from(rows.row(row))));
    });
    session.post(|_, _| 0..rows.bytes())
}

/// Copies each rank's `part` into `to`, which may be of a wider type.
fn stack(inbox: Inbox, part: &Layout, mut to: ViewMut, tiling: &GatherTiling, context: &Context) {
    let (rows, width, widens) = (part.rows(), part.width(), to.dtype() != part.dtype());
    context.for_rows(tiling.split(inbox.parts().len() * rows), [&mut to], |own, [to]| {
        with_float!(part.dtype(), T => dispatch!(context.token(), |simd| for row in own {
            let from = Span::from(inbox.from(row / rows)).cast::<T>().slice(row % rows * width..(row % rows + 1) * width);
            if widens { to.row::<f32>(row).convert_from(simd, from) } else { to.row::<T>(row).copy_from(from) }
        }))
    });
}
