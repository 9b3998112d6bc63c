"""`narrowgemm quantize`, and what we and others make of the output."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.cli import main
from tiny_models import FORMATS, INDEX

PASSAGE = Path(__file__).parent / "data" / "passage.txt"
OURS_ALONE = ("--for", "narrowgemm")
pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")
MODELS = [
    *((kind, format) for kind in ("ragged", "gpt2", "shared") for format in FORMATS),
    *((kind, "fp8-block") for kind in ("phi3", "mixtral", "deepseek", "llama4", "gpt_oss")),
]


@pytest.fixture
def source(tmp_path):
    return tiny.save(tiny.build("llama"), tmp_path / "módel in", max_shard_size="600KB")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def restacked(values):
    """Llama 4's experts are written singly, and its own checkpoints hold transposed stacks."""
    stacked = {name: value for name, value in values.items() if ".experts." not in name}
    for parent in {name.partition(".experts.")[0] for name in values.keys() - stacked.keys()}:
        gate, up, down = (
            torch.stack([values[f"{parent}.experts.{e}.{part}_proj.weight"].T for e in range(4)])
            for part in ("gate", "up", "down")
        )
        stacked[f"{parent}.experts.gate_up_proj"] = torch.cat([gate, up], dim=2)
        stacked[f"{parent}.experts.down_proj"] = down
    return stacked


@pytest.mark.parametrize(("kind", "format"), MODELS)
def test_a_written_checkpoint_loads_to_its_values_and_runs(tmp_path, device, kind, format):
    wide = tiny.build(kind)
    source = tiny.save(wide, tmp_path / "wide", max_shard_size="500KB")
    out = tiny.quantize(source, tmp_path / "out", format, *OURS_ALONE)
    values, original = tiny.decode(tiny.read(out)[0]), tiny.read(source)[0]
    if (kind, format) == ("gpt2", "nvfp4"):
        values = {k: v.T if v.dtype == torch.float64 else v for k, v in values.items()}
    if kind == "llama4":
        values = restacked(values)
    assert values.keys() == original.keys()
    for name, value in values.items():
        is_layer = (
            re.search(r"(proj\w*|c_attn|c_fc|\.w\d)(\.weight)?$", name) and "bias" not in name
        )
        error = float((value - original[name]).norm() / original[name].norm().clamp_min(1e-9))
        assert 0.01 < error < (0.11 if format == "nvfp4" else 0.03) if is_layer else error == 0, (
            name
        )

    model, expected = ng.from_pretrained(out, device=device), tiny.load_wide(values, wide)
    tiny.assert_same_weights(tiny.widened(model, wide), expected)
    assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < 0.12
    is_fused = any(isinstance(module, ng.nn.GroupedExperts) for module in model.modules())
    assert is_fused == (kind in ("shared", "mixtral", "deepseek", "llama4", "gpt_oss"))

    in_memory = ng.quantize_(tiny.build(kind).to(device), format, readers=["narrowgemm"])
    tiny.assert_same_weights(tiny.widened(in_memory, wide), expected)
    assert model.generate(tiny.TOKENS.to(device), max_new_tokens=2).shape == (3, 11)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["moe", "llama4"])
def test_stacked_experts_give_what_quantising_in_memory_gives(tmp_path, kind, format):
    wide = tiny.build(kind, 1)
    source = tiny.save(wide, tmp_path / "wide", save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in tiny.read(source)[0])
    model = ng.from_pretrained(tiny.quantize(source, tmp_path / "out", format, *OURS_ALONE))
    expected = ng.quantize_(tiny.build(kind, 1), format, readers=["narrowgemm"])
    tiny.assert_same_weights(tiny.widened(model, wide), tiny.widened(expected, wide))


