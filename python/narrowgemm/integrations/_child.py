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
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # The terminal has sent it to the child too, and servers take a second one as "abort".
        elif not (number in _FROM_KEYS and _is_in_foreground()):
            child.send_signal(number)

    # The child may be running, and be signalled through us, before Popen returns.
    previous = {number: signal.signal(number, forward) for number in _FORWARDED}

    def restore_handlers() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def prepare_child() -> None:
        restore_handlers()  # What nohup ignores stays ignored.
        # SIGKILL cannot be passed on, and must not leave a server holding its GPUs.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    try:
        try:
            child = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=prepare_child
            )
        except OSError as error:
            raise OSError(f"cannot run {command[0]!r}: {error.strerror}") from None
        for number in early:
            child.send_signal(number)
        status = child.wait()
    finally:
        restore_handlers()
    return status if status >= 0 else 128 - status
