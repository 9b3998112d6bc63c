"""Keeps the work that a configuration asks for in proportion to its checkpoint.

The bounds are generous, since models tie weights and share layers. They only stop a wrong number
from taking minutes or all memory; the tensors' names and shapes are checked later.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as hooks

from narrowgemm.checkpoints._files import CONFIG, Checkpoint
from narrowgemm.checkpoints._schemes import without_schemes

# Configurations make a list or a dict with an entry for each of these, before any module exists.
_REPEATS = re.compile(
    r"(^|[._])(layers|n_layer|blocks|depths?|stages|experts|labels|types|first_k)(_\w*)?$"
)
_SIZES = re.compile(r"(^|[._])((num|n)_\w+|size|dim|d_\w+|heads|position_embeddings)$")
_DEPTH = re.compile(r"(^|\.)(num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers)$")
_HEADS = re.compile(r"[._]heads?$")
_TOP_K = re.compile(r"^(text_config\.)?(num_experts_per_tok(en)?|moe_top_?k|top_k_experts)$")
_ANY_REPEATS = 2**16
_ANY_MEMBERS, _MEMBERS_PER_TENSOR = 2**12, 8
_ANY_WEIGHTS, _WEIGHTS_PER_BYTE = 2**24, 8
_ANY_BUFFER_BYTES = 2**30


class CountError(ValueError):
    """A number in a configuration cannot be right for its checkpoint."""


class Counts:
    """The numbers in a checkpoint's configuration, beside what its tensors can hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._entries = list(_entries(without_schemes(checkpoint.config)))
        self._dimensions = {size for shape in checkpoint.shapes.values() for size in shape}

    def check_settings(self) -> None:
        """Refuse what would stall transformers' reading of the configuration."""
        limit = max(_ANY_REPEATS, len(self._checkpoint.files), *self._dimensions)
        for key, value in self._entries:
            if _DEPTH.search(key) and value is not None and (type(value) is not int or value < 0):
                raise self._error([(key, value)], "it should be a number of layers")
            if _REPEATS.search(key) and isinstance(value, int) and abs(value) > limit:
                raise self._too_many([(key, value)])
        # No tensor's shape depends on these, so nothing else would notice.
        for key, value in self._below_one():
            is_used = _TOP_K.search(key) and any(".experts." in x for x in self._checkpoint.files)
            if is_used or (_HEADS.search(key) and value < 0):
                raise self._error([(key, value)], "it should be positive")

    @contextlib.contextmanager
    def bounding_modules(self) -> Iterator[None]:
        """Stop this thread once it has made more modules and weights than the files can fill."""
        left = _ANY_MEMBERS + _MEMBERS_PER_TENSOR * len(self._checkpoint.files)
        thread = threading.get_ident()

        def count(*_: object) -> None:
            nonlocal left
            if threading.get_ident() == thread and (left := left - 1) < 0:
                numbers = self._numbers()
                repeats = [(key, value) for key, value in numbers if _REPEATS.search(key)]
                many = [each for each in repeats if each[1] > len(self._checkpoint.files)]
                raise self._too_many(many[:3] or numbers[:3])

        with (
            hooks.register_module_module_registration_hook(count),
            hooks.register_module_parameter_registration_hook(count),
        ):
            yield

    def check_model(self, model: torch.nn.Module) -> None:
        """Refuse a model on the meta device that lacks stored layers or would fill the memory."""
        stored = sum(path.stat().st_size for path in set(self._checkpoint.files.values()))
        weights, buffers = list(model.parameters()), list(model.buffers())
        if sum(tensor.numel() for tensor in weights) > _ANY_WEIGHTS + _WEIGHTS_PER_BYTE * stored:
            raise self._too_large(weights)
        if sum(tensor.nbytes for tensor in buffers) > _ANY_BUFFER_BYTES + stored:
            raise self._too_large(buffers)

        if 0 not in self._dimensions and self._below_one() and not all(map(torch.numel, weights)):
            raise self._error(self._below_one(), "no tensor of its checkpoint is empty")
        none = [(key, value) for key, value in self._below_one() if _REPEATS.search(key)]
        for name, module in model.named_modules():
            if none and isinstance(module, torch.nn.ModuleList) and len(module) == 0:
                # Files may spell the outermost name otherwise, or leave it out.
                first = f".{name.partition('.')[2] or name}.0."
                if any(first in f".{key}" for key in self._checkpoint.files):
                    raise self._error(none, f"its checkpoint holds tensors of {name}")

    def hint(self) -> str:
        """Name the sizes that may have made transformers fail, which its own errors do not."""
        huge = [(key, n) for key, n in self._numbers() if n > _ANY_REPEATS and _SIZES.search(key)]
        suspects = [*huge, *self._below_one()]
        return f" (it has {_listed(suspects)})" if suspects else ""

    def _below_one(self) -> list[tuple[str, int]]:
        small = ((key, n) for key, n in self._entries if type(n) is int and n < 1)
        return [(key, n) for key, n in small if _SIZES.search(key) or _REPEATS.search(key)]

    def _numbers(self) -> list[tuple[str, int]]:
        """The positive integers that are no stored tensor's size, from the largest down."""
        numbers = ((key, n) for key, n in self._entries if type(n) is int and n > 0)
        return sorted((x for x in numbers if x[1] not in self._dimensions), key=lambda x: -x[1])

    def _too_large(self, tensors: list[Any]) -> CountError:
        shape, numbers = max(tensors, key=torch.numel).shape, self._numbers()
        # Tables of positions have a few spare rows.
        sizes = [size for size in shape if size not in self._dimensions]
        causes = [x for x in numbers if any(s % x[1] == 0 or 0 < s - x[1] < 4 for s in sizes)]
        return self._error(
            causes[:1] or numbers[:3],
            f"a model with a tensor of shape {list(shape)} is far larger than its checkpoint",
        )

    def _too_many(self, suspects: list[tuple[str, int]]) -> CountError:
        count = len(self._checkpoint.files)
        return self._error(suspects, f"the {count} tensors of its checkpoint cannot hold so many")

    def _error(self, suspects: list[tuple[str, Any]], reason: str) -> CountError:
        return CountError(f"{self._checkpoint.folder / CONFIG} has {_listed(suspects)}; {reason}")


def _entries(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Give each value with its dotted key. A list's items have the key of the list."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if name != "label2id":
                yield from _entries(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            yield from _entries(inner, key)
    else:
        yield key, value


def _listed(entries: list[tuple[str, Any]]) -> str:
    return ", ".join(dict.fromkeys(f"{key} = {value!r}" for key, value in entries))
