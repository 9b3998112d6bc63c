"""`narrowgemm quantize` and `eval`, and what we and others make of the output."""

import errno
import json
import math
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
MODELS = [
    *((kind, format) for kind in ("ragged", "gpt2", "shared") for format in FORMATS),
    *((kind, "fp8-block") for kind in ("phi3", "mixtral", "deepseek", "llama4", "gpt_oss")),
]


@pytest.fixture
def source(tmp_path):
    return tiny.save(tiny.build("llama"), tmp_path / "módel in", max_shard_size="600KB")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("kind", "format"), MODELS)
def test_a_written_checkpoint_loads_to_its_values_and_runs(tmp_path, device, kind, format):
    wide = tiny.build(kind)
    source = tiny.save(wide, tmp_path / "wide", max_shard_size="500KB")
    out = tiny.quantize(source, tmp_path / "out", format)
    values, original = tiny.decode(tiny.read(out)[0]), tiny.read(source)[0]
    if (kind, format) == ("gpt2", "nvfp4"):
        values = {k: v.T if v.dtype == torch.float64 else v for k, v in values.items()}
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
    is_fused = any(isinstance(module, ng.nn.Fp8Experts) for module in model.modules())
    assert is_fused == (kind in ("shared", "mixtral", "deepseek") and format != "nvfp4")

    in_memory = ng.quantize_(tiny.build(kind).to(device), format)
    tiny.assert_same_weights(tiny.widened(in_memory, wide), expected)
    assert model.generate(tiny.TOKENS.to(device), max_new_tokens=2).shape == (3, 11)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["moe", "llama4"])
def test_stacked_experts_give_what_quantising_in_memory_gives(tmp_path, kind, format):
    wide = tiny.build(kind, 1)
    source = tiny.save(wide, tmp_path / "wide", save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in tiny.read(source)[0])
    model = ng.from_pretrained(tiny.quantize(source, tmp_path / "out", format))
    expected = ng.quantize_(tiny.build(kind, 1), format)
    tiny.assert_same_weights(tiny.widened(model, wide), tiny.widened(expected, wide))


@pytest.mark.parametrize(
    ("kind", "format"), [*(("llama", f) for f in FORMATS), *(("moe", f) for f in FORMATS[:2])]
)
def test_transformers_loads_ours_to_the_same_weights(tmp_path, capsys, kind, format):
    wide = tiny.build(kind)
    out = tiny.quantize(tiny.save(wide, tmp_path / "wide"), tmp_path / "out", format)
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
    out = tiny.quantize(tiny.save(wide, tmp_path / "wide"), tmp_path / "out", format)
    tensors, config = tiny.read(out)
    settings = package.QuantizationConfig.model_validate(config["quantization_config"])
    compressor = package.BaseCompressor.get_value_from_registry(settings.format)
    for layer in [name.removesuffix("weight_scale") for name in tensors if "weight_scale" in name]:
        state = {k.removeprefix(layer): tensors.pop(k) for k in list(tensors) if layer in k}
        state = compressor.decompress(state, settings.config_groups["group_0"])
        tensors[f"{layer}weight"] = state["weight"]
    ours = tiny.widened(ng.from_pretrained(out), wide)
    tiny.assert_same_weights(ours, tiny.load_wide(tensors, wide), rtol=2**-6)


@pytest.mark.parametrize(
    ("kind", "format", "words"),
    [
        ("ragged", "fp8-block", "no multiple of 128"),
        ("gpt2", "fp8-channel", "transposed"),
        ("moe", "nvfp4", "global scales"),
    ],
)
def test_it_warns_of_layers_that_transformers_misreads(tmp_path, capsys, kind, format, words):
    tiny.quantize(tiny.save(tiny.build(kind), tmp_path / "wide"), tmp_path / "out", format)
    assert re.search(f"warning: .*{words}.*transformers", capsys.readouterr().err)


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


