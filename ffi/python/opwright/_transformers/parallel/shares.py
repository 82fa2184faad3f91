"""Which part of each weight a rank holds, by a plan of transformers'.

The plan names the layers and their axes. The cuts are made here, between whole heads and whole blocks of a
quantised weight, so shares may differ in size.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from math import gcd
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..linear import PANEL
from ..moe import Experts
from ..standin import StandIn
from .layers import GatheredLinear, RowParallelLinear, split_experts

# These styles matter only to gradients.
_IDLE = ("mla_kv_a_proj", "replicate", "replicated_with_grad_allreduce")
_COLUMNS = ("colwise", "unit_colwise")
_ROWS = ("rowwise", "unit_rowwise")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size")
_KEYS_AND_VALUES = ("k_proj", "v_proj")
# With fewer outputs for each rank, a layer takes less time than its collective.
_FEWEST_GATHERED = 32


class Share(NamedTuple):
    axis: int
    by_rank: tuple[slice, ...]

    def is_as_torch_shards(self) -> bool:
        return self.by_rank == _chunks(self.by_rank[-1].stop, len(self.by_rank))


@dataclass
class Change:
    """To one module. Its parameters that have no share are whole on every rank."""

    module: Any
    shares: dict[str, Share] = field(default_factory=dict)
    kind: type[nn.Module] | None = None
    """Its new class, if it must join the ranks' results."""
    own: Share | None = None
    """Then, what each rank computes."""
    settings: dict[str, Any] = field(default_factory=dict)


