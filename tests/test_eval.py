"""`narrowgemm eval`: its figure, its baseline, and how it reads a text."""

import io
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.calibration._tokens import open_text, read_tokens
from narrowgemm.checkpoints import _origin
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.cli import main
from narrowgemm.integrations.transformers import _divergence, _text
from tiny_models import FORMATS

PASSAGE = (Path(__file__).parent / "data" / "passage.txt").read_text("utf-8")
TEXT = "the sun shines on the hill\nand the wind is cold"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def source(tmp_path):
    return tiny.save(tiny.build("llama"), tmp_path / "módel in")


@pytest.fixture
def evaluate(tmp_path, capsys):
    """Return the perplexities by their rows' names, and the messages."""
    text = tmp_path / "text"
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))

    def evaluate(model, *options, status=0):
        capsys.readouterr()
        command = ["eval", model, text, "--context", 20, "--device", "cpu", *options]
        assert main([str(word) for word in command]) == status
        output, messages = capsys.readouterr()
        rows = re.findall(r"(?m)^([a-z][\w-]+).* (\d+\.\d{3}) ", output)
        return {name: float(value) for name, value in rows}, messages

    return evaluate


def rewrite(folder, change):
    tensors, config = tiny.read(folder)
    change(tensors, config)
    (folder / "model.safetensors").unlink()
    tiny.write(folder, tensors, config)


def test_eval_agrees_with_transformers_loss_and_finds_the_original(
    tmp_path, source, evaluate, monkeypatch
):
    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    model = tiny.build("llama")
    windows = [ids[:, start : start + 21] for start in (0, 20, 40)]
    loss = sum(float(model(w, labels=w).loss) * (w.numel() - 1) for w in windows) / (len(TEXT) - 1)

    monkeypatch.setattr(_text, "_LOGITS_AT_ONCE", 7 * len(tiny.LETTERS))
    found, _ = evaluate(source)
    assert list(found) == ["unquantised", *FORMATS]
    assert len(set(found.values())) == 4
    assert found["unquantised"] == pytest.approx(math.exp(loss), rel=2e-3)

    out = tiny.quantize(source, tmp_path / "out", "nvfp4")
    expected = {"unquantised": found["unquantised"], "quantised": found["nvfp4"]}
    assert evaluate(out)[0] == expected
    (tmp_path / "far").mkdir()
    moved = source.rename(tmp_path / "far" / "moved")
    assert evaluate(out)[0] == {"quantised": found["nvfp4"]}
    again, messages = evaluate(out, "--baseline", moved)
    assert again == expected
    assert "warning" not in messages

    # Earlier releases wrote the original's path.
    rewrite(out, lambda _, config: config.update(_name_or_path=str(moved)))
    assert evaluate(out)[0] == expected

    for data, words in [(b"t", "gives 1 tokens"), (b"caf\xe9 ", "is not Unicode")]:
        (tmp_path / "text").write_bytes(data)
        assert words in evaluate(out, status=1)[1]


