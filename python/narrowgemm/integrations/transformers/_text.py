"""Runs a language model on text."""

import math
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoints._files import Checkpoint


def load_with_tokenizer(source: str, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return a checkpoint's model and its tokenizer."""
    from narrowgemm.integrations.transformers._config import load_tokenizer
    from narrowgemm.integrations.transformers._load import load_model

    checkpoint = Checkpoint(source)
    return load_model(checkpoint, device, dtype), load_tokenizer(checkpoint)


def longest_context(model: Any, wanted: int) -> int:
    """Return `wanted`, or the model's limit on positions if that is lower."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit or wanted)


@torch.inference_mode()
def perplexity(model: Any, tokens: Tensor, context: int) -> float:
    """Predict each token but the first, in windows that start afresh every `context` tokens."""
    tokens, total = tokens.to(model.device), 0.0
    for start in range(0, len(tokens) - 1, context):
        window = tokens[start : start + context + 1]
        logits = model(window[None, :-1], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits.float(), window[1:], reduction="sum")
        total += float(loss)
    if math.isnan(total):
        raise RuntimeError("the model's predictions hold NaN")
    return float(torch.tensor(total / (len(tokens) - 1), dtype=torch.float64).exp())


@torch.inference_mode()
def reply(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    """Answer greedily, or continue the text if the model has no chat template."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt")
    room = longest_context(model, tokens.input_ids.shape[1] + new_tokens)
    new_tokens = min(new_tokens, room - 1)
    given = tokens.input_ids[:, new_tokens - room :].to(model.device)
    out = model.generate(
        given,
        attention_mask=torch.ones_like(given),
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return str(tokenizer.decode(out[0, given.shape[1] :], skip_special_tokens=True)).strip()
