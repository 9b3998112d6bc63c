"""The files that travel with a checkpoint, and the paths that do not."""

import codecs
import json
import tracemalloc

import huggingface_hub
import pytest
import transformers

import tiny_models as tiny
from narrowgemm.checkpoints import _companions
from narrowgemm.checkpoints._files import Checkpoint, read_json
from narrowgemm.checkpoints._private import without_paths
from output_support import MANIFEST, TOOL_USE, files, model, put, tree, write

NEEDED = dict.fromkeys(
    (
        *(TOOL_USE, "chat_template.jinja", "generation_config.json", "processor_config.json"),
        *("video_preprocessor_config.json", "tekken.json", "tokenizer.model.v3", "source.spm"),
        *("qwen.tiktoken", "decoder_tokenizer/tokenizer.json", "speech_tokenizer/config.json"),
        *("LICENCE.md", "license", "MODEL_LICENSE.pdf", "Notice.txt", "USE_POLICY.md", "Readme.MD"),
        *("LICENSES/MIT.txt", "helpers.py", "training_utils.py", "kernels/__init__.py"),
        *("kernels/inner/scan.py", "ranks.dat", "1_Pooling/config.json", "words.lex"),
        *("2_Dense/model.safetensors", "custom_generate/generate.py", "spk_dict.pt"),
    ),
    "{}",
) | {
    "config.json": {"value": 1, "auto_map": {"AutoModel": "net.Net"}},
    "net.py": "from .kernels.inner import scan\nfrom . import training_utils\nopen('ranks.dat')",
    "tokenizer_config.json": {"lexicon_file": "words.lex"},
    "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "../outside")],
}
LEFT = dict.fromkeys(
    (
        *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"),
        *("params.json", "original/tokenizer.model", "original/README.md", "onnx/config.json"),
        *("model.gguf", "optimizer.pt", "checkpoint-5/tokenizer.json", "hf_quant_config.json"),
        *("quantize_config.json", "recipe.yaml", "adapter_config.json", ".env", ".git/config"),
        *("token", "trainer_state.json", "train_config.json", "ds_config.json", "train.py"),
        *("run.log", "data.jsonl", "kernels/__pycache__/scan.pyc", "decoder_tokenizer/.env"),
        *("model-ema.safetensors", "tokenizer_notes.txt", MANIFEST),
    ),
    "{}",
)


def test_what_a_model_needs_is_copied_and_nothing_else(tmp_path):
    put(tmp_path / "outside", {"config.json": "{}"})
    source = model(tmp_path / "source", 1, NEEDED | LEFT)
    out = write(source, tmp_path / "out")
    assert files(out) == {*NEEDED, "tokenizer.json", "model.safetensors", MANIFEST}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in NEEDED)


def test_scripts_stay_behind_if_the_model_has_no_code(tmp_path):
    out = write(model(tmp_path / "source", 1, {"upload.py": ""}), tmp_path / "out")
    assert files(out) == {"config.json", "tokenizer.json", "model.safetensors", MANIFEST}


