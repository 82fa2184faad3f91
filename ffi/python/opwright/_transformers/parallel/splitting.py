"""Leaves each rank with its share of a model, as ordinary parameters."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from transformers import DistributedConfig

from ..naming import summary
from ..programs.generation import offer_loop
from ..programs.override import Override
from ..standin import StandIn
from .ranks import RANKS, Ranks
from .shares import Change, Division, Share

# On a module: the `Share` of each parameter that is cut.
_SHARES = "_opwright_shares"
_THEIRS = "transformers.distributed."


def take_over(model: nn.Module) -> None:
    """Of a model that transformers has split. What is not understood stays as transformers has it."""
    for owner in model.modules():
        meshes = vars(owner).get("_mesh_manager")
        if meshes is None or RANKS in vars(owner) or not all(one.is_cpu for one in owner.parameters()):
            continue
        config: Any = owner.config.distributed_config  # type: ignore[union-attr]
        if config.tp_size > 1 and config.dp_size == config.pp_size == 1:
            _split(owner, config, Ranks(meshes.get_mesh("tp").get_group()))


def requested(options: dict[str, Any]) -> DistributedConfig | None:
    """Takes transformers' options for splitting out of those of ``from_pretrained``, and joins the ranks."""
    older: dict[str, Any] = {name: options.pop(name) for name in ("tp_plan", "tp_size") if name in options}
    config = options.pop("distributed_config", None) or older
    if older and config is not older:
        raise ValueError(f"{min(older)}: expected none beside distributed_config, which has its own")
    if isinstance(config, dict):
        config = DistributedConfig(**config)
    if config.dp_size > 1 or config.pp_size > 1:
        got = "pp_size" if config.pp_size > 1 else "fsdp_size or dp_replicate_size"
        raise ValueError(f"distributed_config: expected only tp_size and ep_size, got a {got} too")
    if config.tp_size == 1:
        return None
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if config.tp_size != (size := dist.get_world_size()):
        raise ValueError(f"distributed_config: expected a tp_size of the {size} ranks, got {config.tp_size}")
    return config


def split(model: Any, config: DistributedConfig) -> None:
    """Of a model that is whole on every rank, and whose matrices have not been read."""
    model.config.distributed_config = config
    if unknown := _split(model, config, Ranks(dist.group.WORLD)).unknown:
        message = f"the plan has styles that opwright lacks, so each rank holds all of {summary(unknown)}"
        warnings.warn(message, stacklevel=4)


def _split(model: Any, config: DistributedConfig, ranks: Ranks) -> Division:
    tensor_plan, expert_plan, _ = model._resolve_parallel_plans(config)
    division = Division(model, tensor_plan | expert_plan, ranks.size)
    # A tied table stays one parameter. Each is kept with its original, whose ``id`` must not be reused.
    wholes: dict[int, tuple[Tensor, Any]] = {}
    with torch.inference_mode(False), torch.no_grad():
        for change in division.changes:
            _apply(change, ranks, wholes)
    for module in model.modules():
        tied = {name: wholes[id(one)][1] for name, one in module._parameters.items() if id(one) in wholes}
        module._parameters.update(tied)
    vars(model)[RANKS] = ranks
    Override.install(type(model), "resize_token_embeddings", _refuse_resizing, lambda one: RANKS in vars(one))
    if model.can_generate():
        offer_loop(type(model))
    if division.indivisible:
        message = f"each of the {ranks.size} ranks holds all of {summary(division.indivisible)}"
        warnings.warn(f"{message}: too few heads, blocks or experts to share out", stacklevel=5)
    return division


def _refuse_resizing(*args: Any, **kwargs: Any) -> None:
    """transformers would take a shard of the output layer for all of it."""
    raise NotImplementedError("resize_token_embeddings: the model is split over ranks; resize a whole one")


def _apply(change: Change, ranks: Ranks, wholes: dict[int, tuple[Tensor, Any]]) -> None:
    module, shares = change.module, {}
    for name, weight in list(module.named_parameters(recurse=False)):
        if (share := change.shares.get(name)) is not None:
            shares[name] = share
            module._parameters[name] = nn.Parameter(_part(weight, share, ranks.rank), weight.requires_grad)
        elif isinstance(weight, DTensor) and id(weight) not in wholes:
            wholes[id(weight)] = weight, nn.Parameter(weight.full_tensor(), weight.requires_grad)

    if _is_theirs(vars(module).get("forward")):
        del module.forward
    for key in [key for key, hook in module._forward_pre_hooks.items() if _is_theirs(hook)]:
        del module._forward_pre_hooks[key]
    vars(module).update(change.settings)
    if isinstance(module, nn.Linear) and "weight" in shares:
        module.out_features, module.in_features = module.weight.shape
    if change.kind is not None and change.own is not None:
        own = change.own.by_rank[ranks.rank]
        module.__class__ = change.kind
        vars(module).update(ranks=ranks, own=own, extent=change.own.by_rank[-1].stop)
        if "num_experts" in vars(module):
            module.num_experts = own.stop - own.start
    if shares:
        vars(module)[_SHARES] = ranks, shares
        module.register_state_dict_post_hook(_show_shards)
        module.register_load_state_dict_pre_hook(_take_shards)


def _is_theirs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_THEIRS)


def _part(weight: Tensor, share: Share, rank: int) -> Tensor:
    """Every rank gathers a ``DTensor`` that is cut elsewhere, or none does."""
    if isinstance(weight, DTensor):
        axes = [one.dim % weight.dim() if type(one) is Shard else None for one in weight.placements]
        if axes == [share.axis] and share.is_as_torch_shards():
            return weight.to_local().detach()
        weight = weight.full_tensor()
    own = share.by_rank[rank]
    if isinstance(weight, StandIn):
        return weight.part(share.axis, own)
    return weight.detach().narrow(share.axis, own.start, own.stop - own.start).clone()


def _show_shards(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """As in stock, so that ``save_pretrained`` gathers them, and never takes a shard for the whole."""
    ranks, shares = vars(module)[_SHARES]
    for name, share in shares.items():
        if not share.is_as_torch_shards():
            raise RuntimeError(
                f"{prefix}{name} is cut between heads or blocks, where a DTensor cannot be, "
                "so this split model has no state dict; save one that is loaded whole"
            )
        own = state[prefix + name].detach()
        whole = torch.empty(
            *own.shape[: share.axis], share.by_rank[-1].stop, *own.shape[share.axis + 1 :], device="meta"
        )
        state[prefix + name] = DTensor.from_local(
            own.clone() if isinstance(own, StandIn) else own,
            ranks.mesh,
            [Shard(share.axis)],
            shape=whole.shape,
            stride=whole.stride(),
        )


def _take_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """From ``DTensor``s or from whole tensors."""
    ranks, shares = vars(module)[_SHARES]
    for name, share in shares.items():
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and given.shape[share.axis : share.axis + 1] == (
            share.by_rank[-1].stop,
        ):
            state[prefix + name] = _part(given, share, ranks.rank)
