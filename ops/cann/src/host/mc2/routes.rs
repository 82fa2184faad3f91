//! Which rank each row of a dispatch goes to.
//!
//! The native operators give every rank equally many experts. So a rank of shared experts gets as many as the
//! others and uses its first, and each token has one more choice for each shared expert. A combine works the
//! routes out again from the ids, as the opaque outputs are too small for a handle where batches are small.

use mc2::Group;
use mc2::variants::{ExpertsTiling, dispatch, handle_len};
use opwright_core::DType::I32;
use opwright_core::{Handle, Result, choice, ensure, expect};

use super::{check_size, tensor_parallel};
use crate::host::moe::index_in;
use crate::host::{selector, unsupported};
use crate::lowering::{Operand, Steps};

choice! {
    /// A hint at how rows should travel.
    #[allow(missing_docs, reason = "none changes anything")]
    pub enum Algorithm {
        Any = "",
        FullMesh = "fullmesh",
        Hierarchy = "hierarchy",
        FullMeshV1 = "fullmesh_v1",
        FullMeshV2 = "fullmesh_v2",
        /// What torch_npu passed before it had such a parameter.
        Unset = "0",
    }
}

/// Where the rows go.
pub(super) struct Routes<'a, 'g> {
    ids: Operand<'a>,
    active: Option<Operand<'a>>,
    pub(super) ep: &'g Handle,
    pub(super) tp: Option<&'g Handle>,
    experts: usize,
    /// The experts on each rank that has no shared one.
    pub(super) local: usize,
    shared_ranks: usize,
    /// The shared experts that have ranks of their own.
    pub(super) shared: usize,
}

/// Checks the fields that the dispatch and the combine both have.
macro_rules! routes {
    ($args:ident) => {
        Routes::new(&$crate::host::mc2::routes::Routing {
            ids: $args.ids,
            active: $args.active,
            ep: &$args.ep,
            ep_size: $args.ep_size,
            ep_rank: $args.ep_rank,
            tp: $args.tp.as_ref(),
            tp_size: $args.tp_size,
            tp_rank: $args.tp_rank,
            experts: $args.experts,
            shared: $args.shared,
            shared_ranks: $args.shared_ranks,
            global_batch: $args.global_batch,
        })?
    };
}
pub(super) use routes;

/// Those fields.
pub(super) struct Routing<'a, 'g> {
    pub(super) ids: Operand<'a>,
    pub(super) active: Option<Operand<'a>>,
    pub(super) ep: &'g Handle,
    pub(super) ep_size: usize,
    pub(super) ep_rank: usize,
    pub(super) tp: Option<&'g Handle>,
    pub(super) tp_size: usize,
    pub(super) tp_rank: usize,
    pub(super) experts: usize,
    pub(super) shared: usize,
    pub(super) shared_ranks: usize,
    pub(super) global_batch: usize,
}

fn check_rank(argument: &str, group: &Handle, given: usize) -> Result<()> {
    let rank = Group::from_handle(group)?.rank();
    ensure!(rank == given, Value, argument, format!("{rank}, as the group has"), given);
    Ok(())
}

pub(super) fn quantises(mode: i64) -> Result<bool> {
    if mode == 0 || mode == 2 { Ok(mode == 2) } else { Err(unsupported("quant_mode", "0 or 2", mode)) }
}

/// The native dispatch of `[x, ids]` into `rows`. Returns where this rank's experts end, and the handle.
pub(super) fn send<'a>(
    [x, ids, rows]: [Operand<'a>; 3],
    local: usize,
    group: &Handle,
    steps: &mut Steps<'a>,
) -> Result<[Operand<'a>; 2]> {
    let ranks = Group::from_handle(group)?.world_size();
    let (ends, experts) = (steps.scratch(I32, &[local])?, ranks * local);
    let handle = steps.scratch(I32, &[handle_len(ranks, experts, [ids.rows(), ids.width()])])?;
    let tile = |hardware: &_| ExpertsTiling::sparing([*x, *ids, *rows], experts, group.clone(), hardware);
    steps.kernel([rows, ends, handle], tile, |tiling, outputs, context, workspace| {
        let sent = dispatch(
            &mc2::moe_dispatch(x.view(), ids.view(), experts, group.clone()),
            outputs,
            tiling,
            context,
            workspace,
        );
        sent.map_err(|error| if error.argument() == "capacity" { error.of_argument("rows") } else { error })
    })?;
    Ok([ends, handle])
}

