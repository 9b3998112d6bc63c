"""Which kernels overlap under the default for PDL, as the driver records them in a graph."""

import ctypes
import dataclasses
import functools
import itertools

import pytest
import torch

import narrowgemm as ng
from front_support import product
from graphs import capture
from neighbour_cases import CASES, LATE_CASES

pytestmark = pytest.mark.hopper

# A programmatic edge that lets a kernel start while its predecessor runs, one that lets it start
# as that exits, and an ordinary edge.
EARLY, LATE, SERIAL = "early", "late", "serial"
LAUNCH_COMPLETION_PORT = 2
CLUSTER_DIMENSION = 4


class Chain:
    """The nodes that `work` launches one after another, and the edges between them."""

    def __init__(self, work):
        work()  # It loads the kernels.
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph):
            work()
        self.driver = ctypes.CDLL("libcuda.so.1")
        handle, count = ctypes.c_void_p(self.graph.raw_cuda_graph()), ctypes.c_size_t()
        assert self.driver.cuGraphGetEdges_v2(handle, None, None, None, ctypes.byref(count)) == 0
        sources, targets = ((ctypes.c_void_p * count.value)() for _ in range(2))
        data = (ctypes.c_uint8 * 8 * count.value)()  # The two ports, and then the type.
        assert (
            self.driver.cuGraphGetEdges_v2(handle, sources, targets, data, ctypes.byref(count)) == 0
        )
        # Of a node's two edges, the programmatic one leads to the next node.
        edges = sorted(zip(sources, targets, data, strict=True), key=lambda edge: edge[2][2])
        onward = {source: (target, kind) for source, target, kind in edges}
        self.nodes, self.edges = list(set(sources) - set(targets)), []
        while self.nodes[-1] in onward:
            node, (port, _, programmatic, *_) = onward[self.nodes[-1]]
            early = programmatic and (port == LAUNCH_COMPLETION_PORT or self.releases(-1))
            self.edges.append(EARLY if early else LATE if programmatic else SERIAL)
            self.nodes.append(node)
        places = {node: place for place, node in enumerate(self.nodes)}
        assert {places[target] - places[source] for source, target, _ in edges} <= {1, 2}

    def releases(self, index):
        """The last argument of one of our kernels."""
        # CUDA_KERNEL_NODE_PARAMS has the function in word 0, and the arguments in word 5.
        words, node = (ctypes.c_void_p * 16)(), ctypes.c_void_p(self.nodes[index])
        assert self.driver.cuGraphKernelNodeGetParams_v2(node, words) == 0
        function, place = ctypes.c_void_p(words[0]), ctypes.byref(ctypes.c_size_t())
        count = next(
            i
            for i in itertools.count()
            if self.driver.cuFuncGetParamInfo(function, ctypes.c_size_t(i), place, place) != 0
        )
        assert count > 0
        address = (ctypes.c_void_p * count).from_address(words[5])[-1]
        return bool(ctypes.c_uint32.from_address(address).value)

    def cluster(self, index):
        value, node = (ctypes.c_uint32 * 16)(), ctypes.c_void_p(self.nodes[index])
        assert self.driver.cuGraphKernelNodeGetAttribute(node, CLUSTER_DIMENSION, value) == 0
        return value[0]


def chain(*steps):
    return Chain(lambda: [step() for step in steps])


@pytest.fixture
def gemm():
    return functools.partial(ng.fp8_block_gemm, *product("cuda", 8, 1024, 1024))


@pytest.fixture
def theirs():
    return torch.zeros(8, device="cuda").neg_


def test_only_pairs_of_our_kernels_overlap(gemm, theirs):
    captured = chain(theirs, gemm, gemm, gemm, theirs, gemm)
    assert captured.edges == [SERIAL, EARLY, EARLY, SERIAL, SERIAL]
    assert not any(map(captured.releases, (1, 2, 3, 5)))


def test_a_call_with_it_off_overlaps_with_neither_neighbour(gemm):
    alone = functools.partial(gemm, options=ng.Options(dependent_launch=False))
    captured = chain(gemm, alone, gemm)
    assert captured.edges == [SERIAL, SERIAL]
    assert not any(map(captured.releases, range(3)))


