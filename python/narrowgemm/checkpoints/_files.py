"""Finds and reads a checkpoint's files. Nothing is unpickled."""

import codecs
import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

# What travels with the weights: the tokenizer, other settings, the licence, and code for others.
COMPANIONS = (
    CONFIG,
    "*_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
    "LICENSE*",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)

Source = str | os.PathLike[str]


def read_json(path: Path) -> dict[str, Any]:
    """Read an object from UTF-8, 16 or 32, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=_without_conflicts)
    except FileNotFoundError:
        raise ValueError(f"{path} is missing") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}; it should hold a JSON object")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        found[key] = value
    return found


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Write an object as transformers does."""
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def find_folder(source: Source, wanted: tuple[str, ...], *, download: bool = True) -> Path:
    """Return a local folder, or fetch the wanted files of a repository on the Hugging Face Hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{source} is a file; it should be the folder that holds the checkpoint")
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII):
        raise ValueError(f"the folder {source} does not exist")
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            source,
            allow_patterns=list(wanted),
            ignore_patterns="*/*",
            local_files_only=not download,
        )
    except Exception as error:  # The hub and its HTTP client each raise their own.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is no folder, and the Hub did not give it: {cause}") from error
    return Path(str(folder))


def companions(folder: Path) -> list[Path]:
    """Return those of `COMPANIONS` that a folder holds."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [path for path in files if any(fnmatchcase(path.name, p) for p in COMPANIONS)]


def copy_companions(folder: Path, target: Path) -> None:
    """Copy all but `CONFIG`, with JSON as plain UTF-8, which is all that transformers reads."""
    for path in companions(folder):
        if path.name != CONFIG:
            data = path.read_bytes()
            if path.suffix == ".json":
                data = data.decode(json.detect_encoding(data), "surrogateescape").encode(
                    errors="surrogateescape"
                )
            (target / path.name).write_bytes(data.removeprefix(codecs.BOM_UTF8))


def open_tensors(path: Path) -> Any:
    """Open a safetensors file. That checks its header against its length."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file: {error}") from None


class Checkpoint:
    """A model's folder. All its files are checked at once, and tensors are mapped on demand."""

    def __init__(self, source: Source, *, download: bool = True) -> None:
        wanted = (*COMPANIONS, INDEX, "model*.safetensors")
        self.folder = find_folder(source, wanted, download=download)
        self.config = read_json(self.folder / CONFIG)
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """In safetensors' words, such as "BF16"."""
        self._open: dict[Path, Any] = {}

        index = self._read_index()
        shards = sorted(set(index.values())) or [WEIGHTS]
        if not all((self.folder / shard).exists() for shard in shards):
            find_folder(source, tuple(shards), download=download)  # They may have unusual names.
        for shard in shards:
            self._list(shard, index)
        for name, shard in index.items():
            if name not in self.files:
                raise ValueError(f"{self.folder / shard} lacks {name}, which {INDEX} places there")

    def _read_index(self) -> dict[str, str]:
        path = self.folder / INDEX
        # Where both are present, transformers reads the single file too.
        if (self.folder / WEIGHTS).exists():
            return {}
        if not path.exists():
            raise ValueError(
                f"{self.folder} has neither {WEIGHTS} nor {INDEX}; pickled weights are never read"
            )
        index = read_json(path).get("weight_map")
        if not isinstance(index, dict) or not index:
            raise ValueError(f"{path} has no weight_map from tensors' names to files")
        for name, shard in index.items():
            # Links are followed, since the Hub's cache consists of them. Windows' rules for paths
            # include those of POSIX.
            place = PureWindowsPath(shard) if isinstance(shard, str) and shard else None
            if place is None or place.anchor or ".." in place.parts:
                raise ValueError(f"{path} places {name} in {shard!r}, not a file inside its folder")
        return index

    def _list(self, shard: str, index: dict[str, str]) -> None:
        path = self.folder / shard
        file = open_tensors(path)
        for name in file.keys():  # noqa: SIM118 (It is no dict.)
            if index.get(name, shard) == shard:
                header = file.get_slice(name)
                self.files[name] = path
                self.shapes[name], self.dtypes[name] = tuple(header.get_shape()), header.get_dtype()

    def tensor(self, name: str) -> Tensor:
        """Map a tensor. Writing to it does not change the file."""
        path = self.files[name]
        if path not in self._open:
            self._open[path] = open_tensors(path)
        tensor: Tensor = self._open[path].get_tensor(name)
        if tensor.data_ptr() % tensor.element_size():
            tensor = tensor.clone()  # Early writers, such as GPT-2's, did not pad the header.
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        if is_wide and tensor.numel() and tensor.max().isnan():
            raise ValueError(f"{name} in {path} holds NaN")
        return tensor

    def release(self) -> None:
        """Unmap each file once its tensors are gone."""
        self._open.clear()
