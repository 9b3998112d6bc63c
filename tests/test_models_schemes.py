"""Each spelling of a scheme runs as its writer means it, and all else is refused by name."""

import json
import math
import time

import pytest
import torch

import narrowgemm as ng
import tiny_models as tiny
from test_models_read import (
    AMAX,
    BLOCK_FP8,
    STATIC_FP8,
    UP,
    assert_loads,
    convert,
    modelopt,
)
from tiny_models import E4M3

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
FP8 = {"type": "float", "num_bits": 8}
CHANNEL = FP8 | {"strategy": "channel"}
TOKEN = FP8 | {"strategy": "token", "dynamic": True}
BLOCK = FP8 | {"strategy": "block", "block_structure": [128, 128]}
FP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def group(weights, inputs=None, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs, **more}


def compressed(*groups, **settings):
    named = {f"g{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings}


def stored(tmp_path, writer, settings, kind="llama", change=lambda tensors: None):
    """A folder of a writer's tensors under other settings, and the values that they mean."""
    tensors, config, values = convert(tmp_path, kind, writer)
    change(tensors)
    config.pop("quantization_config", None)
    key = "compression_config" if "quantization_config" in settings else "quantization_config"
    return tiny.write(tmp_path / "in", tensors, config | {key: settings}), values


def treatment(layer):
    """How a layer treats its activations, told from its results alone."""
    x = torch.randn(4, layer.in_features, generator=torch.Generator().manual_seed(0))
    x = x.bfloat16().float().to(layer.dequantize().device)

    def error(x):
        exact = x.double() @ layer.dequantize().double().T
        exact += 0 if layer.bias is None else layer.bias
        return float((layer(x) - exact).norm() / exact.norm())

    if error(x) < 1e-4:
        return "wide"
    assert error(x) < 0.15
    return "static" if error(x * 64) > 0.5 else "dynamic"  # Only a stored scale saturates.


SPELLINGS = {
    "upper case": (
        "deepseek",
        BLOCK_FP8 | {"activation_scheme": "Dynamic", "fmt": "E4M3"},
        "dynamic",
    ),
    "w8a8_fp8": ("modelopt-channel", {"quant_method": "w8a8_fp8"}, "dynamic"),
    "fbgemm": ("modelopt-channel", {"quant_method": "fbgemm_fp8"}, "dynamic"),
    "no strategy": ("modelopt-static", compressed(group(FP8, FP8)), "static"),
    "group of -1": (
        "modelopt-channel",
        compressed(group(FP8 | {"strategy": None, "group_size": -1}, TOKEN)),
        "dynamic",
    ),
    "enums": (
        "modelopt-channel",
        compressed(
            group(FP8 | {"type": "FLOAT", "strategy": "CHANNEL", "actorder": "static"}, TOKEN)
        ),
        "dynamic",
    ),
    "128x128": (
        "deepseek",
        compressed(group(BLOCK | {"block_structure": "128x128"}, TOKEN), format="fakequant"),
        "dynamic",
    ),
    "preset": ("modelopt-static", compressed(config_groups={"fp8": ["Linear"]}), "static"),
    "nested": (
        "modelopt-static",
        {
            "quantization_config": compressed(group(FP8, FP8)),
            "sparsity_config": {"format": "dense"},
        },
        "static",
    ),
    "cache": (
        "modelopt-channel",
        compressed(
            group(CHANNEL, TOKEN),
            group(None, FP8, ["LlamaAttention"]),
            group(None, None, ["re:.*k_proj"], output_activations=FP8),
            kv_cache_scheme=FP8,
            transform_config=None,
        ),
        "dynamic",
    ),
    "activations in groups": (
        "modelopt-channel",
        compressed(group(CHANNEL, TOKEN | {"strategy": "group", "group_size": 128})),
        "dynamic",
    ),
    "angelslim nvfp4": (
        "modelopt-w4a4",
        compressed(group(FP4, FP4), format="naive-quantized"),
        "static",
    ),
    "angelslim nvfp4 as fp8": ("modelopt-w4a4", STATIC_FP8, "static"),
    "modelopt_fp4": (
        "modelopt-w4a4",
        {"quant_method": "modelopt_fp4", "quant_algo": "nvfp4"},
        "static",
    ),
    "modelopt groups": (
        "modelopt-static",
        compressed(group(FP8, FP8), quant_method="modelopt"),
        "static",
    ),
    "spare input scale": ("modelopt-w4a4", modelopt("W4A16_NVFP4"), "wide"),
    "W8A16": ("modelopt-channel", compressed(group(CHANNEL)), "wide"),
    "fp8_pb_wo": ("64x64", modelopt("fp8_pb_wo") | {"group_size": 64}, "wide"),
    "huge block": ("static", STATIC_FP8 | {"weight_block_size": [10**30, 1e300]}, "static"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_runs_as_it_is_meant(tmp_path, spelling):
    writer, settings, activations = SPELLINGS[spelling]
    folder, values = stored(tmp_path, writer, settings)
    model = assert_loads(folder, "llama", values, tolerance=0.3 if "w4a4" in writer else 0.08)
    assert treatment(model.get_submodule(UP)) == activations


@pytest.mark.parametrize(
    ("writer", "weights"), [("modelopt-channel", CHANNEL), ("deepseek", BLOCK)]
)
def test_weight_only_fp8_never_rounds_an_activation(tmp_path, device, writer, weights):
    folder, values = stored(tmp_path, writer, compressed(group(weights)), "moe")
    model = ng.from_pretrained(folder, device=device, dtype=torch.float32)
    expected = tiny.load_wide(values, tiny.build("moe", 1))
    assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < 1e-4
    layer = model.model.layers[0].self_attn.q_proj
    assert layer.operand.codes.dtype == E4M3
    assert treatment(ng.nn.shard(layer, 0, 32, 200)) == "wide"
    assert treatment(ng.nn.shard(layer, 1, 64, 192)) == "wide"
    x = torch.randn(3, 256, dtype=torch.bfloat16, device=device)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_fbgemm_saturates_activations_at_its_bound(tmp_path, device):
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}
    folder, values = stored(tmp_path, "modelopt-channel", settings)
    layer = ng.from_pretrained(folder, device=device).get_submodule(UP)
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)) * 3
    codes = (x / (2 / 448)).clamp(-448, 448).to(E4M3)
    expected = codes.double() * (2 / 448) @ values[f"{UP}.weight"].T
    for each in (layer, ng.nn.shard(layer, 0, 0, 384)):
        assert (each(x.to(device)).cpu() - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("re:.*up_proj", "re:.*(up|down)_proj"),
        ("re:.*(up|down)_proj", "re:.*up_proj"),
        (UP, "re:.*mlp"),
        ("re:.*mlp", UP),
        ("Module", "Linear"),
        (r"re:model\.layers\.0\.self", r"re:(?!model\.layers\.0\.mlp)"),
        (UP, UP),
    ],
)
def test_overlapping_targets_are_resolved_as_compressed_tensors_does(tmp_path, first, second):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    groups = (
        group(FP8, TOKEN),
        group(FP8, FP8, [first]),
        group(FP8, None, [second]),
    )
    settings = compressed(*groups, ignore=["lm_head"])
    model = ng.from_pretrained(stored(tmp_path, "modelopt-static", settings)[0])
    theirs = tiny.build("llama", 1)
    config = quantization.QuantizationConfig.model_validate(settings)
    quantization.apply_quantization_config(theirs, config)
    for name, layer in tiny.narrow_layers(model).items():
        inputs = theirs.get_submodule(name).quantization_scheme.input_activations
        meant = "wide" if inputs is None else "dynamic" if inputs.dynamic else "static"
        assert treatment(layer) == meant, name


