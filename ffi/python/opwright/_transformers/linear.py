"""Linear layers, alone and in an MLP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import _operators as ops
from .._gradients.elementwise import Gating
from . import lora
from .activations import activation_name, settings
from .gpu_kernels import FusedKernel, has_kernel
from .guard import Guard
from .invariance import is_invariant
from .lora import LowRank
from .packer import Packer
from .parts import Fetch, Part, fetch_now, joined
from .patches import is_patch
from .patches import names as names_in
from .recognition import Probe, Unrecognised, agree, attempt, require_agreement
from .replacement import Replacement, replacement_of
from .trace import Allowed, trace
from .training import logits, networks
from .training.products import Frozen, is_quantised, is_training, product
from .weights import FLOATS, PackedWeight, floating_parameter, matrix_of, operand_of

#: ``linear`` takes a part of a packed weight from a multiple of so many rows.
PANEL = 16


class Linear(Replacement):
    """``nn.Linear``, and GPT-2's ``Conv1D``, whose weight is transposed."""

    kind = "linear"
    summary = "linear"

    def __init__(self, module: Any) -> None:
        weight = module.weight
        super().__init__(module, weight.dtype)
        matrix = matrix_of(weight)
        self.columns: slice | None = None if matrix is None or matrix.is_all(weight.rows) else weight.rows
        """This layer's share of a matrix that a parent has stacked."""
        self.guard.keep_parameter(module, "weight")
        self.guard.keep_parameter(module, "bias")

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear | Conv1D)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        transposed = isinstance(module, Conv1D)
        check_linear(module, Conv1D if transposed else nn.Linear)
        if transposed and (obstacle := packer.obstacle([module.weight])):
            raise Unrecognised(f"its weight is transposed and {obstacle}")
        packer.pack([(module, "weight")], transposed)
        check_operand(module.weight, transposed)
        return cls(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(x, Tensor) and self.reaches(x):
            if not self.autocasts():
                if x.dtype is self.dtype:
                    return self.run(x)
            elif self.dtype is torch.float32 and x.dtype in FLOATS:
                return self.run(x.float()).to(torch.get_autocast_dtype(self.device_type))
        return self.stock(*args, **kwargs)

    def run(self, x: Tensor) -> Any:
        module = self.module
        parameters = module._parameters
        if is_training(module, x) and self.on_cpu and not parameters["weight"].requires_grad:
            return self._train(x, ())
        weight, bias = operand_of(parameters["weight"]), parameters["bias"]
        if self.columns is None:
            return self.fenced(ops.linear(x, weight, bias))
        start, stop = self.columns.start, self.columns.stop
        if not self.on_cpu and weight.dtype is not torch.uint8:
            return self.fenced(ops.linear(x, weight[start:stop], bias))
        if not start % PANEL:
            return self.fenced(ops.linear(x, weight, bias, start=start, stop=stop))
        share = self.fenced(ops.linear(x, weight, start=start - start % PANEL, stop=stop))[
            ..., start % PANEL :
        ]
        return share.clone(memory_format=torch.contiguous_format) if bias is None else share + bias

    def run_adapted(
        self, low_ranks: Mapping[str, list[LowRank]], compute: Any, x: Tensor, *others: Any
    ) -> Any:
        """The result, or None to leave it to peft. Outside training, ``compute`` adds the adapters."""
        module, active = self.module, low_ranks["weight"]
        if others:
            return None
        is_usual = x.dtype is self.dtype and not (self.autocasts() or module.weight.requires_grad)
        if is_usual and is_training(module, x, *(one.a.weight for one in active)):
            return self._train(x, active)
        return None if any(one.dropout for one in active) else compute(fetch_now, self(x), x)

    def _train(self, x: Tensor, low_ranks: Sequence[LowRank]) -> Any:
        parameters = self.module._parameters
        (weight,), bias = Frozen.halves_of(self.module, parameters["weight"]), parameters["bias"]
        if self.columns is None:
            updates = [one.update() for one in low_ranks]
            is_deferred = logits.is_deferred(self.module) and x.dim() > 1
            return (
                logits.defer(x, weight, updates, bias) if is_deferred else product(x, [weight], updates, bias)
            )
        extra = self.columns.start % PANEL
        weight = weight._replace(start=self.columns.start - extra, stop=self.columns.stop)
        result = product(x, [weight], [one.update(extra) for one in low_ranks])
        result = result[..., extra:].clone() if extra else result
        return result if bias is None else result + bias


def check_linear(module: nn.Module, base: type[nn.Module] = nn.Linear) -> None:
    forward = type(module).forward
    if (
        forward is not base.forward
        or is_patch(forward)
        or ("forward" in vars(module) and not replacement_of(module))
    ):
        raise Unrecognised(f"{type(module).__name__} has a forward of its own")
    if is_patch(nn.functional.linear):
        raise Unrecognised("torch.nn.functional.linear is patched; undo that and call accelerate again")
    if floating_parameter(module, "weight").dim() != 2 or "bias" not in module._parameters:
        raise Unrecognised("its weight and bias are no ordinary parameters")
    if module.bias is not None and floating_parameter(module, "bias").dtype is not module.weight.dtype:
        raise Unrecognised("its weight and bias differ in dtype")


def check_operand(weight: Tensor, transposed: bool) -> None:
    """The packer may have left it as it was: a view of another, or packed for another use or device."""
    matrix = matrix_of(weight)
    if matrix.transposed != transposed if matrix else isinstance(weight, PackedWeight):
        raise Unrecognised("its weight is shared with another packed one")
    if matrix is None or not (matrix.is_packed and weight.is_cuda):
        return
    row = torch.zeros(1, weight.shape[-2 if transposed else -1], dtype=weight.dtype, device=weight.device)

    def multiply(half: Tensor) -> Any:
        if weight.dim() == 2:
            return ops.linear(row, half)
        return ops.grouped_linear(row, half, row.new_ones(len(weight), dtype=torch.int32))

    if not has_kernel(weight.device, lambda: [*map(multiply, matrix.halves())]):
        form = matrix.quantisation or "packed floats"
        raise Unrecognised(f"no GPU kernel multiplies by {form}, so its weight is unpacked for each call")


def check_stacks(
    parent: nn.Module, stacks: Sequence[Sequence[str]], packer: Packer, base: type[nn.Module] = nn.Linear
) -> torch.dtype:
    """Makes sure that `Stack` will take each list of children, and returns their one dtype."""
    dtypes: set[torch.dtype] = set()
    for names in stacks:
        layers: list[Any] = [parent._modules[name] for name in names]
        for layer in layers:
            check_linear(layer, base)
            dtypes |= {parameter.dtype for parameter in layer.parameters()}
        if len({(layer.weight.shape[1], layer.bias is None) for layer in layers}) > 1:
            raise Unrecognised(f"{' and '.join(names)} differ in their inputs or biases")
        weights = [layer.weight for layer in layers]
        if base is Conv1D and (obstacle := "several" if len(layers) > 1 else packer.obstacle(weights)):
            raise Unrecognised(f"its weights are transposed and {obstacle}")
        for run in packer.runs(weights) if len(layers) > 1 else ():
            if obstacle := packer.obstacle(weights[run]):
                raise Unrecognised(f"its weights are {obstacle}")
    if len(dtypes) > 1:
        raise Unrecognised("its weights differ in dtype")
    return dtypes.pop()


class Stack:
    """Linear children that take the same input, as one matrix. Each still works when called alone."""

    def __init__(self, parent: Replacement, names: Sequence[str], packer: Packer) -> None:
        layers = [parent.module._modules[name] for name in names]
        transposed = isinstance(layers[0], Conv1D)
        packer.pack([(layer, "weight") for layer in layers], transposed)
        for name, layer in zip(names, layers, strict=True):
            check_operand(layer.weight, transposed)
            # A shallow copy of the parent has the same children.
            own = replacement_of(layer)
            if not isinstance(own, Linear) or own.obstacle() or (type(own) is Linear) == is_invariant(layer):
                (own := Linear(layer)).install()
            if len(layers) == 1 and own.columns is not None:
                raise Unrecognised(f"its {name} is a part of another module's matrix")
            parent.guard.skip(parent.module, name)
            parent.guard.include(own.guard, layer)
        self.widths = [_extents(layer)[0] for layer in layers]
        self.width = sum(self.widths)
        self.names = names
        self.tables: list[dict[str, Any]] = [layer._parameters for layer in layers]
        """Each child's parameters. The first one's weight leads to the whole matrix."""
        self._is_packed = matrix_of(layers[0].weight) is not None
        self._biased = [layer._parameters for layer in layers if layer.bias is not None]

    @classmethod
    def several(cls, parent: Replacement, names: Sequence[str], packer: Packer) -> list["Stack"]:
        """One, unless a checkpoint has quantised the children in different formats."""
        runs = packer.runs([parent.module._modules[name].weight for name in names])
        return [cls(parent, names[run], packer) for run in runs]

    def weight(self) -> Tensor:
        weight: Any = self.tables[0]["weight"]
        return weight.matrix.operand if self._is_packed else weight  # type: ignore[no-any-return]

    def bias(self) -> Tensor | None:
        """Joined on each call, so that a change to one is seen."""
        if len(self._biased) > 1:
            return torch.cat([parameters["bias"] for parameters in self._biased])
        return self._biased[0]["bias"] if self._biased else None


def adapted_children(module: Any) -> dict[str, nn.Module]:
    """Those that are peft's LoRA layers, and have been recognised."""
    return {
        name: child
        for name, child in module._modules.items()
        if lora.is_layer(child) and replacement_of(child)
    }


class Training:
    """The products of a parent's stacks in training, whether or not their layers have got adapters since."""

    def __init__(self, *stacks: Stack) -> None:
        self._tables = [table for stack in stacks for table in stack.tables]
        self._adapted: tuple[dict[str, Any], Guard] | None = None

    def projection(self, parent: Replacement, x: Any) -> Callable[[Tensor, Sequence[Stack]], Tensor] | None:
        """What multiplies rows by some of the stacks, if this call of the parent is one of training."""
        module = parent.module
        if not (isinstance(x, Tensor) and is_training(module, x) and x.is_cpu and parent.on_cpu):
            return None
        wrappers = adapted_children(module)
        if not wrappers:
            self._adapted = None
        elif self._adapted is None or self._adapted[0] != wrappers:
            self._adapted = wrappers, parent.guard.around(module, wrappers)
        guard = parent.guard if self._adapted is None else self._adapted[1]
        if x.dtype is not parent.dtype or parent.autocasts() or not guard.holds(module):
            return None
        low_ranks: dict[str, Any] = {name: lora.low_ranks(wrapper) for name, wrapper in wrappers.items()}
        if None in low_ranks.values() or any(table["weight"].requires_grad for table in self._tables):
            return None

        def project(x: Tensor, stacks: Sequence[Stack]) -> Any:
            weights = [one for stack in stacks for one in Frozen.halves_of(module, stack.tables[0]["weight"])]
            updates, start = [], 0
            for stack in stacks:
                for name, width in zip(stack.names, stack.widths, strict=True):
                    updates += [one.update(start) for one in low_ranks.get(name, ())]
                    start += width
            return product(x, weights, updates, joined([stack.bias() for stack in stacks]))

        return project


def skip_activation(guard: Guard, parent: nn.Module, name: str) -> None:
    activation = guard.skip(parent, name)
    guard.keep(vars(activation), *settings(activation))


def _extents(layer: Any) -> tuple[int, int]:
    """Its outputs and its inputs."""
    first, second = layer.weight.shape
    return (second, first) if isinstance(layer, Conv1D) else (first, second)


def _children(module: nn.Module) -> tuple[list[str], list[str]]:
    """The names of its linear layers, and of the others that compute something in eval mode."""
    children = dict(module.named_children())
    linears = [name for name, child in children.items() if Linear.resembles(child)]
    known = nn.Linear | Conv1D | nn.Dropout | nn.Identity
    return linears, [name for name, child in children.items() if not isinstance(child, known)]


def _base(layer: Any) -> type[nn.Module]:
    return Conv1D if isinstance(layer, Conv1D) else nn.Linear


# The activations that an MLP may call as functions. ATen has the last two as one operation.
_FUNCTIONS = ("relu", "silu", "gelu", "gelu_tanh")


class Mlp(Part):
    """Linear layers and an activation under any names: up and down, or gate, up and down."""

    kind = "MLP"

    def __init__(
        self, module: nn.Module, ups: Sequence[str], down: str, activation: str, packer: Packer
    ) -> None:
        """``activation`` is the operators' name for it."""
        children: dict[str, Any] = module._modules
        super().__init__(module, check_stacks(module, [ups, [down]], packer, _base(children[down])))
        self.gated = sum(_extents(children[name])[0] for name in ups) == 2 * _extents(children[down])[1]
        self.has_biases = any(children[name].bias is not None for name in (*ups, down))
        self.activation = activation
        self.up, *others = Stack.several(self, ups, packer)
        self.second_up = others[0] if others else None
        """The up projection, if `up` is the gate alone."""
        self.down = Stack(self, [down], packer)
        self._ups = self.up, *others
        self._up_tables = [table for stack in self._ups for table in stack.tables]
        self._training = Training(*self._ups, self.down)
        self._fused_kernel = FusedKernel()
        self.summary = "gated_ffn" if self.gated else "ffn"
        if not (self.on_cpu or self._is_fused_on_gpu()):
            self.summary = (
                f"linear, and the activation on torch (no GPU kernel of {self.summary} has this form)"
            )

    def _is_fused_on_gpu(self) -> bool:
        def compute_a_row() -> Any:
            layer = self.module._modules[self.up.names[0]]
            row = torch.zeros(1, _extents(layer)[1], dtype=self.dtype, device=layer.weight.device)
            return self.compute(fetch_now, row)

        return self._fused_kernel.takes(self.operands(fetch_now), compute_a_row)

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        linears, others = _children(module)
        if len(linears) not in (2, 3) or isinstance(module, nn.Sequential):
            return False
        return len(others) == 1 if others else not names_in(type(module)).isdisjoint(_FUNCTIONS)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        linears, others = _children(module)
        down = next((name for name in linears if "down" in name), linears[-1])
        ups = sorted((name for name in linears if name != down), key=lambda name: "gate" not in name)
        dtype = check_stacks(module, [ups, [down]], packer, _base(module._modules[down]))
        twin, x = cls._miniature(module, ups, down)
        operations = ["mul"] if others else ["mul", *_FUNCTIONS]
        traced = trace(module, twin, (x,), Allowed(dtype, operations, children=[*linears, *others]), packer)

        activations: list[str] = [*_FUNCTIONS]
        for child in map(module._modules.get, others):
            activations = [activation_name(child) or ""]
            if not activations[0]:
                raise Unrecognised(f"its activation, {type(child).__name__}, has no kernel")
        results = {
            name: attempt(cls(twin, ups, down, name, Packer(twin)).compute, fetch_now, x)
            for name in activations
        }
        # Both forms of GELU may agree with it.
        errors = {
            name: (one - traced.result).norm().item()
            for name, one in results.items()
            if agree(traced.result, one)
        }
        activation = min(errors, key=errors.__getitem__, default=activations[0])
        require_agreement(traced.result, results[activation])

        replacement = cls(module, ups, down, activation, packer)
        for name in others:
            skip_activation(replacement.guard, module, name)
        traced.guard(replacement.guard, module)
        return replacement

    @staticmethod
    def _miniature(module: Any, ups: Sequence[str], down: str) -> tuple[Any, Tensor]:
        """A twin whose layers are small, and an input for it."""
        inner = _extents(module._modules[down])[1]
        extents = {name: (12 * _extents(module._modules[name])[0] // inner, 7) for name in ups} | {
            down: (5, 12)
        }
        transposed = isinstance(module._modules[down], Conv1D)
        shapes: dict[str, Sequence[int]] = {}
        for name, extent in extents.items():
            shapes |= {f"{name}.weight": extent[::-1] if transposed else extent, f"{name}.bias": extent[:1]}
        probe = Probe()
        twin = probe.miniature(module, shapes)
        for name, (outputs, _) in extents.items() if transposed else ():
            twin._modules[name].nf = outputs
        return twin, probe.random(2, 3, 7)

    def operands(self, fetch: Fetch) -> tuple[Any, Any, Any]:
        """The weight up, the weight down, and the up projection if the first is the gate alone."""
        second_up = None if self.second_up is None else fetch(self.second_up.tables[0], "weight")
        return fetch(self.up.tables[0], "weight"), fetch(self.down.tables[0], "weight"), second_up

    def compute(self, fetch: Fetch, x: Any) -> Any:
        up, down, second_up = self.operands(fetch)
        up_bias = down_bias = None
        if self.has_biases:
            up_bias = joined([fetch(table, "bias") for table in self._up_tables])
            down_bias = fetch(self.down.tables[0], "bias")
        if self.gated:
            return ops.gated_ffn(x, up, down, self.activation, second_up, up_bias, down_bias)
        return ops.ffn(x, up, down, up_bias, down_bias, self.activation)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        if (project := self._training.projection(self, x)) is not None:
            gating, sums = Gating(self.activation, self.gated), project(x, self._ups)
            return project(
                networks.gate(gating, is_quantised(self.up.tables[0]["weight"]), sums), [self.down]
            )
        # Its layers keep their results for a backward pass, where the fused operators would multiply again.
        if not self.takes(x) or (torch.is_grad_enabled() and x.requires_grad):
            return self.stock(*args, **kwargs)
        return self.compute(fetch_now, x) if self.on_cpu or self._is_fused_on_gpu() else self.stock(x)
