"""What `narrowgemm quantize` may replace in its output, and what it leaves alone."""

import errno
import os
from pathlib import Path

import pytest
import safetensors.torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.checkpoints._files import read_json
from narrowgemm.cli import main
from output_support import INDEX, MANIFEST, TOOL_USE, files, model, put, tree, write

MINE = dict.fromkeys(
    (
        *("train_config.json", "tokenizer_notes.txt", "model_backup.safetensors", "README.md"),
        *("model-ema.safetensors", "LICENSE", ".partial-mine/notes", "modeling_mine.py"),
        *("additional_chat_templates/notes.txt", "backup/config.json", "params.json", "my.model"),
    ),
    b"mine",
)
STALE = dict.fromkeys(
    (TOOL_USE, "chat_template.jinja", "generation_config.json", "vocab.json", "added_tokens.json"),
    "{}",
)


@pytest.fixture
def new(tmp_path):
    return model(tmp_path / "new", 2)


@pytest.fixture
def out(tmp_path):
    return write(model(tmp_path / "old", 1, STALE, shards=3), tmp_path / "out")


def assert_refused(root, words, *arguments):
    before = tree(root)
    with pytest.raises(ValueError, match=words):
        write(*arguments, meanwhile=lambda draft: pytest.fail("work was done"))
    assert tree(root) == before


