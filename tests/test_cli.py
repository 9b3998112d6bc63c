"""The commands, as a user runs them. Nothing here needs a network."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import narrowgemm as ng
from narrowgemm.cli import _demo, _layers, main

SMALL_BENCH = ["bench", "--device", "cpu", "--tokens", "1,8", "--shapes", "64x128", "--rounds", "1"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_args, **_kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)


def make_model(folder, family):
    """Save a random three-block model with a tokenizer of single letters."""
    import tokenizers
    import transformers

    letters = {letter: index for index, letter in enumerate("?etaoinshr")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"n_inner" if family == "gpt2" else "intermediate_size": 200}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(letters),
        hidden_size=144,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=40,
        bos_token_id=0,
        eos_token_id=None,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model


def errors_of(output):
    """Return the demo's error for each layer, in percent."""
    return {name: float(e) for name, e in re.findall(r"(?m)^(\S+) .* (\d+\.\d+)% ", output)}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_demo_runs_a_local_model_and_then_its_saved_layers(tmp_path, capsys, family):
    model = make_model(tmp_path / "model", family).base_model
    command = ["demo", "--device", "cpu"]
    assert main([*command, "--model", "model", "--layers", "4", "--save", "layers"]) == 0
    output = capsys.readouterr().out
    errors = errors_of(output)
    # Rounding both operands to three bits of mantissa costs about 3.7%.
    assert len(errors) == 4
    assert all(2 < error < 5 for error in errors.values())
    assert "cpu_threaded" in output
    assert re.search(r"in block FP8\n> .+\n[?a-z ]{30,}\n$", output)

    layers, source = _layers.load(tmp_path / "layers")
    assert source == "model"
    assert {re.search(r"\d", layer.name)[0] for layer in layers} == {"0", "1", "2"}
    for layer in layers:
        weight = model.get_submodule(layer.name).weight.bfloat16()
        assert torch.equal(layer.weight, weight.T if family == "gpt2" else weight)
        assert len(layer.input) == 40
    assert main([*command, "--load", "layers"]) == 0
    assert errors_of(capsys.readouterr().out) == errors


def test_demo_ends_with_a_model_of_experts(tmp_path, monkeypatch, capsys):
    make_model(tmp_path / "dense", "llama")
    make_model(tmp_path / "experts", "granitemoe")
    monkeypatch.setattr(_demo, "_MODELS", ["dense"])
    monkeypatch.setattr(_demo, "_EXPERT_MODEL", "experts")
    monkeypatch.setattr(_demo, "_EXPERT_MODEL_MEMORY", 0)
    command = ["demo", "--device", "cpu", "--layers", "1"]
    assert main(command) == 0
    ending = r"3 layers of 8 experts is one call\.\n> .+\n[?a-z ]{30,}\n$"
    assert re.search(ending, capsys.readouterr().out)
    assert main([*command, "--no-experts"]) == 0
    assert "experts" not in capsys.readouterr().out


@pytest.mark.usefixtures("offline")
def test_demo_says_when_it_falls_back_to_synthetic_data(device, capsys):
    assert main(["demo", "--device", device]) == 0
    output, messages = capsys.readouterr()
    assert "synthetic" in output
    assert messages.count("no network") == 2
    assert [round(error) for error in errors_of(output).values()] == [4, 4, 4]


def test_demo_fails_if_a_product_is_wrong(monkeypatch, capsys):
    gemm = ng.fp8_block_gemm
    monkeypatch.setattr(ng, "fp8_block_gemm", lambda *a, **k: gemm(*a, alpha=1.02, **k))
    monkeypatch.setattr(_layers, "record", lambda *_: _layers.synthetic())
    assert main(["demo", "--device", "cpu"]) == 1
    assert "elements are wrong" in capsys.readouterr().err


