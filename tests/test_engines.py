"""The engines' own code under `narrowgemm run`. docs/engines/README.md says how to run this."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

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


def used(log):
    return set(log.rpartition("this run used ")[2].strip().split(", "))


@pytest.mark.parametrize("where", ["cpu", HOPPER])
def test_vllm(drive, where):
    log = drive("vllm", "vllm", where)
    assert "leaves to the original" not in log
    assert used(log) == {
        "fp8_gemm_nt",
        "m_grouped_fp8_gemm_nt_contiguous",
        "m_grouped_fp8_gemm_nt_masked",
    }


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
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    target = project["project"]["entry-points"]["sglang.srt.plugins"]["narrowgemm"]
    # The package may be running from its source, without metadata.
    metadata = tmp_path / "narrowgemm-0.dist-info"
    metadata.mkdir()
    metadata.joinpath("METADATA").write_text("Name: narrowgemm\nVersion: 0\n")
    metadata.joinpath("entry_points.txt").write_text(f"[sglang.srt.plugins]\nnarrowgemm = {target}")
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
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