def test_a_graph_does_not_continue_the_one_before(gemm, theirs):
    first = chain(theirs, gemm)
    assert chain(gemm, theirs).edges == [SERIAL]
    assert not first.releases(1)


def test_the_steps_of_a_call_overlap(theirs):
    captured = chain(theirs, CASES["experts"].prepare(), theirs)
    assert captured.edges[0] == captured.edges[-1] == SERIAL
    assert len(captured.edges) >= 6 and set(captured.edges[1:-1]) == {EARLY}
    assert not captured.releases(-2)


def test_an_mlp_is_four_kernels_that_overlap(theirs):
    captured = chain(theirs, CASES["mlp"].prepare(), theirs)
    assert captured.edges == [SERIAL, EARLY, EARLY, EARLY, SERIAL]
    assert not captured.releases(4)


@pytest.mark.parametrize(
    ("name", "kernels"), [("layer", 1), ("layer_mlp", 2), ("layer_experts", 2)]
)
def test_a_layer_in_decode_is_one_kernel_for_each_gemm(theirs, name, kernels):
    case = dataclasses.replace(LATE_CASES[name], parameters=("quantises=1",), sms=0)
    captured = chain(theirs, case.prepare(), theirs)
    assert captured.edges == [SERIAL, *[EARLY] * (kernels - 1), SERIAL]
    assert not captured.releases(kernels)


def test_a_modules_gemm_overlaps_with_its_quantiser(theirs):
    layer = ng.nn.Fp8BlockLinear(*product("cuda", 8, 1024, 1024)[2:])
    x = torch.randn(32, 1024, device="cuda").bfloat16()
    captured = chain(theirs, lambda: layer(x), theirs)
    assert captured.edges == [SERIAL, EARLY, SERIAL]
    assert not captured.releases(2)


def test_a_linear_layer_overlaps_with_the_next_unless_it_is_off():
    w = ng.Operand(*product("cuda", 8, 1024, 1024)[2:], "fp8-block")
    layer = functools.partial(ng.linear, torch.randn(32, 1024, device="cuda").bfloat16(), w)
    captured = chain(layer, layer)
    assert captured.edges[::2] == [EARLY, EARLY] and captured.edges[1] != SERIAL
    alone = chain(functools.partial(layer, options=ng.Options(dependent_launch=False)))
    assert alone.edges == [SERIAL] and not alone.releases(0)


def test_converted_scales_are_complete_before_a_gemm_starts(gemm):
    scales = torch.zeros(128, 16, dtype=torch.uint8, device="cuda")
    convert = functools.partial(ng.convert_nvfp4_scales, scales, (128, 256), "linear", "128x4")
    assert chain(convert, gemm).edges == [SERIAL]


@pytest.mark.parametrize(
    "name", ["stream_split", "tile_multicast", "dense_multicast", "nvfp4_tile_split"]
)
def test_a_kernel_that_overlaps_keeps_its_cluster_and_its_arguments(name):
    call, results = CASES[name].prepare(), []
    captured = Chain(lambda: results.extend([call(), call()]))
    assert captured.edges == [EARLY] and captured.cluster(0) == 2
    expected, _, *replayed = results
    for each in replayed:
        each.zero_()
    captured.graph.replay()
    assert all(each.equal(expected) for each in replayed)


@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize("m", [4, 256])
def test_each_layer_waits_for_the_one_before(m, constant_weights):
    w = product("cuda", m, 2048, 2048)[2:]
    x = torch.empty(m, 2048, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(x)

    def work():
        y = x
        for _ in range(8):
            y = ng.fp8_block_gemm(*ng.quantize_fp8(y, "group"), *w)
        return out.copy_(y)

    x.normal_()
    work()
    with ng.configure(constant_weights=constant_weights):
        replay = capture(work, "cuda")
    ng.configure(dependent_launch=False)
    for _ in range(5):
        x.normal_()
        replay()
        replayed = out.clone()
        assert replayed.isfinite().all() and replayed.any() and replayed.equal(work())
