"""The server benchmark's processes, verdicts, tables and command, with a fake engine."""

import dataclasses
import functools
import json
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from narrowgemm.bench import Results, _report, server
from narrowgemm.bench.server import Contender, _kernels
from narrowgemm.bench.server._verdict import distance
from narrowgemm.bench.server._worker.profile import Profile, exclusive_times
from narrowgemm.cli import main
from narrowgemm.cli._bench_common import interrupted_by_sigterm

MODEL = server.load_model("qwen3-8b", layers=1)
FAKE = {"engine": "fake_engine", "sequences": [2], "prefill": 32, "rounds": 2, "cpu": True}


@pytest.fixture(autouse=True)
def _fake_engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("engines")), prepend=":")
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))


def fake(name, **options):
    return Contender(name, options={"name": name, **options})


def race(*contenders, on_event=lambda text: None, **options):
    options = server.Options(**FAKE | options)
    return server.run([MODEL], contenders, options, path="run.json", on_event=on_event)


def case_of(results, measure):
    return next(case for case in results.cases if case.problem["measure"] == measure)


def errors(results):
    return {name: x.error for case in results.cases for name, x in case.times.items() if x.error}


def events(*wanted):
    lines = Path("events").read_text().splitlines()
    return [line for line in lines if line.split()[1] in wanted]


