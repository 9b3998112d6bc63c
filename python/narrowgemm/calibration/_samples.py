"""Turns a text, or a caller's batches, into calls of a model."""

import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.calibration._tokens import (
    BETWEEN_TEXTS,
    Text,
    longest_context,
    open_text,
    read_tokens,
    start_of,
    text_of,
)

Batch = Tensor | Mapping[str, Any]
Data = str | os.PathLike[str] | Batch | Iterable[str] | Iterable[Batch]

DEFAULT_TOKENS, FEWEST_TOKENS = 65536, 512
_CONTEXT = 1024
# A token is a repeat if so many, up to itself, have come in that order before.
_PHRASE = 16


def batches_of(model: Module, data: Data, tokenizer: Any, tokens: int) -> Sequence[Batch]:
    """Take whatever `quantize_` does."""
    is_path = isinstance(data, (str, os.PathLike))
    items: list[Any] = [data] if isinstance(data, (str, os.PathLike, Tensor, Mapping)) else [*data]
    if not items:
        raise ValueError("calibrate is empty")
    items = [item if (text := text_of(item)) is None else text for item in items]
    if all(isinstance(item, (Tensor, Mapping)) for item in items):
        return [sequence for batch in items for sequence in _without_padding(batch)]
    if not is_path and not all(isinstance(item, str) for item in items):
        raise ValueError("calibrate should hold only texts, or only tensors and dictionaries")
    if tokenizer is None:
        raise ValueError("calibrate is text, so pass the model's tokenizer as tokenizer")
    if not is_path:
        return windows_of(
            model, tokenizer, io.StringIO(BETWEEN_TEXTS.join(items)), "calibrate", tokens
        )
    path = Path(items[0])
    if not os.path.exists(path.expanduser()):  # noqa: PTH110 (That of Path raises on a long text.)
        raise ValueError(f"calibrate names no file: {str(path)[:200]!r}. Pass texts in a list")
    with open_text(path) as file:
        return windows_of(model, tokenizer, file, str(path), tokens)


def windows_of(model: Any, tokenizer: Any, file: Text, name: str, limit: int) -> list[Tensor]:
    """Cut a text's first tokens into sequences, less those that only repeat earlier ones."""
    if limit < FEWEST_TOKENS:
        raise ValueError(f"calibration needs {FEWEST_TOKENS} tokens or more, not {limit}")
    tokens = read_tokens(tokenizer, file, limit)
    table = getattr(model, "get_input_embeddings", lambda: None)()
    if len(tokens) and tokens.max() >= getattr(table, "num_embeddings", torch.inf):
        raise ValueError(f"the tokenizer gives {name} tokens that the model lacks")
    start = start_of(tokenizer, tokens)
    context = longest_context(model, _CONTEXT) if hasattr(model, "config") else _CONTEXT

    # Repeats would pass for evidence, and the weights would be fitted to too few tokens.
    seen: set[tuple[int, ...]] = set()
    ids, windows = tokens[len(start) :].tolist(), []
    total = len(start)
    for first in range(0, len(ids), size := max(1, context - len(start))):
        window, before = ids[first : first + size], len(seen)
        seen |= {
            tuple(ids[max(0, first + i - _PHRASE) : first + i + 1]) for i in range(len(window))
        }
        if 4 * (len(seen) - before) > len(window):
            windows.append(torch.cat([start, torch.tensor(window)])[None])
            total += len(seen) - before
    if total < FEWEST_TOKENS:
        repeats = ", but mostly repeats itself" if total < len(tokens) else ""
        raise ValueError(
            f"{name} gives {len(tokens):,} tokens{repeats}; calibration needs {FEWEST_TOKENS} "
            "or more of varied text, and gains from tens of thousands"
        )
    return windows


def _without_padding(batch: Batch) -> Iterator[Batch]:
    """Padding would count as text."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(batch, Mapping) or not isinstance(mask, Tensor) or mask.all():
        yield batch
    elif all(isinstance(x, Tensor) and x.shape == mask.shape for x in batch.values()):
        for row, kept in enumerate(mask.bool()):
            if kept.any():
                yield {name: x[row, kept][None] for name, x in batch.items()}
    else:
        yield batch


def calls_of(model: Module, batches: Iterable[Batch]) -> list[Callable[[], None]]:
    """Return a function for each batch, which gives it to the model."""
    return [functools.partial(_call, model, batch) for batch in batches]


def _call(model: Any, batch: Batch) -> None:
    device, config = next(model.parameters()).device, getattr(model, "config", None)
    inputs = [batch.to(device)] if isinstance(batch, Tensor) else []
    named = {} if isinstance(batch, Tensor) else dict(batch)
    named = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in named.items()}
    if config is not None and hasattr(config, "get_text_config"):
        if inputs and not inputs[0].is_floating_point():
            named["input_ids"] = torch.atleast_2d(inputs.pop())
        if hasattr(config.get_text_config(), "use_cache"):
            named["use_cache"] = False
        if config.is_encoder_decoder and not named.keys() & {"labels", "decoder_input_ids"}:
            named["decoder_input_ids"] = named.get("input_ids")
    try:
        model(*inputs, **named)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each model checks its inputs in its own way.
        raise ValueError(
            f"the model does not run on the data to calibrate by: {error!r}"
        ) from error
