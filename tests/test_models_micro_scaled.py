"""Checkpoints in MXFP4, MXFP8 and INT4: each writer's form loads, and ours is read by others."""

import functools
import re

import pytest
import torch
import transformers

import families
import narrowgemm as ng
import tiny_models as tiny
from packed_checkpoints import store_int4, store_mxfp4, store_mxfp8, store_nvfp4

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
SIGNATURE = {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:7.7.0"]}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
DEEPSEEK = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
MINIMAX = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
SIGNED = (torch.int8, torch.float8_e8m0fnu)


def int4(packing, size, symmetric):
    return functools.partial(store_int4, packing=packing, size=size, symmetric=symmetric)


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 32}


WRITERS = {
    "gptq": (GPTQ, int4("gptq", 64, True)),
    "gptq-long-groups": (GPTQ | {"group_size": 256, "sym": False}, int4("gptq", 256, False)),
    "gptqmodel": (GPTQ | SIGNATURE | {"sym": False}, int4("gptqmodel", 64, False)),
    "gptqmodel-early": (
        GPTQ | {"meta": {"quantizer": "gptqmodel:0.9.0"}, "sym": False},
        int4("gptqmodel", 64, False),
    ),
    "gptq-v2": (
        GPTQ | SIGNATURE | {"checkpoint_format": "gptq_v2", "group_size": -1},
        int4("gptq_v2", 999, True),
    ),
    "gptq-own-groups": (GPTQ | {"dynamic": {".*": {"group_size": 32}}}, int4("gptq", 32, True)),
    "awq": (AWQ, int4("awq", 128, False)),
    "deepseek": (
        DEEPSEEK | {"expert_dtype": "fp4"},
        functools.partial(store_mxfp4, scale="scale", dtypes=SIGNED),
    ),
    "modelopt-mxfp4": (modelopt("MXFP4"), store_mxfp4),
    "modelopt-mxfp8": (modelopt("MXFP8"), store_mxfp8),
    "minimax": (MINIMAX, functools.partial(store_mxfp8, scale="weight_scale_inv")),
}


def convert(tmp_path, kind, writer):
    """A writer's tensors and configuration, and the float32 model that they mean."""
    (settings, store), wide = WRITERS[writer], tiny.build(kind, 1)
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    values = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        roles, values[name] = store(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + role: x for role, x in roles.items()}
    return tensors, config | {"quantization_config": settings}, tiny.load_wide(values, wide)


def assert_is(model, expected, has_fp8_inputs=False):
    assert tiny.narrow_layers(model)
    assert not any(getattr(each, "others", ()) for each in model.modules())
    tiny.assert_same_weights(tiny.widened(model, expected), expected, rtol=0)
    bound = 0.15 if has_fp8_inputs else 0.04
    assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < bound


def assert_holds(model, tensors):
    """They are its state_dict, and restore it."""
    state, before = model.state_dict(), tiny.logits(model)
    assert state.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (state[name].dtype, state[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(x.flatten().cpu().view(torch.uint8) for x in (state[name], tensor)))
    for layer in tiny.narrow_layers(model).values():
        for buffer in layer.buffers():
            buffer.zero_()
    model.load_state_dict(tensors)
    assert torch.equal(tiny.logits(model), before)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_spelling_loads_exactly_and_is_its_state_dict(tmp_path, device, writer):
    tensors, config, expected = convert(tmp_path, "llama", writer)
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config, 3), device=device)
    assert_is(model, expected, "8" in writer or writer == "minimax")
    assert_holds(model, tensors)


@pytest.mark.parametrize("writer", ["gptq", "awq", "deepseek", "minimax"])
def test_experts_that_are_stored_singly_run_as_one_call(tmp_path, device, writer):
    tensors, config, expected = convert(tmp_path, "moe", writer)
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config), device=device)
    assert_is(model, expected, writer == "minimax")


