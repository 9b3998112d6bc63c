"""Keeps graphs that call our operators apart from others in vLLM's compile cache.

vLLM loads a cached graph without guards, by a key of its own settings and variables.
"""

import hashlib
from pathlib import Path
from typing import Any

from vllm import envs

import narrowgemm

_taken: list[str] = []


def _key() -> str:
    facts = (narrowgemm.__version__, narrowgemm.settings(), _taken)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def install() -> None:
    """Add our key to the variables that vLLM hashes."""
    envs.environment_variables["NARROWGEMM_LAYERS"] = _key


def note(changes: list[str], compilation_config: Any) -> None:
    """Make the key depend on our layers and passes in a model, which is not compiled yet."""
    _taken.extend(changes)
    if changes and compilation_config.cache_dir:  # vLLM uses a folder that is given with no key.
        compilation_config.cache_dir = str(
            Path(compilation_config.cache_dir, f"narrowgemm-{_key()}")
        )