class Division:
    def __init__(self, model: nn.Module, plan: Mapping[str, str], size: int) -> None:
        """``plan`` has a style for modules and parameters, by their full names."""
        self._size = size
        self.changes: list[Change] = []
        self.unknown: list[str] = []
        """The modules whose styles are not understood."""
        self.indivisible: list[str] = []
        """Those that have fewer heads, blocks or experts than there are ranks."""
        modules = dict(model.named_modules())
        self._tables = {id(one.weight) for one in modules.values() if isinstance(one, nn.Embedding)}
        blocks: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for path, style in plan.items():
            parent, _, name = path.rpartition(".")
            if path not in modules:
                if parent not in plan:
                    blocks[parent][name] = style
            elif (change := self._alone(path, modules[path], style, plan)) is not None:
                self.changes.append(change)
            else:
                blocks[parent][name] = style
        for path, styles in blocks.items():
            if path not in plan and _is_block(modules[path], styles):
                self.changes += self._block(path, modules[path], styles)
            else:
                self.unknown += [f"{path}.{name}".lstrip(".") for name in styles]

    def _alone(self, path: str, module: Any, style: str, plan: Mapping[str, str]) -> Change | None:
        """For a module whose input and output are whole on every rank."""
        if style.startswith("embedding_") and isinstance(module, nn.Embedding):
            # Whole, it needs no collective, and a step reads only a row of it.
            return Change(module)
        if style == "ep_dispatch_experts" and Experts.resembles(module):
            names = [name for name, _ in module.named_parameters(recurse=False)]
            is_by_expert = all(plan.get(f"{path}.{name}") == "grouped_gemm" for name in names)
            return self._experts(path, module, names) if is_by_expert else None
        if type(module) is not nn.Linear:
            return None
        if style in ("colwise_gather_output", "colwise_rep"):
            return self._gathered(module)
        if style in ("rowwise_split_input", "rowwise_rep"):
            parts = _parts_of_inputs(module.weight)
            return _summed(module, self._cut(parts)) if self._divides(path, parts) else Change(module)
        return None

    def _experts(self, path: str, module: Any, names: list[str]) -> Change:
        if not self._divides(path, count := len(module.down_proj)):
            return Change(module, settings={"num_experts": count, "_is_expert_parallel": False})
        share = Share(0, self._cut(count))
        shares, settings = dict.fromkeys(names, share), {"_is_expert_parallel": True}
        return Change(module, shares, split_experts(module.__class__), share, settings)

    def _gathered(self, layer: nn.Linear) -> Change:
        outputs, is_whole = len(layer.weight), id(layer.weight) in self._tables
        share = Share(0, _chunks(outputs, self._size, PANEL if is_whole else 1))
        if outputs < _FEWEST_GATHERED * self._size or share.by_rank[-1].start == outputs:
            return Change(layer)
        shares = dict.fromkeys(["bias"] if is_whole else ["weight", "bias"], share)
        return Change(
            layer, shares, GatheredLinear, share, {"step": share.by_rank[0].stop, "is_whole": is_whole}
        )

    def _block(self, path: str, parent: Any, styles: Mapping[str, str]) -> Iterator[Change]:
        """Layers that are cut along their outputs, and the one that sums over those."""
        children = {name: parent._modules[name] for name in styles}
        columns = {name: children[name] for name, style in styles.items() if style in _COLUMNS}
        (last,) = (children[name] for name, style in styles.items() if style in _ROWS)
        yield from (Change(children[name]) for name, style in styles.items() if style in _IDLE)

        inner, size = last.weight.shape[1], self._size
        head = next((getattr(parent, name) for name in _HEAD_SIZES if hasattr(parent, name)), None)
        cuts: dict[str, tuple[slice, ...]] = {}
        if head is not None:
            heads = inner // head
            parts = kv_heads = heads // getattr(parent, "num_key_value_groups", 1)
            is_shared = kv_heads < size and not (size % kv_heads or heads % size)
            if is_shared and columns.keys() >= set(_KEYS_AND_VALUES):
                # Several ranks hold each head of keys and values, and share out its queries.
                parts, own = size, (rank * kv_heads // size for rank in range(size))
                cuts = dict.fromkeys(_KEYS_AND_VALUES, tuple(slice(first, first + 1) for first in own))
        else:
            is_by_element = all(len(layer.weight) == inner for layer in columns.values())
            parts = inner if is_by_element and not hasattr(parent, "is_causal") else size
        others = (len(layer.weight) for name, layer in columns.items() if name not in cuts)
        parts = gcd(parts, _parts_of_inputs(last.weight), *others)

        if not self._divides(path, parts):
            yield from map(Change, [*columns.values(), last])
            return
        if cuts:
            yield Change(parent, settings={"num_key_value_groups": heads // size})
        for name, layer in columns.items():
            share = _share(layer.weight, 0, cuts.get(name) or self._cut(parts))
            yield Change(layer, {"weight": share, "bias": share})
        yield _summed(last, self._cut(parts))

    def _divides(self, path: str, parts: int) -> bool:
        if parts < self._size:
            self.indivisible.append(path)
        return parts >= self._size

    def _cut(self, parts: int) -> tuple[slice, ...]:
        """As torch shards, unless that leaves a rank with none."""
        chunks = _chunks(parts, self._size)
        if chunks[-1].start < parts:
            return chunks
        return _between([rank * parts // self._size for rank in range(self._size + 1)])


def _is_block(parent: nn.Module, styles: Mapping[str, str]) -> bool:
    layers = [parent._modules.get(name) for name, style in styles.items() if style not in _IDLE]
    rows, columns = (sum(style in kind for style in styles.values()) for kind in (_ROWS, _COLUMNS))
    has_pair = rows == 1 and len(layers) == rows + columns > 1
    return (
        has_pair and styles.keys() <= parent._modules.keys() and all(type(one) is nn.Linear for one in layers)
    )


def _summed(layer: nn.Linear, cut: tuple[slice, ...]) -> Change:
    share = _share(layer.weight, 1, cut)
    return Change(layer, {"weight": share}, RowParallelLinear, share)


def _share(weight: Tensor, axis: int, cut: tuple[slice, ...]) -> Share:
    """``cut`` counts equal parts of the axis."""
    step = weight.shape[axis] // cut[-1].stop
    return Share(axis, tuple(slice(one.start * step, one.stop * step) for one in cut))


def _parts_of_inputs(weight: Tensor) -> int:
    """The most equal parts into which its K can be cut."""
    inner, block = weight.shape[1], weight.granule(1) if isinstance(weight, StandIn) else 1
    return 1 if inner % block else inner // block


def _chunks(extent: int, size: int, multiple: int = 1) -> tuple[slice, ...]:
    step = -(-extent // (size * multiple)) * multiple
    return _between([min(rank * step, extent) for rank in range(size + 1)])


def _between(bounds: list[int]) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in pairwise(bounds))