impl<'a, 'g> Routes<'a, 'g> {
    pub(super) fn new(routing: &Routing<'a, 'g>) -> Result<Self> {
        let &Routing { ids, active, ep, ep_size: ranks, experts, shared, shared_ranks, global_batch, .. } =
            routing;
        check_size("ep_size", ep, ranks)?;
        check_rank("ep_rank", ep, routing.ep_rank)?;
        let tp = tensor_parallel(routing.tp, selector("tp_size", routing.tp_size, 2)?, ep)?;
        tp.into_iter().try_for_each(|tp| check_rank("tp_rank", tp, routing.tp_rank))?;
        let [tokens, k] = expect::axes("ids", &ids, ["Bs", "K"])?;
        ensure!(
            global_batch == 0 || global_batch.is_multiple_of(ranks) && global_batch / ranks >= tokens,
            Value,
            "global_batch",
            format!("0, or {ranks} ranks times a batch of at least this rank's {tokens} tokens"),
            global_batch
        );
        active.iter().try_for_each(|active| {
            expect::shape("active", active, &[tokens, k][..active.rank().clamp(1, 2)])
        })?;
        ensure!(
            shared_ranks < ranks,
            Value,
            "shared_ranks",
            format!("fewer than the {ranks} ranks"),
            shared_ranks
        );
        ensure!(
            shared_ranks == 0 || shared_ranks.is_multiple_of(shared),
            Value,
            "shared",
            format!("a divisor of {shared_ranks} ranks"),
            shared
        );
        let (routed, most) = (ranks - shared_ranks, (1 << 20) / ranks);
        let fits = experts.is_multiple_of(routed) && (1..=most).contains(&(experts / routed));
        ensure!(fits, Value, "experts", format!("1 to {most} for each of {routed} ranks"), experts);
        if tp.is_some() && experts != routed {
            return Err(unsupported(
                "experts",
                format!("{routed}, one for each rank, with a second rank in groupTp"),
                experts,
            ));
        }
        Ok(Self {
            ids,
            active,
            ep,
            tp,
            experts,
            local: experts / routed,
            shared_ranks,
            shared: if shared_ranks == 0 { 0 } else { shared },
        })
    }

    /// A token's choices, with the shared experts last.
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.ids.rows(), self.ids.width() + self.shared]
    }

    pub(super) fn takes_part(&self, token: usize, choice: usize) -> bool {
        let k = self.ids.width();
        self.active.is_none_or(|active| match active.rank() {
            1 => active.integer(token) != 0,
            _ => if choice < k { choice..choice + 1 } else { 0..k }
                .any(|choice| active.integer(token * k + choice) != 0),
        })
    }

    /// The native ids.
    pub(super) fn native_ids(&self, steps: &mut Steps<'a>) -> Result<Operand<'a>> {
        let (native, k, rank) =
            (steps.scratch(I32, &self.shape())?, self.ids.width(), Group::from_handle(self.ep)?.rank());
        let id = |token: usize, choice: usize| match choice.checked_sub(k) {
            _ if !self.takes_part(token, choice) => Ok(-1),
            None => index_in("ids", &self.ids, token * k + choice, 0..self.experts as i64)
                .map(|id| id + (self.shared_ranks * self.local) as i64),
            Some(shared) => {
                let copies = self.shared_ranks / self.shared;
                Ok(((shared * copies + rank % copies) * self.local) as i64)
            }
        };
        steps.serial("find each slot's rank", [native], |[to]| {
            let mut slots = to.as_mut_slice::<i32>().iter_mut().enumerate();
            slots.try_for_each(|(slot, to)| {
                id(slot / native.width(), slot % native.width()).map(|id| *to = id as i32)
            })
        })?;
        Ok(native)
    }

    /// Gives both ranks of `tp` the rows of `own`, as far as its one expert `ends`: each its own first.
    pub(super) fn share(
        tp: &Handle,
        [own, ends, both]: [Operand<'a>; 3],
        steps: &mut Steps<'a>,
    ) -> Result<[Operand<'a>; 2]> {
        let (ids, rank) = (steps.scratch(I32, &[own.rows(), 2])?, Group::from_handle(tp)?.rank() as i64);
        steps.rows("address both ranks", [ids], &|row, [ids]| {
            let arrived = (row as i64) < ends.integer(0);
            [2 * rank, 2 * (1 - rank) + 1]
                .into_iter()
                .enumerate()
                .for_each(|(choice, id)| ids.set_integer(choice, if arrived { id } else { -1 }));
        })?;
        send([own, ids, both], 2, tp, steps)
    }
}