def test_the_command_overwrites_nothing_unasked(tmp_path, capsys):
    source = tiny.save(tiny.build("llama", 1), tmp_path / "módel in", max_shard_size="600KB")
    out = put(tiny.quantize(source, tmp_path / "out", "fp8-block"), {"notes.txt": "mine"})
    before = tree(tmp_path)
    for arguments, words in [
        ([source, out], "pass --overwrite"),
        ([source, source, "--overwrite"], "within the input"),
        ([source, source / "inner"], "within the input"),
        ([source, out / "notes.txt", "--overwrite"], "is a file"),
        ([source, out / "notes.txt" / "inner"], "is a file"),
        ([out, tmp_path / "again"], "already quantised"),
        ([tmp_path / "absent", tmp_path / "again"], "does not exist"),
        ([source, tmp_path / "again" / "inner", "--skip", "mpl"], "'mpl' to skip matches no"),
    ]:
        assert main(["quantize", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert tree(tmp_path) == before

    one = tiny.save(tiny.build("llama", 1), tmp_path / "one")
    tiny.quantize(one, out, "nvfp4", "--overwrite")
    fresh = tiny.quantize(one, tmp_path / "fresh", "nvfp4")
    assert tree(out) == tree(fresh) | {"notes.txt": b"mine"}
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert ng.from_pretrained(out).config.num_hidden_layers == 1
    assert transformers.AutoTokenizer.from_pretrained(out)("tea").input_ids == [2, 1, 3]


def test_the_command_leaves_nothing_on_a_full_disk(tmp_path, capsys, monkeypatch):
    source = tiny.save(tiny.build("llama", 1), tmp_path / "wide", max_shard_size="600KB")
    out, save_file, seen = tmp_path / "out", safetensors.torch.save_file, []

    def fill_the_disk(tensors, path, metadata):
        if "00002-of" in path.name:
            seen.extend(files(out))
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        save_file(tensors, path, metadata)

    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    assert main(["quantize", str(source), str(out)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert any("00001-of" in name for name in seen)
    assert all(name.startswith(".") for name in seen)
    assert not out.exists()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_the_old_checkpoint_goes_and_other_files_stay(tmp_path, new, out, has_manifest):
    if not has_manifest:
        (out / MANIFEST).unlink()
        config = {"auto_map": {"AutoModel": "modeling_old.Old"}}
        put(out, {"hf_quant_config.json": {}, "adapter_config.json": {}, "config.json": config})
        put(out, {"modeling_old.py": ""})
    write(new, put(out, MINE), True)
    assert files(out) == {*MINE, *files(new), INDEX, MANIFEST}
    assert tree(out).items() >= (MINE | tree(new)).items()
    # Engines would otherwise load the user's files of weights too.
    assert read_json(out / INDEX)["weight_map"] == {"w0": "model.safetensors"}


def test_a_card_that_we_wrote_is_replaced_until_it_is_edited(tmp_path):
    first = model(tmp_path / "1", 1, {"README.md": "one", "NOTICE": "one", "LICENSE": "one"})
    second = model(tmp_path / "2", 2, {"README.md": "two"})
    out = put(write(first, tmp_path / "out"), {"LICENSE": "edited"})
    write(second, out, True)
    assert tree(out).items() >= {"README.md": b"two", "LICENSE": b"edited"}.items()
    assert not (out / "NOTICE").exists()
    assert_refused(tmp_path, "holds LICENSE,", first, out, True)
    assert_refused(tmp_path, "holds README.md,", second, put(out, {"README.md": "mine"}), True)


def test_an_equal_file_remains_its_owners(tmp_path, new, out):
    write(model(tmp_path / "licensed", 3, {"LICENSE": "MIT"}), put(out, {"LICENSE": "MIT"}), True)
    assert tree(write(new, out, True))["LICENSE"] == b"MIT"


@pytest.mark.parametrize(
    ("before", "names"),
    [
        ("nothing", ["config.json"]),
        ("nothing", ["tokenizer.json"]),
        ("nothing", ["model.safetensors"]),
        ("nothing", ["chat_template.jinja"]),
        ("ours", ["hf_quant_config.json"]),
        ("ours", ["model-00001-of-00009.safetensors"]),
        ("theirs", ["adapter_config.json", "adapter_model.safetensors"]),
        ("theirs", ["consolidated.safetensors"]),
        ("theirs", ["pytorch_model.bin"]),
    ],
)
def test_anothers_file_that_is_in_the_way_is_refused(tmp_path, new, out, before, names):
    out = {"nothing": tmp_path / "plain", "ours": out, "theirs": tmp_path / "old"}[before]
    assert_refused(tmp_path, f"holds {names[0]},", new, put(out, dict.fromkeys(names, "{}")), True)


def test_a_file_that_arrives_during_the_work_is_kept(tmp_path, out):
    source, before = model(tmp_path / "new", 2, {"README.md": "card"}), tree(out)
    with pytest.raises(ValueError, match=r"holds README\.md"):
        write(source, out, True, lambda draft: put(out, {"README.md": "mine"}))
    assert tree(out) == before | {"README.md": b"mine"}


def test_an_index_or_a_manifest_cannot_have_other_files_deleted(tmp_path, new, out):
    outside = put(tmp_path / "outside", {"a.safetensors": "mine", "config.json": "mine"})
    (out / "link").symlink_to(outside)
    names = ["../outside/a.safetensors", str(outside / "config.json"), "link/a.safetensors", "note"]
    put(out, {"note": "mine", INDEX: {"weight_map": dict(zip("abcd", names, strict=True))}})
    put(out, {MANIFEST: {"files": read_json(out / MANIFEST)["files"] | dict.fromkeys(names)}})
    assert tree(write(new, out, True))["note"] == b"mine"
    assert files(outside) == {"a.safetensors", "config.json"}


def test_a_folder_with_the_drafts_name_is_kept(tmp_path, new, out):
    put(out, {".narrowgemm-draft/new/notes": "mine"})
    assert_refused(tmp_path, "not ours", new, out, True)


def test_links_in_the_output_are_never_written_through(tmp_path, new, out):
    put(new, {TOOL_USE: "new"})
    before = tree(new)
    for name, link in (("config.json", Path.symlink_to), ("tokenizer.json", Path.hardlink_to)):
        (out / name).unlink()
        link(out / name, new / name)
    write(new, out, True)
    assert tree(new) == before
    assert tree(out).items() >= before.items()

    templates = out / "additional_chat_templates"
    templates.symlink_to(templates.rename(tmp_path / "templates"))
    put(new, {TOOL_USE: "newer"})
    assert_refused(tmp_path, "holds additional_chat_templates", new, out, True)


@pytest.mark.parametrize("way", ["direct", "chain", "through", "folder"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", TOOL_USE])
def test_an_input_that_leads_into_the_output_is_refused(tmp_path, name, way):
    new = model(tmp_path / "new", 1, {TOOL_USE: "tools"})
    out, target = write(new, tmp_path / "out"), tmp_path / "out" / name
    if way == "chain":
        (target := tmp_path / "hop").symlink_to(Path("out", name))
    elif way == "through":
        target.symlink_to(target.rename(tmp_path / "blob"))
    elif way == "folder":
        (tmp_path / "alias").symlink_to(out)
        target = tmp_path / "alias" / ".." / "alias" / name
    (new / name).unlink()
    (new / name).symlink_to(target)
    assert_refused(tmp_path, "leads into", new, out, True)


def test_an_input_may_lie_inside_the_output(tmp_path, out):
    source = model(out / "wide", 2, {"tokenizer/vocab.txt": "a"})
    before = tree(source)
    assert tree(write(source, out, True)).items() >= before.items()
    assert tree(source) == before
    inner = model(tmp_path / "other" / "tokenizer", 2, {"tokenizer/vocab.txt": "a"})
    assert_refused(tmp_path, "leads into", inner, inner.parent, True)


def test_the_hubs_cache_is_no_output(tmp_path, new):
    snapshot = model(tmp_path / "models--a--b" / "snapshots" / "abc", 1)
    assert_refused(tmp_path, "Hub's cache", new, snapshot, True)


def test_the_output_may_be_a_link_the_current_folder_or_a_new_volume(tmp_path, new, monkeypatch):
    (tmp_path / "volume" / "lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to("volume")
    write(model(tmp_path / "old", 1), tmp_path / "link")
    monkeypatch.chdir(tmp_path / "volume")
    write(new, Path(), True)
    assert (tmp_path / "link").is_symlink()
    assert read_json(Path("config.json")) == {"value": 2}


@pytest.mark.parametrize("call", ["link", "symlink"])
def test_without_links_only_a_new_output_is_written(tmp_path, new, out, monkeypatch, call):
    def refuse(*_args, **_options):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, call, refuse)
    monkeypatch.setattr(Path, "symlink_to", refuse if call == "symlink" else Path.symlink_to)
    assert_refused(tmp_path, "cannot be replaced safely", new, out, True)
    assert files(write(new, tmp_path / "fresh", True)) == {*files(new), MANIFEST}
