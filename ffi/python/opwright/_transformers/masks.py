"""Attention masks as numbers: causality, an offset, a window, and one row of padding for each sequence.

transformers may be only partly imported when this is, so nothing here imports it at the top.
"""

import sys
import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from .._torch import is_watched
from .compiling import settled_when_compiling
from .patches import is_patched
from .standin import StandIn

# The most elements of a mask that numbers cannot express to be made at once.
_BLOCK = 1 << 24
_TERMS = "_opwright_terms"

# By the ``id`` of a configuration: the attention function that `accelerate` has put ours in place of.
_replaced: dict[int, str] = {}


class Terms(NamedTuple):
    """The arguments of ``attention`` that say which keys a query sees."""

    mask: Tensor | None = None
    causal: bool = False
    causal_offset: int | None = None
    window: int | None = None
    is_implied: bool = False
    """Whether SDPA would be given no mask for these, and be told to be causal."""


class Band(NamedTuple):
    """How many positions behind and ahead of its own a query sees. None is all."""

    behind: int | None = None
    ahead: int | None = None

    def window(self) -> int | None:
        return None if self.behind is None else self.behind + (self.ahead or 0) + 1


class _Pattern:
    """What transformers has asked for."""

    def __init__(self, arguments: dict[str, Any], terms: Terms | None) -> None:
        self.arguments, self.terms = arguments, terms
        self.dense: Tensor | None = None
        """Once something has asked for the elements. It may have changed them, so they then decide."""

    def rows(self, start: int, stop: int) -> Tensor:
        if self.dense is not None:
            return self.dense[:, :, start:stop]
        return _dense(
            self.arguments | {"q_length": stop - start, "q_offset": self.arguments["q_offset"] + start}
        )