def test_modelopts_layers_are_found_in_its_own_file_and_by_their_parents(tmp_path):
    folder, values = stored(tmp_path, "modelopt-w4a4", modelopt("MIXED_PRECISION"), "moe")
    layers = {
        EXPERTS: {"quant_algo": "W4A16_NVFP4"},
        "model.language_model.layers.0.self_attn.q_proj": {"quant_algo": "W4A16_NVFP4"},
    }
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    model = assert_loads(folder, "moe", values, tolerance=0.3)
    for name, layer in model.model.layers[0].self_attn.named_children():
        assert "proj" not in name or treatment(layer) == ("wide" if name == "q_proj" else "static")


def test_mistrals_names_and_what_writers_leave_behind(tmp_path):
    def change(tensors):
        for name in list(tensors):
            new = name.replace("weight_scale_inv", "qscale_weight")
            tensors[new.replace("activation_scale", "qscale_act")] = tensors.pop(name)
        for role in ("weight_quantizer._amax", "input_quantizer._amax", "input_scale_ub"):
            tensors[f"{UP}.{role}"] = torch.ones(1)
        tensors[f"{UP}.weight_zero_point"] = torch.zeros(1).to(E4M3)
        tensors["model.layers.0.self_attn.k_proj.k_bias"] = torch.ones(1)
        tensors["lm_head.input_scale"] = torch.ones(1)

    folder, values = stored(tmp_path, "static", STATIC_FP8, change=change)
    assert treatment(assert_loads(folder, "llama", values).get_submodule(UP)) == "static"


