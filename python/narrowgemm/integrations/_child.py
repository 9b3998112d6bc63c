"""Runs a command so that, to a shell or a service manager, this process is that command."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

_NAMES = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "WINCH")
_FORWARDED = (
    *(signal.Signals[f"SIG{name}"] for name in _NAMES),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
_PR_SET_PDEATHSIG = 1

_WITNESS = """
import os, signal
while number := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(number, 0) else b"n")
"""


@contextlib.contextmanager
def _group_witness() -> Iterator[Callable[[int], bool]]:
    """Give a function that tells whether a signal just received went to our whole process group.

    Ctrl-C does, and so does a shell's `kill %1`, whose siginfo is like that of a plain `kill`. So
    an idle process of the group keeps its signals pending, and is asked whether it has this one.
    """
    witness = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WITNESS],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()),
    )

    def saw(number: int) -> bool:
        assert witness.stdin
        assert witness.stdout
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"y"

    with witness:
        yield saw


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the command's exit status, which is 128 plus the signal if one ended it."""
    prctl = ctypes.CDLL(None).prctl
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    waiting: list[int] = []
    asking = threading.Lock()

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
            return
        waiting.append(number)
        # Handlers interrupt one another, and the witness takes one question at a time.
        while waiting and asking.acquire(blocking=False):
            with contextlib.suppress(ProcessLookupError, IndexError):
                number = waiting.pop(0)
                # Servers take a second Ctrl-C as "abort", so the child must not get it twice.
                if not (went_to_group(number) and os.getpgid(child.pid) == os.getpgrp()):
                    child.send_signal(number)
            asking.release()

    def restore_handlers() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def prepare_child() -> None:
        restore_handlers()  # What nohup ignores stays ignored.
        # SIGKILL cannot be passed on, and must not leave a server holding its GPUs.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    with _group_witness() as went_to_group:
        # The child may be running, and be signalled through us, before Popen returns. A handler
        # that was not set from Python could not be put back.
        ours = [number for number in _FORWARDED if signal.getsignal(number) is not None]
        previous = {number: signal.signal(number, forward) for number in ours}
        try:
            try:
                child = subprocess.Popen(
                    command, env=environment, close_fds=False, preexec_fn=prepare_child
                )
            except OSError as error:
                raise OSError(f"cannot run {command[0]!r}: {error.strerror}") from None
            for number in early:
                went_to_group(number)  # Perhaps, but before the child had joined it.
                child.send_signal(number)
            status = child.wait()
        finally:
            restore_handlers()
    return status if status >= 0 else 128 - status
