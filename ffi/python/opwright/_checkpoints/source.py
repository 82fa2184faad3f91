"""Where a checkpoint's files are: in a folder, or in a repository of the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import is_offline_mode, list_repo_files, snapshot_download
from huggingface_hub.utils import HFValidationError, validate_repo_id
from transformers.utils import cached_file

#: The options of transformers' ``from_pretrained`` that say which files to take, and how to fetch them.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

#: The end of the name of a part of a split GGUF file.
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# GGUF files that lie beside a language model and are none: encoders of images, importance matrices and
# drafts.
_COMPANION = re.compile(r"mmproj|(^|[._-])imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"


class Source:
    """Its files are named by their paths within it."""

    def __init__(self, source: str | os.PathLike[str], options: dict[str, Any]) -> None:
        """Takes ``gguf_file`` and the `HUB_OPTIONS` out of ``options``."""
        self.hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        self.name = os.fspath(source)
        self._gguf_file: str | None = options.pop("gguf_file", None)
        path = Path(self.name).expanduser()
        self.is_local = path.exists()
        self.location = str(path) if self.is_local else self.name.strip()
        if not self.is_local and not _may_be_on_hub(source):
            raise FileNotFoundError(f"{self.name}: no such file or folder")
        if self.is_local and not path.is_dir():
            if self._gguf_file is not None:
                raise ValueError(f"gguf_file: expected none, since {self.name} is itself a file")
            self.location, self._gguf_file = str(path.parent), path.name

    def find(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be."""
        if self.is_local:
            path = Path(self.location, self.hub_options.get("subfolder") or "", name)
            return path if path.is_file() else None
        found = cached_file(
            self.location, name, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )
        return None if found is None else Path(found)

    def require(self, name: str, why: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileNotFoundError(f"{self.location} has no file {name}, {why}")
        return path

    def gguf_name(self, unless: Callable[["Source"], bool]) -> str | None:
        """The GGUF file to load, or None if none was asked for and the source has something better."""
        if self._gguf_file is not None and self.find(self._gguf_file):
            return self._gguf_file
        if self._gguf_file is None and unless(self):
            return None
        names = sorted(name for name in self._names() if name.lower().endswith(".gguf"))
        if self._gguf_file is not None:
            wanted = self._gguf_file.strip().lower()
            if len(alike := [name for name in names if name.lower() == wanted]) == 1:
                return alike[0]
            raise FileNotFoundError(f"{self.location} has no file {self._gguf_file}{_listing(names)}")
        models = [name for name in names if not _COMPANION.search(PurePosixPath(name).name)]
        # A later part stands for the model only if the first is missing, so that the error can say so.
        models = [name for name in models if part_name(name, 1) == name or part_name(name, 1) not in names]
        if len(models) > 1:
            raise ValueError(
                f"{self.location} has several models, so choose one with gguf_file{_listing(models)}"
            )
        return next(iter(models or names), None)

    def _names(self) -> list[str]:
        """Those of the files in a folder and in its own folders, or in a repository."""
        options: dict[str, Any] = {name: self.hub_options.get(name) for name in ("revision", "token")}
        if self.is_local:
            root = Path(self.location)
        elif self.hub_options.get("local_files_only") or is_offline_mode():
            cache = self.hub_options.get("cache_dir")
            root = Path(snapshot_download(self.location, cache_dir=cache, local_files_only=True, **options))
        else:
            prefix = PurePosixPath(self.hub_options.get("subfolder") or "")
            paths = map(PurePosixPath, list_repo_files(self.location, **options))
            return [str(path.relative_to(prefix)) for path in paths if path.is_relative_to(prefix)]
        root /= self.hub_options.get("subfolder") or ""
        return [str(path.relative_to(root)) for pattern in ("*", "*/*") for path in root.glob(pattern)]


def part_name(name: str, number: int) -> str:
    """That of another part of the same split file. They count from 1."""
    return SPLIT.sub(lambda match: f"-{number:05}-of-{match[2]}", name)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")


def _may_be_on_hub(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or source.strip().lower().endswith((".gguf", ".safetensors")):
        return False
    try:
        validate_repo_id(source.strip())
    except HFValidationError:
        return False
    return True


def _listing(names: list[str]) -> str:
    return ". Its GGUF files are:" + "".join(f"\n  {name}" for name in names) if names else ""
