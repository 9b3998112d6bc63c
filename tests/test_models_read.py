"""`from_pretrained` on checkpoints that other programs write."""

import json
import re

import pytest
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm._checker import decode_nvfp4
from tiny_models import E4M3

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
STATIC_FP8 = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
UP = "model.layers.0.mlp.up_proj"
AMAX = 7.0  # Of the activations, by their static scales.


def blocks(name="weight_scale_inv", block=(128, 128), store=lambda s: s, round_scale=lambda s: s):
    def convert(weight):
        codes, scale, values = tiny.to_blocks(weight, block, round_scale)
        return {"weight": codes, name: store(scale)}, values

    return convert


def per_tensor(name, input_name, shape):
    def convert(weight):
        codes, scale, values = tiny.to_blocks(weight, weight.shape)
        static = torch.full(shape, AMAX / 448)
        return {"weight": codes, name: scale.view(shape), input_name: static}, values

    return convert


def per_channel(weight):
    codes, scale, values = tiny.to_blocks(weight, (1, weight.shape[1]), torch.Tensor.half)
    return {"weight": codes, "weight_scale": scale.flatten(), "k_scale": torch.ones(())}, values


def modelopt_nvfp4(weight, static=True):
    factor = weight.float().abs().max() / 2688
    codes, scale = ng.quantize_nvfp4(weight, 1 / factor, layout="linear")
    tensors = {"weight": codes, "weight_scale": scale.view(E4M3), "weight_scale_2": factor}
    tensors |= {"input_scale": torch.tensor(AMAX / 2688)} if static else {}
    return tensors, decode_nvfp4(codes, scale) * factor


def mixed(weight):
    """By shape: k and v stay wide, the down projection is NVFP4, and the rest is FP8."""
    n, k = weight.shape
    if n == 96:
        return {"weight": weight}, weight
    return modelopt_nvfp4(weight, static=False) if n < k else per_channel(weight)


def power_of_two(scale):
    return scale.log2().ceil().exp2()


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "absent*"]}


