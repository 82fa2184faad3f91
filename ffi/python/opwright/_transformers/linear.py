"""Linear layers, alone and in an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .activations import activation_name
from .recognition import Probe, Unrecognised, attempt, check_vocabulary, require_agreement
from .replacement import Replacement
from .weights import Matrix, Packer, floating_parameter


class Linear(Replacement):
    kind = "linear"

    def __init__(self, module: nn.Linear, matrix: Matrix, columns: slice | None = None) -> None:
        """``columns`` are this layer's share of a matrix that a parent has stacked."""
        super().__init__(module, matrix.dtype)
        self.matrix, self.columns = matrix, columns
        self.guard.keep_parameter(module, "weight")
        self.summary = (
            "linear, packed" if matrix.is_packed else "linear, plain (tied, very large or on a GPU)"
        )

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        check_linear(module)
        return cls(module, packer.matrix([(module, "weight")]))

    def __call__(self, input: Tensor) -> Any:
        if not self.takes(input):
            return self.stock(input)
        bias = self.module._parameters["bias"]
        if self.columns is None:
            return self.fenced(ops.linear(input, self.matrix.operand, bias))
        share = self.fenced(ops.linear(input, self.matrix.operand))[..., self.columns]
        return share.contiguous() if bias is None else share + bias


def check_linear(module: nn.Module) -> None:
    if type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        raise Unrecognised(f"{type(module).__name__} has a forward of its own")
    if "bias" not in module._parameters or floating_parameter(module, "weight").dim() != 2:
        raise Unrecognised("its weight and bias are no ordinary parameters")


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
        if len(layers) > 1 and (obstacle := packer.obstacle([layer.weight for layer in layers])):
            raise Unrecognised(f"its weights are {obstacle}")
    if len(dtypes) > 1:
        raise Unrecognised("its weights differ in dtype")
    return dtypes.pop()


class Stack:
    """Linear children that take the same input, as one matrix. Each still works when called alone."""

    def __init__(self, parent: Replacement, names: Sequence[str], packer: Packer) -> None:
        layers = [parent.module._modules[name] for name in names]
        self.matrix = packer.matrix([(layer, "weight") for layer in layers])
        for name, layer in zip(names, layers, strict=True):
            layer.forward = Linear(layer, self.matrix, layer.weight.rows if len(layers) > 1 else None)
            parent.guard.skip(parent.module, name)
            parent.guard.keep_parameter(layer, "weight")
            parent.guard.keep_parameter(layer, "bias")
        self._biases = [layer.bias for layer in layers if layer.bias is not None]

    def bias(self) -> Tensor | None:
        """Joined on each call, so that a change to one is seen."""
        return torch.cat(self._biases) if len(self._biases) > 1 else self._biases[0] if self._biases else None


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
        self.up, self.down = Stack(self, ups, packer), Stack(self, [down], packer)
        self.guard.skip(module, activation)
        self.summary = "gated_ffn" if self.gated else "ffn"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        linears = sum(isinstance(child, nn.Linear) for child in module.children())
        return (
            linears in (2, 3)
            and len(list(module.children())) == linears + 1
            and not isinstance(module, nn.Sequential)
        )

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        check_vocabulary(module, [*module._modules, "chunk"])
        linears = [name for name, child in module.named_children() if isinstance(child, nn.Linear)]
        (activation,) = (name for name, _ in module.named_children() if name not in linears)
        down = next((name for name in linears if "down" in name), linears[-1])
        ups = sorted((name for name in linears if name != down), key=lambda name: "gate" not in name)
        check_stacks(module, [ups, [down]], packer)

        inner, shapes = (
            module._modules[down].weight.shape[1],
            {f"{down}.weight": (5, 12), f"{down}.bias": (5,)},
        )
        for name in ups:
            outputs = 12 * module._modules[name].weight.shape[0] // inner
            shapes |= {f"{name}.weight": (outputs, 7), f"{name}.bias": (outputs,)}
        probe = Probe()
        twin, x = probe.miniature(module, shapes), probe.random(2, 3, 7)
        expected = attempt(twin, x)
        require_agreement(expected, attempt(cls(twin, ups, down, activation, Packer(twin)).run, x))
        return cls(module, ups, down, activation, packer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (
            self.run(args[0])
            if len(args) == 1 and not kwargs and self.takes(args[0])
            else self.stock(*args, **kwargs)
        )

    def run(self, x: Tensor) -> Tensor:
        up, down = self.up.matrix.operand, self.down.matrix.operand
        if self.gated:
            return ops.gated_ffn(x, up, down, self.activation)
        return ops.ffn(x, up, down, self.up.bias(), self.down.bias(), self.activation)
