"""`ng.route`: each model's rule against FP64, ties, NaN, graphs and refusals."""

import math

import pytest
import torch

import narrowgemm as ng
from graphs import capture, grid_sizes
from narrowgemm._route_checker import RouteReference

BF16 = torch.bfloat16
BIASED = {"scoring": "sigmoid", "selection_bias": True, "scale": 2.5}

# Experts, top-k and keywords. True stands for a random vector.
MODELS = {
    "qwen3": (128, 8, {}),
    "qwen2": (60, 4, {"renormalize": False}),
    "qwen3.5": (512, 10, {"shared_experts": 1, "shared_gates": True}),
    "gpt-oss": (32, 4, {"bias": True}),
    "gemma4": (128, 8, {"expert_scale": True}),
    "llama4": (16, 1, {"scoring": "sigmoid", "renormalize": False, "shared_experts": 1}),
    "deepseek-v2": (160, 6, {"groups": 8, "top_groups": 3, "renormalize": False, "scale": 16}),
    "deepseek-v3": (256, 8, BIASED | {"groups": 8, "top_groups": 4, "shared_experts": 1}),
    "deepseek-v4": (384, 6, BIASED | {"scoring": "sqrt-softplus"}),
    "kimi-k3": (896, 16, BIASED | {"shared_experts": 2}),
    "nemotron": (512, 22, BIASED),
    "biased softmax": (100, 33, {"selection_bias": True, "groups": 50, "top_groups": 17}),
    "all of a few": (3, 3, {}),
    "the most": (4096, 70, BIASED | {"groups": 2}),
}


def make(device, model, tokens, dtype=torch.float32):
    experts, top_k, rule = MODELS[model]
    random = torch.Generator().manual_seed(experts)
    vectors = {
        name: (torch.randn(experts, generator=random) / 8).to(device)
        for name in ("bias", "selection_bias", "expert_scale")
        if name in rule
    }
    logits = torch.randn(tokens, experts + rule.get("shared_gates", 0), generator=random) * 2
    return logits.to(device, dtype), top_k, rule | vectors


def labels(*arguments, **keywords):
    return [each.label for each in ng.explain(ng.route, *arguments, **keywords).candidates]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_every_rule_has_one_result_in_every_configuration(device, model, dtype):
    logits, top_k, rule = make(device, model, 37, dtype)
    reference = RouteReference(logits, top_k, **rule)
    assert reference.choose()[1].float().mean() < 0.2
    ids, weights = ng.route(logits, top_k, **rule)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert reference.fault(ids, weights) is None
    for label in labels(logits, top_k, **rule):
        again = ng.route(logits[5:], top_k, **rule, kernel=label, options=ng.Options(num_sms=3))
        assert torch.equal(again[0], ids[5:]) and torch.equal(again[1], weights[5:])


def test_the_reference_rejects_other_ids_and_weights():
    logits, top_k, rule = make("cpu", "deepseek-v3", 9)
    reference = RouteReference(logits, top_k, **rule)
    for change in ({"top_groups": 5}, {"selection_bias": None}, {"scale": 2.501}):
        assert reference.fault(*ng.route(logits, top_k, **rule | change))


def test_a_selection_bias_chooses_and_does_not_weigh(device):
    logits, bias = torch.tensor([[0.0, 1, 2], [1, 0, 0]], device=device)
    ids, weights = ng.route(logits, 2, scoring="sigmoid", selection_bias=bias)
    assert ids.tolist() == [0, 2]
    assert weights.tolist() == pytest.approx([0.3621, 0.6379], abs=5e-5)


def test_softplus_keeps_both_of_its_tails(device):
    logits = torch.tensor([[-20.0, 100]], device=device)
    _, weights = ng.route(logits, 2, scoring="sqrt-softplus", renormalize=False)
    assert weights[0].tolist() == pytest.approx([10, 4.54e-5], rel=1e-4)


def test_logits_whose_scores_saturate_keep_their_order(device):
    logits = torch.tensor([[30.0, 50, -300, -200, 40]], device=device)
    for scoring in ("softmax", "sigmoid"):
        assert ng.route(logits, 4, scoring=scoring)[0].tolist() == [[1, 4, 0, 3]]


@pytest.mark.parametrize("model", ["qwen3", "deepseek-v3", "nemotron", "biased softmax"])
def test_ties_and_nan_give_distinct_ids_and_reach_no_other_token(device, model):
    logits, top_k, rule = make(device, model, 8)
    if "selection_bias" in rule:
        rule["selection_bias"].zero_()
    clean = ng.route(logits, top_k, **rule)
    logits[:4] = torch.tensor([[0.0], [math.nan], [-math.inf], [math.inf]])
    logits[0, ::2], logits[4, 7] = -0.0, math.nan
    ids, weights = ng.route(logits, top_k, **rule)
    assert ids[:4, :top_k].tolist() == [list(range(top_k))] * 4
    assert 7 in ids[4] and len(set(ids[4].tolist())) == ids.shape[1] and weights[4, 0].isnan()
    assert torch.equal(ids[5:], clean[0][5:]) and torch.equal(weights[5:], clean[1][5:])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_padding_tokens_get_no_expert(device, backend):
    logits, top_k, rule = make(device, "qwen3.5", 6)
    padding = torch.tensor([[False, True, False], [False, True, True]], device=device)
    logits = logits.view(2, 3, -1)
    ids, weights = ng.route(logits, top_k, **rule)
    logits[padding], ids[padding], weights[padding] = math.nan, -1, 0
    route = torch.compile(ng.route, fullgraph=True, backend=backend) if backend else ng.route
    padded = route(logits, top_k, **rule, padding=padding)
    assert torch.equal(padded[0], ids) and torch.equal(padded[1], weights)


