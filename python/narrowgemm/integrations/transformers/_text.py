"""Runs a language model on text."""

import array
import math
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch
from torch import Tensor

from narrowgemm.checkpoints._files import Checkpoint

# A tokenizer takes some 200 bytes for each character that it is given at once.
_PIECE_CHARACTERS = 2**14
_OVERLAP_CHARACTERS = 2**11
_LOGITS_AT_ONCE = 2**23


def load_with_tokenizer(source: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return a checkpoint's model and its tokenizer."""
    from narrowgemm.integrations.transformers._config import load_tokenizer
    from narrowgemm.integrations.transformers._load import load_model

    checkpoint = Checkpoint(source)
    return load_model(checkpoint, device, dtype), load_tokenizer(checkpoint)


def read_tokens(tokenizer: Any, file: TextIO, limit: int | None) -> Tensor:
    """Return the tokens of a whole text, or its first `limit`, reading little more than those."""
    tokens = array.array("q")
    for some in _settled_tokens(tokenizer, file):
        tokens.extend(some)
        if limit is not None and len(tokens) >= limit:
            break
    return torch.tensor(tokens[:limit], dtype=torch.int64)


def _settled_tokens(tokenizer: Any, file: TextIO) -> Iterator[list[int]]:
    """Tokenise overlapping pieces, and join each to the next where both give the same tokens.

    No place is safe to cut for every tokenizer, but a cut changes only the tokens near it.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, verbose=False).input_ids)

    def shared(first: list[int], second: list[int]) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))

    piece = file.read(size := _PIECE_CHARACTERS)
    tokens, given = encode(piece), 0
    while more := file.read(size):
        overlap = piece[-_OVERLAP_CHARACTERS:]
        alone, following = encode(overlap), encode(overlap + more)
        join = shared(alone, following)
        agreed = join + shared(alone[::-1], tokens[::-1]) - len(alone)
        if agreed > len(alone) // 2:
            yield tokens[given : len(tokens) - len(alone) + join]
            piece, tokens, given, size = overlap + more, following, join, _PIECE_CHARACTERS
        else:
            # Within a long run, as of digits, tokens depend on where it began. The piece grows.
            piece += more
            longer = encode(piece)
            settled = max(given, shared(tokens, longer) // 2)
            yield tokens[given:settled]
            tokens, given, size = longer, settled, len(piece)
    yield tokens[given:]


def longest_context(model: Any, wanted: int) -> int:
    """Return `wanted`, or the model's limit on positions if that is lower."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit) if isinstance(limit, int) and limit > 0 else wanted


@torch.inference_mode()
def perplexity(
    model: Any, tokens: Tensor, context: int, observe: Callable[[Tensor], None] | None = None
) -> float:
    """Predict each token but the first, in windows that start afresh every `context` tokens.

    `observe` gets all the logits in order, some rows at a time.
    """
    windows = (tokens[at : at + context + 1] for at in range(0, len(tokens) - 1, context))
    total = sum(_loss(model, window.to(model.device), observe) for window in windows)
    if math.isnan(total):
        raise RuntimeError("the model's predictions hold NaN")
    return float(torch.tensor(total / (len(tokens) - 1), dtype=torch.float64).exp())


def _loss(model: Any, window: Tensor, observe: Callable[[Tensor], None] | None) -> float:
    logits = model(window[None, :-1], use_cache=False).logits[0]
    # In float32, a whole window's logits and their softmax would take gigabytes.
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    total = 0.0
    for some, targets in zip(logits.split(rows), window[1:].split(rows), strict=True):
        total += float(torch.nn.functional.cross_entropy(some.float(), targets, reduction="sum"))
        if observe:
            observe(some)
    return total


@torch.inference_mode()
def reply(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    """Answer greedily, or continue the text if the model has no chat template."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        try:
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template of {model.name_or_path} fails: {error}") from error
    tokens = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
    room = longest_context(model, tokens.input_ids.shape[1] + new_tokens)
    new_tokens = min(new_tokens, room - 1)
    given = tokens.input_ids[:, new_tokens - room :].to(model.device)
    try:
        out = model.generate(
            given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=new_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
    except (TypeError, AttributeError) as error:  # Most settings are not checked before their use.
        raise ValueError(
            f"{model.name_or_path} does not generate; see its generation_config.json: {error}"
        ) from error
    return str(tokenizer.decode(out[0, given.shape[1] :], skip_special_tokens=True)).strip()