def test_blocks_of_32_beside_mxfp4_experts(tmp_path, device):
    """As DeepSeek V4.1 stores them."""
    wide = tiny.build("moe", 1)
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    values = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        if "experts" in name:
            roles, values[name] = WRITERS["deepseek"][1](tensors.pop(name))
        else:
            codes, scale, values[name] = tiny.to_blocks(
                tensors.pop(name), (32, 32), lambda scale: scale.log2().ceil().exp2()
            )
            roles = {"weight": codes, "scale": scale.to(torch.float8_e8m0fnu)}
        tensors |= {name.removesuffix("weight") + role: x for role, x in roles.items()}
    config["quantization_config"] = WRITERS["deepseek"][0] | {"weight_block_size": [32, 32]}
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config), device=device)
    assert_is(model, tiny.load_wide(values, wide), has_fp8_inputs=True)
    layer = model.model.layers[0]
    assert layer.self_attn.q_proj.operand.format == "fp8-block32"
    assert layer.mlp.experts.down.format == "mxfp4"


def test_nvfp4_experts_beside_ignored_ones_in_mxfp4(tmp_path, device):
    """As NVIDIA exports DeepSeek V4, whose own configuration it keeps and adds to."""
    if "deepseek_v4" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    wide = families.build("deepseek_v4")
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    values = dict(tensors)
    for name in [x for x in tensors if re.search(r"\.(w[123]|wq_[ab]|wo_[ab])\.weight", x)]:
        weight = tensors.pop(name)
        if "layers.0.ffn.experts" in name:
            roles, values[name] = store_nvfp4(weight)
        elif "ffn.experts" in name:
            roles, values[name] = WRITERS["deepseek"][1](weight)
        else:
            codes, scale, values[name] = tiny.to_blocks(
                weight, round_scale=lambda scale: scale.log2().ceil().exp2()
            )
            roles = {"weight": codes, "scale": scale.to(torch.float8_e8m0fnu)}
        tensors |= {name.removesuffix("weight") + role: x for role, x in roles.items()}
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    config["expert_dtype"] = "fp4"
    config["quantization_config"] = DEEPSEEK | {
        "activation_scheme": "dynamic",
        "quant_algo": "MIXED_PRECISION",
        "moe_quant_algo": "NVFP4",
        "group_size": 16,
        "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}},
        "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "layers.1.ffn.experts"],
    }
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config), device=device)
    assert [each.mlp.experts.down.format for each in model.model.layers] == ["nvfp4", "mxfp4"]
    expected = tiny.load_wide(values, wide)
    # NVFP4's global scales cost a few roundings in float32.
    tiny.assert_same_weights(tiny.widened(model, expected), expected)
    assert tiny.distance(families.logits(model), families.logits(expected)) < 0.15


def test_gpt_oss_is_what_transformers_decodes(tmp_path, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    wide = tiny.build("gpt_oss", 1, intermediate_size=96)
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    values = dict(tensors)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        stored, _ = store_mxfp4(tensors.pop(name).mT, "blocks", "scales")
        stored["blocks"] = stored["blocks"].unflatten(-1, (-1, 16))
        tensors |= {f"{name}_{role}": x for role, x in stored.items()}
        values[name] = convert_moe_packed_tensors(*stored.values())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config), device=device)
    assert_is(model, tiny.load_wide(values, wide))
    assert_holds(model, tensors)


@pytest.mark.parametrize(
    ("kind", "scheme", "dtype"),
    [
        *(("llama", name, torch.bfloat16) for name in ("MXFP4A16", "MXFP4", "MXFP8", "MXFP8A16")),
        ("llama", "W4A16_ASYM", torch.float16),
        ("llama", "W4A16", torch.float32),
        ("moe", "W4A16", torch.bfloat16),
    ],
    ids=str,
)
def test_we_load_what_compressed_tensors_writes(tmp_path, kind, scheme, dtype):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    wide, holder = tiny.build(kind, 1).to(dtype), torch.nn.ModuleList()
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    names = [name.removesuffix("weight") for name in tensors if name.endswith("proj.weight")]
    for name in names:
        weight = tensors.pop(f"{name}weight")
        holder.append(torch.nn.Linear(*weight.T.shape, bias=False).requires_grad_(False))
        holder[-1].weight.data = weight
    settings = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]})
    quantization.apply_quantization_config(holder, settings)
    for layer in holder:
        groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
        found = calculate_qparams(groups.amin(2), groups.amax(2), layer.quantization_scheme.weights)
        for role, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, role):
                getattr(layer, role).data.copy_(value)
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = package.ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)

    values = dict(tensors)
    for name, layer in zip(names, holder, strict=True):
        state, own = dict(layer.state_dict()), layer.quantization_scheme
        tensors |= {name + role: tensor for role, tensor in state.items()}
        if scheme.startswith("W4"):  # It decodes in the dtype of the scales.
            state["weight_scale"] = state["weight_scale"].float()
        reader = package.BaseCompressor.get_value_from_registry(own.format)
        values[f"{name}weight"] = reader.decompress(state, own)["weight"]
    folder = tiny.write(tmp_path / "in", tensors, config)
    compressor.update_config(str(folder))
    assert_is(ng.from_pretrained(folder), tiny.load_wide(values, wide), scheme == "MXFP8")