def assert_nothing_is_left():
    logs = "".join(path.read_text() for path in Path().glob("*-logs/*.log"))
    numbers = " ".join(re.findall(r"processes (.*)", logs)).split()
    assert numbers

    def lives(number):
        try:
            return Path(f"/proc/{number}/cmdline").read_bytes() != b""  # A zombie has none.
        except OSError:
            return False

    deadline = time.monotonic() + 5
    while any(map(lives, numbers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(lives, numbers))


def test_the_command_races_the_stock_engine_against_narrowgemm_run(monkeypatch, capsys):
    monkeypatch.setattr(server, "Options", functools.partial(server.Options, engine="fake_engine"))
    monkeypatch.setenv("NARROWGEMM_ENGINES", "1")
    command = "bench server qwen3-8b --cpu --sequences 2 --rounds 1 --unquantised"
    assert main([*command.split(), "--option", "step-s=0.0001", "--markdown", "a.md"]) == 0
    shown, page = capsys.readouterr().out, Path("a.md").read_text()
    for row in (
        "fake 1.2",
        "| mlp.down_proj | Fake x 2 | ours, Fake x 2 |",
        "| DeepGEMM | present, UE8M0 | present, UE8M0 |",
        "| FlashInfer | absent | absent |",
        "| quantised GEMM | 120 (8) | - |",
        "| quantised GEMM, ours | - | 120 (8) |",
        "| all kernels | 150 (12) | 150 (12) |",
        "| narrowgemm | ng::sm90::tile_kernel<3ul> | quantised GEMM, ours | 120 (8) |",
        "| narrowgemm to stock | stock to unquantised | narrowgemm to unquantised |",
        "| decode, 2 | 96 | 0.000 | 0.000 | 0.000 | 0.000 | 0.000 |",
        "| prompts of 16 | 240 | 0.000 | 0.000 | 0.000 | 0.000 | 0.000 |",
        "| first answer, empty caches |",
        "| prefill of 4096 tokens |",
    ):
        assert row in page
    assert main(["bench", "--load", "server.json"]) == 0
    assert shown.startswith(capsys.readouterr().out)
    assert_nothing_is_left()


def test_engines_start_one_by_one_and_take_turns():
    results = race(fake("a", step_s=0.004), fake("b"))
    assert events("start", "ready") == ["a start", "a ready", "b start", "b ready"]
    assert [line[0] for line in events("decode-72")] == ["a", "b", "b", "a"]
    decode = case_of(results, "decode")
    assert 4000 <= decode.us("a") < 72 * 4000 / 2
    assert decode.us("b") < 4000
    assert f"| {decode.us('a') / decode.us('b'):.3f} |" in _report.markdown(results)
    assert Results.load(Path("run.json")).cases == results.cases
    assert (results.stopped, errors(results)) == (None, {})


def test_an_engine_that_fills_the_gpu_is_timed_before_the_next_starts():
    race(fake("a", room=False), fake("b"), rounds=1)
    assert events("start", "decode-72") == ["a start", "a decode-72", "b start", "b decode-72"]


def test_caches_are_empty_unless_they_are_kept(tmp_path):
    def label(**options):
        page = _report.markdown(race(fake("a"), side_by_side=True, rounds=1, **options))
        return re.search(r"first answer, (\w+) caches, started side by side", page)[1]

    kept = {"caches": tmp_path / "kept"}
    assert [label(**kept), label(**kept), label()] == ["empty", "kept", "empty"]


def test_a_failure_costs_the_other_engines_nothing():
    faults = {
        "ends": ({"exit": "start"}, "ended with status 3"),
        "hangs": ({"hang": "start"}, "ran out of time"),
        "raises": ({"raise": "ready"}, "MemoryError: no room to ready"),
        "ends later": ({"exit": "decode-72"}, "ended with status 3"),
        "raises later": ({"raise": "score"}, "MemoryError: no room to score"),
        "other answers": ({"seed": 1}, r"log-probabilities are 1\.\d+ from good's"),
        "no numbers": ({"nan": True}, "log-probabilities are inf"),
        "other weights": ({"weights": 8}, "weights differ from good's"),
    }
    others = [Contender(name, options=options) for name, (options, _) in faults.items()]
    results = race(fake("good"), *others, side_by_side=True, timeout=6)
    found = errors(results)
    assert found.keys() == faults.keys()
    for name, (_, pattern) in faults.items():
        assert re.search(pattern, found[name])
    assert "Traceback" in Path(found["raises"].partition("; see ")[2]).read_text()
    decode = case_of(results, "decode")
    for name in ("good", "raises later"):
        assert len(decode.details[name]["rounds"]) == 2
        assert decode.details[name]["kernels"]
    assert "Contenders that failed or were wrong: 8" in _report.markdown(results)
    assert_nothing_is_left()


def test_the_command_fails_if_the_engine_makes_no_call_of_ours(monkeypatch, capsys):
    monkeypatch.setattr(server, "Options", functools.partial(server.Options, engine="fake_engine"))
    command = "bench server qwen3-8b --cpu --sequences 2 --rounds 1 --option stand_aside=True"
    assert main(command.split()) == 1
    assert "qwen3-8b, narrowgemm: the engine made no call of ours" in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_figures_and_ends_its_engines():
    def interrupt(event):
        if event == "comparing log-probabilities":
            assert case_of(Results.load(Path("run.json")), "decode").us("a")
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()

    with interrupted_by_sigterm():
        results = race(fake("a", hang="score"), on_event=interrupt)
    assert not errors(results)
    assert results.stopped == Results.load(Path("run.json")).stopped == "interrupted"
    assert "decode step, 2 sequences" in _report.markdown(results)
    assert_nothing_is_left()


def test_an_engine_that_cannot_be_imported_fails_once():
    with pytest.raises(RuntimeError, match=r"cannot be imported.*No module named 'absent'"):
        race(fake("a"), fake("b"), engine="absent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("server --sequences 1,0", "--sequences is '1,0'"),
        ("server --sequences ,", "--sequences is empty"),
        ("server --option eager", "--option is 'eager'"),
        ("server --json nowhere/a.json", "--json is nowhere/a.json"),
        ("server qwen3-8b --layers 37", "has 36 layers"),
        ("server ./absent", "./absent does not exist"),
        ("server wide.json", "wide.json is not quantised; choose a format with --format"),
        ("server other.json", "other.json has no model_type"),
        ("server wide.json --format nvfp4", "None as num_hidden_layers"),
        ("dense server", "comes first"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    Path("wide.json").write_text('{"model_type": "llama"}')
    Path("other.json").write_text("{}")
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path("server.json").exists()


@pytest.mark.parametrize(("vllm", "message"), [(None, "needs vLLM"), (object(), "found no GPU")])
def test_what_is_missing_is_named(vllm, message, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: vllm)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "server"]) == 1
    assert message in capsys.readouterr().err


def test_a_configuration_is_cut_and_quantised_but_for_its_routers(tmp_path):
    config = {"model_type": "x", "num_hidden_layers": 3, "layer_types": ["a", "b", "c"]}
    config["quantization_config"] = {"quant_method": "fp8"}
    Path("config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert server.load_model(str(tmp_path)).config == config
    model = server.load_model("config.json", format="nvfp4", layers=2)
    assert model.name == "config.json, nvfp4, 2 layers"
    scheme = model.config["quantization_config"]
    assert scheme["format"] == "nvfp4-pack-quantized"
    assert {"lm_head", "model.layers.1.mlp.gate"} <= set(scheme["ignore"])
    dataclasses.replace(model, modelopt={"quant_algo": "FP8"}).write(tmp_path, unquantised=True)
    cut = {"model_type": "x", "num_hidden_layers": 2, "layer_types": ["a", "b"]}
    assert json.loads(Path("config.json").read_text()) == cut
    assert not Path("hf_quant_config.json").exists()


@pytest.mark.parametrize(("name", "method"), [("qwen3-8b", "fp8"), ("gpt-oss-20b", "mxfp4")])
def test_a_built_in_model_has_its_published_format(name, method):
    config = server.load_model(name, layers=2).config
    assert (config["quantization_config"]["quant_method"], config["num_hidden_layers"]) == (
        method,
        2,
    )


def test_distance_is_relative_to_the_spread():
    assert distance([-2.0, -6.0], [-1.0, -5.0, -1.0, -5.0]) == pytest.approx(0.5)


def test_time_that_kernels_share_is_counted_once():
    spans = [(0, 10, "gemm"), (4, 13, "norm"), (20, 25, "gemm")]
    assert exclusive_times(spans) == {"gemm": 15, "norm": 3}


def test_a_profile_counts_launches(device):
    x = torch.ones(1000, device=device)
    profile = Profile(x.device)
    for _ in range(3):
        x.sin_()
    (kernel,) = [kernel for kernel in profile.stop() if "sin" in kernel["name"]]
    assert kernel["launches"] == 3
    assert kernel["us"] > 0


@pytest.mark.parametrize(
    ("name", "kind", "ours"),
    [
        ("void ng::sm90::ragged::ragged_kernel(ng::sm90::Params)", "quantised GEMM", True),
        ("void ng::portable::quantize_tiles_kernel<1>(ng::TileParams)", "quantiser", True),
        ("ng::portable::(anonymous namespace)::combine_kernel(ng::Steps)", "routing", True),
        ("void vllm::moe::topkGating<8, 128>(float const*)", "routing", False),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<>>(P)", "attention", False),
        ("void fp8_blockscale_gemm::scale_1x128_kernel<int>(int)", "quantiser", False),
        ("triton_red_fused_marlin_gemm_rms_norm_2", "norm and RoPE", False),
        ("nvjet_tst_384x8_64x4_2x1_v_bz_TNT", "16-bit GEMM", False),
        ("void sampling::argmax(ng::Params)", "other", False),
    ],
)
def test_kernels_are_told_apart(name, kind, ours):
    kernel = _kernels.annotate({"name": name})
    assert (kernel["kind"], kernel["ours"]) == (kind, ours)


def test_adapters_are_raced_beside_the_plain_model(monkeypatch):
    monkeypatch.setattr(server, "Options", functools.partial(server.Options, engine="fake_engine"))
    command = (
        "bench server qwen3-8b --layers 1 --cpu --sequences 3 --rounds 1 --adapters 3 --rank 8"
    )
    assert main([*command.split(), "--option", "step-s=0.001", "--markdown", "a.md"]) == 0
    steps = [x for x in Results.load(Path("server.json")).cases if x.problem["measure"] == "decode"]
    plain, adapted = sorted(steps, key=lambda case: case.problem["model"])
    assert adapted.problem["model"] == "qwen3-8b, 1 layers, with 3 adapters of rank 8"
    shares = [f"{plain.us(name) / adapted.us(name):.1%}" for name in ("stock", "narrowgemm")]
    assert f"| decode step, 3 sequences | {' | '.join(shares)} |" in Path("a.md").read_text()


def test_adapters_differ_and_fit_every_projection_but_the_experts(tmp_path):
    model = server.load_model("qwen3-30b-a3b", layers=2).with_adapters(2, rank=8)
    model.write(tmp_path / "model", unquantised=False)
    first, second = (
        load_file(folder / "adapter_model.safetensors")
        for folder in model.adapter_folders(tmp_path / "model")
    )
    sizes = {"q": (4096, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 4096)}
    assert {name: tuple(factor.shape) for name, factor in first.items()} == {
        f"base_model.model.model.layers.{layer}.self_attn.{x}_proj.lora_{factor}.weight": shape
        for layer in (0, 1)
        for x, (n, k) in sizes.items()
        for factor, shape in (("A", (8, k)), ("B", (n, 8)))
    }
    assert not any(torch.equal(first[name], second[name]) for name in first)
