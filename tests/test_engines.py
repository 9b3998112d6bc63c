"""The engines' own code under `narrowgemm run`. docs/engines/README.md says how to run this."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

from front_support import python_environment, run_python
from narrowgemm.cli import main

HOPPER = pytest.param("cuda", marks=pytest.mark.hopper)


def require(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


@pytest.fixture
def drive(monkeypatch, capfd):
    """Run a program of tests/engines/, and return what `narrowgemm run` and the program logged."""
    monkeypatch.setenv("PYTHONPATH", python_environment()["PYTHONPATH"])

    def run(name, package, device):
        require(package)
        program = Path(__file__).with_name("engines") / f"drive_{name}.py"
        options = ["--force"] if device == "cpu" else []
        status = main(["run", *options, "--", sys.executable, str(program), device])
        out, log = capfd.readouterr()
        print(out, log, sep=os.linesep)
        assert status == 0
        return log

    return run


def with_entry_point(folder, group):
    """A path that has our entry point. The package may run from its source, without metadata."""
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    target = project["project"]["entry-points"][group]["narrowgemm"]
    metadata = folder / "narrowgemm-0.dist-info"
    metadata.mkdir()
    metadata.joinpath("METADATA").write_text("Name: narrowgemm\nVersion: 0\n")
    metadata.joinpath("entry_points.txt").write_text(f"[{group}]\nnarrowgemm = {target}")
    return str(folder)


def used(log):
    return set(log.rpartition("this run used ")[2].strip().split(", "))


@pytest.mark.parametrize("where", ["cpu", HOPPER])
def test_vllm_deep_gemm_wrapper(drive, where):
    log = drive("vllm", "vllm", where)
    assert "leaves to the original" not in log
    assert used(log) == {
        "fp8_gemm_nt",
        "m_grouped_fp8_gemm_nt_contiguous",
        "m_grouped_fp8_gemm_nt_masked",
    }


def best_device():
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return "cuda" if is_hopper else "cpu"


def test_vllm_fusion(drive):
    assert "fp8-block linear layers" in used(drive("vllm_fusion", "vllm", best_device()))


def test_vllm_models(drive):
    assert "mxfp4 expert layers" in used(drive("vllm_models", "vllm", best_device()))


def test_vllm_lora(drive):
    assert "fp8-block expert layers" in used(drive("vllm_lora", "vllm", best_device()))


def test_vllm_layers(drive):
    log = drive("vllm_layers", "vllm", best_device())
    formats = ("fp8-block", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4")
    assert used(log) >= {
        f"{each} {kind} layers" for each in formats for kind in ("linear", "expert")
    }


@pytest.mark.parametrize(
    ("setting", "change", "hooked"),
    [("", "", False), ("1", "", True), ("1", "del RoutedExperts.forward_modular", False)],
)
def test_vllm_loads_the_entry_point(tmp_path, setting, change, hooked):
    require("vllm")
    code = f"""
import sys
sys.path.insert(0, {with_entry_point(tmp_path, "vllm.general_plugins")!r})
sys.stderr = sys.stdout
from vllm import envs, plugins
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import base_loader
before = (base_loader.process_weights_after_loading, envs.compile_factors())
{change}
plugins.load_general_plugins()
after = (base_loader.process_weights_after_loading, envs.compile_factors())
print("narrowgemm.integrations.vllm" in sys.modules, *(x != y for x, y in zip(before, after)))
"""
    log = run_python(code, NARROWGEMM_ENGINES=setting)
    assert log.splitlines()[-1] == f"True {hooked} {hooked}"
    assert log.count("narrowgemm[") == log.count("has no forward_modular") == bool(change)


@pytest.mark.hopper
def test_sglang_deep_gemm_wrapper(drive):
    log = drive("sglang_deep_gemm", "sglang", "cuda")
    assert "leaves to the original" not in log
    assert used(log) == {
        "bf16_gemm_nt",
        "fp8_gemm_nt",
        "fp8_m_grouped_gemm_nt_masked",
        "m_grouped_fp8_gemm_nt_contiguous",
    }


@pytest.mark.parametrize("where", ["cpu", HOPPER])
def test_sglang_plugin(drive, where):
    log = drive("sglang_plugin", "sglang", where)
    assert log.count("took over 15 of 15 operations") == 1
    assert "leaves to the original" not in log
    assert len(used(log)) == 11  # The back ends do not call the four steps of MLA.


@pytest.mark.parametrize(("setting", "hooked"), [("", False), ("1", True)])
def test_sglang_loads_the_entry_point(tmp_path, setting, hooked):
    require("sglang")
    code = f"""
import sys
sys.path.insert(0, {with_entry_point(tmp_path, "sglang.srt.plugins")!r})
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
print("narrowgemm.integrations._sglang" in sys.modules, len(HookRegistry._patched) >= 15)
"""
    assert run_python(code, NARROWGEMM_ENGINES=setting).splitlines()[-1] == f"True {hooked}"


@pytest.mark.hopper
def test_tokenspeed(drive):
    log = drive("tokenspeed", "tokenspeed_kernel", "cuda")
    assert log.count("tokenspeed: took over") == 1
    assert used(log) == {"deep_gemm_mm_fp8_blockscale"}


@pytest.mark.hopper
def test_real_deep_gemm(drive):
    log = drive("deep_gemm", "deep_gemm", "cuda")
    assert "fp8_gemm_nt leaves to the original calls outside our scope: recipe is" in log
    assert used(log) == {"fp8_gemm_nt"}
