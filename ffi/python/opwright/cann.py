# Written by `cargo run -p opwright-codegen` from the operators' definitions.
# fmt: off
# ruff: noqa
"""CANN's operators, with the parameters of their C functions. The caller allocates every output."""

from collections.abc import Sequence
from typing import Any, Protocol

from . import _native

class _Tensor(Protocol):
    def __dlpack__(self) -> Any: ...