@pytest.mark.parametrize(
    ("kind", "format"), [*(("llama", f) for f in FORMATS), *(("moe", f) for f in FORMATS[:2])]
)
def test_transformers_loads_ours_to_the_same_weights(tmp_path, capsys, kind, format):
    wide = tiny.build(kind)
    readers = ("--for", "transformers", "--for", "vllm")
    out = tiny.quantize(tiny.save(wide, tmp_path / "wide"), tmp_path / "out", format, *readers)
    warnings = capsys.readouterr().err
    if format == "fp8-block":
        pytest.importorskip("accelerate")
        widen = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        pytest.importorskip("compressed_tensors")
        widen = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=widen)
    ours = tiny.widened(ng.from_pretrained(out), wide)
    # They round each step to bfloat16.
    tiny.assert_same_weights(ours, theirs, rtol=2**-6)
    assert "warning" not in warnings


@pytest.mark.parametrize("format", FORMATS[1:])
def test_compressed_tensors_decodes_our_experts_to_the_same_weights(tmp_path, format):
    package = pytest.importorskip("compressed_tensors")
    wide = tiny.build("moe")
    source = tiny.save(wide, tmp_path / "wide")
    out = tiny.quantize(source, tmp_path / "out", format, "--for", "vllm")
    tensors, config = tiny.read(out)
    settings = package.QuantizationConfig.model_validate(config["quantization_config"])
    compressor = package.BaseCompressor.get_value_from_registry(settings.format)
    for layer in [name.removesuffix("weight_scale") for name in tensors if "weight_scale" in name]:
        state = {k.removeprefix(layer): tensors.pop(k) for k in list(tensors) if layer in k}
        state = compressor.decompress(state, settings.config_groups["group_0"])
        tensors[f"{layer}weight"] = state["weight"]
    ours = tiny.widened(ng.from_pretrained(out), wide)
    tiny.assert_same_weights(ours, tiny.load_wide(tensors, wide), rtol=2**-6)


def test_skips_shared_scales_companions_and_the_report(tmp_path, capsys, source):
    for name in ("config.json", INDEX, "tokenizer_config.json", "generation_config.json"):
        text = (source / name).read_text().replace("\n", "\r\n")
        (source / name).write_bytes(text.encode("utf-8-sig"))
    before = contents(source)
    skips = ["--skip", "layers.0.mlp", "--skip", "o_*"]
    out = tiny.quantize(source, tmp_path / "new" / "où t", "nvfp4", *skips)
    assert contents(source) == before

    tensors, config = tiny.read(out)
    packed = {name.removesuffix(".weight_packed") for name in tensors if "packed" in name}
    assert len(packed) == 9
    assert not any("0.mlp" in name or "o_proj" in name for name in packed)
    wide = {name for name, m in tiny.build("llama").named_modules() if type(m) is torch.nn.Linear}
    assert set(config["quantization_config"]["ignore"]) - {"model.embed_tokens"} == wide - packed
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        names = (f"model.layers.1.{part}_proj.weight_global_scale" for part in group)
        assert len({float(tensors[name]) for name in names}) == 1
    assert json.loads((out / INDEX).read_text())["weight_map"].keys() == tensors.keys()
    assert transformers.AutoTokenizer.from_pretrained(out)("tea").input_ids == [2, 1, 3]

    output = capsys.readouterr().out
    assert f"{sum(t.nbytes for t in tensors.values()) / 1e6:.1f} MB for" in output
    values, original = tiny.decode(tensors), tiny.build("llama").state_dict()
    pairs = {
        name: (values[f"{name}.weight"], original[f"{name}.weight"].double()) for name in packed
    }
    error, worst = max(((a - b).norm() / b.norm(), name) for name, (a, b) in pairs.items())
    assert re.search(r"(model\S+) +(\S+%)", output).groups() == (worst, f"{error:.2%}")


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def edit_json(name, change):
    def damage(folder):
        value = json.loads((folder / name).read_text())
        change(value)
        (folder / name).write_text(json.dumps(value))

    return damage


def set_last_weight(value):
    def damage(folder):
        name = "model.layers.1.mlp.up_proj.weight"
        path = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
        tensors = safetensors.torch.load(path.read_bytes())
        tensors[name][5, 5] = value
        safetensors.torch.save_file(tensors, path)

    return damage


