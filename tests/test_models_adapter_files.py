"""Whatever PEFT loads as plain LoRA gives PEFT's result."""

import pytest
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from lora_files import Q, edit, error, factors, in_peft, train, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
QV = {"target_modules": ["q_proj", "v_proj"]}
TIED = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}


def assert_as_in_peft(model, folder):
    expected, adapters = tiny.logits(in_peft(model, folder)), ng.Adapters(model, 1)
    adapters.load(0, folder)
    with adapters.use([0]):
        assert error(tiny.logits(model), expected) < 0.01
    assert error(tiny.logits(model), expected) > 0.05


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"init_lora_weights": s}
            for s in ("Gaussian", "eva", "orthogonal", "mica", "nora", None)
        ),
        {"corda_config": {}, "eva_config": {"rho": 2.0}, "loftq_config": {"loftq_bits": 4}},
        {"merge_weights": False, "enable_lora": None, "of_next_year": None, "lora_dropout": 0.5},
        {"bias": "all", "modules_to_save": ["classifier", "score"], "fan_in_fan_out": True},
        {"lora_alpha": 5.5, "alpha_pattern": {f"^{Q}": 20, "^v_proj": 1, "proj": 1}},
        {"target_modules": None},
        {"target_modules": "all-linear"},
    ],
    ids=str,
)
def test_options_that_leave_it_plain(tmp_path, settings):
    model = tiny.build("llama", 1).float()
    assert_as_in_peft(model, edit(train(model, tmp_path, **QV), **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["v_proj"]},
        {"target_modules": r".*\.0\..*[qv]_proj"},
        {"exclude_modules": ["1.self_attn.v_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": ["h", "lay.rs"]},
    ],
    ids=str,
)
def test_factors_outside_the_targets_are_left_out(tmp_path, settings):
    model = tiny.build("llama").float()
    folder = edit(train(model, tmp_path, **QV), **settings)
    with pytest.warns(UserWarning, match="those are not adapted"):
        assert_as_in_peft(model, folder)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {**QV, "velora_config": {}}),
        ("llama", {**QV, "monteclora_config": {}}),
        (
            "llama",
            {
                "target_modules": [],
                "target_parameters": ["v_proj.weight"],
                "alpha_pattern": {"weight": 20},
            },
        ),
        ("ragged", {**QV, "bias": "lora_only"}),
        ("ragged", {"target_modules": ["embed_tokens"]}),
        ("ragged", TIED),
    ],
    ids=str,
)
def test_what_peft_saves(tmp_path, kind, settings):
    model = tiny.build(kind, 1).float()
    assert_as_in_peft(model, train(model, tmp_path, **settings))


def test_a_tied_head_needs_no_factors_of_its_own(tmp_path):
    model = tiny.build("ragged", 1).float()
    folder = edit(train(model, tmp_path, **TIED), lambda key: None if "lm_head" in key else key)
    assert_as_in_peft(model, folder)


def test_converted_pissa(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, init_lora_weights="pissa", **QV)
    theirs = peft.get_peft_model(tiny.build("llama", 1).float(), config)
    theirs.peft_config["default"].init_lora_weights = True
    theirs.save_pretrained(tmp_path / "start")
    theirs.peft_config["default"].init_lora_weights = "pissa"
    theirs.base_model.model.model.layers[0].self_attn.v_proj.lora_B.default.weight.data *= 3
    theirs.save_pretrained(tmp_path, path_initial_model_for_weight_conversion=tmp_path / "start")
    assert_as_in_peft(tiny.build("llama", 1).float(), tmp_path)


@pytest.mark.parametrize("format", ["fp8-channel", "nvfp4"])
def test_a_saved_weight_is_compared_with_a_quantised_one(tmp_path, format):
    model = tiny.build("llama", 1)
    weight = model.get_submodule(Q).weight.detach()
    adapters = ng.Adapters(ng.quantize_(model, format), 1)
    same, other = ({f"{Q}.base_layer.weight": w} for w in (weight, weight * 1.2))
    adapters.load(0, write_adapter(tmp_path / "same", factors() | same))
    with pytest.raises(ValueError, match=r"q_proj\.weight .* no copy"):
        adapters.load(0, write_adapter(tmp_path / "other", factors() | other))


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("gpt_oss", {"target_parameters": ["experts.down_proj_bias"]}, "target_parameters"),
        ("gpt2", {"target_parameters": ["attn.c_proj.weight"]}, "target_parameters"),
    ],
)
def test_other_parameters_are_refused(tmp_path, kind, settings, words):
    model = tiny.build(kind, 1)
    folder = train(model, tmp_path, target_modules=[], **settings)
    with pytest.raises(ValueError, match=words):
        ng.Adapters(ng.quantize_(model), 1).load(0, folder)


def test_a_layer_whose_weight_is_read_is_not_adapted_by_peft_either(tmp_path):
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=16, hidden_size=32, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()
    assert_as_in_peft(model, train(model, tmp_path, target_modules=["in_proj", "dt_proj"]))
