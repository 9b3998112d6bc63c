"""Calls transformers' `from_pretrained` with our quantiser, and refuses what it would pass over."""

import contextlib
import copy
from collections.abc import Iterator
from logging import getLogger
from typing import Any

import torch
import transformers

from narrowgemm.checkpoints import _companions
from narrowgemm.checkpoints._files import Checkpoint, Source
from narrowgemm.checkpoints._schemes import KEY
from narrowgemm.integrations.transformers._config import (
    empty_model,
    read_config,
    read_generation_config,
)
from narrowgemm.integrations.transformers._quantizer import NarrowGemmConfig, Opened

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OF_FILES = ("revision", "cache_dir", "token", "force_download", "subfolder", "variant")
_log = getLogger("narrowgemm")


def open_checkpoint(source: Source, options: dict[str, Any]) -> Checkpoint:
    """Find a checkpoint's files, and take from `options` those that say where."""
    given = {name: options.pop(name) for name in _OF_FILES if name in options}
    given = {name: value for name, value in given.items() if value is not None}
    checkpoint = Checkpoint(source, download=not options.pop("local_files_only", False), **given)
    if options.get("trust_remote_code"):
        checkpoint.fetch(["*.py"])
    return checkpoint


def load_model(
    checkpoint: Checkpoint, device: torch.device | str | None, dtype: Any, **options: Any
) -> Any:
    """Do the work of `from_pretrained`."""
    wanted = options.pop(KEY, None)
    if wanted is not None and not isinstance(wanted, NarrowGemmConfig):
        raise ValueError(f"{KEY} is a {type(wanted).__name__}; it should be a NarrowGemmConfig")
    if device is not None and options.get("device_map") is not None:
        raise ValueError("device and device_map both say where the model goes; pass one of them")
    dtype = dtype or options.pop("torch_dtype", None)
    wants_report = options.pop("output_loading_info", False)
    allows_mismatch = options.pop("ignore_mismatched_sizes", False)
    kind, config, options = _model_of(checkpoint, options)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype in (None, "auto"):
        dtype = config.dtype if config.dtype in _DTYPES else torch.bfloat16
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype}; it should be bfloat16, float16 or float32")

    options.setdefault("use_kernels", False)  # They are code from the Hub.
    if options.get("generation_config") is None:
        options["generation_config"] = read_generation_config(checkpoint)
    if options["generation_config"] is None and kind.can_generate():
        options["generation_config"] = transformers.GenerationConfig.from_model_config(config)
    # Given a folder, transformers would apply any adapter that lies in it.
    tensors = {key: checkpoint.unread(key) for key in checkpoint.files}
    checkpoint.release()
    with quiet(), _blaming(checkpoint):
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            quantization_config=Opened(
                checkpoint, wanted, None if device is None else torch.device(device)
            ),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    _check(checkpoint, report, allows_mismatch)
    model.name_or_path = model.config.name_or_path = str(checkpoint.source)
    model = model if device is None else model.to(device)
    return (model, report) if wants_report else model


def _model_of(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return the class, the configuration, and the options that were no changes to that."""
    config, is_trusted = options.pop("config", None), options.get("trust_remote_code")
    has_code = is_trusted and "AutoModelForCausalLM" in checkpoint.config.get("auto_map", ())
    if config is None and not has_code:
        config, rest = read_config(checkpoint, return_unused_kwargs=True, **_changes(options))
    elif isinstance(config, transformers.PreTrainedConfig):
        config, rest = copy.deepcopy(config), options
    else:
        config, rest = transformers.AutoConfig.from_pretrained(
            config or checkpoint.folder, return_unused_kwargs=True, **options
        )
    # A configuration takes these for its own, and `from_pretrained` needs them too.
    rest = {
        name: value for name, value in options.items() if name in rest or not hasattr(config, name)
    }
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop(KEY, None)
    if not has_code:
        return type(empty_model(checkpoint, config)), config, rest
    with torch.device("meta"):
        auto = transformers.AutoModelForCausalLM
        return type(auto.from_config(copy.deepcopy(config), trust_remote_code=True)), config, rest


def _changes(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "trust_remote_code"}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide transformers' bars and its report, whose faults are each given in one line."""
    logging = transformers.utils.logging
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _blaming(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise ValueError(f"the tensors of {checkpoint.folder} do not fit its model") from error


def _check(checkpoint: Checkpoint, report: dict[str, Any], allows_mismatch: bool) -> None:
    folder = checkpoint.folder
    for name in sorted(report["missing_keys"]):
        raise ValueError(f"{folder} has no tensor for {name}")
    for name, given, wanted in () if allows_mismatch else sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{folder} makes {name} of shape {list(given)}; "
            f"by config.json it should be {list(wanted)}"
        )
    if unused := sorted(report["unexpected_keys"]):
        _log.warning("The model ignores %d tensors of %s: %s, ...", len(unused), folder, unused[0])
    if _companions.has_adapter(checkpoint):
        _log.warning("The adapter in %s is not applied; load it with narrowgemm.Adapters", folder)
