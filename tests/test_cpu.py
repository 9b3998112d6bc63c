"""What is special to the CPU: instruction levels, threads, forks and the benchmark's suite."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import FP32, Case
from narrowgemm import bench
from narrowgemm.bench import _report

LEVEL_FLAGS = {
    0: set(),
    1: {"avx2", "fma"},
    2: {"avx512bw", "avx512dq", "avx512vl"},
    3: {"avx512bw", "avx512_bf16"},
    4: {"avx512bw", "avx512_bf16", "amx_bf16"},
}


def has_level(level):
    if not LEVEL_FLAGS[level] <= set(Path("/proc/cpuinfo").read_text().split()):
        return False
    # This is arch_prctl, asking for AMX's tiles. Old kernels and some sandboxes refuse.
    return level != 4 or ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0


def output_of(script, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(Path(ng.__file__).parents[1])}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.fixture
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("level", LEVEL_FLAGS)
def test_each_level_of_the_processor_can_be_forced(level):
    if not has_level(level):
        pytest.skip(f"this processor lacks level {level}")
    problem = Case(21, 100, 400).build("cpu")
    problem.assert_right(problem.run(kernel=f"cpu_threaded:level={level}"))


def test_a_level_that_is_not_there_is_refused():
    problem = Case(21, 100, 400).build("cpu")
    for level in (5, *(level for level in LEVEL_FLAGS if not has_level(level))):
        with pytest.raises(RuntimeError, match="cannot run this call"):
            problem.run(kernel=f"cpu_threaded:level={level}")


@pytest.mark.parametrize(("m", "loop", "levels"), [(8, 1, (0, 1, 2)), (9, 2, (0, 1, 2, 4))])
def test_the_default_is_the_highest_level_that_has_been_proven(m, loop, levels):
    level = max(level for level in levels if has_level(level))
    label = Case(m, 100, 400).build("cpu").explain().label
    assert label == f"cpu_threaded:level={level},loop={loop}"


@pytest.mark.usefixtures("_restore_threads")
@pytest.mark.parametrize("m", [3, 300])
def test_no_bit_depends_on_the_number_of_threads(m):
    problem = Case(m, 700, 400, out_dtype=FP32).build("cpu")
    outs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        outs.append(problem.run())
    problem.assert_right(outs[0])
    assert all(torch.equal(out, outs[0]) for out in outs)


# A child may use none of torch's parallel code, which would wait for the parent's threads.
FORKS = """
import os, signal, torch

def threads():
    return len(os.listdir("/proc/self/task"))

def multiply():
    import narrowgemm as ng
    assert set(ng.gemm(x, w).flatten().tolist()) == {256}

def in_child(name):
    if os.fork() == 0:
        signal.alarm(60)
        multiply()
        print(name, threads(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

torch.set_num_threads(3)
x, w = torch.ones(4, 256).bfloat16(), torch.ones(4096, 256).bfloat16()
in_child("forked_before_import")
before = threads()
multiply()
print("started_in_parent", threads() - before, flush=True)
in_child("forked_after_use")
torch.set_num_threads(1)
in_child("single")
"""


def test_torchs_threads_are_shared_and_a_forked_child_starts_its_own():
    assert dict(re.findall(r"(\w+) (\d+)", output_of(FORKS))) == {
        "forked_before_import": "3",
        "started_in_parent": "0" if torch.backends.openmp.is_available() else "2",
        "forked_after_use": "3",
        "single": "1",
    }


SIGNAL_STACK = """
import ctypes, os, signal, sys

stack = ctypes.create_string_buffer(int(sys.argv[1]))
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(description, None) == 0

import narrowgemm as ng, torch

def multiply():
    assert set(ng.fp8_scaled_gemm(*operands).flatten().tolist()) == {256}
    print(ng.explain(ng.fp8_scaled_gemm, *operands).label, flush=True)

torch.set_num_threads(3)
codes, scale = torch.ones(100, 256).to(torch.float8_e4m3fn), torch.ones(100, 1)
operands = codes, scale, codes, scale
multiply()
if os.fork() == 0:
    signal.alarm(60)
    multiply()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(("stack_bytes", "level"), [(8192, 2), (65536, 4)])
def test_amx_runs_where_linux_allows_it_and_in_a_forked_child(stack_bytes, level):
    if not has_level(4):
        pytest.skip("this processor lacks level 4")
    labels = output_of(SIGNAL_STACK, str(stack_bytes)).split()
    assert labels == [f"cpu_threaded:level={level},loop=2"] * 2


def run_suite(**changes):
    options = bench.Options("cpu", tokens=[1, 130], shapes=[(400, 64)], rounds=1, **changes)
    results = bench.run(["cpu"], options)
    assert results.stopped is None
    return results


def test_the_suite_judges_us_by_the_faster_peer():
    results = run_suite()
    assert len(results.cases) == 2
    for case in results.cases:
        assert case.us("narrowgemm") and case.us("NVFP4")
        assert case.us("torch") == min(case.us("torch BF16"), case.us("torch FP32"))
    assert "torch / NVFP4" in _report.markdown(results)


def test_the_suite_times_variants():
    for case in run_suite(variants=True, limit=2).cases:
        assert [bool(variant.valid_us) for variant in case.variants] == [True, True]


def test_the_suite_checks_beyond_the_first_period(monkeypatch):
    right = ng.fp8_block_gemm

    def spoilt(*arguments, **keywords):
        out = right(*arguments, **keywords)
        out[0, -1] += 1
        return out

    monkeypatch.setattr(ng, "fp8_block_gemm", spoilt)
    assert all(case.times["narrowgemm"].error for case in run_suite().cases)