def modelopt_blocks(weight, stack):
    codes, scale, values = tiny.to_blocks(weight)
    return codes, "weight_scale", scale[:, None, :, None], values


def fbgemm_channels(weight, stack):
    codes, scale, values = tiny.to_blocks(weight, (len(weight), 1))
    return codes, "scale", scale if stack == "gate_up_proj" else scale.T, values


def angelslim_halves(weight, stack):
    width = weight.shape[1] // (2 if stack == "gate_up_proj" else 1)
    codes, scale, values = tiny.to_blocks(weight, (len(weight), width))
    return codes, "weight_scale", scale.flatten(), values


@pytest.mark.parametrize(
    ("quantize", "settings"),
    [
        (modelopt_blocks, modelopt("FP8_PB_WO")),
        (fbgemm_channels, {"quant_method": "fbgemm_fp8"}),
        (angelslim_halves, compressed(group(FP8, TOKEN))),
    ],
)
def test_scales_of_transposed_stacks(tmp_path, quantize, settings):
    tensors, config = tiny.read(tiny.save(tiny.build("llama4", 1), tmp_path / "wide"))
    values = dict(tensors)
    for stack in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.feed_forward.experts.{stack}"
        tensors[name][:, :, :128] *= 3  # So that no grid equals its transpose.
        codes, roles, scales, means = zip(*(quantize(w, stack) for w in tensors[name]), strict=True)
        tensors |= {name: torch.stack(codes), f"{name}_{roles[0]}": torch.stack(scales)}
        values[name] = torch.stack(means)
    config["quantization_config"] = settings
    assert_loads(tiny.write(tmp_path / "in", tensors, config), "llama4", values)


def test_fused_projections_may_keep_a_scale_each(tmp_path):
    def fuse(tensors):
        for role in ("weight", "bias", "weight_scale_inv", "activation_scale"):
            parts = [tensors.pop(f"model.layers.0.self_attn.{x}_proj.{role}") for x in "qkv"]
            tensors[f"model.layers.0.self_attn.qkv_proj.{role}"] = torch.cat(parts)

    folder, values = stored(tmp_path, "static", STATIC_FP8, "ragged", fuse)
    assert_loads(folder, "ragged", values)


