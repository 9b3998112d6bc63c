"""Puts a new checkpoint in place, without harm to the input or to other files that are there."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

from narrowgemm.checkpoints import _companions, _ownership, _swap
from narrowgemm.checkpoints._files import CONFIG, INDEX, WEIGHTS, Checkpoint, write_index

_MOST_LINKS = 40  # Linux follows no more in one path.


def check_output(out: Path, source: Checkpoint, overwrite: bool) -> None:
    """Refuse, before any work, what `draft_of` would refuse."""
    with _claim(out, source, overwrite):
        pass


@contextlib.contextmanager
def draft_of(out: Path, source: Checkpoint, overwrite: bool) -> Iterator[Path]:
    """Give a folder to write into, whose files become the checkpoint in `out` if all goes well."""
    with _claim(out, source, overwrite) as (place, draft):
        yield draft
        # Hours may have passed, so the folder is judged again.
        new = _swap.files_in(draft)
        old = _replaced(place, new, overwrite, lambda name: _ownership.digest(draft / name))
        _check_input_stays(place, source, {*old, *new})
        for name in new:
            if name not in old and os.path.lexists(place / name):
                (draft / name).unlink()  # Its equal is there, and remains its owner's.
        others = {path.name for path in place.glob("*.safetensors")} - old
        if others and not (draft / INDEX).exists():
            write_index(draft, WEIGHTS)  # Without one, engines load all such files.
        _ownership.write_manifest(draft)
        for path in draft.glob("*.safetensors"):
            with contextlib.suppress(PermissionError):  # Not every file system has modes.
                shutil.copymode(draft / CONFIG, path)  # safetensors makes its files private.
        if old:
            _swap.swap(place, old)
        else:
            _swap.move_in(place)


@contextlib.contextmanager
def _claim(out: Path, source: Checkpoint, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Give the output's real place and the draft, once nothing speaks against writing there."""
    place = Path(os.path.realpath(out))
    folders = [folder for folder in (place, *place.parents) if folder.exists()]
    if any(folder.samefile(source.folder) for folder in folders):
        raise ValueError(
            f"{out} is within the input, which is never changed; choose another folder"
        )
    if not folders[0].is_dir():
        raise ValueError(f"{folders[0]} is a file; the output should be a folder")
    if any(x.name.startswith("models--") and (x / "snapshots").is_dir() for x in folders):
        raise ValueError(f"{out} is within the Hub's cache; choose another folder")
    if _companions.has_adapter(source):
        raise ValueError(
            f"{source.folder / _companions.ADAPTER} describes an adapter, which transformers "
            "applies to the weights beside it; merge it into them, "
            "or move it to a folder of its own"
        )
    companions = _companions.find_companions(source)
    _check_input_stays(place, source, companions)

    def digest_of_copy(name: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            _companions.copy_companion(source, name, Path(folder))
            return _ownership.digest(Path(folder, name))

    with _swap.claim(place) as draft:
        old = _replaced(place, companions, overwrite, digest_of_copy)
        if old:
            _check_input_stays(place, source, old)
            _swap.check_links(place)
        yield place, draft


def _replaced(
    out: Path, new: Collection[str], overwrite: bool, digest_of: Callable[[str], str]
) -> set[str]:
    """Return the files that make way for the files `new`. Refuse if others are in the way."""
    # A new volume comes with lost+found.
    if not overwrite and {path.name for path in out.iterdir()} - {_swap.WORK, "lost+found"}:
        raise ValueError(f"{out} is not empty; choose another folder, or pass --overwrite")
    old = _ownership.owned_files(out)
    present = {name for name in new if os.path.lexists(out / name)}
    equal = {
        name
        for name in present - old - {CONFIG}
        if (out / name).is_file() and _ownership.digest(out / name) == digest_of(name)
    }
    parents = {x.as_posix() for name in {*new} - equal for x in PurePosixPath(name).parents[:-1]}
    no_folders = {x for x in parents if (out / x).is_symlink() or (out / x).is_file()}
    if blocking := sorted((present | _ownership.read_files(out)) - old - equal | no_folders):
        raise ValueError(
            f"{out} holds {', '.join(blocking)}, which --overwrite does not delete, and which the "
            "new checkpoint would replace or be read with; move that away, or choose another folder"
        )
    return old


def _check_input_stays(out: Path, source: Checkpoint, changed: Collection[str]) -> None:
    """Refuse if the way to any file of the input leads through a name that changes in `out`."""
    folder = source.folder
    paths = {folder, *source.files.values()}
    for parent, folders, files in os.walk(folder):
        paths |= {path for name in (*folders, *files) if (path := Path(parent, name)).is_symlink()}
    paths |= {folder / name for name in _companions.find_companions(source)}
    changed_folders = {x.as_posix() for name in changed for x in PurePosixPath(name).parents}
    for path in sorted(paths):
        steps = [x.relative_to(out).as_posix() for x in _steps(path) if x.is_relative_to(out)]
        end = Path(os.path.realpath(path))
        if any(x in changed or x == _swap.WORK or _ownership.is_read(x) for x in steps) or (
            end.is_relative_to(out) and end.relative_to(out).as_posix() in {".", *changed_folders}
        ):
            raise ValueError(
                f"{path} leads into {out}, and the input is never changed; choose another folder"
            )


def _steps(path: Path) -> Iterator[Path]:
    """Give each entry that opening a path passes, links too, by the real path of its folder."""
    here, parts, links = Path(), list(path.absolute().parts), 0
    while parts and links <= _MOST_LINKS:
        part = parts.pop(0)
        step = here.parent if part == ".." else here / part
        yield step
        if step.is_symlink():
            parts[:0] = step.readlink().parts
            links += 1
        else:
            here = step
