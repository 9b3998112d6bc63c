"""A kill, Ctrl-C or a full disk at each step of writing a checkpoint, and two runs at once."""

import errno
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import transformers

import tiny_models as tiny
from narrowgemm.checkpoints import _output
from narrowgemm.checkpoints._files import Checkpoint
from output_support import INDEX, MANIFEST, TOOL_USE, files, model, put, tree, write

CHANGES = ("link", "symlink", "replace", "rename", "unlink", "mkdir", "rmdir", "fsync")
pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="pathlib binds os early")


def before_each_step(patch, act):
    """Call `act` before each change to a file system, but for those that it makes itself."""
    busy = []

    def watched(name, call):
        def step(*arguments, **options):
            if not busy:
                busy.append(name)
                try:
                    act(name, arguments)
                finally:
                    busy.clear()
            return None if name == "fsync" else call(*arguments, **options)

        return step

    for name in CHANGES:
        patch.setattr(os, name, watched(name, getattr(os, name)))


def as_read(out):
    """What each reader finds, or None if there is no checkpoint."""
    if not (out / "config.json").is_file():
        return None
    paths = (path for path in out.rglob("*") if path.is_file())
    named = {path.relative_to(out).as_posix(): path for path in paths}
    visible = {k: path.read_bytes() for k, path in named.items() if k[0] != "." and k != INDEX}
    shards = [path.name for path in out.iterdir() if path.suffix == ".safetensors"]
    if (out / INDEX).is_file():
        listed = json.loads((out / INDEX).read_text())["weight_map"].values()
        shards = [name for name in shards if name in listed]
    engine = {name: safetensors.torch.load((out / name).read_bytes()).keys() for name in shards}
    checkpoint = Checkpoint(out)
    return visible, engine, {name: int(checkpoint.tensor(name)) for name in checkpoint.files}


def prepare(tmp_path, old_shards, new_shards):
    """The input, the output, and what a run that succeeds makes of that."""
    new = model(tmp_path / "new", 2, {"LICENSE": "new", "a_tokenizer/vocab.txt": "a"}, new_shards)
    out = tmp_path / "out"
    out.mkdir()
    if old_shards:
        write(model(tmp_path / "old", 1, {TOOL_USE: "old"}, old_shards), out)
        (out / "tokenizer.json").rename(out / "mine")
        (out / "tokenizer.json").symlink_to("mine")
    return new, out, write(new, shutil.copytree(out, tmp_path / "done", symlinks=True), True)


@pytest.mark.parametrize(("old_shards", "new_shards"), [(0, 2), (1, 2), (2, 1), (3, 2)])
def test_a_kill_at_any_step_leaves_a_whole_checkpoint(
    tmp_path, monkeypatch, old_shards, new_shards
):
    new, out, done = prepare(tmp_path, old_shards, new_shards)
    whole, left = [as_read(out), as_read(done)], []

    def keep_what_a_kill_leaves(name, arguments):
        # Nothing leaves the folder, which may be a volume of its own.
        if name in ("link", "replace", "rename"):
            assert all(out in Path(path).parents for path in arguments)
        if not left or tree(out) != tree(left[-1]):
            left.append(shutil.copytree(out, tmp_path / str(len(left)), symlinks=True))

    with monkeypatch.context() as patch:
        before_each_step(patch, keep_what_a_kill_leaves)
        write(new, out, True)
    sides = [whole.index(as_read(folder)) for folder in left]
    assert sides == sorted(sides)
    assert set(sides) == {0, 1}
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for folder, side in zip(left, sides, strict=True):
        assert tree(write(new, folder, whole[side] is not None)) == tree(done)


@pytest.mark.parametrize("old_shards", [0, 1])
@pytest.mark.parametrize("fault", ["interrupt", "full disk"])
def test_a_failure_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, old_shards, fault):
    new, start, done = prepare(tmp_path, old_shards, 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    whole, ends, failures = [as_read(start), as_read(done)], [tree(start), tree(done)], 0
    for last in itertools.count():
        out, steps = shutil.copytree(start, tmp_path / str(last), symlinks=True), itertools.count()

        def fail(name, _arguments, steps=steps, last=last):
            step = next(steps)
            if fault == "interrupt" and step == last:
                raise KeyboardInterrupt
            if fault == "full disk" and step >= last and name not in ("unlink", "rmdir"):
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_step(patch, fail)
            try:
                write(new, out, True)
            except (OSError, KeyboardInterrupt):
                failures += 1
            else:
                assert as_read(out) == whole[1]
        assert as_read(out) in whole
        if tree(out) not in ends:
            assert tree(write(new, out, as_read(out) is not None)) == tree(done)
        if next(steps) <= last:
            break
    assert failures > 20


def test_transformers_reads_a_checkpoint_in_the_midst_of_the_swap(tmp_path, monkeypatch):
    old, new = (tiny.build("llama", layers) for layers in (1, 2))
    out = put(tiny.save(old, tmp_path / "out"), {TOOL_USE: "old"})
    source, found = Checkpoint(model(tmp_path / "source", 1)), []

    def read():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
        tiny.assert_same_weights(loaded, [old, new][len(found)])
        found.append(transformers.AutoTokenizer.from_pretrained(out).chat_template)

    def read_around_the_turn(name, arguments):
        is_turn = name == "replace" and Path(arguments[1]).name == "current"
        if (is_turn and (out / "config.json").is_symlink()) or len(found) == 1:
            read()

    with monkeypatch.context() as patch, _output.draft_of(out, source, True) as draft:
        put(tiny.save(new, draft, max_shard_size="1MB"), {"chat_template.jinja": "new"})
        before_each_step(patch, read_around_the_turn)
    assert found == [{"tool_use": "old"}, "new"]


def test_a_second_run_is_refused_and_leaves_the_draft_alone(tmp_path):
    first, second, out = model(tmp_path / "1", 1), model(tmp_path / "2", 2), tmp_path / "out"

    def run_the_second(draft):
        before = tree(out)
        with pytest.raises(ValueError, match="another run is writing"):
            write(second, out, True)
        assert tree(out) == before

    assert tree(write(first, out, meanwhile=run_the_second)).items() >= tree(first).items()
    assert files(out) == {*files(first), MANIFEST}


def test_a_run_that_loses_the_race_replaces_nothing_unasked(tmp_path):
    loser, out = Checkpoint(model(tmp_path / "1", 1)), tmp_path / "out"
    _output.check_output(out, loser, False)
    before = tree(write(model(tmp_path / "2", 2), out))
    with pytest.raises(ValueError, match="not empty"), _output.draft_of(out, loser, False):
        pytest.fail("work was done")
    assert tree(out) == before