def test_static_scales_of_experts_are_applied(tmp_path):
    folder, values = stored(tmp_path, "static", STATIC_FP8, "moe")
    experts = ng.from_pretrained(folder).get_submodule(EXPERTS)
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)) * 4 * AMAX

    def layer(part, x):
        return x.clamp(-AMAX, AMAX).double() @ values[f"{EXPERTS}.1.{part}_proj.weight"].T

    expected = layer("down", torch.nn.functional.silu(layer("gate", x)) * layer("up", x))
    out = experts(x, torch.ones(4, 1, dtype=torch.int64), torch.ones(4, 1))
    assert tiny.distance(out, expected) < 0.08


@pytest.mark.parametrize(
    ("writer", "settings", "words"),
    [
        ("deepseek", {"quant_method": "mxfp8"}, "for blocks of 1 x 32"),
        ("deepseek", BLOCK_FP8 | {"expert_dtype": "fp6"}, "expert_dtype is 'fp6'"),
        ("deepseek", BLOCK_FP8 | {"transform_config": {"R4": 1}}, "transform_config"),
        ("deepseek", BLOCK_FP8 | {"weight_block_size": [math.inf, 1]}, "weight_block_size"),
        ("deepseek", BLOCK_FP8 | {"weight_block_size": [2**70, 128]}, "has shape"),
        ("deepseek", compressed(group(CHANNEL, TOKEN)), r"should be \[\d+, 1\], or a single"),
        ("deepseek", compressed(group(BLOCK, FP4)), r"input_activations\.num_bits is 4"),
        ("deepseek", compressed(group(BLOCK, CHANNEL)), r"input_activations\.strategy"),
        ("deepseek", compressed(group(BLOCK, output_activations=FP8)), "output_activations"),
        ("deepseek", compressed(group(BLOCK), group(None, FP8)), "input_activations alone"),
        ("deepseek", compressed(group(BLOCK | {"actorder": "group"})), "actorder is 'group'"),
        ("deepseek", compressed(group(BLOCK | {"rotate": True})), r"weights\.rotate is True"),
        ("deepseek", compressed(group(BLOCK, format="lut-b")), r"g0\.format is 'lut-b'"),
        ("deepseek", compressed(group(BLOCK, targets=[3])), r"g0\.targets is \[3\]"),
        ("deepseek", compressed(group(BLOCK, targets=["re:("])), r"config\.json.*malformed"),
        ("deepseek", compressed(moe_sparsity_config={"method": "novice"}), "novice"),
        ("deepseek", compressed(group(BLOCK, None, "a"), group(BLOCK, TOKEN, "b")), "no target"),
        ("deepseek", modelopt("NVFP4"), "is fp8, which .* does not declare"),
        ("deepseek", modelopt(["FP8"]), r"quant_algo is \['FP8'\]"),
        ("modelopt-w4a4", compressed(group(FP4, TOKEN)), r"input_activations\.num_bits is 8"),
        ("modelopt-w4a4", compressed(group(FP4, FP8), quant_method="modelopt"), "num_bits is 8"),
        ("modelopt-w4a4", modelopt("NVFP4") | {"group_size": 32}, "group_size is 32"),
        ("modelopt-w4a4", modelopt("W4A8_NVFP4_FP8"), "W4A8_NVFP4_FP8"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tmp_path, writer, settings, words):
    with pytest.raises(ValueError, match=words):
        ng.from_pretrained(stored(tmp_path, writer, settings)[0])


def test_a_target_that_blows_up_is_refused_at_once(tmp_path):
    settings = compressed(group(BLOCK, TOKEN, [r"re:(.*)*(.*)*(.*)*\1\2\d\d"]))
    folder, start = stored(tmp_path, "deepseek", settings)[0], time.process_time()
    with pytest.raises(ValueError, match=r"config\.json: the pattern .* too long"):
        ng.from_pretrained(folder)
    assert time.process_time() - start < 5


def put(name, value):
    return lambda tensors: tensors.update({name: value(tensors)})


def cast(name, dtype):
    return put(name, lambda tensors: tensors[name].to(dtype))


def without(name):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if name in key]


def one(_):
    return torch.ones(1)


ROUTER = "model.layers.0.mlp.gate.weight"
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (put("lm_head.pre_quant_scale", one), r"lm_head\.pre_quant_scale belongs"),
        (put("lm_head.weight_scale_2", one), r"lm_head\.weight_scale_2 belongs"),
        (put("lm_head.scale", one), r"lm_head\.scale belongs"),
        (put(f"{Q}.input_quantizer._pre_quant_scale", one), "_pre_quant_scale belongs"),
        (put(f"{Q}.activation_scale", lambda _: torch.tensor(3e24)), "never calibrated"),
        (put(f"{Q}.weight_scale_inv", lambda _: torch.ones(0)), "weight_scale_inv is empty"),
        (put(f"{Q}.weight", lambda _: torch.ones(()).to(E4M3)), r"weight has shape \[\]"),
        (cast(f"{Q}.weight", torch.float8_e5m2), "float8_e5m2"),
        (cast(ROUTER, E4M3), r"mlp\.gate is quantised"),
        (put(f"{EXPERTS}.0.w1.weight", lambda _: torch.ones(256, 256)), "another name"),
        (put("model.language_model.norm.weight", lambda _: torch.zeros(256)), "the same tensor"),
        (
            put("model.layers.0.self_attn.qkv_proj.weight", lambda _: torch.ones(512, 256)),
            "both fused and apart",
        ),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(tmp_path, change, words):
    with pytest.raises(ValueError, match=words):
        ng.from_pretrained(stored(tmp_path, "static", STATIC_FP8, "moe", change)[0])


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("gpt_oss", cast("model.layers.0.self_attn.sinks", E4M3), "sinks has dtype F8_E4M3"),
        ("gpt_oss", put("model.layers.0.self_attn.sinks_scale", one), "sinks has .*sinks_scale"),
        ("moe", put(f"{EXPERTS}.1.up_proj.weight", one), r"1\.up_proj\.weight has shape \[1\]"),
        ("moe", put(f"{EXPERTS}.7.up_proj.weight", lambda _: torch.ones(256, 256)), "beyond"),
        ("moe", without("experts.3.down_proj"), "experts has 11 stored weights"),
    ],
)
def test_a_damaged_wide_tensor_is_refused(tmp_path, kind, change, words):
    tensors, config = tiny.read(tiny.save(tiny.build(kind, 1), tmp_path / "wide"))
    change(tensors)
    with pytest.raises(ValueError, match=words):
        ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config))