class Mask(StandIn):
    """The ``[batch, 1, queries, keys]`` that stock attention would be given, with no memory behind it.

    A slice of its queries is another `Mask`. Any other operation makes the elements.
    """

    pattern: _Pattern
    first: int
    """The row of the pattern that is this mask's first."""
    extents: tuple[int, int]
    """Its queries and keys."""
    terms: Terms | None

    @classmethod
    def of(cls, pattern: _Pattern, first: int, queries: int) -> "Mask":
        arguments, terms = pattern.arguments, pattern.terms
        keys = arguments["kv_length"]
        mask = cls.hollow(
            (arguments["batch_size"], 1, queries, keys), arguments["dtype"], torch.device(arguments["device"])
        )
        if first and terms is not None and terms.causal_offset is not None:
            terms = terms._replace(causal_offset=terms.causal_offset + first, is_implied=False)
        vars(mask).update(pattern=pattern, first=first, extents=(queries, keys), terms=terms)
        return mask

    def exposed(self) -> Tensor:
        pattern = self.pattern
        if pattern.dense is None:
            with torch.inference_mode(False):
                pattern.dense = _dense(pattern.arguments).contiguous()
        return self.rows(0, self.extents[0])

    def rows(self, start: int, stop: int) -> Tensor:
        return self.pattern.rows(self.first + start, self.first + stop)

    def block(self) -> int:
        """How many queries' rows to make at once."""
        return max(_BLOCK // max(self.shape[0] * self.extents[1], 1), 16)

    def _sliced(self, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> "Mask | None":
        """If the slice keeps everything, or a run of the queries."""
        whole = range(self.shape[axis])
        kept = whole[start:stop:step]
        if axis in (2, -2) and step == 1:
            first, queries = kept.start, len(kept)
        elif kept == whole:
            first, queries = 0, self.extents[0]
        else:
            return None
        with torch.inference_mode(self.is_inference()):
            return self.of(self.pattern, self.first + first, queries)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_slice = func in (torch.ops.aten.slice.Tensor, torch.ops.aten.alias.default) and not kwargs
        if is_slice and (sliced := args[0]._sliced(*args[1:])) is not None:
            return sliced
        args, kwargs = tree_map_only(cls, cls.exposed, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = None,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    **others: Any,
) -> Tensor | None:
    """transformers' mask interface. Only a mask that hides nothing is ever left out."""
    form = "sdpa" if config is None else _form_of_masks(config)
    arguments = others | {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function or _masking().causal_mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "dtype": torch.bool if form == "sdpa" else dtype,
    }
    if is_patched(stock := _masking().ALL_MASK_ATTENTION_FUNCTIONS[form]):
        arguments |= {"dtype": dtype, "config": config, "allow_is_causal_skip": False}
        patched: Tensor | None = stock(**arguments, allow_is_bidirectional_skip=allow_is_bidirectional_skip)
        return patched

    compiling = is_dynamo_compiling()
    # A static cache's step gets an ordinary row, which a graph can take whatever the position.
    is_static_step = q_length == 1 and not (allow_is_causal_skip or allow_is_bidirectional_skip)
    if is_static_step or (is_watched() and not compiling) or (compiling and isinstance(q_offset, Tensor)):
        return _dense(arguments)
    if not compiling:
        # A static cache goes on to change these in place.
        arguments |= {"q_offset": int(q_offset), "kv_offset": int(kv_offset)}

    terms = _as_terms(arguments)
    # ``vmap`` cannot run inside the operation that would ask for the elements.
    if terms is None and others.get("use_vmap"):
        return _dense(arguments)
    may_skip = allow_is_bidirectional_skip or (form == "sdpa" and q_length == 1)
    if may_skip and terms is not None and terms.mask is None and not terms.causal:
        return None
    if allow_is_causal_skip and terms == Terms(None, True, 0):
        terms = Terms(None, True, 0, is_implied=True)
    if not compiling:
        return Mask.of(_Pattern(arguments, terms), 0, q_length)
    # The compiler drops the elements, unless the model's own code uses them.
    dense = _dense(arguments)
    if terms is not None:
        setattr(dense, _TERMS, terms)
    return dense


def terms_of(mask: Tensor, queries: int, keys: int, dtype: torch.dtype) -> Terms | None:
    """None if the mask has to be made in blocks of rows."""
    if type(mask) is Mask:
        is_whole = mask.pattern.dense is None and mask.extents == (queries, keys)
        if is_whole and (mask.terms is not None or queries > mask.block()):
            return mask.terms
        return Terms(mask.exposed())
    if is_dynamo_compiling() and hasattr(mask, _TERMS):
        return getattr(mask, _TERMS)  # type: ignore[no-any-return]
    return Terms(usable(mask, dtype))


class Description(NamedTuple):
    """All that a mask says."""

    band: Band
    sizes: tuple[int, int, int]
    """The sequences, the positions before the first query, and the queries."""
    real: Any
    """The `real_tokens` among all the keys, those that a window has dropped from the cache included."""


def describe(mask: Any, last_row: bool = False) -> Description | None:
    """Of a mask that says only a band and padding. With ``last_row``, it may have been cut to that."""
    if type(mask) is not Mask or mask.pattern.dense is not None or mask.terms is None:
        return None
    arguments = mask.pattern.arguments
    band, padding, length = (
        _band(arguments["mask_function"]),
        arguments["attention_mask"],
        arguments["q_length"],
    )
    is_whole = (mask.first, mask.extents[0]) in ((0, length), (length - 1, 1))[: 1 + last_row]
    keys = arguments["kv_offset"] + arguments["kv_length"]
    if (
        band is None
        or not is_whole
        or (padding is not None and padding.shape != (arguments["batch_size"], keys))
    ):
        return None
    sizes = arguments["batch_size"], arguments["q_offset"], length
    return Description(band, sizes, None if padding is None else real_tokens(padding))


def real_tokens(padding: Tensor) -> Any:
    """A mask of padding as NumPy's flags, or None if it hides nothing."""
    flags = padding.bool().numpy()
    return None if flags.all() else flags


def usable(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask if mask.dtype in (torch.bool, dtype, torch.float32) else mask.float()


def _masking() -> Any:
    return sys.modules["transformers.masking_utils"]


def _dense(arguments: dict[str, Any]) -> Tensor:
    make = _masking().sdpa_mask if arguments["dtype"] is torch.bool else _masking().eager_mask
    mask: Tensor = make(**arguments, allow_is_causal_skip=False)
    return mask


def note_replaced(config: Any, name: str) -> None:
    if id(config) not in _replaced:
        weakref.finalize(config, _replaced.pop, id(config), None)
    _replaced[id(config)] = name


@settled_when_compiling
def _form_of_masks(config: Any) -> str:
    """The one that the model's code and its user's were written for: SDPA's flags, or eager's addends."""
    return "sdpa" if _replaced.get(id(config)) != "eager" and _takes_flags(config.__class__) else "eager"


@cache
def _takes_flags(configuration: Any) -> bool:
    """Whether the models of this configuration take SDPA's boolean masks. The others add theirs to scores."""
    classes: list[Any] = [sys.modules["transformers.modeling_utils"].PreTrainedModel]
    for one in classes:
        classes += one.__subclasses__()
    models = [one for one in classes if one.config_class is configuration]
    if models and not any(model._can_set_attn_implementation() for model in models):
        message = (
            f"{models[0].__name__} does not use the attention interface, so its attention stays on torch"
        )
        warnings.warn(message, stacklevel=1)
        return False
    return any(model._supports_sdpa for model in models)


def _as_terms(arguments: dict[str, Any]) -> Terms | None:
    queries, keys, start = arguments["q_length"], arguments["kv_length"], arguments["kv_offset"]
    padding = arguments["attention_mask"]
    band = _band(arguments["mask_function"])
    if band is None or (padding is not None and padding.ndim != 2):
        return None

    # The first query sees the keys from `lowest` to `highest`, counted from the first key that is given.
    own = arguments["q_offset"] - start
    behind, ahead = band
    highest = keys - 1 if ahead is None else own + ahead
    lowest = None if behind is None or own - behind + queries <= 1 else own - behind
    if padding is not None:
        padding = _masking().prepare_padding_mask(padding, keys, start)[:, start : start + keys].bool()
        unpadded = not is_dynamo_compiling() and padding[:, : max(highest + queries, 0)].all()
        padding = None if unpadded else padding[:, None, None]
    if lowest is None:
        return Terms(padding) if highest >= keys - 1 else Terms(padding, True, highest)
    return Terms(padding, True, highest, highest - lowest + 1) if highest >= lowest else None


def _band(function: Callable[..., Any]) -> Band | None:
    """If that is all that the function says."""
    masking = _masking()
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != masking.__file__:
        return None
    if code is masking.causal_mask_function.__code__:
        return Band(None, 0)
    if code is masking.bidirectional_mask_function.__code__:
        return Band(None, None)
    if len(code.co_freevars) != 1:
        return None
    enclosed = function.__closure__[0].cell_contents  # type: ignore[index]
    if code is masking.sliding_window_overlay(0).__code__ and isinstance(enclosed, int):
        return Band(enclosed - 1, None)
    if code is masking.sliding_window_bidirectional_overlay(0).__code__ and isinstance(enclosed, int):
        return Band(enclosed, enclosed)
    if code is not masking.and_masks().__code__:
        return None
    behind = ahead = None
    for part in enclosed:
        if (band := _band(part)) is None:
            return None
        behind, ahead = _nearer(behind, band[0]), _nearer(ahead, band[1])
    return Band(behind, ahead)


def _nearer(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)
