"""Puts a new checkpoint in place, so that an unfinished one never looks complete."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from narrowgemm.checkpoints._files import CONFIG, INDEX, Checkpoint, companions

_DRAFT = ".partial-"


def check_output(out: Path, source: Checkpoint, overwrite: bool) -> None:
    """Refuse a folder that belongs to the input, or that is in use."""
    place = out.resolve()
    inputs = {path.resolve().parent for path in source.files.values()}
    if place.is_relative_to(source.folder.resolve()) or place in inputs:
        raise ValueError(
            f"{out} is within the input, which is never changed; choose another folder"
        )
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; the output should be a folder")
    if not overwrite and any(not path.name.startswith(_DRAFT) for path in out.glob("*")):
        raise ValueError(f"{out} is not empty; choose another folder, or pass --overwrite")


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """Give a folder to write into, whose files move to `out` if all goes well.

    It lies inside `out`, which may be a volume of its own. No program takes a folder for a model
    without its `CONFIG`, so the old one goes first and the new one comes last.
    """
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    for abandoned in out.glob(f"{_DRAFT}*"):
        shutil.rmtree(abandoned)
    draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=out))
    try:
        yield draft
        files = sorted(draft.iterdir(), key=lambda path: path.name == CONFIG)
        for path in files:
            shutil.copymode(draft / CONFIG, path)  # safetensors makes its files private.
            _flush(path)
        stale = companions(out) if (out / CONFIG).exists() else []
        for path in (out / CONFIG, out / INDEX, *out.glob("model*.safetensors"), *stale):
            path.unlink(missing_ok=True)
        for path in files:
            path.replace(out / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