def point_index_at(place):
    return edit_json(INDEX, lambda index: index["weight_map"].update({"lm_head.weight": place}))


def leave_only_a_pickle(folder):
    (folder / INDEX).rename(folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: first_shard(f).unlink(), r"00001-of-\d+.safetensors is missing"),
        (lambda f: first_shard(f).write_bytes(first_shard(f).read_bytes()[:-9]), "is truncated"),
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {'), "index.json is not valid JSON"),
        (set_last_weight(math.nan), r"layers.1.mlp.up_proj.weight .*holds NaN"),
        (set_last_weight(-math.inf), r"layers.1.mlp.up_proj.weight .*infinity"),
        (point_index_at("../other.safetensors"), "not a file inside its folder"),
        (point_index_at("/other.safetensors"), "not a file inside its folder"),
        (leave_only_a_pickle, "pickled weights are never read"),
        (edit_json("config.json", lambda c: c.update(model_type="new")), "code is never run"),
        (
            edit_json("config.json", lambda c: c.update(intermediate_size=64)),
            "proj.weight has shape",
        ),
        (
            edit_json("config.json", lambda c: c.update(num_hidden_layers=3)),
            "no tensor for .*layers.2",
        ),
    ],
)
def test_damage_gets_one_line_and_leaves_nothing(tmp_path, capsys, source, damage, words):
    damage(source)
    capsys.readouterr()
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1
    assert re.fullmatch(f"narrowgemm: .*{words}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


_PEAK = """
import re, sys
from narrowgemm.cli import main
for folder in sys.argv[1:]:
    assert main(["quantize", folder, folder + "-out", "--format", "nvfp4"]) == 0
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_peak_memory_stays_level_with_ten_times_the_shards(tmp_path):
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not report peak memory")
    tensors, config = tiny.read(tiny.save(tiny.build("llama", 1), tmp_path / "wide"))
    for name in (name for name in tensors if "mlp" in name):
        tensors[name] = tensors[name].repeat((1, 8) if "down" in name else (8, 1))
    config["intermediate_size"] *= 8
    for shards in (3, 30):
        # In this order each shard gets one layer's worth.
        layers = {k.replace(".0.", f".{i}."): v for k, v in tensors.items() for i in range(shards)}
        tiny.write(tmp_path / str(shards), layers, config | {"num_hidden_layers": shards}, shards)
    command = [sys.executable, "-c", _PEAK, tmp_path / "3", tmp_path / "30"]
    # By default glibc raises this threshold as blocks are freed, and then keeps some by chance.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    output = subprocess.check_output(command, text=True, env=environment)
    few, many = map(int, re.findall(r"peak (\d+)", output))
    # The input grows by 138 MB and the output by 39.
    assert (many - few) * 1024 < 25e6


def perplexities(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    rows = re.findall(r"(?m)^([a-z][\w-]+).* (\d+\.\d{3}) ", capsys.readouterr().out)
    return {name: float(value) for name, value in rows}


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_block_fp8_costs_a_real_model_under_3_percent_of_perplexity(tmp_path, capsys, name):
    if main(["quantize", name, str(tmp_path / "out")]) != 0:
        message = capsys.readouterr().err
        assert "the Hub did not give it" in message
        pytest.skip(message)
    found = perplexities(capsys, tmp_path / "out", PASSAGE, "--tokens", 256, "--device", "cpu")
    assert found["unquantised"] < 40
    assert found["quantised"] == pytest.approx(found["unquantised"], rel=0.03)


def test_a_refusal_that_naming_the_format_lifts_says_so(tmp_path, capsys):
    source = tiny.save(tiny.build("gpt2", 1), tmp_path / "wide")
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1
    assert "Pass --format fp8-block" in capsys.readouterr().err
    tiny.quantize(source, tmp_path / "out", "fp8-block")