@pytest.mark.parametrize(
    ("format", "kind", "dtype"),
    [
        *((format, "llama", torch.float16) for format in ("mxfp4", "mxfp8", "int4")),
        ("int4", "llama", torch.float32),
        *((format, "shared", torch.bfloat16) for format in ("mxfp4", "int4")),
    ],
    ids=str,
)
def test_transformers_loads_ours_to_the_same_weights(tmp_path, format, kind, dtype):
    pytest.importorskip("compressed_tensors")
    wide = tiny.build(kind, 1).to(dtype)
    out = tiny.quantize(tiny.save(wide, tmp_path / "wide"), tmp_path / "out", format)
    ours = tiny.widened(ng.from_pretrained(out), wide)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert tiny.distance(tiny.logits(theirs), tiny.logits(wide)) < (0.15 if "8" in format else 0.35)
    widen = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=widen)
    tiny.assert_same_weights(ours, theirs, rtol=2**-7)
    in_memory = ng.quantize_(tiny.build(kind, 1).to(dtype), format)
    tiny.assert_same_weights(
        tiny.widened(in_memory, wide), ours, rtol=2**-7 * (dtype != theirs.dtype)
    )


def test_int4_has_one_size_of_group_that_divides_every_k(tmp_path):
    source = tiny.save(tiny.build("phi3", 1), tmp_path / "wide")
    tensors, config = tiny.read(tiny.quantize(source, tmp_path / "out", "int4"))
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["weights"]["group_size"] == 64
    assert tensors["model.layers.0.self_attn.o_proj.weight_scale"].shape == (256, 4)


LAYER = "model.layers.0.mlp.down_proj"


def change(role, function):
    return lambda tensors: tensors.update({f"{LAYER}.{role}": function(tensors[f"{LAYER}.{role}"])})


def remove(role):
    return lambda tensors: tensors.pop(f"{LAYER}.{role}")


def add(name):
    return lambda tensors: tensors.update({name: torch.ones(384)})


@pytest.mark.parametrize(
    ("writer", "fault", "words"),
    [
        ("gptq", {"bits": 8}, "bits is 8"),
        ("gptq", {"group_size": 16}, "group_size is 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"quant_method": "awq"}, r"qweight has shape \[\d+, \d+\]; it should be"),
        ("gptq", {"quant_method": "fp8"}, "is INT4, but no scheme declares"),
        ("gptq", change("g_idx", lambda x: x.flip(0)), f"{LAYER}.g_idx reorders .*desc_act"),
        ("gptq", change("scales", lambda x: x / 0), f"{LAYER}.scales holds NaN or an infinity"),
        ("gptq", change("scales", lambda x: x[1:]), f"{LAYER}.scales has shape"),
        ("gptq", remove("qzeros"), f"{LAYER} is quantised, but has no qzeros"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", add("model.layers.0.mlp.act.scales"), "scaled activations are not supported"),
        ("modelopt-mxfp4", change("weight_scale", lambda x: x | 255), "weight_scale holds NaN"),
        ("modelopt-mxfp4", change("weight_scale", lambda x: x[:, 1:]), "weight_scale has shape"),
        ("modelopt-mxfp4", add(f"{LAYER}.pre_quant_scale"), "pre_quant_scale belongs to a scheme"),
        (
            "modelopt-mxfp4",
            {"quant_algo": "NVFP4", "group_size": 16},
            "is mxfp4, which .* not declare",
        ),
        ("minimax", change("weight_scale_inv", lambda x: x | 255), "weight_scale_inv holds NaN"),
    ],
)
def test_what_cannot_be_run_exactly_is_refused_by_name(tmp_path, writer, fault, words):
    tensors, config, _ = convert(tmp_path, "llama", writer)
    if callable(fault):
        fault(tensors)
    else:
        config["quantization_config"] = config["quantization_config"] | fault
    with pytest.raises(ValueError, match=words):
        ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config))
