"""opwright's own checkpoints, whose weights are packed already. docs/checkpoints.md has their format."""

import contextlib
import copy
import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .._transformers.matrix import Matrix
from .._transformers.parallel.ranks import ranks_of
from .._transformers.weights import PackedWeight, exchange, hook_state_dict, matrix_of
from .checkpoint import Checkpoint, skeleton
from .deferred import Deferred
from .memory import copy_of
from .safetensors import CONFIG, GENERATION_CONFIG, configuration, generation_config, read_json, tensors_in
from .source import Source
from .stored import Floats, Stored

#: In ``config.json``, and in the metadata of the weights.
KEY = "opwright"
FORMAT = 1

_WEIGHTS = re.compile(r"opwright-[0-9a-f]{16}\.safetensors")
_LOCK = ".opwright.lock"
_OTHER_WEIGHTS = re.compile(r"(model|pytorch_model)\b.*\.(safetensors|bin)")


def save(model: Any, folder: Path) -> None:
    """``config.json`` names the file of the weights, so the new checkpoint counts once that is replaced."""
    if ranks_of(model) is not None:
        raise ValueError("model: expected a whole one, got one that is split over ranks")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    tensors, matrices = _contents(_state_of(model, skeleton(config)))
    weights = f"opwright-{uuid.uuid4().hex[:16]}.safetensors"
    setattr(config, KEY, {"format": FORMAT, "weights": weights})
    texts = {GENERATION_CONFIG: model.generation_config.to_json_string()} if model.can_generate() else {}
    texts[CONFIG] = config.to_json_string()

    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        others = sorted(filter(_OTHER_WEIGHTS.fullmatch, os.listdir(folder)))
        if others or ((folder / CONFIG).exists() and _weights_in_use(folder) is None):
            raise FileExistsError(
                f"{folder} has {[*others, CONFIG][0]} of another checkpoint; choose another folder"
            )
        draft, names = folder / f"{weights}.draft", [weights, *texts]
        try:
            draft.mkdir()
            save_file(tensors, draft / weights, {"format": "pt", KEY: json.dumps(matrices)})
            for name, text in texts.items():
                (draft / name).write_text(text, encoding="utf-8")
            # safetensors makes a file that only its owner can read.
            shutil.copymode(draft / CONFIG, draft / weights)
            for name in names:
                _flush(draft / name)
            # No bytecode runs between the renamings, so Ctrl-C cannot come between them.
            list(
                map(os.replace, [str(draft / name) for name in names], [str(folder / name) for name in names])
            )
            _flush(folder)
        except SafetensorError as error:
            raise OSError(f"{folder}: {error}") from None
        finally:
            _remove_unused(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves into one folder take turns, as each would remove the other's files."""
    # NFS locks only a file that is open for writing.
    with (folder / _LOCK).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _weights_in_use(folder: Path) -> str | None:
    path = folder / CONFIG
    return read_json(path).get(KEY, {}).get("weights") if path.exists() else None


def _remove_unused(folder: Path) -> None:
    """The files of earlier saves, and of those that were interrupted."""
    used = _weights_in_use(folder)
    for name in os.listdir(folder):
        if _WEIGHTS.fullmatch(name.removesuffix(".draft")) and name != used:
            (shutil.rmtree if (folder / name).is_dir() else os.unlink)(folder / name)


def _state_of(model: Any, wanted: dict[str, Tensor]) -> dict[str, Any]:
    """With each tied weight once. It must be what a model of the same configuration has."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    for tied, source in model.all_tied_weights_keys.items():
        if state.get(tied) is state.get(source):
            state.pop(tied, None)
    for name in sorted((state.keys() | wanted.keys()) - model.all_tied_weights_keys.keys()):
        if name not in state or name not in wanted or state[name].shape != wanted[name].shape:
            raise ValueError(f"model: its configuration does not describe its {name}, so no load would work")
    return state


def _contents(state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and what each packed one stands for."""
    tensors: dict[str, Tensor] = {}
    matrices: dict[str, Any] = {}
    names: dict[Matrix, str] = {}
    storages: set[int] = set()
    for name, tensor in state.items():
        if (matrix := matrix_of(tensor)) is not None:
            matrix.review()
        if matrix is None or not matrix.is_packed:
            plain = tensor.floats() if isinstance(tensor, PackedWeight) else tensor.detach()
            storage = plain.untyped_storage()
            # safetensors takes only tensors that each have a whole storage.
            is_alone = storage.data_ptr() not in storages and plain.nbytes == storage.nbytes()
            tensors[name] = plain if is_alone and plain.is_cpu and plain.is_contiguous() else copy_of(plain)
            storages.add(storage.data_ptr())
            continue
        if (own := names.setdefault(matrix, f"{name}.packed")) not in matrices:
            for key, half in zip((own, f"{own}.up"), matrix.halves(), strict=False):
                tensors[key] = half.cpu()
            dtype = str(matrix.dtype).removeprefix("torch.")
            matrices[own] = {"dtype": dtype, "transposed": matrix.transposed, "parameters": {}}
        matrices[own]["parameters"][name] = {"first_row": tensor.rows.start, "shape": list(tensor.shape)}
    return tensors, matrices


def read(
    source: Source, settings: dict[str, Any], options: dict[str, Any]
) -> tuple[Checkpoint, Callable[[Any], None]]:
    """Also returns what puts the packed weights into the model that is built from the checkpoint."""
    own = settings.pop(KEY)
    if not (
        isinstance(own, dict) and own.get("format") == FORMAT and _WEIGHTS.fullmatch(str(own.get("weights")))
    ):
        raise ValueError(
            f"{source.name}: expected format {FORMAT} of opwright's checkpoints, got {own}; "
            "a later release may read it"
        )
    path = source.require(own["weights"], f"which {CONFIG} names")
    tensors, metadata = tensors_in(path)
    places: dict[str, tuple[Matrix, slice]] = {}
    state: dict[str, Tensor] = {}
    try:
        for key, entry in json.loads(metadata[KEY]).items():
            operands = [
                copy_of(tensors.pop(name)) for name in (key, f"{key}.up") if name == key or name in tensors
            ]
            matrix = Matrix(operands[0], getattr(torch, entry["dtype"]), entry["transposed"], *operands[1:])
            for name, parameter in entry["parameters"].items():
                shape, first = tuple(parameter["shape"]), parameter["first_row"]
                places[name] = matrix, slice(first, first + shape[0])
                floats = partial(_lent, *places[name])
                state[name] = Deferred([Stored(name, shape, Floats(), floats, 0)], matrix.dtype)
    except (KeyError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path}: its list of packed weights is damaged ({error!r})") from None
    state |= {name: copy_of(tensor) for name, tensor in tensors.items()}
    checkpoint = Checkpoint(
        source.name, configuration(source, settings, options), generation_config(source), state
    )
    return checkpoint, partial(_install, places)


def _lent(matrix: Matrix, rows: slice) -> tuple[Tensor]:
    return (matrix.lend(rows),)


def _install(places: dict[str, tuple[Matrix, slice]], model: Any) -> None:
    for name, (matrix, rows) in places.items():
        weight = model.get_parameter(name)
        # Floats in another dtype, or on another device, are packed anew.
        if isinstance(weight, Deferred) and (matrix.quantisation or weight.dtype is matrix.dtype):
            matrix.dtype = weight.dtype
            weight.forget()
            hook_state_dict(model.get_submodule(name.rpartition(".")[0]))
            exchange([(weight, PackedWeight(matrix, rows, weight.shape, not matrix.quantisation))])
