"""The experts of transformers' models run as one call, and only if that is the same function."""

import copy
from unittest import mock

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
SWIGLU, CLAMPED = ng.Activation("swiglu"), ng.Activation("swiglu", 10.0)
# Each family's settings and its activation. Kimi K2's is DeepSeek V3's.
MODELS = {
    "gpt_oss": ({"intermediate_size": 96}, ng.Activation("gpt-oss", interleaved=True)),
    "deepseek_v4": ({}, CLAMPED),
    "deepseek_v3": ({}, SWIGLU),
    "qwen3_moe": ({}, SWIGLU),
    "qwen3_5_moe_text": ({}, SWIGLU),
    "glm_moe_dsa": ({}, SWIGLU),
    "glm5_next": ({"auto": transformers.AutoModelForImageTextToText}, CLAMPED),
    "llama4_text": ({}, SWIGLU),
    "gemma4_text": (GEMMA, ng.Activation("geglu-tanh")),
    "nemotron_h": ({"moe_latent_size": 128}, ng.Activation("relu2")),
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
    settings = MODELS[family][0] | ({"num_experts": count} if family == "gemma4_text" else {})
    with mock.patch.dict(families.SIZES, {families.EXPERTS: count}):
        return families.build(family, **settings)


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
    assert experts.activation == MODELS[family][1]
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


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "nemotron_h"])
def test_wide_experts_run_on_moe_when_it_is_named(tmp_path, family):
    wide = build(family, 4)
    model = ng.from_pretrained(tiny.save(wide, tmp_path), experts_implementation="narrowgemm")
    with Calls() as calls:
        assert tiny.distance(families.logits(model), families.logits(wide)) < 0.02
    assert "narrowgemm::moe" in calls.names


def test_an_adapter_of_quantised_experts_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(tiny.build("moe", 1), settings).save_pretrained(tmp_path)
    with pytest.raises(ng.UnsupportedError, match="keep them wide"), pytest.warns(RuntimeWarning):
        peft.PeftModel.from_pretrained(ng.quantize_(tiny.build("moe", 1)), tmp_path)
