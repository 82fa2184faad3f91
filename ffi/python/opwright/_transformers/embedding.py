"""Tables of embeddings that a checkpoint has quantised."""

from typing import Any

from torch import Tensor, nn

from .. import _operators as ops
from .packer import Packer
from .recognition import Probe, Unrecognised, attempt, check_vocabulary, is_patch, require_agreement
from .replacement import Replacement
from .weights import matrix_of, operand_of

# Gemma's multiplies the rows by its ``embed_scale``.
_SCALED_WORDS = ("dtype", "embed_scale", "forward", "super", "to", "weight")


class Embedding(Replacement):
    """Reads only the rows that are asked for. torch would unpack the whole table."""

    kind = "embedding"
    summary = "embedding"

    def __init__(self, module: Any, scaled: bool) -> None:
        super().__init__(module, module.weight.dtype)
        self.scaled = scaled
        self.guard.keep_parameter(module, "weight")
        self.guard.keep_own(module, "max_norm")

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding) and matrix_of(module._parameters.get("weight")) is not None

    @classmethod
    def recognise(cls, module: Any, packer: Packer) -> Replacement:
        matrix = module.weight.matrix
        if matrix.transposed or not matrix.is_all(module.weight.rows):
            raise Unrecognised("its weight is shared with another packed one")
        if module.max_norm is not None or is_patch(nn.Embedding.forward) or is_patch(nn.functional.embedding):
            raise Unrecognised("it does more than look up rows")
        scaled = type(module).forward is not nn.Embedding.forward
        if scaled:
            check_vocabulary(module, _SCALED_WORDS)
            probe = Probe()
            twin, ids = probe.miniature(module, {"weight": (7, 5)}), probe.random(2, 7).argsort()
            twin.padding_idx = None
            require_agreement(attempt(twin, ids), attempt(cls(twin, scaled).run, ids))
        return cls(module, scaled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if len(args) == 1 and not kwargs else None
        return self.run(ids) if isinstance(ids, Tensor) and self.reaches(ids) else self.stock(*args, **kwargs)

    def run(self, ids: Tensor) -> Any:
        rows = ops.embedding(ids, operand_of(self.module._parameters["weight"]), self.dtype)
        return rows * self.module.embed_scale.to(self.dtype) if self.scaled else rows
