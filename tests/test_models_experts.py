"""The experts of transformers' models run as one call, and only if that is the same function."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import families
import narrowgemm as ng
import tiny_models as tiny
from test_families import error, tolerance

OURS_ALONE = {"readers": ["narrowgemm"]}
GEMMA = {"enable_moe_block": True, "top_k_experts": 2, "moe_intermediate_size": 160}
# Each family's setting for its number of experts, its other settings, and its activation.
MODELS = {
    "gpt_oss": (
        "num_local_experts",
        {"intermediate_size": 96},
        ng.Activation("gpt-oss", None, True),
    ),
    "deepseek_v4": ("n_routed_experts", {}, ng.Activation("swiglu", 10.0)),
    "deepseek_v3": ("n_routed_experts", {}, ng.Activation("swiglu")),
    "qwen3_moe": ("num_experts", {}, ng.Activation("swiglu")),
    "qwen3_5_moe_text": ("num_experts", {}, ng.Activation("swiglu")),
    "glm_moe_dsa": ("n_routed_experts", {}, ng.Activation("swiglu")),
    "llama4_text": ("num_local_experts", {}, ng.Activation("swiglu")),
    "gemma4_text": ("num_experts", GEMMA, ng.Activation("geglu-tanh")),
    "nemotron_h": ("n_routed_experts", {"moe_latent_size": 128}, ng.Activation("relu2")),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function._schema.name)
        return function(*args, **kwargs or {})


def build(family, count):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    key, settings, _ = MODELS[family]
    return families.build(family, **settings | {key: count})


def experts_of(model):
    return next((x, m) for x, m in model.named_modules() if isinstance(m, ng.nn.GroupedExperts))


@pytest.mark.parametrize("format", ["fp8-block", "nvfp4"])
@pytest.mark.parametrize("family", MODELS)
def test_a_models_experts_match_the_wide_ones(device, family, format):
    wide = build(family, 4)
    for name, parameter in wide.named_parameters():
        if "experts" in name and name.endswith("bias"):
            parameter.normal_(std=0.1)
    model = ng.quantize_(copy.deepcopy(wide).to(device), format, **OURS_ALONE)
    name, experts = experts_of(model)
    assert experts.activation == MODELS[family][2]
    seen = []
    with wide.get_submodule(name).register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        expected = families.logits(wide)
    assert tiny.distance(families.logits(model), expected) < tolerance(wide, format == "nvfp4")
    # Large inputs reach the clamps.
    twin = tiny.widened(copy.deepcopy(model).cpu(), wide).get_submodule(name)
    x, *routing = seen[0]
    for factor in (1, 40):
        out = experts(*(each.to(device) for each in (x * factor, *routing))).cpu()
        routed = (each.float() if each.is_floating_point() else each for each in routing)
        assert error(out, twin((x * factor).float(), *routed)) < (
            0.01 if format == "nvfp4" else 0.07
        )


@pytest.mark.parametrize("family", MODELS)
def test_calls_do_not_grow_with_the_experts(family):
    counts = []
    for count in (4, 16):
        model = ng.quantize_(build(family, count), "fp8-channel", **OURS_ALONE)
        assert experts_of(model)[1].num_experts == count
        with Calls() as calls:
            families.logits(model)
        counts.append(len(calls.names))
        layers = sum(isinstance(module, ng.nn.GroupedExperts) for module in model.modules())
        assert calls.names.count("narrowgemm::moe") == layers
    assert counts[0] == counts[1]


@pytest.mark.parametrize("format", tiny.FORMATS)
def test_an_activation_that_the_kernels_lack_runs_between_grouped_gemms(device, format):
    wide = tiny.build("moe", 1, hidden_act="mish")
    model = ng.quantize_(copy.deepcopy(wide), format)
    name, experts = experts_of(model)
    twin = tiny.widened(model, wide).get_submodule(name)
    x, ids, weights = torch.randn(9, 256) * 4, torch.randint(4, (9, 2)), torch.rand(9, 2)
    out = experts.to(device)(x.to(device), ids.to(device), weights.to(device))
    assert error(out.cpu(), twin(x, ids, weights)) < (0.01 if format == "nvfp4" else 0.07)


@pytest.mark.parametrize(
    "change",
    [
        lambda own, x, ids, weights: own(x, ids, weights) * 1.01,
        lambda own, x, ids, weights: own(x, ids, weights.softmax(-1)),
        lambda own, x, ids, weights: own(x.clamp(-20, 20), ids, weights),
    ],
)
def test_experts_with_a_formula_of_their_own_stay_wide_or_are_refused(
    tmp_path, monkeypatch, change
):
    model = tiny.build("moe", 1)
    folder = tiny.quantize(tiny.save(model, tmp_path / "wide"), tmp_path / "out", "fp8-block")
    kind = type(model.model.layers[0].mlp.experts)
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda m, x, i, w: change(own.__get__(m), x, i, w))
    with pytest.warns(ng.PerformanceWarning, match="experts stay wide"):
        assert type(ng.quantize_(model).model.layers[0].mlp.experts) is kind
    with pytest.raises(ValueError, match=r"experts.* is quantised, but"):
        ng.from_pretrained(folder)


@pytest.mark.parametrize("family", ["granitemoe", "nemotron_h", "gpt_oss"])
def test_the_command_quantises_experts_under_any_name(tmp_path, family):
    wide = families.build(family)
    source = tiny.save(wide, tmp_path / "wide")
    model = ng.from_pretrained(tiny.quantize(source, tmp_path / "out", "nvfp4", "--for=narrowgemm"))
    name, experts = experts_of(model)
    size = sum(each.nbytes for each in wide.get_submodule(name).parameters())
    assert sum(each.nbytes for each in experts.buffers()) < 0.3 * size
    in_memory = ng.quantize_(wide, "nvfp4", **OURS_ALONE)
    assert torch.equal(families.logits(model), families.logits(in_memory))
