"""Passes the library's messages on to `logging` and `warnings`."""

import logging
import sys
import threading
import warnings
from pathlib import Path
from types import FrameType

from narrowgemm._library import LogHandler, core

_DEBUG = 0
_PACKAGE = str(Path(__file__).parent)

_logger = logging.getLogger("narrowgemm")
_reported: set[str] = set()

# An exception cannot cross the C library. So a warning that a filter turns into an error waits
# here, under its thread, until the operation returns.
deferred: dict[int, Warning] = {}


class PerformanceWarning(UserWarning):
    """A call gives the right answer, but its layout keeps it off the device's tuned kernels."""


def raise_deferred() -> None:
    """Raise this thread's waiting warning, if it has one."""
    warning = deferred.pop(threading.get_ident(), None)
    if warning is not None:
        raise warning


def _caller_level() -> int:
    """The `stacklevel` that points past this package."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level


def _handle(level: int, text: bytes) -> None:
    message = text.decode(errors="replace")
    if level == _DEBUG:
        _logger.debug("%s", message)
    elif message not in _reported:
        _reported.add(message)
        try:
            warnings.warn(message, PerformanceWarning, stacklevel=_caller_level())
        except PerformanceWarning as warning:
            deferred[threading.get_ident()] = warning


_handler = LogHandler(_handle)
core.ng_set_log_handler(_handler, _DEBUG)
