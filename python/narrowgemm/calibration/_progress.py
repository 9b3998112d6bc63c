"""The bar of a long job."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, steps: int) -> Iterator[Callable[[], None]]:
    """Give a function to call after each step. Only a terminal or a notebook shows the bar."""
    from rich.console import Console
    from rich.progress import Progress

    stderr = Console(stderr=True)
    is_seen = stderr.is_terminal or stderr.is_jupyter
    # A model's steps vary so much that the time left is judged from all so far.
    with Progress(
        console=stderr, transient=True, disable=not is_seen, speed_estimate_period=float("inf")
    ) as progress:
        task = progress.add_task(title, total=steps)
        yield lambda: progress.advance(task)