def test_nothing_is_overwritten_unasked(tmp_path, capsys, source):
    out = tiny.quantize(source, tmp_path / "out", "fp8-block")
    (out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for arguments, words in [
        ([source, out], "pass --overwrite"),
        ([source, source, "--overwrite"], "within the input"),
        ([source, source / "inner"], "within the input"),
        ([source, out / "notes.txt", "--overwrite"], "is a file"),
        ([out, tmp_path / "again"], "already quantised"),
        ([tmp_path / "absent", tmp_path / "again"], "does not exist"),
        ([source, tmp_path / "again", "--skip", "mpl"], "'mpl' to skip matches no"),
    ]:
        assert main(["quantize", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert contents(tmp_path) == before

    tiny.quantize(tiny.save(tiny.build("llama"), tmp_path / "one"), out, "nvfp4", "--overwrite")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


def test_an_unfinished_output_never_looks_complete(tmp_path, capsys, monkeypatch, source):
    out, save_file = tmp_path / "out", safetensors.torch.save_file
    seen = []

    def fill_the_disk(tensors, path, metadata):
        # What a kill at this moment would leave.
        seen.extend(path.name for path in out.rglob("*"))
        if "00003-of" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        save_file(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", fill_the_disk)
        assert main(["quantize", str(source), str(out)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert any("00002-of" in name for name in seen)
    assert not {"config.json", INDEX} & set(seen)
    assert not out.exists()

    (out / ".partial-killed").mkdir(parents=True)
    assert not list(tiny.quantize(source, out, "fp8-block").glob(".partial*"))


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
    few, many = map(int, re.findall(r"peak (\d+)", subprocess.check_output(command, text=True)))
    # The input grows by 138 MB and the output by 39.
    assert (many - few) * 1024 < 25e6


def perplexities(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments)]) == 0
    rows = re.findall(r"(?m)^([a-z][\w-]+).* (\d+\.\d{3}) ", capsys.readouterr().out)
    return {name: float(value) for name, value in rows}


def test_eval_agrees_with_transformers_loss_and_finds_the_original(tmp_path, capsys, source):
    text = "the sun shines on the hill\nand the wind is cold"
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    ids = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    model = tiny.build("llama")
    windows = [ids[:, start : start + 21] for start in (0, 20, 40)]
    loss = sum(float(model(w, labels=w).loss) * (w.numel() - 1) for w in windows) / (len(text) - 1)

    options = [tmp_path / "text", "--context", 20, "--device", "cpu"]
    found = perplexities(capsys, source, *options)
    assert list(found) == ["unquantised", *FORMATS]
    assert len(set(found.values())) == 4
    assert found["unquantised"] == pytest.approx(math.exp(loss), rel=2e-3)

    out = tiny.quantize(source, tmp_path / "out", "nvfp4")
    expected = {"unquantised": found["unquantised"], "quantised": found["nvfp4"]}
    assert perplexities(capsys, out, *options) == expected
    moved = source.rename(tmp_path / "moved")
    assert perplexities(capsys, out, *options) == {"quantised": found["nvfp4"]}
    assert perplexities(capsys, out, *options, "--baseline", moved) == expected

    for data, words in [(b"t", "gives 1 tokens"), (b"caf\xe9 ", "is not Unicode")]:
        (tmp_path / "text").write_bytes(data)
        assert main(["eval", str(out), str(tmp_path / "text")]) == 1
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_block_fp8_costs_a_real_model_under_3_percent_of_perplexity(tmp_path, capsys, name):
    if main(["quantize", name, str(tmp_path / "out")]) != 0:
        message = capsys.readouterr().err
        assert "the Hub did not give it" in message
        pytest.skip(message)
    found = perplexities(capsys, tmp_path / "out", PASSAGE, "--tokens", 256, "--device", "cpu")
    assert found["unquantised"] < 40
    assert found["quantised"] == pytest.approx(found["unquantised"], rel=0.03)
