"""What DeepGEMM's tests use to compare, count and time."""

import os
import time

import pytest
import torch

import narrowgemm as ng
from front_support import product
from narrowgemm.compat import deep_gemm
from narrowgemm.compat.deep_gemm import testing
from narrowgemm.compat.deep_gemm._kineto import Launch, seconds_of


def test_calc_diff(device):
    x, y = torch.tensor([[1.0, 2.0], [3.0, 2.0]], device=device)
    assert testing.calc_diff(x, y.bfloat16()).item() == 4 / 18
    assert testing.calc_diff(x, x).item() == 0
    assert repr(testing.calc_diff(x * 0, y * 0)) == "0.0"


def test_count_bytes():
    pair = torch.empty(3, 5, dtype=torch.float8_e4m3fn), torch.empty(3, 8)[:, :2]
    assert testing.count_bytes(pair, None, [[torch.empty(7).bfloat16()], None]) == 15 + 24 + 14
    assert testing.count_bytes() == 0


def test_the_architecture():
    expected = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 9
    assert testing.get_arch_major() == expected


@pytest.mark.parametrize("hidden", [False, True])
def test_ignore_env_puts_the_variable_back(monkeypatch, hidden):
    @testing.ignore_env("SOME_VARIABLE", lambda: hidden)
    def read(divisor=1):
        return os.environ.get("SOME_VARIABLE"), 1 / divisor

    assert read() == (None, 1) and "SOME_VARIABLE" not in os.environ
    monkeypatch.setenv("SOME_VARIABLE", "x")
    assert read() == (None if hidden else "x", 1)
    with pytest.raises(ZeroDivisionError):
        read(divisor=0)
    assert os.environ["SOME_VARIABLE"] == "x"


FLUSH = Launch(0, 90, "void at::native::elementwise<FillFunctor<c10::complex<float> > >(int)")
GROUPED = [
    FLUSH,
    Launch(100, 103, "ng::(anonymous namespace)::list_rows_kernel(ng::GemmProblem)"),
    Launch(101, 140, "_ZN2ng4sm9013ragged_kernelILi2EEEvv"),
    Launch(200, 204, "ng::(anonymous namespace)::list_rows_kernel(ng::GemmProblem)"),
    Launch(210, 230, "void ng::sm90::ragged_kernel<2>()"),
]
TORCHS = [
    FLUSH,
    Launch(100, 110, "nvjet_128x64"),
    Launch(120, 150, "nvjet_128x64"),
    Launch(150, 156, "void packing::copy_kernel<float>()"),
]


@pytest.mark.parametrize(
    ("launches", "name", "microseconds"),
    [
        (GROUPED, "gemm_", 32),
        (GROUPED, "fp8_gemm", 32),
        (GROUPED, "list_rows", 3.5),
        (GROUPED, "nvjet", 0),
        (TORCHS, "gemm_", 0),
        (TORCHS, "nvjet", 20),
        (TORCHS, "reduce", 0),
        (TORCHS, "pack_fp32_into_ue8m0", 23),
        ([FLUSH], "transpose", 0),
    ],
)
def test_what_a_name_stands_for_in_two_calls(launches, name, microseconds):
    assert seconds_of(name, launches, 2, False) == pytest.approx(microseconds * 1e-6)


def test_a_name_of_several_kernels_must_be_allowed():
    with pytest.raises(AssertionError, match="2 kernels"):
        seconds_of("ragged", GROUPED, 2, False)
    assert seconds_of("ragged", GROUPED, 2, True) == pytest.approx(29.5e-6)


def test_without_the_profiler_every_name_is_the_wall_time(monkeypatch):
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    clock = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    assert testing.bench_kineto(lambda: clock.append(2), ("gemm_", "x"), num_tests=5) == (2, 2)
    with pytest.raises(ng.InvalidArgumentError, match="num_tests is 0"):
        testing.bench_kineto(list, "gemm_", num_tests=0)


@pytest.mark.gpu
def test_the_profile_gives_seconds_per_call_of_our_kernels():
    operands, d = product("cuda", 4096, 4096, 4096), torch.empty(4096, 4096).bfloat16().cuda()

    def multiply():
        deep_gemm.fp8_gemm_nt(operands[:2], operands[2:], d)

    start = time.perf_counter()
    profiled, absent = testing.bench_kineto(multiply, ("gemm_", "nvjet"), num_tests=30)
    # No GPU does 20 PFLOPS, and the calls cannot have taken longer than their profile.
    assert absent == 0 and 2 * 4096**3 / 20e15 < profiled < (time.perf_counter() - start) / 30
    transpose = deep_gemm.get_mn_major_tma_aligned_tensor
    assert testing.bench_kineto(lambda: transpose(operands[1]), "transpose") > 0