def test_info_lists_the_device_and_every_kernel(device, capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert ng.device_info(device).name in output
    assert {kernel.name for kernel in ng.kernels()} <= set(output.split())


@pytest.mark.parametrize("card", ["cpu", "h100", "a100"])
def test_explain_gives_the_planners_choice_for_any_card(capsys, card):
    x, w = (torch.empty(rows, 7168, dtype=torch.float8_e4m3fn) for rows in (16, 2112))
    scales = torch.empty(56, 16).T, torch.empty(17, 56)
    expected = ng.explain(ng.fp8_block_gemm, x, scales[0], w, scales[1], device=card)
    assert main(["explain", "16", "2112", "7168", "--device", card]) == 0
    assert str(expected) in capsys.readouterr().out


def test_bench_writes_json_and_turns_it_into_tables_and_a_plot(tmp_path, capsys):
    assert main(SMALL_BENCH) == 0
    first = capsys.readouterr().out
    assert "geometric mean" in first
    assert main(["bench", "--load", "bench.json", "--markdown", "a.md", "--plot", "a.png"]) == 0
    assert first.startswith(capsys.readouterr().out)
    assert re.search(r"(?m)^\| 8 x 64 x 128 \| \d", (tmp_path / "a.md").read_text("utf-8"))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("frobnicate", 2, "frobnicate"),
        ("explain 16 2112", 2, "Missing argument"),
        ("explain 16 many 128", 2, "Invalid value"),
        ("explain 1 1 1 --device abacus", 1, "abacus"),
        ("explain 1 1 1 --device cuda:99", 1, "cuda:99"),
        ("explain 1 1 1 --kernel no_such_kernel", 1, "no_such_kernel"),
        ("bench sparse", 1, "suite is 'sparse'"),
        ("bench --tokens 1,0", 1, "--tokens is '1,0'"),
        ("bench --shapes 576", 1, "--shapes is '576'"),
        ("bench --rounds 0", 2, "--rounds"),
        ("bench --device cuda:99", 1, "device is 'cuda:99'"),
        ("bench --json nowhere/a.json", 1, "--json is nowhere/a.json"),
        ("bench --load missing.json", 1, "missing.json"),
        ("bench --load text", 1, "text is not a benchmark's JSON"),
        ("demo --model missing", 1, "--model missing did not load"),
        ("demo --model . ", 1, "--model . did not load"),
        ("demo --model a --load b", 1, "pass one"),
        ("demo --load missing", 1, "missing is not a file from"),
        ("demo --load text", 1, "text is not a file from"),
        ("demo --load mismatched", 1, "weight [4, 8] and input [2, 9]"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(tmp_path, capsys, command, status, words):
    (tmp_path / "text").write_text("[1, 2]")
    mismatched = {"a.weight": torch.zeros(4, 8), "a.input": torch.zeros(2, 9)}
    safetensors.torch.save_file(mismatched, tmp_path / "mismatched")
    assert main(command.split()) == status
    output, message = capsys.readouterr()
    assert output == ""
    assert re.fullmatch(r"narrowgemm: .+\n", message)
    assert words in message
    assert not (tmp_path / "bench.json").exists()


def test_a_tilde_in_any_path_is_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    make_model(home / "wide", "llama")
    for command in (
        ["quantize", "~/wide", "~/out"],
        ["demo", "--model=~/wide", "--layers=1", "--device=cpu", "--save=~/layers"],
        [*SMALL_BENCH, "--json=~/times"],
        ["bench", "--load=~/times", "--markdown=~/tables"],
    ):
        assert main(command) == 0
    assert {path.name for path in home.iterdir()} >= {"out", "layers", "times", "tables"}
    assert list(tmp_path.iterdir()) == [home]


def test_the_package_runs_as_a_module():
    package_parent = str(Path(ng.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, "-m", "narrowgemm", "bench", "sparse"],
        env={**os.environ, "PYTHONPATH": package_parent},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1
    assert "narrowgemm: suite is 'sparse'" in done.stderr


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"narrowgemm {importlib.metadata.version('narrowgemm')}\n"


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "out of memory"),
        (KeyError("x"), 1, "KeyError: 'x'"),
        (EOFError("short"), 1, "EOFError: short"),
        (ValueError("a\x1b[2J\n[red]\udcff"), 1, r"a\x1b[2J [red]\udcff"),
    ],
)
def test_any_failure_is_one_plain_line(monkeypatch, capsys, error, status, line):
    def fail(*_):
        raise error

    monkeypatch.setattr(ng, "cuda_architectures", fail)
    assert main(["info"]) == status
    assert capsys.readouterr().err == f"narrowgemm: {line}\n"


def test_a_closed_pipe_is_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "narrowgemm", "info"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert done.returncode == 1
    assert re.fullmatch(r"narrowgemm: .*Broken pipe\n", done.stderr)


def test_names_in_a_file_stay_text(tmp_path, capsys):
    name = "[bold]a\x1b]0;title\x07"
    tensors = {f"{name}.{role}": torch.ones(4, 128) for role in ("weight", "input")}
    safetensors.torch.save_file(tensors, tmp_path / "layers", {"source": name})
    assert main(["demo", "--device", "cpu", "--load", "layers"]) == 0
    assert capsys.readouterr().out.count(r"[bold]a\x1b]0;title\x07") == 2
