"""The variables through which `narrowgemm run` reaches every process of a program."""

import logging
import os
from pathlib import Path

ENGINES = "NARROWGEMM_ENGINES"
FUSION = "NARROWGEMM_FUSION"
LOG_LEVEL = "NARROWGEMM_LOG_LEVEL"
RECORD = "_NARROWGEMM_RECORD"  # A file in which each process notes the functions that it has run.
STOOD_ASIDE = "_NARROWGEMM_STOOD_ASIDE"  # This process or a parent found an engine's hooks moved.

STARTUP = Path(__file__).with_name("_startup")

_DETERMINISTIC = ("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", "VLLM_BATCH_INVARIANT")


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    """The variable's value; the first choice if it has none."""
    value = os.environ.get(variable, "").lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}; it should be one of {', '.join(choices)}")
    return value


def _mode() -> str:
    return _choice(ENGINES, ("0", "1", "force"))


def is_active() -> bool:
    """Whether the plugins should do anything."""
    return _mode() != "0"


def is_forced() -> bool:
    """Whether devices and formats without fast kernels are ours too."""
    return _mode() == "force"


def fuses() -> bool:
    """Whether norms and activations should move into our layers, in an engine's compiled graph."""
    return _choice(FUSION, ("1", "0")) == "1"


def has_stood_aside() -> bool:
    """Whether the engine is a release that we leave wholly as it is."""
    return STOOD_ASIDE in os.environ


def log_level() -> int:
    """The level of `logging` to show."""
    level: int = getattr(logging, _choice(LOG_LEVEL, ("info", "debug", "warning")).upper())
    return level


def deterministic_setting() -> str | None:
    """The variable in which an engine asks for batch invariance, if one does."""
    asking = (
        name
        for name in _DETERMINISTIC
        if os.environ.get(name, "").lower() in ("1", "true", "yes", "y")
    )
    return next(asking, None)
