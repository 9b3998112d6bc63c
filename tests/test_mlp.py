"""`ng.linear` after a step, and `ng.mlp`. Each stage is judged against FP64 on its real input."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import narrowgemm as ng
from graphs import capture
from matmul_cases import BF16, FP16, FP32
from narrowgemm._step_checker import StepReference, exact_step
from public_calls import assert_same
from test_linear import MAIN, SCHEMES, make

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


class Block:
    def __init__(self, device, scheme, down_scheme=None, hidden=288, inner=160, gate=2):
        self.gate_up = make(device, scheme, gate * inner, hidden)
        self.down = make(device, down_scheme or scheme, hidden, inner, seed=1)
        weight = torch.randn(hidden, generator=torch.Generator().manual_seed(2)) / 8
        self.norm = ng.RMSNorm(weight.to(device, BF16), 1e-5)
        self.tokens = self.gate_up.tokens

    def __call__(self, x, **keywords):
        own = dict(self.down.keywords)
        own["down_input_scale"] = own.pop("input_scale", None)
        own["gate_up_input_scale"] = self.gate_up.keywords.get("input_scale")
        return ng.mlp(x, self.gate_up.w, self.down.w, **own, **keywords)


def checked_layer(layer, x, step, **terms):
    """The layer after the step, which must have the bits of the two apart."""
    is_norm = isinstance(step, ng.RMSNorm)
    values = ng.rms_norm(x, step.weight, step.eps) if is_norm else ng.activate(x, step)
    assert StepReference(exact_step(x, step), x.dtype).check_values(values) is None
    out = layer(x, before=step, **terms)
    layer.assert_right(out, values, **terms)
    assert_same(out, layer(values, **terms))
    return out


@pytest.mark.memcheck
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_and_count_of_tokens(device, scheme):
    block = Block(device, scheme)
    for m in (1, 7, 130):
        x, residual = block.tokens(m), block.tokens(m, seed=1)
        middle = checked_layer(block.gate_up, x + residual, block.norm)
        out = checked_layer(block.down, middle, ng.Activation("swiglu"))
        assert_same(block.gate_up(x, before=block.norm, residual=residual), (middle, x + residual))
        assert_same(block(x, norm=block.norm, residual=residual), (out, x + residual))
    assert block(x[:0]).shape == (0, 288)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", MAIN)
@pytest.mark.parametrize("m", [1, 67, 515])
def test_a_models_sizes(scheme, m):
    block = Block("cuda", scheme, hidden=2048, inner=1536)
    x = block.tokens(m)
    middle = checked_layer(block.gate_up, x, block.norm)
    out = checked_layer(block.down, middle, ng.Activation("swiglu"))
    assert_same(block(x, norm=block.norm), out)


@pytest.mark.parametrize("name", ["gpt-oss", "situ", "geglu", "geglu-tanh", "relu2"])
def test_activations_biases_and_mixed_formats(device, name):
    block = Block(device, "block", "w4a16", gate=1 if name == "relu2" else 2)
    activation = ng.Activation(name, interleaved=name == "gpt-oss")
    x, first, second = block.tokens(5), torch.randn(len(block.gate_up.w)), torch.randn(288)
    first, second = first.to(device), second.to(device)
    out = checked_layer(block.down, block.gate_up(x, bias=first), activation, bias=second, addend=x)
    keywords = {"activation": activation, "gate_up_bias": first, "down_bias": second}
    assert_same(block(x, addend=x, **keywords), out)
    assert_same(block(x, add_input=True, **keywords), out)


@pytest.mark.parametrize("scheme", MAIN)
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_other_dtypes_and_the_skip_connection(device, scheme, dtype):
    block = Block(device, scheme)
    x, residual = block.tokens(6, dtype), block.tokens(6, dtype, seed=1)
    middle = checked_layer(block.gate_up, x + residual, block.norm)
    out = checked_layer(block.down, middle, ng.Activation("swiglu"), addend=x + residual)
    fold = functools.partial(torch.reshape, shape=(2, 3, 288))
    results = block(fold(x), norm=block.norm, residual=fold(residual), add_input=True)
    assert_same(results, (fold(out), fold(x + residual)))
    assert block(x).dtype == dtype


@pytest.mark.parametrize("scheme", MAIN)
def test_a_token_depends_on_no_other(device, scheme):
    block = Block(device, scheme)
    run = functools.partial(block, norm=block.norm, options=ng.Options(batch_invariant=True))
    x = block.tokens(70)
    x[2, 5], x[4, 0] = torch.nan, torch.inf
    out = run(x)
    assert_same(out[3:4], run(x[3:4]))
    assert out[5:].isfinite().all()


@pytest.mark.parametrize("scheme", ["block", "block_token", "w4a16", "w4a4"])
def test_empty_extents(device, scheme):
    block = Block(device, scheme, inner=0)
    x, bias = block.tokens(3), torch.randn(288, device=device).bfloat16()
    out, total = block(x, norm=block.norm, residual=x, down_bias=bias)
    assert_same((out, total), (bias.expand(3, -1), x + x))
    assert_same(block.gate_up(x, before=block.norm, residual=x), (x[:, :0], x + x))


@pytest.mark.parametrize("scheme", MAIN)
def test_a_graph_of_blocks_follows_its_input(device, scheme):
    block = Block(device, scheme)
    x, out = block.tokens(4), block.tokens(4)

    def work(out=out):
        value, residual = x, x
        for _ in range(4):
            value, residual = block(value, norm=block.norm, residual=residual)
        return out.copy_(value)

    replay = capture(work, device)
    x.copy_(block.tokens(4, seed=1))
    replay()
    with ng.configure(dependent_launch=False):
        assert_same(out, work(torch.empty_like(out)))


def test_each_call_is_one_operator_under_inductor(device):
    block = Block(device, "block")

    def model(x, residual):
        middle, residual = block.gate_up(x, before=block.norm, residual=residual)
        x = block.down(middle, before="swiglu")
        x, residual = block(x, norm=block.norm, residual=residual, add_input=True)
        return block.gate_up(x, before=ng.RMSNorm(block.norm.weight, gemma=True)), residual

    inputs = block.tokens(5), block.tokens(5, seed=1)
    targets = [str(node.target) for node in make_fx(model)(*inputs).graph.nodes]
    ours = [target.split(".")[1] for target in targets if "narrowgemm" in target]
    assert ours == ["norm_linear", "activation_linear", "mlp", "norm_linear"]
    compiled = torch.compile(model, fullgraph=True)
    for m in (5, 1, 33):
        inputs = block.tokens(m), block.tokens(m, seed=1)
        for each in inputs:
            torch._dynamo.decorators.mark_unbacked(each, 0)
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            assert_same(compiled(*inputs), model(*inputs))


X = torch.ones(2, 32, dtype=BF16)
UP, DOWN = X.new_ones(96, 32), X.new_ones(32, 48)
NORM = ng.RMSNorm(X[0].clone())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ng.linear(X, UP, residual=X), "residual is given.*addend"),
        (lambda: ng.linear(X, UP, before="gelu"), "before is 'gelu'"),
        (lambda: ng.linear(X, UP, before="swiglu"), r"\[96, 16\].*activation's result"),
        (lambda: ng.mlp(X, DOWN, UP), r"w_gate_up.codes has shape \[32, 48\]"),
        (lambda: ng.mlp(X, UP, UP), r"w_down.codes has shape \[96, 32\]"),
        (lambda: ng.mlp(X, UP[:95], DOWN), "w_gate_up has 95 columns"),
        (lambda: ng.mlp(X, UP, None), "w_down is a NoneType"),
        (lambda: ng.mlp(X.int(), UP, DOWN), "x has dtype torch.int32"),
        (lambda: ng.mlp(X, UP, DOWN, activation="tanh"), "activation is 'tanh'"),
        (lambda: ng.mlp(X, UP, DOWN, norm=X[0]), "norm is a Tensor"),
        (lambda: ng.mlp(X, UP, DOWN, down_bias=X[0, :5]), r"down_bias has shape \[5\]"),
        (lambda: ng.mlp(X, UP, DOWN, add_input=True, addend=X), "with add_input"),
        (lambda: ng.mlp(X, UP, DOWN[:8], add_input=True), "for add_input"),
        (lambda: ng.mlp(X, UP, DOWN, norm=NORM, out=X), "out overlaps x"),
        (lambda: ng.mlp(X, UP, DOWN, down_input_scale=torch.ones(())), "down_input_scale is given"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ng.InvalidArgumentError, match=message):
        call()
