"""A quantised model is a transformers model like any other: its options, saving, and PEFT."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import families
import narrowgemm as ng
import tiny_models as tiny
from test_models_read import BLOCK_FP8, convert

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

AUTO = transformers.AutoModelForCausalLM
OURS_ALONE = {"readers": ["narrowgemm"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A wide model with routed and shared experts, and the same in block FP8."""
    root = tmp_path_factory.mktemp("native")
    wide = tiny.save(tiny.build("shared"), root / "wide", max_shard_size="500KB")
    return wide, tiny.quantize(wide, root / "fp8", "fp8-block", "--for", "narrowgemm")


def run_python(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_importing_narrowgemm_changes_nothing():
    run_python("-c", "import sys, narrowgemm; assert 'transformers' not in sys.modules")
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    assert ng.NarrowGemmConfig().quant_method == "narrowgemm"
    ours = [
        name for name, kind in AUTO_QUANTIZER_MAPPING.items() if "narrowgemm" in kind.__module__
    ]
    assert ours == ["narrowgemm"]


def test_transformers_options_are_honoured(folders, tmp_path):
    expected = tiny.logits(ng.from_pretrained(folders[1], attn_implementation="eager"))
    for path in folders[1].iterdir():
        name = path.name.replace("index.json", "index.v.json")
        (tmp_path / "inner").mkdir(exist_ok=True)
        (tmp_path / "inner" / name).write_bytes(path.read_bytes())
    model, report = ng.from_pretrained(
        tmp_path,
        subfolder="inner",
        variant="v",
        revision="main",
        attn_implementation="eager",
        dtype="auto",
        use_cache=False,
        output_loading_info=True,
        local_files_only=True,
        trust_remote_code=False,
        low_cpu_mem_usage=True,
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert torch.equal(tiny.logits(model), expected)
    assert model.float().dtype == torch.float32
    with pytest.raises(TypeError, match="atn_implementation"):
        ng.from_pretrained(folders[1], atn_implementation="eager")
    with pytest.raises(ValueError, match="already quantised"):
        ng.from_pretrained(folders[1], quantization_config=ng.NarrowGemmConfig())


def test_a_name_on_the_hub_is_fetched_at_its_revision_and_kept(folders, monkeypatch):
    revisions = set()

    def download(_, revision=None, **__):
        revisions.add(revision)
        return folders[1]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    # PEFT writes this name into an adapter's files.
    assert ng.from_pretrained("org/name", revision="v2").name_or_path == "org/name"
    assert revisions == {"v2"}


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("placement", ["one", "auto", "cpu", "disk"])
def test_a_device_map_changes_no_result(folders, tmp_path, device, placement, is_wide):
    pytest.importorskip("accelerate")
    main = 0 if device == "cuda" else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), main)
    places |= {"model.layers.1": placement, "model.norm": main, "lm_head": main}
    options = {"device_map": {"one": device, "auto": "auto"}.get(placement, places)}
    options |= {"offload_folder": tmp_path} if placement == "disk" else {}
    if is_wide:
        settings = ng.NarrowGemmConfig("fp8-block", **OURS_ALONE)
        model = AUTO.from_pretrained(folders[0], quantization_config=settings, **options)
    else:
        model = ng.from_pretrained(folders[1], **options)
    expected = tiny.logits(ng.from_pretrained(folders[1], device=model.device))
    # An offloaded MLP runs layer by layer, which rounds once more.
    assert tiny.distance(tiny.logits(model), expected) < (
        0.03 if model.device.type == "cuda" else 1e-6
    )
    held = {x.device.type for x in model.model.layers[1].mlp.experts.buffers()}
    assert held == {"cpu" if placement in ("cpu", "disk") else model.device.type}


def test_an_automatic_device_map_counts_the_quantised_size(folders, tmp_path):
    pytest.importorskip("accelerate")
    size = sum(tensor.nbytes for tensor in tiny.read(folders[1])[0].values())
    settings = ng.NarrowGemmConfig("fp8-block", **OURS_ALONE)
    for share, is_offloaded in ((1.6, False), (0.7, True)):
        options = {"device_map": "auto", "max_memory": {"cpu": int(size * share)}}
        for model in (
            ng.from_pretrained(folders[1], offload_folder=tmp_path, **options),
            AUTO.from_pretrained(folders[0], quantization_config=settings, **options),
        ):
            assert ("disk" in getattr(model, "hf_device_map", {}).values()) == is_offloaded


