"""The two ways from Python to the library, and how they meet the rest of torch."""

import contextlib
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgemm as ng
from front_support import assert_product, product, run_python
from narrowgemm import _operation

OP = torch.ops.narrowgemm.fp8_block_gemm.default


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "narrowgemm":
            self.calls.append(args)
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["eager", "dispatcher"])
def route(request):
    """A context in which calls take that route."""
    return contextlib.nullcontext if request.param == "eager" else Recorder


needs_bypass = pytest.mark.skipif(
    not Path(sysconfig.get_path("include"), "Python.h").exists() or torch.__version__ < "2.11",
    reason="needs Python's headers and DLPack's exchange API",
)


@needs_bypass
def test_plain_tensors_bypass_the_dispatcher(device):
    x, x_scale, w, w_scale = product(device)
    out = torch.empty(5, 192, device=device)
    eager = _operation._eager_function("fp8_block_gemm")
    weight = torch.nn.Parameter(w, requires_grad=False)
    assert eager(x, x_scale, weight, w_scale, None, None, out, 1.0, 0, 0, None)
    assert_product(out, x, x_scale, w, w_scale)


def block(device):
    random = torch.Generator().manual_seed(0)
    shapes = (256, 128), (128, 128), (128,)
    *weights, norm = (torch.randn(shape, generator=random).to(device) for shape in shapes)
    return *(ng.quantize(w, "fp8-block") for w in weights), ng.RMSNorm(norm)


LEADING = {
    "one token": lambda x: x[0, 0, 0, 0],
    "five dimensions": lambda x: x,
    "every other token": lambda x: x[..., ::2, :],
    "the last position": lambda x: x[:, 0, :, -1:],
    "one token for all": lambda x: x[0, 0, 0, 0].expand(3, 2, 128),
    "needs a copy": lambda x: x[..., :3, :],
    "transposed": lambda x: x[0, 0].transpose(0, 1),
}


@needs_bypass
@pytest.mark.parametrize("form", LEADING)
def test_eager_layers_merge_leading_dimensions_themselves(device, monkeypatch, form):
    gate_up, down, norm = block(device)
    x, other = map(LEADING[form], torch.randn(2, 2, 1, 3, 4, 128, device=device).bfloat16())

    def run():
        return (
            ng.linear(x, down, addend=other),
            *ng.linear(x, gate_up, before=norm, residual=other),
            ng.mlp(x, gate_up, down, norm=norm, add_input=True),
        )

    with Recorder():
        expected = run()
    if form not in ("needs a copy", "transposed"):
        monkeypatch.setattr(torch.Tensor, "reshape", None)
    for out, wanted in zip(run(), expected, strict=True):
        assert out.is_contiguous()
        assert torch.equal(out, wanted)


def test_an_eager_layer_frees_its_result_and_refuses_other_leading_dimensions():
    _, down, _ = block("cpu")
    x = torch.ones(2, 3, 128).bfloat16()
    out = ng.linear(x, down)
    assert sys.getrefcount(out) == sys.getrefcount(x)
    with pytest.raises(ng.InvalidArgumentError, match=r"addend has shape \[3, 2, 128\]"):
        ng.linear(x, down, addend=out.view(3, 2, 128))


def test_every_argument_arrives(device, route):
    x, x_scale, w, w_scale = product(device, m=7)
    operands = x[2:], x_scale[2:], w, w_scale
    epilogue = {
        "alpha": -0.75,
        "bias": torch.randn(384, device=device).half()[::2],
        "addend": torch.randn(192, 5, device=device).bfloat16().T,
    }
    with route():
        out = ng.fp8_block_gemm(*operands, out_dtype=torch.float32, **epilogue)
    assert_product(out, *operands, **epilogue)


def test_an_integer_alpha(device):
    operands = product(device)
    assert_product(ng.fp8_block_gemm(*operands, alpha=3), *operands, alpha=3.0)


def test_a_lazily_negated_tensor(device):
    operands = product(device)
    bias = torch.randn(192, dtype=torch.complex64, device=device).conj().imag
    assert bias.is_neg()
    assert_product(ng.fp8_block_gemm(*operands, bias=bias), *operands, bias=bias.resolve_neg())


