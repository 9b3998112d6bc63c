"""Tells the operator what was taken over, and what has run."""

import contextlib
import functools
import logging
import os
from pathlib import Path

from narrowgemm.integrations import _environment

_served: set[str] = set()
_handed_back: set[tuple[str, str]] = set()


@functools.cache
def logger() -> logging.Logger:
    """The package's logger, writing to standard error however the engine has set up its own."""
    own = logging.getLogger("narrowgemm")
    if own.level == logging.NOTSET:
        own.setLevel(_environment.log_level())
    if not own.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("narrowgemm[%(process)d]: %(message)s"))
        own.addHandler(handler)
        own.propagate = False
    return own


def record(name: str) -> None:
    """Tell `narrowgemm run` what is ours. Now and not at exit, because engines kill workers."""
    if path := os.environ.get(_environment.RECORD):
        with contextlib.suppress(OSError), Path(path).open("a") as file:
            print(name, file=file)


def served(name: str) -> None:
    """Note that our kernels ran the function `name`."""
    if name not in _served:
        _served.add(name)
        logger().info("%s runs on narrowgemm", name)
        record(name)


def handed_back(name: str, why: str, detail: object) -> None:
    """Log the first call of `name` that went to its original for each kind of reason."""
    if (name, why) not in _handed_back:
        _handed_back.add((name, why))
        logger().info("%s leaves to the original %s: %s", name, why, detail)
