"""Reads a checkpoint's configuration and tokenizer, and builds its model without weights."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from narrowgemm.checkpoints import _companions, _files
from narrowgemm.checkpoints._files import CONFIG, Checkpoint
from narrowgemm.checkpoints._schemes import without_schemes
from narrowgemm.integrations.transformers._counts import CountError, Counts


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """An attention or experts implementation may name kernels on the Hub, which would be run."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not re.fullmatch(r"auto_map|_?(attn|experts)_implementation\w*", key)
    }


def read_config(checkpoint: Checkpoint, **changes: Any) -> Any:
    """Return transformers' configuration of the model, as if it were not quantised.

    The keywords go to `AutoConfig.from_pretrained`.
    """
    path, kind = checkpoint.folder / CONFIG, checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {kind!r}, which transformers {transformers.__version__} "
            "does not know; a checkpoint's own code is never run"
        )
    counts = Counts(checkpoint)
    counts.check_settings()
    with tempfile.TemporaryDirectory() as folder:
        _files.write_json(Path(folder, CONFIG), _without_code(without_schemes(checkpoint.config)))
        try:
            return transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, **changes
            )
        except Exception as error:  # Each model checks its settings in its own way.
            raise ValueError(
                f"{path} does not describe a {kind} model{counts.hint()}: {error}"
            ) from error


def read_generation_config(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's settings for `generate`, or None if it has no file of them."""
    path = checkpoint.folder / "generation_config.json"
    if not path.is_file():
        return None
    settings = _files.read_json(path)
    try:
        return transformers.GenerationConfig.from_dict(settings)
    except Exception as error:  # It compares and iterates over values of any type.
        raise ValueError(f"{path} holds a setting that is not valid: {error}") from error


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's tokenizer."""
    config = read_config(checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        _companions.copy_tokenizer(checkpoint, Path(folder))
        # For some families transformers would make up a tokenizer without a vocabulary.
        if not any(Path(folder).iterdir()):
            raise ValueError(
                f"{checkpoint.folder} has no tokenizer; add it with the tokenizer's save_pretrained"
            )
        config.to_json_file(Path(folder, CONFIG))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            tokenizer("", verbose=False)  # Some settings are not read until it is used.
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise ValueError(
                f"the tokenizer in {checkpoint.folder} did not load: {error}"
            ) from error
    return tokenizer


def _model_class(config: Any) -> Any:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    if causal is None:
        raise ValueError(f"transformers has none of its architectures, {config.architectures}")
    return causal


def empty_model(checkpoint: Checkpoint, config: Any = None) -> Any:
    """Return the checkpoint's model on the meta device, as if it were not quantised."""
    config, counts = (
        copy.deepcopy(config) if config else read_config(checkpoint),
        Counts(checkpoint),
    )
    try:
        with torch.device("meta"), counts.bounding_modules():
            model = _model_class(config)._from_config(config)
    except CountError:
        raise
    except Exception as error:  # As for the configuration.
        path = checkpoint.folder / CONFIG
        raise ValueError(f"{path} gives no model{counts.hint()}: {error!r}") from error
    counts.check_model(model)
    return model
