"""Linear layers, alone and in an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .. import _operators as ops
from .activations import activation_name, settings
from .guard import Guard
from .invariance import is_invariant
from .packer import Packer
from .patches import is_patch
from .recognition import Probe, Unrecognised, attempt, require_agreement
from .replacement import Replacement, replacement_of
from .trace import Allowed, trace
from .weights import FLOATS, PackedWeight, floating_parameter, matrix_of, operand_of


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
        parameters = self.module._parameters
        weight, bias = operand_of(parameters["weight"]), parameters["bias"]
        if self.columns is None:
            return self.fenced(ops.linear(x, weight, bias))
        share = self.fenced(ops.linear(x, weight))[..., self.columns]
        return share.clone(memory_format=torch.contiguous_format) if bias is None else share + bias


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
    """For a weight that the packer may have left as it was: a view of another, or packed for another use."""
    matrix = matrix_of(weight)
    if matrix.transposed != transposed if matrix else isinstance(weight, PackedWeight):
        raise Unrecognised("its weight is shared with another packed one")


def check_stacks(parent: nn.Module, stacks: Sequence[Sequence[str]], packer: Packer) -> torch.dtype:
    """Makes sure that `Stack` will take each list of children, and returns their one dtype."""
    dtypes: set[torch.dtype] = set()
    for names in stacks:
        layers: list[Any] = [parent._modules[name] for name in names]
        for layer in layers:
            check_linear(layer)
            dtypes |= {parameter.dtype for parameter in layer.parameters()}
        if len({(layer.weight.shape[1], layer.bias is None) for layer in layers}) > 1:
            raise Unrecognised(f"{' and '.join(names)} differ in their inputs or biases")
        weights = [layer.weight for layer in layers]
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
        packer.pack([(layer, "weight") for layer in layers])
        for name, layer in zip(names, layers, strict=True):
            check_operand(layer.weight, transposed=False)
            # A shallow copy of the parent has the same children.
            own = replacement_of(layer)
            if not isinstance(own, Linear) or own.obstacle() or (type(own) is Linear) == is_invariant(layer):
                (own := Linear(layer)).install()
            if len(layers) == 1 and own.columns is not None:
                raise Unrecognised(f"its {name} is a part of another module's matrix")
            parent.guard.skip(parent.module, name)
            parent.guard.include(own.guard, layer)
        self.width: int = sum(layer.weight.shape[0] for layer in layers)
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


def skip_activation(guard: Guard, parent: nn.Module, name: str) -> None:
    activation = guard.skip(parent, name)
    guard.keep(vars(activation), *settings(activation))


def _children(module: nn.Module) -> tuple[list[str], list[str]]:
    """The names of its linear layers, and of the others that compute something in eval mode."""
    children = dict(module.named_children())
    linears = [name for name, child in children.items() if isinstance(child, nn.Linear)]
    known = nn.Linear | nn.Dropout | nn.Identity
    return linears, [name for name, child in children.items() if not isinstance(child, known)]


class Mlp(Replacement):
    """Linear layers and an activation under any names: up and down, or gate, up and down."""

    kind = "MLP"

    def __init__(
        self, module: nn.Module, ups: Sequence[str], down: str, activation: str, packer: Packer
    ) -> None:
        super().__init__(module, check_stacks(module, [ups, [down]], packer))
        children: dict[str, Any] = module._modules
        self.gated = sum(children[name].weight.shape[0] for name in ups) == 2 * children[down].weight.shape[1]
        self.activation = activation_name(children[activation]) or ""
        if not self.activation:
            raise Unrecognised(f"its activation, {type(children[activation]).__name__}, has no kernel")
        if self.gated and any(children[name].bias is not None for name in (*ups, down)):
            raise Unrecognised("it is gated and has biases")
        self.up, *others = Stack.several(self, ups, packer)
        self.second_up = others[0] if others else None
        """The up projection, if `up` is the gate alone."""
        self.down = Stack(self, [down], packer)
        skip_activation(self.guard, module, activation)
        self.summary = "gated_ffn" if self.gated else "ffn"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        linears, others = _children(module)
        return len(linears) in (2, 3) and len(others) == 1 and not isinstance(module, nn.Sequential)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        linears, (activation,) = _children(module)
        down = next((name for name in linears if "down" in name), linears[-1])
        ups = sorted((name for name in linears if name != down), key=lambda name: "gate" not in name)
        dtype = check_stacks(module, [ups, [down]], packer)

        inner, shapes = (
            module._modules[down].weight.shape[1],
            {f"{down}.weight": (5, 12), f"{down}.bias": (5,)},
        )
        for name in ups:
            outputs = 12 * module._modules[name].weight.shape[0] // inner
            shapes |= {f"{name}.weight": (outputs, 7), f"{name}.bias": (outputs,)}
        probe = Probe()
        twin, x = probe.miniature(module, shapes), probe.random(2, 3, 7)
        traced = trace(module, twin, (x,), Allowed(dtype, ["mul"], children=[*linears, activation]), packer)
        require_agreement(traced.result, attempt(cls(twin, ups, down, activation, Packer(twin)).run, x))
        replacement = cls(module, ups, down, activation, packer)
        traced.guard(replacement.guard, module)
        return replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (
            self.run(args[0])
            if len(args) == 1 and not kwargs and self.takes(args[0])
            else self.stock(*args, **kwargs)
        )

    def run(self, x: Tensor) -> Tensor:
        if self.gated:
            return ops.gated_ffn(x, *self.gated_operands())
        up, down = self.up.weight(), self.down.weight()
        return ops.ffn(x, up, down, self.up.bias(), self.down.bias(), self.activation)

    def gated_operands(self) -> tuple[Tensor, Tensor, str, Tensor | None]:
        """What ``gated_ffn`` takes after its input."""
        up = None if self.second_up is None else self.second_up.weight()
        return self.up.weight(), self.down.weight(), self.activation, up