def test_a_mode_sees_the_call_and_deterministic_algorithms(device):
    operands = product(device)
    with Recorder() as recorder:
        ng.fp8_block_gemm(*operands)
        torch.use_deterministic_algorithms(True)
        ng.fp8_block_gemm(*operands)
    assert [arguments[-1] is True for arguments in recorder.calls] == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": torch.zeros(192, dtype=torch.float64)}, "bias has dtype Double"),
        ({"x": torch.zeros(5, 384).to(torch.float8_e5m2)}, "x has dtype Float8_e5m2"),
        ({"x_scale": torch.ones(1, 1, 1, 5, 3)}, "x_scale has 5 dimensions"),
        ({"x_scale": torch.ones(5, 4)}, r"x_scale has shape \[5, 4\]"),
        ({"w_scale": torch.ones(2, 3, device="meta")}, "w_scale is on meta"),
        ({"w_scale": None}, "w_scale"),
        ({"w_scale": torch.ones(2, 3).to_sparse()}, "Sparse"),
        ({"w_offset": (32, 0)}, "w_offset is"),
        ({"out_dtype": torch.float16}, "out has dtype"),
    ],
)
def test_a_bad_argument_is_named(route, change, message):
    out = torch.zeros(5, 192)
    arguments = dict(zip(("x", "x_scale", "w", "w_scale"), product("cpu"), strict=True)) | change
    with pytest.raises(RuntimeError, match=message), route():
        ng.fp8_block_gemm(**arguments, out=out)
    assert not out.any()


def test_calls_keep_no_reference_to_their_tensors(route):
    operands, bias, out = product("cpu"), torch.zeros(192), torch.zeros(5, 192)
    tensors = (*operands, bias, out)
    before = [(sys.getrefcount(tensor), tensor._use_count()) for tensor in tensors]
    with route():
        ng.fp8_block_gemm(*operands, bias=bias, out=out)
    with contextlib.suppress(RuntimeError):
        OP(operands[0].double(), *operands[1:], bias, None, out, 1.0, 0, 0)
    assert [(sys.getrefcount(tensor), tensor._use_count()) for tensor in tensors] == before


def test_threads_call_at_once(device):
    cases = [product(device, m=1 + seed, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda operands: ng.fp8_block_gemm(*operands), cases))
    for out, operands in zip(outputs, cases, strict=True):
        assert_product(out, *operands)


def test_fake_and_meta_tensors(device):
    operands = product(device)
    with FakeTensorMode() as mode:
        fake = ng.fp8_block_gemm(*map(mode.from_tensor, operands))
    meta = ng.fp8_block_gemm(*(tensor.to("meta") for tensor in operands))
    assert (fake.shape, fake.dtype, fake.device.type) == ((5, 192), torch.bfloat16, device)
    assert (meta.shape, meta.dtype, meta.device.type) == ((5, 192), torch.bfloat16, "meta")


def test_opcheck(device, monkeypatch):
    # opcheck finds undeclared writes with allclose, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))
    out = torch.zeros(5, 192, device=device)
    arguments = (*product(device), torch.randn(192, device=device), None, out, 0.5, 0, 0)
    torch.library.opcheck(OP, arguments)


def test_inference_mode(device, route):
    with torch.inference_mode():
        operands = product(device)
        with route():
            out = ng.fp8_block_gemm(*operands)
    assert_product(out, *operands)


@pytest.mark.parametrize("into_view", [False, True])
def test_backward_is_an_error(device, into_view):
    operands = product(device)
    bias = torch.nn.Parameter(torch.randn(192, device=device))
    view = torch.zeros(9, 192, device=device)[2:7] if into_view else None
    out = ng.fp8_block_gemm(*operands, bias=bias, out=view)
    assert_product(out, *operands, bias=bias.detach())
    with pytest.raises(RuntimeError, match="no gradient"):
        (out + bias).sum().backward()
    with torch.no_grad():
        assert not ng.fp8_block_gemm(*operands, bias=bias).requires_grad


def test_backward_through_a_quantiser_is_an_error(device):
    x = torch.randn(5, 384, device=device, requires_grad=True)
    out = ng.fp8_block_gemm(*ng.quantize_fp8(x, "group"), *product(device)[2:])
    with pytest.raises(RuntimeError, match="no gradient"):
        (out.sum() + x.sum()).backward()


def test_autograd_notices_an_overwritten_tensor(device, route):
    out = torch.ones(5, 192, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    operands = product(device)
    with route():
        ng.fp8_block_gemm(*operands, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_import_needs_torch_alone_and_leaves_cuda_to_a_forked_child():
    code = """
import os, sys, torch
before = set(sys.modules)
import narrowgemm as ng, narrowgemm.compat.deep_gemm, narrowgemm.compat.tokenspeed
ng.kernels(), ng.settings(), ng.device_info("h100")
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(added - set(sys.stdlib_module_names) - {"torch"}), torch.cuda.is_initialized())
assert "torch._dynamo" not in sys.modules
if os.fork() == 0:
    from front_support import assert_product, product
    torch.set_num_threads(1)
    operands = product(os.environ["DEVICE"])
    assert_product(ng.fp8_block_gemm(*operands), *operands)
    os._exit(0)
assert os.wait()[1] == 0
"""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert run_python(code, DEVICE=device) == "['narrowgemm'] False"