def test_tensors_that_are_in_no_safetensors_file_are_quantised_once_loaded():
    wide, settings = tiny.build("moe", 1), ng.NarrowGemmConfig("nvfp4", skip=["o_proj"])
    state = {"config": wide.config, "state_dict": wide.state_dict()}
    model = type(wide).from_pretrained(None, quantization_config=settings, **state)
    assert torch.equal(
        tiny.logits(model), tiny.logits(ng.quantize_(wide, "nvfp4", skip=["o_proj"]))
    )


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", None), ("llama", "nvfp4"), ("ragged", None), ("mixtral", None), ("llama4", "nvfp4")],
)
def test_what_is_saved_loads_here_and_in_transformers(tmp_path, kind, format):
    wide = tiny.build(kind, 1)
    model = ng.quantize_(tiny.build(kind, 1), format)
    model.save_pretrained(tmp_path / "first", max_shard_size="200KB")
    ng.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path / "second")), tiny.logits(model))
    theirs = AUTO.from_pretrained(tmp_path / "second")
    assert tiny.distance(tiny.logits(theirs), tiny.logits(tiny.widened(model, wide))) < 0.08


@pytest.mark.parametrize(
    "writer", ["e8m0", "64x64", "static", "modelopt-w4a4", "modelopt-w4a16", "modelopt-mixed"]
)
def test_another_writers_checkpoint_is_saved_with_its_meaning(tmp_path, writer):
    folder = tiny.write(tmp_path / "in", *convert(tmp_path, "shared", writer)[:2])
    model = ng.from_pretrained(folder)
    expected = tiny.logits(model)
    (folder / tiny.INDEX).unlink()
    model.save_pretrained(folder)
    assert torch.equal(tiny.logits(ng.from_pretrained(folder)), expected)


def test_transformers_refuses_a_saved_model_that_it_would_misread(tmp_path, caplog):
    model = ng.quantize_(tiny.build("moe", 1), "nvfp4")
    model.save_pretrained(tmp_path)
    assert "transformers cannot read NVFP4 experts" in caplog.text
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path)), tiny.logits(model))
    with pytest.raises(ValueError, match="quant_method"):
        AUTO.from_pretrained(tmp_path)
    ng.quantize_(tiny.build("moe", 1), "nvfp4", readers=["vllm"]).save_pretrained(tmp_path)
    assert tiny.read(tmp_path)[1]["quantization_config"]["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(
    ("part", "format"),
    [("model", "nvfp4"), ("model.layers", "fp8-block"), ("model.layers.1.mlp", "int4")],
)
def test_a_model_is_saved_with_its_scheme_when_only_a_part_was_given(tmp_path, part, format):
    wide, model = tiny.build("llama"), tiny.build("llama")
    ng.quantize_(model.get_submodule(part), format)
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path)), tiny.logits(model))
    theirs = AUTO.from_pretrained(tmp_path)
    assert tiny.distance(tiny.logits(theirs), tiny.logits(tiny.widened(model, wide))) < 0.02
    assert not hasattr(wide, "hf_quantizer")


@pytest.mark.parametrize(
    ("name", "part"), [("sarvam_moe", "model.layers"), ("rwkv", "rwkv.blocks")]
)
def test_a_part_keeps_wide_what_its_model_rearranges_or_reads(tmp_path, name, part):
    model, whole = families.build(name), families.build(name)
    ng.quantize_(model.get_submodule(part), "fp8-channel", **OURS_ALONE)
    ng.quantize_(whole, "fp8-channel", **OURS_ALONE)
    assert tiny.narrow_layers(model).keys() == tiny.narrow_layers(whole).keys()
    model.save_pretrained(tmp_path)
    assert torch.equal(families.logits(ng.from_pretrained(tmp_path)), families.logits(model))


def test_saving_names_layers_that_other_readers_need_wide(tmp_path, caplog):
    whole, model = tiny.build("deepseek", 1), tiny.build("deepseek", 1)
    ng.quantize_(whole, "nvfp4").save_pretrained(tmp_path / "whole")
    assert "Other readers" not in caplog.text
    ng.quantize_(model.model.layers, "nvfp4")
    model.save_pretrained(tmp_path / "part")
    assert "Other readers need model.layers.0.self_attn.kv_b_proj wide" in caplog.text


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_saving_names_the_dtype_that_transformers_needs(tmp_path, caplog, format):
    wide = tiny.build("llama", 1)
    model = ng.quantize_(tiny.build("llama", 1), format)
    model.save_pretrained(tmp_path)
    assert "dtype=" not in caplog.text
    model.float().save_pretrained(tmp_path)
    assert "dtype=torch.bfloat16" in caplog.text
    theirs = AUTO.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert tiny.distance(tiny.logits(theirs), tiny.logits(tiny.widened(model, wide))) < 0.08


@pytest.mark.parametrize("earlier", [None, "fp8-block"])
def test_an_earlier_save_is_not_loaded_in_place_of_the_last(tmp_path, earlier):
    old, new = tiny.build("llama", 1), ng.quantize_(tiny.build("llama", 1), "nvfp4")
    (ng.quantize_(old, earlier) if earlier else old).save_pretrained(tmp_path / "out")
    new.save_pretrained(tmp_path / "out", max_shard_size="100KB")
    with pytest.raises(ValueError, match=r"two checkpoints .* model\.safetensors"):
        ng.from_pretrained(tmp_path / "out")
    # Two forms of one checkpoint are no fault, nor is the index that a single file's save leaves.
    new.save_pretrained(tmp_path / "single")
    shutil.copy(tmp_path / "single" / "model.safetensors", tmp_path / "out")
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path / "out")), tiny.logits(new))
    ng.quantize_(last := tiny.build("llama", 1), "int4").save_pretrained(tmp_path / "out")
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path / "out")), tiny.logits(last))


