"""tools/compare_builds, on small kernels with planted edits."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import narrowgemm as ng
from narrowgemm.bench import _dense, _model
from tools.builds.plans import SHAPES, TOKENS, Library

LIBRARY = Path(ng.__file__).with_name("libnarrowgemm.so")
TOOL = Path(__file__).parents[1] / "tools/compare_builds"

KERNEL = """
__global__ void {name}({first}const float* x, float* out, int n) {{
  float sum = 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < n; i += 32) sum = {step};
  out[threadIdx.x] = {result};
}}
"""


def kernel(name, first="", step="sum + x[i]", result="sum"):
    return KERNEL.format(name=name, first=first, step=step, result=result)


@pytest.mark.skipif(
    not all(map(shutil.which, ("nvcc", "cuobjdump", "nvdisasm"))),
    reason="needs nvcc and the disassembler",
)
def test_planted_edits_get_their_verdicts(tmp_path, monkeypatch):
    sources = {
        "old": [kernel(name) for name in ("moved", "shifted", "epilogue", "loop", "dropped")],
        "new": [
            f"namespace inner {{ {kernel('moved')} }}",
            kernel("shifted", first="long unused, "),
            kernel("epilogue", result="sum * 3"),
            kernel("loop", step="sum * x[i]"),
            kernel("fresh"),
        ],
    }
    for side, kernels in sources.items():
        (tmp_path / f"{side}.cu").write_text("\n".join(kernels))
    subprocess.run(["nvcc", "-arch=sm_90", "-c", "old.cu", "new.cu"], cwd=tmp_path, check=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    command = [sys.executable, TOOL, "old.o", "new.o"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    *lines, total = done.stdout.splitlines()
    assert {line[22:].partition(": ")[0]: line[:14].strip() for line in lines} == {
        "inner::moved": "identical",
        "shifted": "identical",
        "epilogue": "same main loop",
        "loop": "changed",
        "fresh": "added",
        "dropped": "removed",
    }
    assert "-1 FADD, +1 FMUL" in done.stdout
    assert total == "kernels: 2 identical, 1 same main loop, 1 changed, 1 added, 1 removed"
    assert done.returncode == 1


def test_the_plans_cover_the_benchmark_s_shapes():
    layers = [shape for shapes in _model.LAYERS.values() for shape in shapes]
    assert {*_dense.SHAPES, *layers} <= set(SHAPES)
    assert {*_dense.TOKENS, *_model.TOKENS} <= set(TOKENS)


def test_the_library_accepts_every_problem_of_the_plans():
    library = Library(LIBRARY)
    assert {"h100", "a100", "rtx5090"} <= set(library.models())
    plans = library.plans("h100")
    assert [name for name, plan in plans.items() if plan.choice not in plan.estimates] == []