def test_the_hub_gives_the_same_files_and_no_more(tmp_path, monkeypatch):
    remote, commit = model(tmp_path / "remote", 1, NEEDED | LEFT), "a" * 40
    snapshot, revisions = tmp_path / "models--a--b" / "snapshots" / commit, []

    def download(_name, allow_patterns, ignore_patterns, revision=None, **_options):
        revisions.append(revision)
        names = huggingface_hub.utils.filter_repo_objects(
            files(remote), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        )
        return put(snapshot, {name: (remote / name).read_bytes() for name in names})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    checkpoint = Checkpoint("a/b")
    assert {x for x in files(snapshot) if not x.endswith("config.json")} == {"model.safetensors"}
    _companions.copy_companions(checkpoint, tmp_path / "copy")
    assert files(tmp_path / "copy") == {*NEEDED, "tokenizer.json"} - {"config.json"}
    assert not files(snapshot) & {"pytorch_model.bin", "model-ema.safetensors", "data.jsonl"}
    assert set(revisions[1:]) == {commit}


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    adapter = {"adapter_config.json": {}, "adapter_model.safetensors": ""}
    with pytest.raises(ValueError, match="describes an adapter"):
        write(model(tmp_path / "source", 1, adapter), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_link_to_a_missing_companion_is_refused(tmp_path):
    (model(tmp_path / "source", 1) / "merges.txt").symlink_to("gone")
    with pytest.raises(ValueError, match=r"merges\.txt is a link to a file that is missing"):
        write(tmp_path / "source", tmp_path / "out")


def test_text_becomes_utf8_and_other_files_keep_their_bytes(tmp_path):
    texts = {"vocab.json": "utf-16-le", "chat_template.jinja": "utf-16", "vocab.txt": "utf-8-sig"}
    kept = {"tokenizer.model": codecs.BOM_UTF8 + b"\xff\0", "merges.txt": b"\0\na\r\n\xff"}
    kept |= {"README.md": b"caf\xe9\r\n", "LICENSE.txt": "MIT".encode("utf-16")}
    encoded = {name: '{"é": 1}\r\n'.encode(encoding) for name, encoding in texts.items()}
    out = write(model(tmp_path / "source", 1, encoded | kept), tmp_path / "out")
    assert tree(out).items() >= (kept | dict.fromkeys(texts, '{"é": 1}\r\n'.encode())).items()


def test_large_companions_are_copied_in_pieces(tmp_path):
    large = {"spiece.model": bytes(10**7), "vocab.json": codecs.BOM_UTF8 + b" " * 10**7}
    source = model(tmp_path / "source", 1, large)
    tracemalloc.start()
    try:
        write(source, tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out" / "vocab.json").stat().st_size == 10**7


def test_paths_are_taken_out_of_settings():
    kept = {
        "_name_or_path": "org/name",
        "eos_token": "/no/think",
        "added_tokens_decoder": {"5": {"content": "/usr/bin"}},
        "chat_template": "Files lie in /mnt/data.",
        "id2label": {"0": "/m/09x0r"},
        "homepage": "https://example.com/a/b",
        "vocab_file": "vocab.txt",
        "mode": "/fast",
    }
    private = {
        "name_or_path": "runs/secret/7",
        "tokenizer_file": "C:\\Users\\me\\tokenizer.json",
        "transformers_weights": "other.safetensors",
        "token": "hf_" + "a" * 34,
        "parts": [{"_name_or_path": "/data"}],
        "mm_vision_tower": "/home/me/my models/clip",
        "audio_tokenizer_name_or_path": "~/.cache/hub/models--org--dac/snapshots/abc",
        "command": "train --data /home/me/set --fast",
    }
    public = {
        "parts": [{}],
        "mm_vision_tower": "clip",
        "audio_tokenizer_name_or_path": "org/dac",
        "command": "train --data set --fast",
    }
    assert without_paths(kept | private) == kept | public
    assert without_paths({"decoder": kept | private}) == {"decoder": kept | public}


def test_the_command_publishes_no_path_and_follows_named_weights(tmp_path):
    source = tiny.save(tiny.build("llama", 1), tmp_path / "private place" / "wide")
    (source / "model.safetensors").rename(source / "named.safetensors")
    paths = {"name_or_path": str(source), "special_tokens_map_file": f"{source}/map.json"}
    config = {"transformers_weights": "named.safetensors", "extra": {"_name_or_path": str(source)}}
    for name, more in (("tokenizer_config.json", paths), ("config.json", config)):
        put(source, {name: read_json(source / name) | more})
    card = f"---\nbase_model: {tmp_path}/base\n---\nFrom [it](https://hub/{source}). See /opt/x."
    put(source, {"README.md": card, TOOL_USE: "tools", "chat_template.jinja": "plain"})

    out = tiny.quantize(source, tmp_path / "out", "fp8-block")
    assert [x for x in files(out) if tmp_path.name.encode() in (out / x).read_bytes()] == []
    assert (out / "README.md").read_text().endswith("(https://hub/wide). See /opt/x.")
    assert "transformers_weights" not in json.loads((out / "config.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}
