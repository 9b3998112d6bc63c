"""Checkpoints of a few bytes, for tests of where files go."""

import json
import os

import safetensors.torch
import torch

from narrowgemm.checkpoints import _companions, _output
from narrowgemm.checkpoints._files import Checkpoint

INDEX = "model.safetensors.index.json"
MANIFEST = "narrowgemm_files.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = json.dumps(data) if isinstance(data, (dict, list)) else data
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def put_weights(folder, value, shards=1):
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {f"w{i}": name if shards > 1 else "model.safetensors" for i, name in enumerate(names)}
    put(folder, {k: safetensors.torch.save({w: torch.tensor([value])}) for w, k in places.items()})
    if shards > 1:
        put(folder, {INDEX: {"metadata": {}, "weight_map": places}})


def model(folder, value, files=(), shards=1):
    """A checkpoint whose configuration, tokenizer and weights all hold `value`."""
    put_weights(folder, value, shards)
    put(folder, {"config.json": {"value": value}, "tokenizer.json": {"value": value}})
    return put(folder, dict(files))


def write(source, out, overwrite=False, meanwhile=lambda draft: None):
    """Do as the command does, with the weights as they are."""
    checkpoint = Checkpoint(source)
    _output.check_output(out, checkpoint, overwrite)
    with _output.draft_of(out, checkpoint, overwrite) as draft:
        put_weights(draft, checkpoint.config["value"], len(checkpoint.files))
        _companions.copy_companions(checkpoint, draft)
        put(draft, {"config.json": checkpoint.config})
        meanwhile(draft)
    return out


def tree(folder):
    """Every entry: a file's bytes, a link's target, and None for a folder."""
    entries = (folder / top / x for top, a, b in os.walk(folder) for x in (*a, *b))
    return {path.relative_to(folder).as_posix(): _entry(path) for path in entries}


def _entry(path):
    if path.is_symlink():
        return path.readlink()
    return None if path.is_dir() else path.read_bytes()


def files(folder):
    return {name for name, entry in tree(folder).items() if entry is not None}
