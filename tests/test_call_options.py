"""Options that belong to one call."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgemm as ng
from front_support import assert_product, product
from narrowgemm.compat import deep_gemm, flashinfer, tokenspeed

OPERANDS = product("cpu", 16, 4096, 1024)
ON, OFF, FOLLOWED, SEVEN_SMS = 1, 3, 16, 7 * 32  # As an operator takes them.


class Seen(TorchDispatchMode):
    """The options of our operators, and the settings while each of them runs."""

    def __init__(self):
        super().__init__()
        self.options, self.settings = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "narrowgemm":
            given = len(args) == len(function._schema.arguments)
            self.options.append(args[-1] if given else 0)
            self.settings.add(ng.settings())
        return function(*args, **(kwargs or {}))


def label(num_sms=None):
    options = ng.Options(num_sms=num_sms)
    return ng.explain(ng.fp8_block_gemm, *OPERANDS, device="h100", options=options).label


def test_a_calls_limit_replaces_the_setting():
    whole = label()
    ng.configure(num_sms=4)
    limited = label()
    assert limited != whole == label(0)
    ng.configure(num_sms=0)
    assert label(4) == limited


def test_two_threads_keep_their_options():
    expected, barrier = {sms: label(sms) for sms in (4, 0)}, threading.Barrier(2)

    def labels(sms):
        barrier.wait()
        return {label(sms) for _ in range(50)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(labels, expected)) == [{each} for each in expected.values()]
    assert len(set(expected.values())) == 2


def test_the_dispatcher_passes_the_same_options():
    expected = label(4)
    with Seen() as seen:
        assert label(4) == expected
    assert seen.options == [4 * 32]


@pytest.mark.parametrize("mode", [False, True, "auto"])
def test_the_settings_go_back_through_configure(mode):
    assert ng.settings().dependent_launch == "auto"
    with ng.configure(dependent_launch=mode):
        saved = ng.settings()
        assert deep_gemm.get_pdl() is (mode is True)
    ng.configure(**dataclasses.asdict(saved))
    assert ng.settings() == saved and saved.dependent_launch == mode


@pytest.mark.parametrize(
    "bad",
    [
        {"num_sms": -1},
        {"num_sms": 1.5},
        {"dependent_launch": "on"},
        {"constant_weights": "auto"},
        {"batch_invariant": "on"},
    ],
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(ng.InvalidArgumentError, match=f"{next(iter(bad))} is"):
        ng.Options(**bad)


def test_options_of_another_type_are_refused():
    with pytest.raises(ng.InvalidArgumentError, match="options is"):
        ng.fp8_block_gemm(*OPERANDS, options={"num_sms": 4})


def test_every_operation_passes_its_options_on():
    x, w = torch.randn(2, 3, 128).bfloat16(), torch.randn(2, 256, 128).bfloat16()
    rows, ids = x[0], torch.zeros(2, 3, 1, dtype=torch.int32)
    fp8, fp4 = ng.quantize_fp8(x, "group"), ng.quantize_nvfp4(w[0], 1.0)
    blocks, down = ng.quantize_fp8(w, "block"), ng.quantize_fp8(w[:, :128], "block")
    one, pool = torch.ones(1), ng.LoraPool(1, 128, 128, 8)
    given = {"options": ng.Options(dependent_launch=True, num_sms=7)}
    with Seen() as seen:
        ng.gemm(x, w[0], **given)
        ng.fp8_block_gemm(*fp8, blocks[0][0], blocks[1][0], **given)
        ng.fp8_scaled_gemm(fp8[0], one, blocks[0][0], one, **given)
        ng.fp8_grouped_gemm(*fp8, *blocks, counts=torch.tensor([1, 2]), **given)
        ng.fp8_experts(x, ids, ids.float(), *blocks, *down, **given)
        ng.quantize_fp8(x[None], "row", **given)
        ng.quantize_fp8(x, "tensor", scale=one, **given)
        ng.dequantize_fp8(*fp8, "group", **given)
        ng.nvfp4_gemm(rows[0], None, *fp4, **given)
        ng.quantize_nvfp4(rows, 1.0, **given)
        ng.dequantize_nvfp4(*fp4, **given)
        ng.convert_nvfp4_scales(fp4[1], (256, 128), "128x4", "linear", **given)
        pool.apply(x, ids[..., 0], x.clone(), **given)
    assert seen.options == [ON + SEVEN_SMS] * 12 + [ON + SEVEN_SMS + FOLLOWED, ON + SEVEN_SMS]


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_compiled_graph_holds_the_options(device, made_inside):
    operands, outside = product(device), ng.Options(dependent_launch=False, num_sms=7)

    def multiply(*operands):
        options = ng.Options(dependent_launch=False, num_sms=7) if made_inside else outside
        return ng.fp8_block_gemm(*operands, options=options)

    held = []

    def backend(graph, inputs):
        held.extend(n.args[-1] for n in graph.graph.nodes if "narrowgemm" in str(n.target))
        return graph

    torch.compiler.reset()
    assert_product(torch.compile(multiply, backend=backend, fullgraph=True)(*operands), *operands)
    assert held == [OFF + SEVEN_SMS]


def test_a_module_is_one_call_that_promises_nothing():
    layer = ng.nn.Fp8BlockLinear(*product("cpu")[2:])
    with Seen() as seen:
        layer(torch.randn(3, 384))
    assert seen.options == [0]


def test_flashinfers_flag_belongs_to_its_call():
    x, one = torch.randn(128, 64).bfloat16(), torch.ones(1)
    with Seen() as seen:
        codes, scales = flashinfer.fp4_quantize(x, one)
        flashinfer.fp4_quantize(x, one, enable_pdl=False)
        flashinfer.mm_fp4(codes, codes.T, scales, scales.T, one)
    assert seen.options == [0, OFF, ON] and seen.settings == {ng.settings()}


def test_tokenspeeds_default_flag_leaves_the_default_alone():
    x, x_scale, w, w_scale = product("cpu")
    tokenspeed.deep_gemm_mm_fp8_blockscale(x, w, x_scale, w_scale, torch.bfloat16)
    assert ng.settings().dependent_launch == "auto"
