"""What pickles of format 1 find as the modules ``layer`` and ``step``. Their layers are recorded anew."""

from typing import Any


class Step:
    def __new__(cls, *fields: Any) -> "Step":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


_Sizes = Step


def __getattr__(name: str) -> Any:
    if name != "DecoderLayer":
        raise AttributeError(name)
    from .programs.layer import Layer

    return Layer