WRITERS = {
    "deepseek": (blocks(), BLOCK_FP8 | {"fmt": "e4m3", "weight_per_tensor": False}),
    "angelslim": (blocks(store=torch.squeeze, round_scale=torch.Tensor.bfloat16), BLOCK_FP8),
    "e8m0": (
        blocks("scale", store=lambda s: s.to(torch.float8_e8m0fnu), round_scale=power_of_two),
        BLOCK_FP8 | {"scale_fmt": "ue8m0"},
    ),
    "undeclared": (blocks("weight_scale"), None),
    "64x64": (blocks(block=(64, 64)), BLOCK_FP8 | {"weight_block_size": [64, 64]}),
    "48x256": (blocks(block=(48, 256)), BLOCK_FP8 | {"weight_block_size": [48, 256]}),
    "static": (per_tensor("weight_scale_inv", "activation_scale", (1,)), STATIC_FP8),
    "modelopt-static": (per_tensor("weight_scale", "input_scale", ()), modelopt("FP8")),
    "modelopt-channel": (per_channel, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt-w4a4": (modelopt_nvfp4, modelopt("NVFP4")),
    "modelopt-w4a16": (lambda w: modelopt_nvfp4(w, False), modelopt("W4A16_NVFP4")),
    "modelopt-mixed": (mixed, modelopt("MIXED_PRECISION")),
}


def convert(tmp_path, kind, writer, prepare=lambda tensors: None):
    """A checkpoint's tensors and configuration, and the wide tensors that they mean."""
    source, config = tiny.read(tiny.save(tiny.build(kind, 1), tmp_path / "wide"))
    prepare(source)
    to_tensors, settings = WRITERS[writer]
    tensors, values = {}, dict(source)
    for name, tensor in source.items():
        if name.endswith("proj.weight"):
            stored, values[name] = to_tensors(tensor)
            tensors |= {name.removesuffix("weight") + role: t for role, t in stored.items()}
        else:
            tensors[name] = tensor
    return tensors, config | ({"quantization_config": settings} if settings else {}), values


def assert_loads(folder, kind, values, device="cpu", tolerance=0.08):
    wide, model = tiny.build(kind, 1), ng.from_pretrained(folder, device=device)
    expected = tiny.load_wide(values, wide)
    tiny.assert_same_weights(tiny.widened(model, wide), expected)
    assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < tolerance
    assert tiny.narrow_layers(model)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    return model


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", ["ragged", "shared"])
def test_every_scheme_loads_to_its_values(tmp_path, device, kind, writer):
    tensors, config, values = convert(tmp_path, kind, writer)
    folder = tiny.write(tmp_path / "in", tensors, config, shards=3)
    model = assert_loads(folder, kind, values, device, 0.3 if "w4a4" in writer else 0.08)
    for layer in tiny.narrow_layers(model).values():
        if isinstance(layer, ng.nn.GroupedExperts):
            continue
        if "static" in writer:
            assert float(layer.input_scale) == pytest.approx(AMAX / 448)
        if "w4a4" in writer:
            assert float(layer.input_global_scale) == pytest.approx(2688 / AMAX)
    if kind == "ragged":
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert getattr(model.get_submodule(UP), "pow2_scales", False) == (writer == "e8m0")


def test_prefixes_stray_tensors_zero_blocks_and_modelopts_own_file(tmp_path):
    tensors, config, values = convert(tmp_path, "ragged", "deepseek")
    tensors[f"{UP}.weight"].view(torch.uint8)[:128, 128:] = 0x7F
    tensors[f"{UP}.weight_scale_inv"][0, 1] = values[f"{UP}.weight"][:128, 128:] = 0
    tensors |= {k.replace("layers.0", "layers.61"): v for k, v in tensors.items()}
    tensors |= {
        "mtp.fc.weight": torch.ones(2, 2),
        "model.layers.0.self_attn.v_scale": torch.ones(1),
    }
    tensors = {re.sub(r"^model\.", "model.language_model.", k): v for k, v in tensors.items()}
    config["attn_implementation"] = "some-account/some-kernel"
    assert_loads(tiny.write(tmp_path / "fp8", tensors, config), "ragged", values)

    tensors, config, values = convert(tmp_path, "ragged", "modelopt-w4a16")
    del config["quantization_config"]
    folder = tiny.write(tmp_path / "fp4", tensors, config)
    settings = {"producer": {}, "quantization": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_loads(folder, "ragged", values)
    settings["quantization"]["quant_algo"] = "NVFP4_AWQ"
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: quant_algo is 'NVFP4_AWQ'"):
        ng.from_pretrained(folder)


@pytest.mark.parametrize("writer", ["deepseek", "modelopt-w4a16"])
def test_projections_that_are_fused_on_disk_are_parted(tmp_path, writer):
    groups = {
        "self_attn.qkv": ["self_attn.q", "self_attn.k", "self_attn.v"],
        "mlp.gate_up": ["mlp.gate", "mlp.up"],
    }
    keys = {
        f"model.layers.0.{fused}_proj.{role}": [f"model.layers.0.{p}_proj.{role}" for p in parts]
        for fused, parts in groups.items()
        for role in (["weight", "bias"] if "qkv" in fused else ["weight"])
    }

    def fuse(tensors):
        for fused, parts in keys.items():
            tensors[fused] = torch.cat([tensors.pop(part) for part in parts])

    tensors, config, values = convert(tmp_path, "ragged", writer, fuse)
    shapes = tiny.build("ragged", 1).state_dict()
    for fused, parts in keys.items():
        values |= zip(parts, values.pop(fused).split([len(shapes[p]) for p in parts]), strict=True)
    assert_loads(tiny.write(tmp_path / "in", tensors, config), "ragged", values)


def test_a_wide_expert_among_quantised_ones(tmp_path):
    tensors, config, values = convert(tmp_path, "moe", "deepseek")
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    tensors[name] = values[name] = values[name].bfloat16()
    del tensors[f"{name}_scale_inv"]
    assert_loads(tiny.write(tmp_path / "in", tensors, config), "moe", values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_never_widened(tmp_path, dtype):
    tensors, config, _ = convert(tmp_path, "moe", "deepseek")
    model = ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config), dtype=dtype)
    assert model.dtype == model.model.layers[0].self_attn.q_proj.weight.dtype == dtype
    held = [t for m in tiny.narrow_layers(model).values() for t in (*m.buffers(), *m.parameters())]
    assert sum(t.nbytes for t in held) == sum(t.nbytes for k, t in tensors.items() if "proj" in k)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16"])
@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_we_load_what_compressed_tensors_writes(tmp_path, kind, scheme):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import (
        QuantizationConfig,
        QuantizationStatus,
        apply_quantization_config,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    # Its layers are linear ones, so the experts are laid out singly, as in the checkpoint.
    wide, holder = tiny.build(kind, 1), torch.nn.Module()
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide"))
    layers = {}
    for name in [name.removesuffix(".weight") for name in tensors if "proj.weight" in name]:
        weight = tensors.pop(f"{name}.weight")
        layers[name] = torch.nn.Linear(*weight.T.shape, bias=False).requires_grad_(False)
        layers[name].weight.data = weight
        holder.add_module(name.replace(".", "/"), layers[name])
    apply_quantization_config(holder, QuantizationConfig(config_groups={scheme: ["Linear"]}))
    for layer in layers.values():
        weight, arguments = layer.weight.data, layer.quantization_scheme.weights
        grid = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        amax = weight.abs().view(grid[0], -1, grid[1], weight.shape[1] // grid[1]).amax((1, 3))
        whole = generate_gparam(-amax.max(), amax.max()) if "NVFP4" in scheme else None
        scale = calculate_qparams(-amax, amax, arguments, global_scale=whole)[0]
        for role, value in [
            ("weight_scale", scale.view(layer.weight_scale.shape)),
            ("weight_global_scale", whole),
            ("input_scale", torch.tensor(AMAX / 448)),
            ("input_global_scale", torch.tensor(2688 / AMAX)),
        ]:
            if hasattr(layer, role):
                getattr(layer, role).data.copy_(value)
        layer.quantization_status = QuantizationStatus.FROZEN
    # As llm-compressor saves it with `save_compressed=False`: wide weights beside their scales.
    frozen = {name.replace("/", "."): t.clone() for name, t in holder.state_dict().items()}
    unrounded = tiny.write(tmp_path / "frozen", tensors | frozen, config)
    package.ModelCompressor.from_pretrained_model(
        holder, quantization_format="dense"
    ).update_config(str(unrounded))
    for layer in layers.values():
        layer.quantization_scheme.format = None
    compressor = package.ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    narrow = {name.replace("/", "."): t.clone() for name, t in holder.state_dict().items()}
    folder = tiny.write(tmp_path / "in", tensors | narrow, config)
    compressor.update_config(str(folder))
    compressor.decompress_model(holder)
    theirs = tiny.load_wide(tensors | {f"{k}.weight": v.weight for k, v in layers.items()}, wide)

    model = ng.from_pretrained(folder)
    tiny.assert_same_weights(tiny.widened(model, wide), theirs, rtol=2**-6)
    assert tiny.distance(tiny.logits(model), tiny.logits(theirs)) < (
        0.3 if scheme == "NVFP4" else 0.08
    )
    rounded = ng.from_pretrained(unrounded)
    tiny.assert_same_weights(tiny.widened(rounded, wide), tiny.widened(model, wide), rtol=0)
    assert torch.equal(tiny.logits(rounded), tiny.logits(model))
    layer = model.model.layers[0].self_attn.q_proj
    static = layer.input_global_scale if "NVFP4" in scheme else layer.input_scale
    assert (static is not None) == (scheme in ("FP8", "NVFP4"))


@pytest.mark.parametrize(
    ("kind", "block"),
    # It leaves weights wide that blocks do not divide, as in the last two, beside unset scales.
    [("llama", 128), ("moe", 128), ("shared", 128), ("ragged", 64)],
)
def test_we_load_the_block_fp8_that_transformers_writes(tmp_path, monkeypatch, kind, block):
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    wide, load = tiny.build(kind, 1), transformers.AutoModelForCausalLM.from_pretrained
    # Quantising is plain torch. Only running the result would need the GPU that it asks for.
    with monkeypatch.context() as patch:
        patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        settings = transformers.FineGrainedFP8Config(weight_block_size=(block, block))
        narrow = load(tiny.save(wide, tmp_path / "wide"), quantization_config=settings)
    narrow.save_pretrained(tmp_path / "in")
    state = narrow.state_dict()
    values = {name: tensor for name, tensor in state.items() if "_scale" not in name}
    for name in [name for name, tensor in values.items() if tensor.dtype == E4M3]:
        scale = tiny.spread(state[f"{name}_scale_inv"], values[name].shape, (block, block))
        values[name] = values[name].double() * scale
    assert_loads(tmp_path / "in", kind, values)


def compressed(weights=None, **settings):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"} | (weights or {})
    groups = {"g": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (BLOCK_FP8 | {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (BLOCK_FP8 | {"weight_block_size": [64, 128]}, "for blocks of 64 x 128"),
        (BLOCK_FP8 | {"activation_scheme": "static"}, "has no input_scale"),
        ("fp8", "malformed"),
        (compressed({"type": "int"}), r"g\.weights\.type is 'int'"),
        (compressed({"symmetric": False}), "symmetric is False"),
        (compressed(format="int-quantized"), "format is 'int-quantized'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(transform_config={"config_groups": {"r": {}}}), "transform_config"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, settings, words):
    tensors, config, _ = convert(tmp_path, "llama", "deepseek")
    folder = tiny.write(tmp_path / "in", tensors, config | {"quantization_config": settings})
    with pytest.raises(ValueError, match=words):
        ng.from_pretrained(folder)


def with_nan(tensor):
    return tensor.float().index_fill(0, torch.tensor(1), torch.nan).to(tensor.dtype)


@pytest.mark.parametrize(
    ("writer", "role", "change", "words"),
    [
        ("deepseek", "weight_scale_inv", None, "has no weight_scale_inv"),
        ("deepseek", "weight_scale_inv", torch.t, r"has shape \[2, 3\]; it should be \[3, 2\]"),
        ("deepseek", "weight_scale_inv", torch.flatten, r"has shape \[6\]"),
        ("deepseek", "weight_scale_inv", torch.max, r"has shape \[\]"),
        ("deepseek", "weight_scale_inv", with_nan, "holds NaN"),
        ("deepseek", "weight_scale_inv", torch.neg, "negative"),
        ("deepseek", "weight", None, "has no weight"),
        ("deepseek", "weight", with_nan, "holds NaN"),
        ("deepseek", "weight", torch.t, "has shape"),
        ("deepseek", "weight", torch.Tensor.bfloat16, "has dtype torch.bfloat16"),
        ("deepseek", "weight_g_idx", lambda _: torch.arange(4), "not supported"),
        ("deepseek", "weight_zero_point", lambda _: torch.ones(1), "not supported"),
        ("modelopt-w4a4", "pre_quant_scale", lambda _: torch.ones(256), "not supported"),
        ("modelopt-w4a4", "weight_scale_2", None, "has no weight_global_scale or weight_scale_2"),
        ("modelopt-w4a4", "input_scale", None, "has no input_global_scale or input_scale"),
        ("modelopt-w4a4", "input_scale", torch.zeros_like, "is 0"),
        ("modelopt-w4a4", "weight_scale", lambda scale: scale[:, ::2], "has shape"),
        ("modelopt-w4a4", "weight_scale", with_nan, "NaN"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, writer, role, change, words):
    tensors, config, _ = convert(tmp_path, "llama", writer)
    old = tensors.pop(f"{UP}.{role}", None)
    tensors |= {f"{UP}.{role}": change(old)} if change else {}
    with pytest.raises(ValueError, match=f"{UP}.*{words}"):
        ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config))


@pytest.mark.parametrize("name", ["model.norm", "experts.2.up_proj", "self_attn.q_proj"])
def test_a_missing_layer_is_not_filled_with_random_numbers(tmp_path, name):
    tensors, config, _ = convert(tmp_path, "moe", "deepseek")
    tensors = {key: tensor for key, tensor in tensors.items() if name not in key}
    with pytest.raises(ValueError, match=f"has no .*{name}"):
        ng.from_pretrained(tiny.write(tmp_path / "in", tensors, config))


def test_tensors_after_an_unpadded_header_are_realigned(tmp_path):
    tensors, config, values = convert(tmp_path, "llama", "deepseek")
    (path,) = tiny.write(tmp_path / "in", tensors, config).glob("*.safetensors")
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes(
        (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :]
    )
    assert_loads(path.parent, "llama", values)
