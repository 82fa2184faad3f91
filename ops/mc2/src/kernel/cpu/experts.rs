use opwright_comm::{Group, fingerprint};
use opwright_core::{
    Arena, Context, Error, ErrorKind, Handle, Layout, Result, Value, View, ViewMut, ensure, with_float,
};
use opwright_simd::SpanMut;

use super::traffic::{Exchange, Traffic};
use crate::host::receipt::{HEADER, Receipt};
use crate::tiling::experts::{ExpertsTiling, Local};
use crate::{MoeCombine, MoeDispatch};

/// The kernel of [`moe_dispatch`](crate::moe_dispatch()).
pub fn dispatch(
    args: &MoeDispatch<View>,
    outputs: &mut [ViewMut],
    tiling: &ExpertsTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let [rows, ends, handle_out] = outputs else { unreachable!("the definition has three outputs") };
    let (group, receipt @ Receipt { ranks, experts, k, .. }) =
        (Group::from_handle(&args.group)?, tiling.receipt);
    let (rank, handle) = (group.rank(), workspace.take(tiling.handle));
    let (starts, arrivals, tokens) =
        (workspace.take(tiling.starts), workspace.take(tiling.arrivals), workspace.take(tiling.tokens));

    handle[..HEADER].copy_from_slice(&receipt.header(rank));
    let (table, slots) = handle[HEADER..].split_at_mut(ranks * experts);
    let own_ends = &mut table[rank * experts..][..experts];
    let Local::Sort(plan) = &tiling.local else { unreachable!("it is a dispatch's tiling") };
    let nothing = ViewMut::from_bytes(&mut [], plan.outputs()[0])?;
    let sorted = [nothing, ViewMut::new(slots, args.ids.shape())?, ViewMut::new(own_ends, &[experts])?];
    let sort = moe::permute(View::from_bytes(&[], args.x.with_width(0)?)?, args.ids, experts);
    plan.run(context, sort, sorted, workspace.take(tiling.local_workspace))?;
    for (slot, &row) in slots.iter().enumerate().filter(|(_, row)| **row >= 0) {
        tokens[row as usize] = (slot / k) as u32;
    }

    let (dtype, hidden) = (rows.dtype(), rows.width());
    let terms = format_args!("moe_dispatch with rows of {dtype}[{hidden}] for {experts} experts");
    let mut session = group.begin(terms, rows.rows() as u64)?;
    session.outbox()?[..size_of_val(own_ends)].copy_from_slice(bytemuck::cast_slice(own_ends));
    session.post(|_, _| 0..experts * size_of::<i32>())?;
    for (ends, part) in table.chunks_mut(experts).zip(session.receive()?.parts()) {
        ends.copy_from_slice(bytemuck::cast_slice(part));
    }
    let traffic = Traffic::new(table, ranks).expect("each rank has sent the ends of a sort");
    let mut capacities = session.notes()?.iter().enumerate();
    if let Some((full, &capacity)) =
        capacities.find(|&(rank, &capacity)| traffic.arriving_at(rank) as u64 > capacity)
    {
        let expected =
            format!("room on rank {full} for the {} rows that it is sent", traffic.arriving_at(full));
        return Err(session.settle(Error::new(ErrorKind::Value, "capacity", expected, capacity)));
    }

    traffic.place(rank, starts, arrivals, |expert, end| ends.row::<i32>(0).set(expert, end as i32));
    let pick = |to: usize, i: usize| tokens[traffic.rows(rank, to).start + i] as usize;
    let place = |from: usize, i: usize| arrivals[starts[from] + i] as usize;
    let exchange = Exchange { tiling, context, rank, count: |from, to| traffic.rows(from, to).len() };
    // SAFETY: `Traffic::place` has numbered the arrivals.
    unsafe { exchange.run(&mut session, (args.x, pick), (rows, place)) }?;
    session.finish()?;

    let mut tail = rows
        .reborrow()
        .slice(0, starts[ranks]..if tiling.clears { arrivals.len() } else { starts[ranks] })?;
    context.for_rows(tiling.split(tail.rows()), [&mut tail], |own, [tail]| {
        with_float!(dtype, T => own.for_each(|row| tail.row::<T>(row).clear()));
    });
    handle_out.row::<i32>(0).copy_from((&*handle).into());
    Ok(())
}

