"""Tables of embeddings that a checkpoint has quantised."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _operators as ops
from .gpu_kernels import has_kernel
from .packer import Packer
from .patches import is_patch
from .recognition import Probe, Unrecognised, attempt, require_agreement
from .replacement import Replacement
from .trace import Allowed, trace
from .weights import matrix_of, operand_of

# These affect only the table's gradient, or matter only with ``max_norm``.
_IRRELEVANT = ("norm_type", "padding_idx", "scale_grad_by_freq", "sparse")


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
        if module.weight.is_cuda:
            first = torch.zeros(1, dtype=torch.int64, device=matrix.device)
            if not has_kernel(matrix.device, lambda: ops.embedding(first, matrix.operand, matrix.dtype)):
                raise Unrecognised("no GPU kernel reads its format, so the table is unpacked for each call")
        if type(module).forward is nn.Embedding.forward:
            return cls(module, scaled=False)

        # Gemma's multiplies the rows by its ``embed_scale``.
        probe = Probe()
        twin, ids = probe.miniature(module, {"weight": (7, 5)}), probe.random(2, 7).argsort()
        twin.padding_idx = None
        traced = trace(module, twin, (ids,), Allowed(module.weight.dtype, ["embedding", "mul"]), packer)
        require_agreement(traced.result, attempt(cls(twin, scaled=True).run, ids))
        replacement = cls(module, scaled=True)
        traced.guard(replacement.guard, module, live=("embed_scale", *_IRRELEVANT))
        return replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if len(args) == 1 and not kwargs else None
        return self.run(ids) if isinstance(ids, Tensor) and self.reaches(ids) else self.stock(*args, **kwargs)

    def run(self, ids: Tensor) -> Any:
        rows = ops.embedding(ids, operand_of(self.module._parameters["weight"]), self.dtype)
        return rows * self.module.embed_scale.to(self.dtype) if self.scaled else rows