def test_a_model_can_be_copied_and_pickled(folders, tmp_path):
    model = ng.from_pretrained(folders[1])
    torch.save(model, tmp_path / "whole")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "whole", weights_only=False)):
        assert torch.equal(tiny.logits(twin), tiny.logits(model))
    assert pickle.loads(pickle.dumps(ng.NarrowGemmConfig("nvfp4"))).format == "nvfp4"


@pytest.mark.parametrize(("kind", "use_dora"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_peft_runs_over_a_quantised_model_and_refuses_to_merge(tmp_path, kind, use_dora):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(
        r=8, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora
    )
    wide = peft.get_peft_model(tiny.build(kind, 1), settings).eval()
    wide.save_pretrained(tmp_path)
    base = ng.quantize_(tiny.build(kind, 1), "fp8-block")
    plain = tiny.logits(base)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    adapted = tiny.logits(model)
    assert tiny.distance(adapted, tiny.logits(wide)) < 0.1 < 0.5 < tiny.distance(adapted, plain)
    for safe_merge in (False, True):
        with pytest.raises(ng.UnsupportedError, match="nothing can be merged"):
            model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(tiny.logits(model), adapted)
    assert torch.equal(tiny.logits(model.unload()), plain)


def test_transformers_loads_an_adapter_over_a_quantised_model(folders, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    wide = peft.get_peft_model(tiny.build("shared"), settings).eval()
    wide.save_pretrained(tmp_path)
    model = ng.from_pretrained(folders[1])
    model.load_adapter(tmp_path)
    assert tiny.distance(tiny.logits(model), tiny.logits(wide)) < 0.15


def in_blocks(wide, folder, is_chosen):
    """A block FP8 checkpoint of some of a model's matrices, as another program would write it."""
    tensors, config = tiny.read(tiny.save(wide, folder / "wide"))
    for name in [x for x, tensor in tensors.items() if tensor.ndim == 2 and is_chosen(x)]:
        tensors[name], tensors[f"{name}_scale_inv"], _ = tiny.to_blocks(tensors[name])
    return tiny.write(folder / "in", tensors, config | {"quantization_config": BLOCK_FP8})


@pytest.mark.parametrize(
    ("family", "stored", "held"),
    [
        ("deepseek_v4", ("wo_a", "wo_b"), "o_a_proj"),
        ("falcon", ("self_attention", "mlp"), "query_key_value"),
        ("deepseek_v32", ("weights_proj",), "weights_proj"),
        ("mamba", ("dt_proj",), "dt_proj"),
        ("t5", (".wo.",), "wo"),
        ("nemotron_h", (".experts.",), "experts"),
    ],
)
def test_stored_layers_that_are_read_or_derived_keep_their_behaviour(
    tmp_path, family, stored, held
):
    wide = families.build(family, *[transformers.AutoModelForSeq2SeqLM] * (family == "t5"))
    model = ng.from_pretrained(in_blocks(wide, tmp_path, lambda x: any(y in x for y in stored)))
    name, module = next(each for each in tiny.narrow_layers(model).items() if held in each[0])
    own = wide.get_submodule(name)
    assert isinstance(module, type(own)) or held == "experts"
    assert sum(x.nbytes for x in module.buffers()) < 0.6 * sum(x.nbytes for x in own.parameters())
    assert tiny.distance(families.logits(model), families.logits(wide)) < 0.15


def test_loading_peaks_at_the_quantised_size_and_one_shard(tmp_path):
    wide = tiny.build("moe", 8, hidden_size=1024, moe_intermediate_size=1024)
    source = tiny.save(wide, tmp_path / "wide", max_shard_size="100MB")
    ours = tiny.quantize(source, tmp_path / "ours", "fp8-block")
    small = tiny.save(tiny.build("moe", 1), tmp_path / "small")
    script = Path(__file__).with_name("peak_of_loading.py")
    peaks = json.loads(run_python(script, small, source, ours).splitlines()[-1])
    size = sum(path.stat().st_size for path in ours.glob("*.safetensors"))
    for folder, peak in zip((source, ours), peaks, strict=True):
        shard = max(path.stat().st_size for path in folder.glob("*.safetensors"))
        assert 0.5 * size < peak < size + shard, (folder.name, peak, size, shard)


def test_tensor_and_expert_parallelism_on_two_ranks(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = Path(__file__).with_name("parallel_ranks.py")
    assert "all agree" in run_python(*torchrun, "--nproc-per-node", "2", script, tmp_path)