def divergences(wide, narrow):
    """KL(wide, narrow) of each row of logits, from its definition in FP64."""
    p, q = (each.double().exp() / each.double().exp().sum(1, True) for each in (wide, narrow))
    return (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(1)


def test_eval_reports_the_divergence_from_the_wide_model(tmp_path, source, capsys, monkeypatch):
    def report(model):
        capsys.readouterr()
        command = ["eval", model, tmp_path / "text", "--context", 20, "--device", "cpu"]
        assert main([str(word) for word in command]) == 0
        output = capsys.readouterr().out
        rows = re.findall(r"(?m)^([a-z][\w-]+).* (\d+\.\d{5})\s*$", output)
        return {name: float(value) for name, value in rows}, output

    def logits(format=None):
        model = ng.from_pretrained(source, device="cpu", dtype=torch.bfloat16)
        model = ng.quantize_(model, format) if format else model
        with torch.inference_mode():
            return torch.cat([model(window).logits[0] for window in ids[:, :-1].split(20, 1)])

    (tmp_path / "text").write_text(TEXT)
    ids = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    expected = {name: float(divergences(logits(), logits(name)).mean()) for name in FORMATS}
    assert min(expected.values()) > 5e-5
    monkeypatch.setattr(_text, "_LOGITS_AT_ONCE", 7 * len(tiny.LETTERS))
    found, output = report(source)
    assert found == pytest.approx(expected, abs=6e-6)
    assert "sample" not in output

    out = tiny.quantize(source, tmp_path / "out", "nvfp4")
    assert report(out)[0] == {"quantised": found["nvfp4"]}
    monkeypatch.setattr(_divergence, "_MOST_TOKENS", 9)
    assert "a sample of 9 tokens" in report(out)[1]
    shutil.rmtree(source)
    assert report(out)[0] == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_text_is_sampled_into_a_file_of_bounded_size(monkeypatch, dtype):
    def mean(logits, rows):
        for some in logits.split(rows):
            divergence.add(some)
        return divergence.finish()

    monkeypatch.setattr(_divergence, "_MOST_TOKENS", 50)
    wide, narrow = 3 * torch.randn(2, 1000, 40, generator=torch.Generator().manual_seed(0))
    wide, narrow = wide.to(dtype), narrow.bfloat16()
    wide[:, 3] = narrow[:, 3] = -torch.inf  # Some models mask a part of their vocabulary.
    divergence = _divergence.Divergence(file := io.BytesIO(), 1000)
    assert mean(wide, 7) is None
    kept = torch.frombuffer(bytearray(file.getvalue()), dtype=dtype).view(-1, 40)
    sampled = (wide[:, None] == kept).all(2).any(1)
    assert len(kept) == sampled.sum() == 50
    assert all(part.any() for part in sampled.chunk(5))
    expected = float(divergences(wide, narrow)[sampled].mean())
    assert mean(narrow, 64) == pytest.approx(expected, rel=1e-6)
    assert mean(narrow[:, :39], 64) is None
    assert mean(wide, 1000) == 0
    assert mean(narrow, 3) == pytest.approx(expected, rel=1e-6)


def tune(tensors, _):
    """A merged adapter, which changes one layer by less than rounding does."""
    noise = torch.randn(tensors[UP].shape, generator=torch.Generator().manual_seed(0))
    tensors[UP] = (tensors[UP] + 0.01 * tensors[UP].std() * noise).bfloat16()


CHANGES = {
    "layers.1.mlp.up_proj": tune,
    "model.norm.weight": lambda tensors, _: tensors["model.norm.weight"][5:6].mul_(1.01),
    "rms_norm_eps": lambda _, config: config.update(rms_norm_eps=0.01),
}


@pytest.mark.parametrize(
    ("format", "changed"),
    [
        *zip(FORMATS, CHANGES, strict=True),
        *((name, "layers.1.mlp.up_proj") for name in FORMATS[1:]),
    ],
)
def test_another_model_in_the_originals_place_is_no_baseline(
    tmp_path, source, evaluate, format, changed
):
    out = tiny.quantize(source, tmp_path / "out", format)
    rewrite(out, lambda _, config: config.update(_name_or_path=str(source)))
    rewrite(source, CHANGES[changed])
    assert list(evaluate(out)[0]) == ["quantised"]
    found, messages = evaluate(out, "--baseline", source)
    assert list(found) == ["unquantised", "quantised"]
    verdict = "may not be" if CHANGES[changed] is tune else "is not"
    assert re.search(f"warning: --baseline .* {verdict} the original .*{changed}", messages)


def test_only_a_fingerprint_tells_adjusted_weights_from_anothers(tmp_path, source, evaluate):
    saved = tiny.save(ng.quantize_(tiny.build("llama"), "int4"), tmp_path / "saved")
    assert "may not be the original" in evaluate(saved, "--baseline", source)[1]
    written = tiny.quantize(source, tmp_path / "written", "int4")
    assert "warning" not in evaluate(written, "--baseline", source)[1]
    rewrite(source, tune)
    assert "is not the original" in evaluate(written, "--baseline", source)[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_a_model_without_a_tokenizer_is_refused(tmp_path, capsys, evaluate, kind):
    tiny.build(kind, 1).save_pretrained(bare := tmp_path / "bare")
    assert "bare has no tokenizer" in evaluate(bare, status=1)[1]
    options = ["--format", "fp8-block", "--calibrate", str(tmp_path / "text")]
    assert main(["quantize", str(bare), str(tmp_path / "out"), *options]) == 1
    assert "bare has no tokenizer" in capsys.readouterr().err


def test_each_window_starts_with_the_bos_token(source, evaluate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, bos_token="w")
    bos = tokenizer.bos_token_id
    template = tokenizers.processors.TemplateProcessing("w $A", special_tokens=[("w", bos)])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(source)
    model, ids, loss = tiny.build("llama").float(), tokenizer(TEXT).input_ids[1:], 0.0
    for start in range(0, len(ids), 20):
        window = torch.tensor([[bos, *ids[start : start + 20]]])
        loss += float(model(window, labels=window).loss) * (window.numel() - 1)
    found = evaluate(source, "--format", "fp8-block", "--dtype", "float32")[0]["unquantised"]
    assert found == pytest.approx(math.exp(loss / len(ids)), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.jsonl", "utf-8"), ("a.json", "utf-8-sig"), ("A.NDJSON", "utf-16")]
)
def test_json_lines_give_the_tokens_of_their_texts(tmp_path, name, encoding):
    tokenizer, texts = (
        trained("words"),
        [PASSAGE * 9, '光あれ "a"\n\u2028b', "", *PASSAGE.split(".")],
    )
    rows = ({"id": index, "text": text} for index, text in enumerate(texts))
    lines = [json.dumps(row, ensure_ascii=encoding == "utf-8") for row in rows]
    (path := tmp_path / name).write_text("\n\n".join(lines), encoding, newline="\r\n")
    with open_text(path) as file:
        assert (
            read_tokens(tokenizer, file, None).tolist() == tokenizer("\n\n".join(texts)).input_ids
        )
    for bad in ('{"messages": []}', '{"text": null}', '["a"]', "[", "words"):
        path.write_text(f"{lines[1]}\n{bad}\n", encoding)
        with (
            open_text(path) as file,
            pytest.raises(ValueError, match=f'line 2 of .*{name} .*"text"'),
        ):
            read_tokens(tokenizer, file, None)


@pytest.mark.parametrize("kind", ["ragged", "gpt2", "shared", "llama4"])
def test_the_original_is_recognised_in_every_layout(tmp_path, kind):
    wide = tiny.build(kind, layers=1)
    source = tiny.save(wide, tmp_path / "wide", save_original_format=False)
    tensors, config = tiny.read(source)
    name = max(tensors, key=lambda key: tensors[key].numel())
    tensors[name].view(-1)[-1] += 0.1
    other = tiny.write(tmp_path / "other", tensors, config)
    compared = 0
    for format in FORMATS:
        # Some formats are refused for some families.
        if main(["quantize", str(source), str(tmp_path / format), "--format", format]) == 0:
            out = Checkpoint(tmp_path / format)
            assert _origin.differing_tensor(out, Checkpoint(source)) is None
            assert _origin.differing_tensor(out, Checkpoint(other))
            compared += 1
    assert compared


def test_a_baseline_with_another_tokenizer_is_refused(tmp_path, source, evaluate):
    out = tiny.quantize(source, tmp_path / "out", "fp8-block")
    other = shutil.copytree(source, tmp_path / "other")
    settings = json.loads((other / "tokenizer.json").read_text())
    settings["model"]["vocab"] |= {"e": 2, "t": 1}
    (other / "tokenizer.json").write_text(json.dumps(settings))
    assert "has another tokenizer" in evaluate(out, "--baseline", other, status=1)[1]


def test_the_record_holds_a_repository_and_never_a_path(source, monkeypatch):
    assert _origin.record(Checkpoint(source), str(source)) == {"_name_or_path": ""}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: source)
    assert _origin.record(Checkpoint("org/x"), "org/x") == {"_name_or_path": "org/x"}


def trained(kind):
    splitters = tokenizers.pre_tokenizers
    if kind == "words":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        words = tokenizers.Regex(r" ?\p{L}+|\d{1,3}|\s+(?!\S)")
        steps = [splitters.Split(words, "isolated"), splitters.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = splitters.Sequence(steps)
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<s>"))
        tokenizer.pre_tokenizer = splitters.Metaspace(split=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([PASSAGE, "a" * 99, "0123456789" * 30, "光あれ" * 9], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("kind", ["words", "unsplit"])
def test_pieces_give_the_tokens_of_the_whole_text(kind):
    tokenizer, choose = trained(kind), random.Random(0).choices
    texts = [
        PASSAGE * 25,
        "".join(PASSAGE.split()) * 25,
        "x" + "a" * 70_001,
        "x " + "".join(choose("0123456789", k=70_000)),
        "".join(choose("光あれ", k=70_000)),
        PASSAGE + " " * 40_000 + PASSAGE * 9,
    ]
    for text in texts:
        whole = tokenizer(text).input_ids
        for limit in (None, 32, len(whole) // 2):
            file = io.StringIO(text)
            assert read_tokens(tokenizer, file, limit).tolist() == whole[:limit]
            assert limit != 32 or file.tell() < 40_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_only_the_start_of_a_long_file_is_read(tmp_path, source, evaluate, encoding):
    options = ("--tokens", 32, "--format", "fp8-block")
    expected = evaluate(source, *options)[0]
    # Its end is valid in no encoding.
    (tmp_path / "text").write_bytes((TEXT * 5000).encode(encoding) + b"\xff")
    assert evaluate(source, *options)[0] == expected
