"""Changes a folder's checkpoint in one step, for one run at a time.

The folder may be a volume of its own, so all happens inside it, in a hidden work folder. The
draft is written to `new`, and the files that it replaces get hard links in `old`. Each name of
either becomes a symbolic link through `current`, which leads to `old`. One rename turns `current`
to `new`. Then the files that it leads to take their links' places. That last step also undoes an
unfinished swap, so it is all the tidying that a kill calls for, and readers need none.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from narrowgemm.checkpoints._files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    is_inside,
    read_json,
    write_index,
    write_json,
)

WORK = ".narrowgemm-draft"
_LOCK = "narrowgemm.lock"
_OLD, _NEW, _CURRENT = "old", "new", "current"
_MOVING = "moving.json"
_SPARE = "spare"
# Marks a side whose index serves only during the swap.
_STAND_IN = "{}-has-stand-in"
_ENTRIES = {_OLD, _NEW, _CURRENT, _MOVING, _SPARE, *map(_STAND_IN.format, (_OLD, _NEW))}


def files_in(folder: Path) -> list[str]:
    """Return the names of the files at any depth."""
    return sorted(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, _, names in os.walk(folder)
        for name in names
    )


def is_behind_link(folder: Path, name: str) -> bool:
    """Whether the way from a folder to one of its files leads through a link."""
    return any((folder / parent).is_symlink() for parent in PurePosixPath(name).parents[:-1])


@contextlib.contextmanager
def claim(out: Path) -> Iterator[Path]:
    """Lock `out`, and give an empty folder for the draft. Tidy up before and after."""
    import filelock

    work = out / WORK
    if work.is_symlink() or work.is_file() or (work.exists() and not _is_work_folder(work)):
        raise ValueError(f"{work} is not ours, and the draft needs that name; move it away")
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    lock = filelock.FileLock(work / _LOCK, timeout=0)
    try:
        try:
            work.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except (filelock.Timeout, FileNotFoundError):
            raise ValueError(f"another run is writing to {out}; wait for it to end") from None
        try:
            _tidy(out)
            (work / _NEW).mkdir()
            yield work / _NEW
        finally:
            _tidy(out)
            # filelock does not count a lock on a file that has been removed.
            (work / _LOCK).unlink(missing_ok=True)
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            for folder in (work, *made):
                folder.rmdir()


def _is_work_folder(work: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):  # Its run has just ended.
        names = {path.name for path in work.iterdir()}
        return not names or names - _ENTRIES == {_LOCK}
    return True


def check_links(out: Path) -> None:
    """Refuse a claimed folder whose file system cannot `swap`."""
    draft = out / WORK / _NEW
    file, hard, soft = draft / "file", draft / "hard", draft / "soft"
    file.touch()
    try:
        os.link(file, hard)
        for _ in range(2):
            _put_link(out, soft, hard.name)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        raise ValueError(
            f"the checkpoint in {out} cannot be replaced safely, since its file system lacks "
            f"hard or symbolic links ({error.strerror}); choose a new or empty folder"
        ) from None
    for path in (file, hard, soft):
        path.unlink()


def move_in(out: Path) -> None:
    """Move the draft to where no checkpoint is. None is there until `CONFIG` comes, last."""
    work, draft = out / WORK, out / WORK / _NEW
    names = [name for name in files_in(draft) if name != CONFIG]
    write_json(work / _SPARE, {name: (draft / name).stat().st_size for name in names})
    _flush(work / _SPARE)
    _flush_tree(draft)
    (work / _SPARE).replace(work / _MOVING)
    _flush(work)
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)
    _flush_parents(out, names)
    (draft / CONFIG).replace(out / CONFIG)
    _flush(out)


def swap(out: Path, old: Collection[str]) -> None:
    """Put the draft in the place of the files `old`."""
    work = out / WORK
    (work / _OLD).mkdir()
    for name in old:
        kept = work / _OLD / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        if (out / name).is_symlink():
            kept.symlink_to(_way_back(name) / (out / name).readlink())
        else:
            os.link(out / name, kept)
    _add_stand_in(work)
    _flush_tree(work / _NEW)
    _flush_parents(work / _OLD, old)
    _put_link(out, work / _CURRENT, _OLD)
    _flush_parents(out, [f"{WORK}/{_CURRENT}"])

    names = _names(work)
    for name in reversed(names):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        _put_link(out, out / name, _way_in(name))
    _flush_parents(out, names)
    _put_link(out, work / _CURRENT, _NEW)
    _settle(out)


def _names(work: Path) -> list[str]:
    """The index is last: it hides the other side's shards for as long as they have links."""
    names = {*files_in(work / _OLD), *files_in(work / _NEW)}
    return sorted(names, key=lambda name: (name == INDEX, name))


