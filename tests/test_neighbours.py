"""Our kernels between another library's, which use dependent launch in their own way."""

import ctypes
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from front_support import run_python
from graphs import capture
from neighbour_cases import CASES, LATE_CASES

pytestmark = pytest.mark.hopper

# A successor that starts as the last block exits waits for a few µs, and one that starts early for
# most of the kernel's time. This is about 15 µs.
EARLY_CYCLES = 28_000
SLOW_SECONDS = 20  # A bounded wait traps after at most 17.2.


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) or pytest.skip("needs nvcc")
    path = tmp_path_factory.mktemp("neighbours") / "neighbours.so"
    source = Path(__file__).with_name("neighbours.cu")
    options = ["-shared", "-Xcompiler=-fPIC", "-gencode=arch=compute_90,code=sm_90"]
    subprocess.run([nvcc, *options, source, "-o", path], check=True)
    return str(path)


def launch(function, tensor, *rest):
    addresses = (torch.cuda.current_stream().cuda_stream, tensor.data_ptr())
    assert function(*map(ctypes.c_void_p, addresses), *rest) == 0


def successors_waits(library, call):
    """In cycles, for each of a few tries. Another process on the GPU can disturb one."""
    successor = ctypes.CDLL(library).launch_eager_successor
    cycles = torch.zeros(6, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for each in cycles:
            torch.cuda._sleep(10_000_000)  # So that both are queued before ours starts.
            call()
            launch(successor, each)
            torch.cuda.synchronize()
    return cycles[1:].tolist()  # The first try loads the kernels.


@pytest.mark.parametrize("name", CASES)
def test_a_successor_starts_early_only_under_dependent_launch(library, name):
    call = CASES[name].prepare()
    ng.configure(dependent_launch=True)
    assert max(successors_waits(library, call)) > EARLY_CYCLES
    for mode in (False, "auto"):
        ng.configure(dependent_launch=mode)
        assert min(successors_waits(library, call)) < EARLY_CYCLES


def in_line(call, successor):
    call()
    call()
    successor()


def fork(call, on_side, on_main, side_first):
    """Both follow `call`."""
    # Its priority takes it from another pool than the capturing stream.
    main, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    call()
    side.wait_stream(main)
    steps = [(side, on_side), (main, on_main)]
    for stream, step in steps if side_first else reversed(steps):
        with torch.cuda.stream(stream):
            step()
    main.wait_stream(side)


GRAPHS = {
    "in_line": in_line,
    "theirs_forks_first": lambda call, successor: fork(call, successor, call, True),
    "theirs_forks_last": lambda call, successor: fork(call, successor, call, False),
    "ours_forks_first": lambda call, successor: fork(call, call, successor, True),
    "ours_forks_last": lambda call, successor: fork(call, call, successor, False),
}


def waits_in_graph(library, call, layout):
    cycles = torch.zeros(1, dtype=torch.int64, device="cuda")
    function = ctypes.CDLL(library).launch_eager_successor

    def work():
        layout(call, lambda: launch(function, cycles))

    work()  # It loads the kernels.
    replay, waits = capture(work, "cuda"), []
    for _ in range(6):
        replay()
        waits.append(cycles.item())
    return waits[1:]


@pytest.mark.parametrize("layout", GRAPHS)
@pytest.mark.parametrize("name", ["stream", "tile_multicast"])
def test_by_default_no_other_successor_starts_early_in_a_graph(library, name, layout):
    call = CASES[name].prepare()
    assert min(waits_in_graph(library, call, GRAPHS[layout])) < EARLY_CYCLES
    ng.configure(dependent_launch=True)
    assert max(waits_in_graph(library, call, in_line)) > EARLY_CYCLES


def test_a_calls_own_option_lets_a_successor_start_early(library):
    x = torch.randn(2048, 4096, device="cuda")

    def waits(mode):
        options = ng.Options(dependent_launch=mode, num_sms=1)
        return successors_waits(library, lambda: ng.quantize_fp8(x, "group", options=options))

    assert max(waits(True)) > EARLY_CYCLES
    ng.configure(dependent_launch=True)
    assert min(waits("auto")) < EARLY_CYCLES


def test_converted_scales_are_complete_before_a_successor_starts(library):
    """They may belong to constant weights."""
    ng.configure(dependent_launch=True, num_sms=1)
    scales = torch.zeros(2048, 256, dtype=torch.uint8, device="cuda")

    def convert():
        ng.convert_nvfp4_scales(scales, (2048, 4096), "linear", "128x4")

    assert min(successors_waits(library, convert)) < EARLY_CYCLES


def take_bytes(result):
    """It leaves zeros, since the next run's outputs get the same memory."""
    tensors = [result] if isinstance(result, torch.Tensor) else result
    taken = torch.cat([tensor.flatten().view(torch.uint8).cpu() for tensor in tensors])
    for tensor in tensors:
        tensor.zero_()
    return taken


def run_behind_slow_predecessors(library):
    """Every case at once, each on a stream of its own."""
    predecessor = ctypes.CDLL(library).launch_slow_predecessor
    cases = CASES | LATE_CASES
    calls = {name: (case.prepare(), torch.cuda.Stream()) for name, case in cases.items()}
    ng.configure(dependent_launch=True, constant_weights=True)

    def run_all(seconds):
        deadline = torch.zeros(1, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        start, results = time.monotonic(), {}
        for name, (call, stream) in calls.items():
            with torch.cuda.stream(stream):
                launch(predecessor, deadline, ctypes.c_uint64(seconds * 10**9))
                results[name] = call()
        queued = time.monotonic() - start
        torch.cuda.synchronize()
        elapsed = time.monotonic() - start
        return {name: take_bytes(result) for name, result in results.items()}, queued, elapsed

    expected, *_ = run_all(0)  # Loading a kernel may wait for the device, so this loads them all.
    results, queued, elapsed = run_all(SLOW_SECONDS)
    assert queued < 2 and elapsed > SLOW_SECONDS - 1, f"queued in {queued} s, ran for {elapsed} s"
    print("wrong:", [name for name in calls if not results[name].equal(expected[name])])


@pytest.mark.soak
def test_no_wait_traps_behind_a_slow_predecessor(library):
    """In a process of its own, which a trap would end."""
    code = f"import test_neighbours; test_neighbours.run_behind_slow_predecessors({library!r})"
    assert run_python(code, CUDA_DEVICE_MAX_CONNECTIONS="32") == "wrong: []"
