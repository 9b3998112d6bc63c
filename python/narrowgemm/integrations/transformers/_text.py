"""Runs a language model on text."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgemm.calibration._tokens import longest_context
from narrowgemm.checkpoints._files import Checkpoint

_LOGITS_AT_ONCE = 2**23


def load_with_tokenizer(source: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return a checkpoint's model and its tokenizer."""
    from narrowgemm.integrations.transformers._config import load_tokenizer
    from narrowgemm.integrations.transformers._load import load_model

    checkpoint = Checkpoint(source)
    return load_model(checkpoint, device, dtype), load_tokenizer(checkpoint)


@torch.inference_mode()
def perplexity(
    model: Any,
    tokens: Tensor,
    start: Tensor,
    context: int,
    observe: Callable[[Tensor], None] | None = None,
) -> float:
    """Predict each token but the first, in windows that start afresh every `context` tokens.

    `start` is empty, or holds the BOS token, which takes the place of each window's first.
    `observe` gets all the logits in order, some rows at a time.
    """
    windows = (tokens[at : at + context + 1] for at in range(0, len(tokens) - 1, context))
    windows = (torch.cat([start, window[len(start) :]]) for window in windows)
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
