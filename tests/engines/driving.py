"""What the programs in this folder share. Each runs under `narrowgemm run`, given a device."""

import contextlib
import logging
import sys

import torch

from front_support import assert_product, product
from graphs import capture
from narrowgemm import _log
from narrowgemm._checker import FP32_SUMS, Reference
from narrowgemm._library import core
from operands import bits

DEVICE = sys.argv[1]
GEMM_KERNELS = "sm90_" if DEVICE == "cuda" else "cpu_"
LORA_KERNELS = "portable_lora_" if DEVICE == "cuda" else "cpu_lora_"


@contextlib.contextmanager
def expect_kernels(name, prefix):
    """Require that the library plans a kernel here, and only kernels of this prefix."""
    labels = []

    def collect(record):
        if record.levelno == logging.DEBUG:
            labels.append(record.getMessage().rpartition(" runs ")[2])
        return record.levelno > logging.DEBUG

    logger = logging.getLogger("narrowgemm")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(collect)
    core.ng_set_log_handler(_log._handler, 0)  # Known problems are logged again after this.
    try:
        yield
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
    assert labels and all(label.startswith(prefix) for label in labels), (name, labels)
    print(name, *labels)


def drive(name, work, verify, changing, kernels=GEMM_KERNELS):
    """Check `work()` eagerly, and then in a graph that is replayed with `changing` negated."""
    with expect_kernels(f"{name} eagerly:", kernels):
        verify(work())
    results = []
    with expect_kernels(f"{name} in a graph:", kernels):
        replay = capture(lambda: results.append(work()), DEVICE)
        bits(changing).copy_(bits(changing.float().neg().to(changing.dtype)))
        replay()
    verify(results[-1])


def empty(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def writing(function, a, b, d, *others):
    def work():
        function(a, b, d, *others)
        return d

    return work


def drive_dense(function):
    for m in (5, 300):
        x, x_scale, w, w_scale = operands = product(DEVICE, m, 256, 512)
        work = writing(function, (x, x_scale), (w, w_scale), empty(m, 256))
        drive(f"dense M={m}", work, lambda out, each=operands: assert_product(out, *each), x)


def drive_grouped(contiguous, masked):
    groups = [product(DEVICE, 128, 256, 512, seed=seed) for seed in range(3)]
    x, x_scale, w, w_scale = (
        torch.stack([bits(each) for each in parts]).view(parts[0].dtype)
        for parts in zip(*groups, strict=True)
    )
    counts = [128, 1, 77]

    def verify(out):
        for g, rows in enumerate(counts):
            own = out.view(3, 128, -1)[g, :rows]
            assert_product(own, x[g, :rows], x_scale[g, :rows], w[g], w_scale[g])

    indices = integers([g if row < n else -1 for g, n in enumerate(counts) for row in range(128)])
    a, b = (x.flatten(0, 1), x_scale.flatten(0, 1)), (w, w_scale)
    drive("contiguous", writing(contiguous, a, b, empty(384, 256), indices), verify, x)
    work = writing(masked, (x, x_scale), b, empty(3, 128, 256), integers(counts), 64)
    drive("masked", work, verify, x)


def halves(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def assert_matmul(out, x, w, sum_error=FP32_SUMS, **epilogue):
    verdict = Reference(x, w, **epilogue).check(out, sum_error)
    assert verdict.passed, verdict
