"""Fast transformer operators for PyTorch, NumPy and any tensor with DLPack.

Each operator is a function here, and also ``torch.ops.opwright.<name>`` once torch is imported.
``accelerate`` moves a transformers model onto them, and ``from_pretrained`` loads a checkpoint straight onto
them. ``cann`` has the operators with CANN's signatures.
"""

from . import _dispatch, _imports, _models, _native, _operators, cann
from ._cuda import synchronize
from ._info import Info, info
from ._models import accelerate, from_pretrained, load_tokenizer, report, save_pretrained
from ._native import Array, Group, Slot
from ._operators import *  # noqa: F403
from ._program import Program
from ._report import Report

__version__ = _native.VERSION
__all__ = ["Array", "Group", "Info", "Program", "Report", "Slot", "accelerate", "cann", "info", "report"]
__all__ += ["from_pretrained", "load_tokenizer", "save_pretrained", "synchronize"]
__all__ += _operators.__all__

_imports.when_imported("torch", _dispatch.attach_torch)
_models.register_interfaces()
