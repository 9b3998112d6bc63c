"""The slots that `Adapters.use` has chosen, for each thread and task."""

import contextlib
import contextvars
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from narrowgemm.integrations.transformers._adapters._rows import Batch


def is_recording(tensor: Tensor) -> bool:
    """Whether a graph is being made, which would freeze what the host reads from the tensor."""
    if torch.compiler.is_compiling():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Choice:
    """The slots of one `with` statement. `fixed` is None if their tensor may change."""

    def __init__(self, slots: Tensor, fixed: list[int] | None) -> None:
        self.slots, self._fixed = slots, fixed
        self.is_uniform = len(slots) == 1 or (fixed is not None and len(set(fixed)) == 1)
        is_main = threading.current_thread() is threading.main_thread()
        self.older_threads = threading.enumerate() if is_main else None

    def avoids(self, slots: Collection[int]) -> bool:
        """Whether none of these slots can be in use, which is told without asking the device."""
        if self._fixed is None or is_recording(self.slots):
            return not slots
        return not any(slot in slots for slot in self._fixed)

    def read(self) -> list[int] | None:
        """Return the slots, if the host may know them."""
        if self._fixed is not None or is_recording(self.slots):
            return self._fixed
        return self.slots.tolist()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.choice: Choice | None = None
        self.batches: list[Batch] = []


class Choices:
    """The `with` statements that are open. A copy has none."""

    def __init__(self) -> None:
        self._open: list[Choice] = []
        self._own = contextvars.ContextVar[Choice | None]("slots", default=None)
        self._thread = _Thread()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def batches(self) -> list[Batch]:
        """The calls that this thread is in, the innermost last."""
        return self._thread.batches

    @contextlib.contextmanager
    def choose(self, choice: Choice) -> Iterator[None]:
        """Make it the current one."""
        thread, token = self._thread, self._own.set(choice)
        batches, thread.batches, thread.choice = thread.batches, [], choice
        self._open.append(choice)
        try:
            yield
        finally:
            self._open.remove(choice)
            self._own.reset(token)
            thread.batches, thread.choice = batches, self._own.get()

    def current(self) -> Choice | None:
        """Return the caller's choice, and refuse to guess whom another thread works for."""
        # torch.compile cannot read a context variable.
        if torch.compiler.is_compiling() and (self._thread.choice is not None or not self._open):
            return self._thread.choice
        own, others, thread = self._own.get(), list(self._open), threading.current_thread()
        if own is not None or not others or thread is threading.main_thread():
            return own
        # This is how transformers streams text: `generate` runs in a thread started for it.
        if all(c.older_threads is not None and thread not in c.older_threads for c in others):
            return others[-1]
        raise ValueError(
            "another thread has chosen adapters and this one has not; run the model within "
            "`use` in this thread too, with the slot None for no adapter"
        )
