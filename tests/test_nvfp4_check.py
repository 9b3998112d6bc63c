"""The known-answer check of the SM120 kernel."""

import pytest
import torch

import narrowgemm as ng
from graphs import capture
from narrowgemm import _nvfp4_check
from narrowgemm._library import core
from nvfp4_cases import build

MODEL = "sm120_nvfp4_model"


def test_explain_says_why_the_kernel_waits():
    plan = build("cpu", "w4a4", 16, 256, 512).explain("rtx5090")
    assert plan.kernel.startswith("portable")
    assert "known-answer check" in plan.refused["sm120_nvfp4"]
    assert not [each for each in plan.candidates if each.kernel.startswith("sm120")]


def test_the_check_tells_right_from_wrong(monkeypatch):
    cpu = torch.device("cpu")
    assert _nvfp4_check.find_fault(cpu, ["cpu_threaded"]) is None
    assert "sm120_nvfp4 failed" in _nvfp4_check.find_fault(cpu, ["sm120_nvfp4"])

    run = _nvfp4_check.run_nvfp4_gemm

    def with_scales_reversed_in_their_words(x, x_scale, *rest):
        run(x, x_scale.unflatten(1, (-1, 4)).flip(2).flatten(1), *rest)

    monkeypatch.setattr(_nvfp4_check, "run_nvfp4_gemm", with_scales_reversed_in_their_words)
    assert "elements wrong" in _nvfp4_check.find_fault(cpu, ["cpu_threaded"])


@pytest.fixture
def unchecked(monkeypatch):
    """Treats the present GPU as one that needs the check, with the model as its kernel."""
    if MODEL not in {kernel.name for kernel in ng.kernels()}:
        pytest.skip("this build has no model of the SM120 instruction")
    info, index = ng.device_info("cuda"), torch.cuda.current_device()
    monkeypatch.setattr(_nvfp4_check, "_CAPABILITIES", (info.capability,))
    monkeypatch.setattr(_nvfp4_check, "_KERNEL", MODEL)
    monkeypatch.setattr(_nvfp4_check, "_settled", set())
    core.ng_set_nvfp4_checked(index, False)
    yield build("cuda", "w4a4", 5, 64, 128)
    core.ng_set_nvfp4_checked(index, info.nvfp4_checked)


@pytest.mark.gpu
def test_the_first_eager_call_outside_a_capture_sets_the_flag(unchecked):
    out = unchecked.outputs(1).matrices[0]
    unchecked.explain()
    capture(lambda: unchecked.run(out), "cuda")()
    assert not ng.device_info("cuda").nvfp4_checked
    unchecked.assert_right(out)
    unchecked.assert_right(unchecked.run())
    assert ng.device_info("cuda").nvfp4_checked
    assert "only when it is forced" in unchecked.explain().refused[MODEL]


@pytest.mark.gpu
def test_a_failed_check_warns_once_and_leaves_the_flag_clear(unchecked, monkeypatch):
    monkeypatch.setattr(_nvfp4_check, "find_fault", lambda device, labels: "it is broken")
    with pytest.warns(ng.PerformanceWarning, match="it is broken") as caught:
        outs = [unchecked.run() for _ in range(2)]
    assert len(caught) == 1
    assert not ng.device_info("cuda").nvfp4_checked
    unchecked.assert_right(outs[1])