def _add_stand_in(work: Path) -> None:
    """Without an index, engines would open the links to the other side's shards."""
    for side, other in ((_OLD, _NEW), (_NEW, _OLD)):
        if (work / other / INDEX).exists() and not os.path.lexists(work / side / INDEX):
            (work / _STAND_IN.format(side)).touch()
            with contextlib.suppress(ValueError):  # Nobody reads a damaged checkpoint anyway.
                write_index(work / side, WEIGHTS)
                _flush(work / side / INDEX)


def _way_in(name: str) -> Path:
    return Path("../" * name.count("/"), WORK, _CURRENT, name)


def _way_back(name: str) -> Path:
    """The way from a file's folder in `old` to its own."""
    return Path("../" * (name.count("/") + 2), name).parent


def _put_link(out: Path, place: Path, target: Path | str) -> None:
    spare = out / WORK / _SPARE
    spare.unlink(missing_ok=True)
    spare.symlink_to(target)
    spare.replace(place)


def _settle(out: Path) -> None:
    """Turn the links into the files that they lead to, and remove those that lead nowhere."""
    work = out / WORK
    _flush(work)
    side = (work / _CURRENT).readlink().name
    names = [name for name in _names(work) if not is_behind_link(out, name)]
    for name in names:
        place, file = out / name, work / side / name
        if place.is_symlink() and place.readlink() == _way_in(name):
            is_stand_in = name == INDEX and (work / _STAND_IN.format(side)).exists()
            if is_stand_in or not os.path.lexists(file):
                place.unlink()
            elif file.is_symlink():
                target = file.readlink()
                original = target if target.is_absolute() else target.relative_to(_way_back(name))
                _put_link(out, place, original)
            else:
                file.replace(place)
        _prune(out, name)
    _flush_parents(out, names)
    (work / _CURRENT).unlink()


def _move_out(out: Path) -> None:
    """Take back what an unfinished `move_in` has moved."""
    work = out / WORK
    if (work / _NEW / CONFIG).exists() and not (out / CONFIG).exists():
        for name, size in read_json(work / _MOVING).items():
            if is_inside(name) and not is_behind_link(out, name):
                place, was_moved = out / name, not (work / _NEW / name).exists()
                if was_moved and place.is_file() and place.lstat().st_size == size:
                    place.unlink()
                _prune(out, name)
    (work / _MOVING).unlink()


def _prune(out: Path, name: str) -> None:
    for parent in PurePosixPath(name).parents[:-1]:
        with contextlib.suppress(OSError):
            (out / parent).rmdir()


def _tidy(out: Path) -> None:
    work = out / WORK
    if (work / _CURRENT).is_symlink():
        _settle(out)
    if (work / _MOVING).exists():
        _move_out(out)
    for path in sorted(path for path in work.iterdir() if path.name in _ENTRIES):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _flush_tree(folder: Path) -> None:
    names = files_in(folder)
    for name in names:
        _flush(folder / name)
    _flush_parents(folder, names)


def _flush_parents(folder: Path, names: Collection[str]) -> None:
    for path in {folder, *(folder / x for name in names for x in PurePosixPath(name).parents)}:
        if path.exists():
            _flush(path)


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not all can flush a folder.
            raise
    finally:
        os.close(descriptor)
