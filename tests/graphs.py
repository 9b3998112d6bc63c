"""Captures calls in CUDA graphs, and lays out chains of them."""

import ctypes
import itertools

import torch

from operands import bits
from sweep import best_and_worst

VERSIONS = 3  # Of the data, so that neither the step before nor the one after has the same.
STEPS = 60
REPLAYS = 4


def capture(work, device, pool=None):
    """A function that does `work` again."""
    if device == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        work()
    return graph.replay


def copy_inputs(source, target, names=("x", "x_scale", "w", "w_scale")):
    for name in names:
        bits(getattr(target, name)).copy_(bits(getattr(source, name)))


def step_labels(family, problem):
    """A configuration for each step of a chain, which passes through every kernel offered."""
    labels = best_and_worst(family.labels(problem))
    steps = max(STEPS, len(labels)) if family.device == "cuda" else 2 * VERSIONS
    return list(itertools.islice(itertools.cycle(labels), steps))


def weight_shape(family):
    """On a GPU, large enough that a kernel is still running when its successor starts."""
    return (1536, 2048) if family.device == "cuda" else (24, 256)


def grid_sizes(work):
    """The blocks of each kernel that `work` launches, as the driver records them in a graph."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        work()
    driver = ctypes.CDLL("libcuda.so.1")
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    assert driver.cuGraphGetNodes(handle, None, ctypes.byref(count)) == 0
    nodes = (ctypes.c_void_p * count.value)()
    assert driver.cuGraphGetNodes(handle, nodes, ctypes.byref(count)) == 0
    sizes = []
    for node in nodes:
        # CUDA_KERNEL_NODE_PARAMS starts with the function's address and the grid's three extents.
        words = (ctypes.c_uint32 * 32)()
        assert driver.cuGraphKernelNodeGetParams_v2(ctypes.c_void_p(node), words) == 0
        sizes.append(words[2] * words[3] * words[4])
    return sizes
