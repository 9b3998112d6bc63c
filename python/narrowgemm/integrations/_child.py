"""Runs a command so that, to a shell or a service manager, this process is that command."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the command's exit status, which is 128 plus the signal if one ended it."""
    prctl = ctypes.CDLL(None).prctl
    try:
        child = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            # SIGKILL cannot be passed on, and must not leave a server holding its GPUs.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
        )
    except OSError as error:
        raise OSError(f"cannot run {command[0]!r}: {error.strerror}") from None

    def forward(number: int, frame: object) -> None:
        # The terminal has sent it to the child too, and servers take a second one as "abort".
        if not (number in _FROM_KEYS and _is_in_foreground()):
            child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
