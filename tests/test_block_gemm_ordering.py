"""The dense block GEMM in graphs, on streams and under dependent launch.

On the CPU, where a "replay" is another call, the same tests check their own expectations.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP32, Case
from graphs import REPLAYS, VERSIONS, capture, copy_inputs, grid_sizes, step_labels, weight_shape
from sweep import Exactly, Problem, WithinBound, best_and_worst, families, sum_error_of

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


@pytest.mark.parametrize("ue8m0", ["", "xw"], ids=["fp32_scales", "packed_scales"])
@pytest.mark.parametrize("rows", [5, 140])
def test_a_replay_sees_new_data(family, rows, ue8m0):
    problem, *others = (
        Case(rows, 72, 528, bias=BF16, ue8m0=ue8m0, seed=seed).build(family.device)
        for seed in range(VERSIONS)
    )
    labels = best_and_worst(family.labels(problem))
    outs = problem.outputs(len(labels)).matrices

    def work():
        for label, out in zip(labels, outs, strict=True):
            problem.run(out, label)

    replay = capture(work, family.device)
    for other in others:
        copy_inputs(other, problem, ("x", "x_scale", "w", "w_scale", "bias"))
        replay()
        family.judge(WithinBound(other.reference, family.sum_error), outs, labels)
    family.assert_no_faults()


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize(
    ("producer", "written"),
    [
        ("quantiser", "xw"),
        ("quantiser", "wx"),
        ("quantiser", "x"),
        ("copy", "xw"),
        ("copy_packed", "xw"),
        ("copy_packed", "x"),
    ],
)
def test_dependent_launch_waits_for_its_operands(family, producer, written, rows):
    """Each step rewrites the `written` operands in that order, and then multiplies them.

    The quantiser lets its successor start at once, as does the kernel that unpacks scales. A torch
    copy holds it back until it ends.
    """
    device, (n, k) = family.device, weight_shape(family)
    constant_weights = "w" not in written
    ng.configure(dependent_launch=True, constant_weights=constant_weights)
    generator = torch.Generator(device).manual_seed(0)
    # Magnitudes differ between the versions, so that a stale scale is as wrong as stale codes.
    sizes = torch.tensor([1.0, 3.0, 9.0], device=device).view(VERSIONS, 1, 1)
    floats = {
        name: torch.randn(VERSIONS, count, k, device=device, generator=generator) * sizes
        for name, count in (("x", rows), ("w", n))
    }

    def quantize(name, version):
        return ng.quantize_fp8(floats[name][version], "group" if name == "x" else "block")

    if producer == "quantiser":
        versions = [Problem(*quantize("x", v), *quantize("w", v)) for v in range(VERSIONS)]
        live = Problem(*quantize("x", 0), *quantize("w", 0))
    else:
        ue8m0 = "xw" if producer == "copy_packed" else ""
        live, *versions = (
            Case(rows, n, k, ue8m0=ue8m0, seed=seed).build(device) for seed in range(VERSIONS + 1)
        )
    if constant_weights:
        for version in versions:
            copy_inputs(live, version, ("w", "w_scale"))

    labels = step_labels(family, live)
    outs = live.outputs(len(labels)).matrices
    addresses = set()

    def produce(name, version):
        fields = (name, f"{name}_scale")
        if producer != "quantiser":
            copy_inputs(versions[version], live, fields)
            return
        # Freed first, so that the allocator hands the quantiser the memory just read.
        for each in fields:
            setattr(live, each, None)
        for each, tensor in zip(fields, quantize(name, version), strict=True):
            setattr(live, each, tensor)

    def work():
        for step, (label, out) in enumerate(zip(labels, outs, strict=True)):
            for name in written:
                produce(name, step % VERSIONS)
            addresses.add(live.x.data_ptr())
            live.run(out, label)

    replay = capture(work, device)
    assert device == "cpu" or len(addresses) <= len(labels) // 2, "the steps do not share memory"
    for _ in range(REPLAYS):
        outs.fill_(torch.nan)
        replay()
        for first, version in enumerate(versions):
            steps = slice(first, None, VERSIONS)
            judge = WithinBound(version.reference, family.sum_error)
            family.judge(judge, outs[steps], labels[steps])
    family.assert_no_faults()


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize("constant_weights", [False, True], ids=["any_weights", "constant_weights"])
@pytest.mark.parametrize("link", ["addend", "bias", "in_place"])
def test_dependent_launch_waits_for_the_previous_gemm(family, link, constant_weights, rows):
    case = Case(rows, *weight_shape(family), values="integers", out_dtype=FP32, addend=FP32)
    problem = case.build(family.device)
    ng.configure(dependent_launch=True, constant_weights=constant_weights)
    labels = step_labels(family, problem)
    product = Problem(*problem.operands).reference.value.float()
    outs = problem.outputs(len(labels) + 1).matrices

    def work():
        for step, label in enumerate(labels):
            before, after = (outs[0], outs[0]) if link == "in_place" else outs[step : step + 2]
            term = {"bias": before[-1]} if link == "bias" else {"addend": before}
            ng.fp8_block_gemm(*problem.operands, out=after, kernel=label, **term)

    if link == "bias":
        expected = product + (len(labels) - 1) * product[-1]
    else:
        expected = len(labels) * product
    replay = capture(work, family.device)
    for _ in range(REPLAYS):
        outs.fill_(torch.nan)[0].zero_()
        replay()
        judge, result = Exactly(expected), outs[0 if link == "in_place" else -1]
        assert not judge.wrong(result[None]).item(), judge.describe(result)


@pytest.mark.gpu
@pytest.mark.parametrize("ue8m0", ["", "xw"], ids=["fp32_scales", "packed_scales"])
def test_calls_run_on_their_own_streams(ue8m0):
    shapes = [(4, 520, 1040), (300, 264, 528)]
    stale, fresh = (
        [Case(*shape, ue8m0=ue8m0, seed=seed).build("cuda") for shape in shapes] for seed in (0, 1)
    )
    # Loading a kernel on its first use may wait for the device, which would hide a wrong stream.
    outs = [problem.run() for problem in stale]
    torch.cuda.synchronize()
    for problem, source, out in zip(stale, fresh, outs, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # A GEMM on any other stream would overtake the copies.
            copy_inputs(source, problem)
            problem.run(out)
    torch.cuda.synchronize()
    for source, out in zip(fresh, outs, strict=True):
        source.assert_right(out)


FIRST_CALLS = """
import sys, torch, narrowgemm as ng
problems = [[tensor.cuda() for tensor in operands] for operands in torch.load(sys.argv[1])]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = [ng.fp8_block_gemm(*operands) for operands in problems]
graph.replay()
torch.save([out.cpu() for out in outs], sys.argv[1])
"""


@pytest.mark.hopper
def test_first_calls_neither_synchronise_nor_compile(tmp_path):
    """A new process makes all its calls inside a capture, where a synchronisation is an error."""
    cases = [Case(3, 520, 1040), Case(600, 264, 528, ue8m0="xw"), Case(40, 33, 100)]
    problems = [case.build("cpu", lambda matrix, *_: matrix) for case in cases]
    path = tmp_path / "tensors.pt"
    torch.save([problem.operands for problem in problems], path)
    search_path = [str(Path(ng.__file__).parents[1]), *sys.path]
    environment = {"PYTHONPATH": os.pathsep.join(search_path), "CUDA_DISABLE_PTX_JIT": "1"}
    child = subprocess.run(
        [sys.executable, "-c", FIRST_CALLS, path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert child.returncode == 0, child.stderr
    for problem, out in zip(problems, torch.load(path), strict=True):
        verdict = problem.reference.check(out, sum_error_of(problem.explain("h100").label))
        assert verdict.passed, verdict


@pytest.mark.parametrize("family", [*families("portable"), *families("sm90")], indirect=True)
@pytest.mark.parametrize("rows", [7, 120])
def test_no_kernel_has_more_blocks_than_the_sm_limit(family, rows):
    problem = Case(rows, 20000, 272, ue8m0="xw").suited_to(family.name).build("cuda")
    out = problem.outputs(1).matrices[0]

    def largest_grid():
        labels = family.labels(problem)
        sizes = grid_sizes(lambda: [problem.run(out, label) for label in labels])
        assert len(sizes) >= len(labels)
        return max(sizes)

    assert largest_grid() > 7
    for limit in (1, 7, ng.device_info("cuda").sm_count - 1):
        ng.configure(num_sms=limit)
        assert largest_grid() <= limit