pub(crate) fn combine(
    args: &MoeCombine<View>,
    outputs: &mut [ViewMut],
    tiling: &ExpertsTiling,
    context: &Context,
    mut workspace: Arena,
) -> Result<()> {
    let Local::Sum(plan) = &tiling.local else { unreachable!("it is a combine's tiling") };
    let layout = Layout::new(args.rows.dtype(), &[args.weights.len(), args.rows.width()])?;
    let mut returned = ViewMut::from_bytes(workspace.take(tiling.returned), layout)?;
    let slots =
        send_back([args.rows, args.handle], &args.group, &mut returned, tiling, context, &mut workspace)?;
    let sum = [returned.view(), View::new(slots, args.weights.shape())?, args.weights];
    plan.run_values(context, &sum.map(Value::Tensor), outputs, workspace.take(tiling.local_workspace))
}

/// The exchange of a combine. `returned` gets the results in the order in which this rank sent their rows. Returns each
/// slot's row among them, or -1.
pub fn send_back<'a>(
    [rows, given_handle]: [View; 2],
    group: &Handle,
    returned: &mut ViewMut,
    tiling: &ExpertsTiling,
    context: &Context,
    workspace: &mut Arena<'a>,
) -> Result<&'a [i32]> {
    let group = Group::from_handle(group)?;
    let rank = group.rank();
    let receipt = tiling.receipt;
    let handle = workspace.take(tiling.handle);
    SpanMut::from(&mut *handle).copy_from(given_handle.row(0));
    let traffic = open(handle, receipt, rank, &rows)?;
    let (dtype, hidden) = (rows.dtype(), rows.width());
    // Handles of different dispatches would have the ranks expect different messages.
    let which = fingerprint(bytemuck::cast_slice(&handle[receipt.ends()]));
    let terms = format_args!("moe_combine with rows of {dtype}[{hidden}] for dispatch {which:016x}");
    let mut session = group.begin(terms, 0)?;

    let (starts, arrivals) = (workspace.take(tiling.starts), workspace.take(tiling.arrivals));
    traffic.place(rank, starts, arrivals, |_, _| ());
    let pick = |to: usize, i: usize| arrivals[starts[to] + i] as usize;
    let place = |from: usize, i: usize| traffic.rows(rank, from).start + i;
    let exchange = Exchange { tiling, context, rank, count: |from, to| traffic.rows(to, from).len() };
    // SAFETY: the ends do not decrease, so the rows for different ranks are apart.
    unsafe { exchange.run(&mut session, (rows, pick), (returned, place)) }?;
    session.finish()?;
    Ok(&handle[receipt.slots()])
}

/// A handle is the caller's memory, so nothing in it is believed unchecked.
fn open<'a>(handle: &'a [i32], receipt: Receipt, rank: usize, rows: &Layout) -> Result<Traffic<'a>> {
    let slots = &handle[receipt.slots()];
    let traffic = Traffic::new(&handle[receipt.ends()], receipt.ranks).filter(|traffic| {
        let sent = traffic.dispatched_by(rank);
        handle[..HEADER] == receipt.header(rank)
            && sent <= slots.len()
            && slots.iter().all(|&row| (-1..sent as i32).contains(&row))
    });
    let Receipt { tokens, k, .. } = receipt;
    let expected =
        || format!("what moe_dispatch returned on rank {rank} for ids of the shape [{tokens}, {k}]");
    let traffic =
        traffic.ok_or_else(|| Error::new(ErrorKind::Value, "handle", expected(), "other contents"))?;
    let arrived = traffic.arriving_at(rank);
    ensure!(
        arrived <= rows.rows(),
        Shape,
        "rows",
        format!("a result for each of the {arrived} rows that arrived"),
        rows
    );
    Ok(traffic)
}
