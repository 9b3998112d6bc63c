"""Tells a checkpoint's files from the others in its folder."""

import contextlib
import hashlib
import os
from pathlib import Path, PurePosixPath
from typing import Any

from narrowgemm.checkpoints import _companions, _swap
from narrowgemm.checkpoints._companions import ADAPTER, ADAPTER_WEIGHTS, READ_BY_NAME, TEMPLATES
from narrowgemm.checkpoints._files import CONFIG, INDEX, WEIGHTS, is_inside, read_json, write_json

MANIFEST = "narrowgemm_files.json"
_SHARDS = (WEIGHTS, "model-[0-9]*-of-*[0-9].safetensors")
_SCHEMES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_PARTS = (CONFIG, INDEX, MANIFEST, ADAPTER, *READ_BY_NAME, *_SCHEMES, f"{TEMPLATES}/*.jinja")
# Readers would take these for the model's, but they may be somebody's only copy.
_RIVALS = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors"),
    "recipe.yaml",
)
_READ = _companions.any_of((*_PARTS, *_SHARDS, *_RIVALS))


def is_read(name: str) -> bool:
    """Whether readers would take a file of this name for part of the checkpoint beside it."""
    return bool(_READ.match(name)) and name.count("/") == name.startswith(f"{TEMPLATES}/")


def read_files(folder: Path) -> set[str]:
    """Return the files that readers would take for part of a checkpoint in this folder."""
    paths = (*folder.glob("*"), *(folder / TEMPLATES).glob("*"))
    return set(filter(is_read, (path.relative_to(folder).as_posix() for path in paths)))


def digest(path: Path) -> str:
    """Return a file's SHA-256."""
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def write_manifest(draft: Path) -> None:
    """List a checkpoint's files. One with a digest, such as a README, is its editor's if edited."""
    names = _swap.files_in(draft)
    files = {name: None if is_read(name) else digest(draft / name) for name in names}
    write_json(draft / MANIFEST, {"files": files})


def owned_files(folder: Path) -> set[str]:
    """Return the files of the checkpoint in a folder, if it holds one."""
    listed = _settings(folder / MANIFEST).get("files")
    if isinstance(listed, dict):
        names = {MANIFEST} | {
            name
            for name, value in listed.items()
            if is_inside(name)
            and (is_read(name) or ((folder / name).is_file() and digest(folder / name) == value))
        }
        names |= _weights(folder)
    elif os.path.lexists(folder / CONFIG) and (names := _weights(folder)):
        names |= _parts(folder)
    else:
        return set()
    return {
        name
        for name in names
        if os.path.lexists(folder / name)
        and not (folder / name).is_dir()
        and not _swap.is_behind_link(folder, name)
    }


def _weights(folder: Path) -> set[str]:
    places = _settings(folder / INDEX).get("weight_map")
    shards = filter(is_inside, places.values() if isinstance(places, dict) else ())
    names = {PurePosixPath(x).as_posix() for x in shards if x.endswith(".safetensors")}
    return names | {name for name in (WEIGHTS, INDEX) if os.path.lexists(folder / name)}


def _parts(folder: Path) -> set[str]:
    """Without a manifest, only what a reader would open is surely the checkpoint's."""
    names = {x for x in read_files(folder) if not _companions.matches(x, (*_SHARDS, *_RIVALS))}
    if any((folder / name).exists() for name in ADAPTER_WEIGHTS):
        names.discard(ADAPTER)
    for name in [name for name in names if name.endswith(CONFIG)]:
        names |= _companions.named_code(_settings(folder / name))
    with contextlib.suppress(ValueError):
        names |= {f"{module}/{CONFIG}" for module in _companions.module_folders(folder)}
    return names


def _settings(path: Path) -> dict[str, Any]:
    """A damaged checkpoint can be replaced too."""
    with contextlib.suppress(ValueError):
        if path.is_file():
            return read_json(path)
    return {}