@pytest.mark.memcheck
@pytest.mark.parametrize("scoring", ["softmax", "sqrt-softplus"])
def test_a_table_of_any_values_gives_the_ids(device, scoring):
    logits = make(device, "qwen2", 6)[0].view(2, 3, 60)
    table = torch.tensor([[3, 59, 0], [7, 7, 60], [-1, 2**32, -(2**63)]], device=device)
    tokens = torch.tensor([[0, 1, 2], [3, -1, 2**32]], device=device)
    rule = {"scoring": scoring, "table": table, "scale": 1.5}
    ids, weights = ng.route(logits, 3, token_ids=tokens, **rule)
    assert ids.tolist() == [[[3, 59, 0], [7, 7, -1], [-1] * 3], [[-1] * 3] * 3]
    reference = RouteReference(logits.flatten(0, 1), 3, token_ids=tokens.flatten(), **rule)
    assert reference.fault(ids.flatten(0, 1), weights.flatten(0, 1)) is None


@pytest.mark.parametrize("model", ["gpt-oss", "qwen3.5", "deepseek-v3"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 17, 150])
def test_the_routers_logits_are_not_rounded(device, model, dtype, tokens):
    logits, top_k, rule = make(device, model, 1)
    random = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, 256, generator=random).to(device, BF16)
    weight = (torch.randn(logits.shape[1], 256, generator=random) / 8).to(device, dtype)
    reference = RouteReference(x.double() @ weight.double().T, top_k, **rule, logit_error=2e-5)
    assert reference.fault(*ng.route(x, top_k, weight=weight, **rule)) is None


def test_a_replay_routes_new_tokens_into_the_layer(device):
    random = torch.Generator().manual_seed(0)
    x, router, gate_up, down = (
        (torch.randn(shape, generator=random) / 4).to(device, BF16)
        for shape in ((9, 64), (6, 64), (7, 64, 64), (7, 64, 32))
    )

    def layer(out=None):
        return ng.moe(x, *ng.route(x, 2, weight=router, shared_experts=1), gate_up, down, out=out)

    out = layer()
    first, replay = out.clone(), capture(lambda: layer(out), device)
    router.neg_()
    replay()
    assert torch.equal(out, layer()) and not torch.equal(out, first)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_it_is_one_kernel(model):
    logits, top_k, rule = make("cuda", model, 5000)
    assert RouteReference(logits, top_k, **rule).fault(*ng.route(logits, top_k, **rule)) is None
    assert len(grid_sizes(lambda: ng.route(logits, top_k, **rule))) == 1


def test_it_compiles_for_any_number_of_tokens(device):
    logits, top_k, rule = make(device, "deepseek-v3", 9)
    compiled = torch.compile(ng.route, fullgraph=True, dynamic=True, backend="aot_eager")
    for some in (logits, logits[:4]):
        assert RouteReference(some, top_k, **rule).fault(*compiled(some, top_k, **rule)) is None


def test_wrong_arguments_are_named():
    logits, table = torch.zeros(2, 8), torch.zeros(5, 2, dtype=torch.int32)
    listed = {"table": table, "token_ids": table[0]}
    for message, keywords in {
        "top_k is 0": {"top_k": 0},
        "top_k is 2.0": {"top_k": 2.0},
        "top_k, .* is 9; it should be from 1 to the 8 experts": {"top_k": 9},
        "shared_experts is -1": {"shared_experts": -1},
        "x gives logits for 0 routed experts": {"shared_experts": 8, "shared_gates": True},
        "x has dtype torch.int32": {"x": table},
        "scoring is 'relu'": {"scoring": "relu"},
        "scale is a tensor": {"scale": torch.ones(1)},
        "groups is 3": {"groups": 3},
        "top_groups is 1; it should be from 2": {"groups": 8},
        "top_groups is 3": {"groups": 2, "top_groups": 3},
        r"selection_bias has shape \[7\]": {"selection_bias": torch.zeros(7)},
        r"weight has shape \[4, 7\]": {"weight": torch.zeros(4, 7)},
        r"weight has shape \[4, 6\]": {"x": logits.half(), "weight": torch.zeros(4, 6).half()},
        "token_ids is absent": {"table": table},
        r"table has shape \[5, 2\]": listed | {"top_k": 3},
        "selection_bias is given; with a table": listed | {"selection_bias": logits[0]},
    }.items():
        with pytest.raises(ng.InvalidArgumentError, match=message):
            ng.route(**{"x": logits, "top_k": 2} | keywords)
