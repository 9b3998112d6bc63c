"""A small product with its reference, for the tests of the Python layer."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import narrowgemm as ng
from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference, decode_blocks
from operands import ceil_div, random_codes


def product(device, m=5, n=192, k=384, rows_per_w_scale=128, seed=0):
    """x, x_scale, w and w_scale."""
    generator = torch.Generator().manual_seed(seed)

    def operand(rows, rows_per_scale):
        codes = random_codes("gaussian", rows, k, generator)
        scale = torch.rand(ceil_div(rows, rows_per_scale), ceil_div(k, 128), generator=generator)
        return codes.to(device), ((scale + 0.5) / 64).to(device)

    return (*operand(m, 1), *operand(n, rows_per_w_scale))


def assert_product(out, x, x_scale, w, w_scale, **epilogue):
    w_block = (1 if len(w_scale) == len(w) else 128, 128)
    reference = Reference(decode_blocks(x, x_scale), decode_blocks(w, w_scale, w_block), **epilogue)
    verdict = reference.check(out.detach(), FP8_TENSOR_CORES if out.is_cuda else FP32_SUMS)
    assert verdict.passed, verdict


def python_environment(**variables):
    """An environment in which a new interpreter finds the package and these tests' modules."""
    paths = [Path(ng.__file__).parents[1], Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}


def run_python(code, **variables):
    """What `code` prints in a new interpreter."""
    environment = python_environment(**variables)
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
