"""Finds and reads a checkpoint's files. Nothing is unpickled."""

import glob
import json
import math
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

NAMED_WEIGHTS = "transformers_weights"
"""The setting by which a configuration names another file of weights, or another index."""
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_MOST_MAPPED = 2**23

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


def write_index(folder: Path, file: str) -> None:
    """Write the index of a checkpoint that has one file of weights."""
    places = dict.fromkeys(open_tensors(folder / file).keys(), file)
    write_json(folder / INDEX, {"metadata": {}, "weight_map": places})


def is_inside(name: object) -> bool:
    """Whether a name from a file is that of something inside that file's folder."""
    # Links are followed, since the Hub's cache consists of them. Windows' rules for paths include
    # those of POSIX.
    if not isinstance(name, str) or "\0" in name:
        return False
    place = PureWindowsPath(name)
    return bool(place.parts) and not place.anchor and ".." not in place.parts


def find_folder(
    source: Source, wanted: tuple[str, ...], *, download: bool = True, **hub: Any
) -> Path:
    """Return a local folder, or fetch the wanted files of a repository on the Hugging Face Hub.

    Sub-folders are searched only if a pattern names one. `hub` holds `revision`, `token` and the
    other options of `snapshot_download`.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{source} is a file; it should be the folder that holds the checkpoint")
    if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
        raise ValueError(f"the folder {source} does not exist")
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            source,
            allow_patterns=list(wanted),
            ignore_patterns=None if any("/" in pattern for pattern in wanted) else "*/*",
            local_files_only=not download,
            **hub,
        )
    except Exception as error:  # The hub and its HTTP client each raise their own.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is no folder, and the Hub did not give it: {cause}") from error
    return Path(str(folder))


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

    _bytes_read = 0

    def __init__(
        self,
        source: Source,
        *,
        download: bool = True,
        subfolder: str = "",
        variant: str | None = None,
        **hub: Any,
    ) -> None:
        """The options are those of transformers' `from_pretrained`."""
        self.source, self._hub = source, hub | {"download": download}
        self._subfolder, self._variant = glob.escape(subfolder), variant
        self._fetched: set[str] = set()
        self._root = self._download((CONFIG, "*_config.json", INDEX))
        if self._root.parent.name == "snapshots":
            self._hub["revision"] = self._root.name
        self.folder = self._root / subfolder
        self.config = read_json(self.folder / CONFIG)
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """In safetensors' words, such as "BF16"."""
        self._open: dict[Path, Any] = {}

        entry = self._find_weights()
        index = self._read_index(entry) if entry.endswith(".json") else {}
        shards = sorted(set(index.values())) or [entry]
        self.fetch(glob.escape(shard) for shard in shards if not (self.folder / shard).exists())
        for shard in shards:
            self._list(shard, index)
        for name, shard in index.items():
            if name not in self.files:
                raise ValueError(f"{self.folder / shard} lacks {name}, which {entry} places there")

    @classmethod
    def of_files(cls, paths: Sequence[Source]) -> "Checkpoint":
        """Return the tensors of safetensors files that are already here, with no configuration."""
        self = object.__new__(cls)
        self.folder = Path(paths[0]).parent
        self.config, self.files, self.shapes, self.dtypes, self._open = {}, {}, {}, {}, {}
        for path in paths:
            self._list(str(Path(path).absolute()), {})
        return self

    def _download(self, patterns: Iterable[str]) -> Path:
        wanted = tuple(posixpath.join(self._subfolder, pattern) for pattern in patterns)
        return find_folder(self.source, wanted, **self._hub)

    def fetch(self, patterns: Iterable[str]) -> None:
        """Download more files of the same commit, if the checkpoint is on the Hub."""
        if wanted := tuple(sorted(set(patterns) - self._fetched)):
            self._download((CONFIG, *wanted))  # The Hub's client warns if no pattern matches.
            self._fetched.update(wanted)

    def _find_weights(self) -> str:
        """Return the file of weights, or the index, that transformers would read."""
        named = self.config.get(NAMED_WEIGHTS)
        if named is not None:
            if not is_inside(named) or not named.endswith((".safetensors", ".index.json")):
                raise ValueError(
                    f"{self.folder / CONFIG} has {NAMED_WEIGHTS} {named!r}, "
                    "not a safetensors file or an index inside its folder"
                )
            self.fetch([glob.escape(named)])
            return str(named)
        single, index = WEIGHTS, INDEX
        if self._variant:
            single, index = (f".{self._variant}.".join(x.rsplit(".", 1)) for x in (single, index))
        self.fetch(map(glob.escape, (single, index)))
        if "quantization_config" in self.config:
            self._refuse_two_saves(single, index)
        for name in (single, index):
            if (self.folder / name).exists():
                return name
        raise ValueError(
            f"{self.folder} has neither {single} nor {index}; pickled weights are never read"
        )

    def _refuse_two_saves(self, single: str, index: str) -> None:
        """`save_pretrained` writes shards beside an earlier single file, which would then win."""
        if not (self.folder / single).is_file() or not (self.folder / index).is_file():
            return
        places = self._read_index(index)
        shards = set(places.values())
        is_whole = single not in shards and all((self.folder / x).is_file() for x in shards)
        if is_whole and places.keys() != set(open_tensors(self.folder / single).keys()):
            raise ValueError(
                f"{self.folder} holds two checkpoints with other tensors, in {single} and in the "
                f"shards of {index}; delete the one that is left from an earlier save"
            )

    def _read_index(self, file: str) -> dict[str, str]:
        path = self.folder / file
        index = read_json(path).get("weight_map")
        if not isinstance(index, dict) or not index:
            raise ValueError(f"{path} has no weight_map from tensors' names to files")
        for name, shard in index.items():
            if not is_inside(shard):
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
        """Map a tensor, and refuse NaN in it."""
        tensor = self.unread(name)
        is_wide = tensor.is_floating_point() and tensor.element_size() > 1
        if is_wide and tensor.numel() and tensor.max().isnan():
            raise ValueError(f"{name} in {self.files[name]} holds NaN")
        self._bytes_read += tensor.nbytes
        return tensor

    def nbytes(self, name: str) -> int:
        """Return a tensor's size in its file."""
        bits = re.search(r"\d+", self.dtypes[name])
        return math.prod(self.shapes[name]) * (int(bits[0]) if bits else 8) // 8

    def unread(self, name: str) -> Tensor:
        """Map a tensor. Writing to it does not change the file."""
        path = self.files[name]
        if path not in self._open:
            self._open[path] = open_tensors(path)
        tensor: Tensor = self._open[path].get_tensor(name)
        if tensor.data_ptr() % tensor.element_size():
            tensor = tensor.clone()  # Early writers, such as GPT-2's, did not pad the header.
        return tensor

    def release(self) -> None:
        """Unmap each file once its tensors are gone."""
        self._open.clear()
        self._bytes_read = 0

    def release_if_full(self) -> None:
        """Pages that were read count as the process's memory for as long as they are mapped."""
        if self._bytes_read > _MOST_MAPPED:
            self.release()