@pytest.mark.parametrize(
    ("writer", "settings", "words"),
    [
        ("deepseek", BLOCK_FP8, "has dtype torch.bfloat16"),
        ("deepseek", compressed(group(BLOCK), quantization_status="frozen"), "far larger"),
    ],
)
def test_codes_in_a_wide_type_are_not_taken_for_values(tmp_path, writer, settings, words):
    folder, _ = stored(tmp_path, writer, settings, "ragged", cast(f"{DOWN}.weight", torch.bfloat16))
    with pytest.raises(ValueError, match=f"{DOWN}.*{words}"):
        ng.from_pretrained(folder)


def test_nothing_is_left_out_without_a_word(tmp_path, caplog):
    def add_layer(tensors):
        tensors |= {k.replace(".0.", ".9."): v for k, v in tensors.items() if k.startswith(Q)}

    settings = BLOCK_FP8 | {"scale_fmt": "ue8m0"}
    model = ng.from_pretrained(stored(tmp_path, "e8m0", settings, "moe", add_layer)[0])
    assert "ignores 2 tensors" in caplog.text
    assert model.get_submodule(EXPERTS).pow2_scales
    tensors, config = tiny.read(tmp_path / "wide")
    config["quantization_config"] = BLOCK_FP8
    ng.from_pretrained(tiny.write(tmp_path / "bare", tensors, config))
    assert "No weight is quantised" in caplog.text
