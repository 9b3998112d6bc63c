"""tools/race_builds on the CPU, against a copy of this build with planted faults."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import narrowgemm as ng
from narrowgemm.bench._harness import Harness
from tools.builds.problems import problems
from tools.builds.runner import Runner

PACKAGE = Path(ng.__file__).parent
TOOL = Path(__file__).parents[1] / "tools/race_builds"

PLANTED = """
import dataclasses, time

_explain, _gemm, _block_gemm = explain, gemm, fp8_block_gemm

def explain(*args):
    return dataclasses.replace(_explain(*args), label="another")

def gemm(*args, **kwargs):
    out = _gemm(*args, **kwargs)
    out[-1, -1] *= 2
    return out

def fp8_block_gemm(*args, **kwargs):
    time.sleep(0.02)
    return _block_gemm(*args, **kwargs)
"""


def test_it_finds_a_slower_suite_and_other_bits(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "narrowgemm")
    with (copy / "__init__.py").open("a") as file:
        file.write(PLANTED)
    command = [sys.executable, TOOL, PACKAGE.parent, tmp_path, "--device=cpu", "--rounds=3"]
    command += ["--seconds=300", "--suites", "dense", "skinny"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"new: {copy} on cpu" in done.stdout, done.stderr
    rows = re.findall(r"^(\w+) +PDL off (\S+) ±.* equal bits (\d) of 1", done.stdout, re.MULTILINE)
    assert [(suite, equal) for suite, _, equal in rows] == [("dense", "1"), ("skinny", "0")]
    assert float(rows[0][1]) < 0.5
    assert re.search(r"(?m)^dense .*, old label .*\n +cpu\S+ -> another$", done.stdout)
    assert done.returncode == 1


def test_every_problem_runs_and_has_bits_of_its_own():
    runner = Runner("cpu")
    suites = set()
    for problem in runner.describe()[1]:
        labels = runner.load(problem)
        hashes = runner.fingerprints(labels)
        assert all(hashes) and hashes == runner.fingerprints(labels), problem
        suites.add(problem[0])
    assert len(suites) == 10


def test_a_short_run_on_a_gpu_has_every_suite_and_every_dense_shape():
    names = list(problems(Harness(torch.device("cuda"), 1)))
    assert len({suite for suite, _ in names[:10]}) == 10
    dense = [name.split() for suite, name in names[:70] if suite == "dense"]
    assert len({m for m, _ in dense}) == len({shape for _, shape in dense}) == 7
