"""Chooses the model that `eval` compares a quantised one with."""

import json
from typing import Any

from torch import Tensor

from narrowgemm.checkpoints import _origin, _private, _stored
from narrowgemm.checkpoints._files import CONFIG, Checkpoint
from narrowgemm.cli._plain import say
from narrowgemm.integrations.transformers._config import load_tokenizer, read_config

# Saving a model again may change these, and its predictions in BF16 do not depend on them.
_INCIDENTAL = (_origin.KEY, "transformers_version", "architectures", "dtype", "use_cache")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_SAMPLE_TOKENS = 4096


def is_quantized(checkpoint: Checkpoint) -> bool:
    """Whether any layer is."""
    layers = _stored.group_by_layer(checkpoint.files).values()
    return any(_stored.is_quantized(checkpoint, roles) for roles in layers)


def choose(
    checkpoint: Checkpoint, asked: str | None, tokenizer: Any, tokens: Tensor
) -> tuple[Checkpoint | None, str | None]:
    """Return the baseline, and a note on it. One that was not asked for is never downloaded."""
    if asked is not None:
        baseline = Checkpoint(asked)
        if is_quantized(baseline):
            raise ValueError(f"--baseline {asked} is quantised; it should be the original")
        if not _reads_alike(baseline, tokenizer, tokens):
            raise ValueError(
                f"--baseline {asked} has another tokenizer, so perplexities are not comparable"
            )
        if difference := _difference(checkpoint, baseline):
            say(f"narrowgemm: warning: --baseline {asked} {difference}", err=True)
        return baseline, None
    for name, found in _origin.candidates(checkpoint):
        try:
            if not is_quantized(found) and _difference(checkpoint, found) is None:
                return found, f"The original is {name}."
        except ValueError:
            continue  # A damaged neighbour is no reason to stop.
    return None, "The unquantised model is not at hand; name it with --baseline to compare."


def _difference(checkpoint: Checkpoint, baseline: Checkpoint) -> str | None:
    """Finish a sentence about a baseline that is not known to be the original."""
    if key := _differing_setting(checkpoint, baseline):
        cause = f"{key} in {CONFIG} differs"
    elif (tensor := _origin.differing_tensor(checkpoint, baseline)) is None:
        return None
    elif _origin.may_be_adjusted(checkpoint, tensor):
        return (
            f"may not be the original of {checkpoint.folder}: {tensor} is not its weight rounded "
            "to nearest. That is expected after calibration, and in MXFP4 and INT4."
        )
    else:
        cause = f"{tensor} does not match"
    return (
        f"is not the original of {checkpoint.folder}: {cause}. "
        "The change is not only that of quantising."
    )


def _differing_setting(checkpoint: Checkpoint, baseline: Checkpoint) -> str | None:
    configs = (
        json.loads(read_config(each).to_json_string(use_diff=False))
        for each in (checkpoint, baseline)
    )
    ours, theirs = (_settings(_private.without_paths(config)) for config in configs)
    # A setting that only one has is unknown to transformers, which fills in all of its own.
    return next((key for key in ours if key in theirs and ours[key] != theirs[key]), None)


def _settings(config: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _settings(value, f"{prefix}{key}.")
        elif key not in _INCIDENTAL:
            flat[f"{prefix}{key}"] = value
    return flat


def _reads_alike(baseline: Checkpoint, tokenizer: Any, tokens: Tensor) -> bool:
    if not any(path for pattern in _TOKENIZER_FILES for path in baseline.folder.glob(pattern)):
        return True
    other, used = load_tokenizer(baseline), tokens.unique().tolist()
    sample = tokenizer.decode(tokens[:_SAMPLE_TOKENS])
    ours, theirs = (
        (each.convert_ids_to_tokens(used), each(sample, verbose=False).input_ids)
        for each in (tokenizer, other)
    )
    return ours == theirs
