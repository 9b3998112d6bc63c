"""Which layers get which format, so that transformers and the engines read the result."""

import copy
import logging
import re

import pytest
import torch
import torch.nn.utils.prune
import transformers
from torch.nn import Linear, Sequential

import families
import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.cli import main
from tiny_models import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")


@pytest.fixture
def run(tmp_path, capsys):
    """Quantise by the command; gives the tensors, the scheme and all that was printed."""

    def run(model, *options, **saving):
        tiny.save(model, tmp_path / "wide", **saving)
        capsys.readouterr()
        status = main(["quantize", str(tmp_path / "wide"), str(tmp_path / "out"), *options])
        said = "".join(capsys.readouterr())
        if status:
            assert not (tmp_path / "out").exists()
            return None, None, said
        tensors, config = tiny.read(tmp_path / "out")
        return tensors, config["quantization_config"], said

    return run


def narrow(tensors):
    return {name.rpartition(".")[0] for name in tensors if ".weight_scale" in name}


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


def is_listed(name, scheme):
    """vLLM's rule: the whole name, or in compressed-tensors a pattern."""
    if scheme["quant_method"] == "fp8":
        return name in scheme["ignored_layers"]
    return any(re.match(x[3:], name) if x[:3] == "re:" else x == name for x in scheme["ignore"])


def assert_both_read(folder, wide, bound=0.15):
    expected = families.logits(wide)
    theirs = type(wide).from_pretrained(folder, dtype=torch.bfloat16)
    for model in (theirs, ng.from_pretrained(folder)):
        assert tiny.distance(families.logits(model), expected) < bound


def llava():
    return families.build("llava", transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize(
    ("family", "sizes", "method"),
    [
        ("qwen3", {}, "fp8"),
        # SGLang would drop their scales of blocks.
        *((family, {}, "compressed-tensors") for family in ("llama", "mistral")),
        (
            "qwen3",
            {"hidden_size": 576, "num_attention_heads": 6, "head_dim": 96},
            "compressed-tensors",
        ),
        ("qwen3", {"intermediate_size": 192}, "compressed-tensors"),
        # transformers would read this in blocks, but engines cannot fuse k and v of 64 rows.
        ("qwen3", {"head_dim": 64, "num_key_value_heads": 1}, "compressed-tensors"),
    ],
)
def test_the_default_format_is_one_that_all_read(tmp_path, run, family, sizes, method):
    wide = families.build(family, **sizes)
    tensors, scheme, said = run(wide)
    assert (scheme["quant_method"], len(narrow(tensors))) == (method, 14)
    assert "warning" not in said
    assert_both_read(tmp_path / "out", wide)
    in_memory = families.logits(ng.quantize_(wide))
    assert torch.equal(in_memory, families.logits(ng.from_pretrained(tmp_path / "out")))


def test_block_fp8_by_name_is_written_at_any_size_with_a_warning(run):
    tensors, scheme, said = run(tiny.build("ragged"), "--format", "fp8-block")
    assert (scheme["quant_method"], len(narrow(tensors))) == ("fp8", 14)
    for who in ("transformers", "vLLM and SGLang"):
        assert f"warning: {who} cannot read block FP8 with a size that is no multiple" in said


def test_a_default_that_transformers_cannot_read_is_refused(run):
    tensors, _, said = run(tiny.build("gpt2"))
    assert tensors is None
    assert re.search("gpt2 is not written .* transformers cannot read .* --for narrowgemm$", said)


def options_in(said):
    return re.search("To quantise them, pass (.*)", said)[1].split()


def test_misread_experts_stay_wide_and_the_warning_says_how_to_get_them(tmp_path, run):
    wide = families.build("qwen3_moe")
    tensors, _, said = run(wide, "--format", "nvfp4")
    assert "stay wide: transformers cannot read NVFP4 experts" in said
    assert leaves(narrow(tensors)) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert_both_read(tmp_path / "out", wide, bound=0.35)
    assert options_in(said) == ["--for", "vllm", "--for", "sglang"]
    tensors, _, _ = run(wide, "--format", "nvfp4", "--overwrite", *options_in(said))
    assert "model.layers.0.mlp.experts.3.down_proj" in narrow(tensors)


def test_the_warning_offers_no_reader_that_would_misread_them_too(run):
    wide = families.build("gpt_oss")
    _, _, said = run(wide, "--format", "fp8-block", "--for=transformers", "--for=vllm")
    tensors, _, _ = run(wide, "--format", "fp8-block", "--overwrite", *options_in(said))
    assert "model.layers.0.mlp.experts.down_proj_scale_inv" in tensors


def test_the_warning_keeps_the_other_readers_that_were_asked_for(run):
    _, _, said = run(tiny.build("moe", 1), "--format=nvfp4", "--for=transformers", "--for=vllm")
    assert options_in(said) == ["--for", "vllm"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_transformers_runs_nvfp4_whatever_the_dtype_of_the_input(tmp_path, run, dtype):
    wide = llava().to(dtype)
    run(wide, "--format", "nvfp4")
    theirs = type(wide).from_pretrained(tmp_path / "out")
    assert tiny.distance(families.logits(theirs), families.logits(wide)) < 0.35
    run(wide, "--format", "nvfp4", "--for", "vllm", "--overwrite")
    assert ng.from_pretrained(tmp_path / "out").dtype == dtype


@pytest.mark.parametrize("format", FORMATS)
def test_towers_stay_wide_and_are_listed(run, format):
    wide = llava()
    tensors, scheme, said = run(wide, "--format", format)
    assert len(narrow(tensors)) == 14
    assert all(name.startswith("language_model.") for name in narrow(tensors))
    stored = [x[:-7] for x, t in tensors.items() if x.endswith(".weight") and t.ndim == 2]
    assert [x for x in stored if is_listed(x, scheme) == (x in narrow(tensors))] == []
    assert re.search("vision_tower.* vision or audio tower", said)

    names = tiny.narrow_layers(ng.quantize_(copy.deepcopy(wide), format))
    assert len(names) == 14
    assert all(".language_model." in name for name in names)
    everything = tiny.narrow_layers(ng.quantize_(wide, format, readers=["narrowgemm"]))
    assert any("vision_tower" in name for name in everything)


@pytest.mark.parametrize(
    ("family", "groups"),
    [
        ("qwen3_5_text", ["in_proj_qkv in_proj_z", "in_proj_b in_proj_a", "gate_proj up_proj"]),
        ("bert", ["query key value"]),
        ("lfm2", ["w1 w3", "q_proj k_proj v_proj"]),
    ],
)
def test_layers_that_engines_fuse_share_the_global_scale_of_their_largest(run, family, groups):
    wide = families.build(family)
    for index, module in enumerate(m for m in wide.modules() if isinstance(m, Linear)):
        module.weight.mul_(1 + index % 5)
    weights = copy.deepcopy(wide.state_dict())
    tensors, _, _ = run(wide, "--format", "nvfp4", max_shard_size="200KB")
    written = {name.removeprefix("model.language_"): value for name, value in tensors.items()}
    for group in map(str.split, groups):
        parent = next(name for name in weights if f".{group[0]}." in name).rsplit(".", 2)[0]
        amax = max(float(weights[f"{parent}.{leaf}.weight"].abs().max()) for leaf in group)
        for state in (written, ng.quantize_(copy.deepcopy(wide), "nvfp4").state_dict()):
            scales = [float(state[f"{parent}.{leaf}.weight_global_scale"]) for leaf in group]
            assert scales == pytest.approx([448 * 6 / amax] * len(group), rel=1e-6)


@pytest.mark.parametrize(
    ("family", "format", "skip", "wide_leaves", "why"),
    [
        ("llama", "fp8-block", "q_proj", "q_proj k_proj v_proj", "fuse it"),
        ("llama", "nvfp4", "up_proj", "gate_proj up_proj", "fuse it"),
        ("qwen3_5_text", "fp8-block", "", "in_proj_a in_proj_b", "whole blocks"),
        ("qwen3_5_text", "fp8-channel", "in_proj_z", "in_proj_qkv in_proj_z", "fuse it"),
        ("deepseek_v32", "fp8-channel", "", "weights_proj wk kv_b_proj", "build it wide"),
        ("mamba", "fp8-channel", "", "dt_proj", "reads its weight"),
        ("mixtral", "fp8-block", "w2", "experts", "skipped"),
        ("qwen3_moe", "fp8-channel", "experts.2", "experts", "skipped"),
    ],
)
def test_both_leave_the_same_layers_wide_and_say_why(
    tmp_path, run, caplog, family, format, skip, wide_leaves, why
):
    wide = families.build(family)
    _, _, said = run(wide, "--format", format, *(["--skip", skip] if skip else []))
    with caplog.at_level(logging.WARNING, "narrowgemm"):
        in_memory = ng.quantize_(wide, format, skip=skip.split())
    for model, report in ((ng.from_pretrained(tmp_path / "out"), said), (in_memory, caplog.text)):
        kinds = ((name, type(module)) for name, module in model.named_modules())
        left = [
            n for n, kind in kinds if re.fullmatch(r"Linear|(?!Fp8|Linear).*Experts", kind.__name__)
        ]
        assert leaves(left) == {"lm_head", *wide_leaves.split()}
        assert why in report


@pytest.mark.parametrize("format", FORMATS[:2])
def test_wide_stacks_are_listed_by_expert(tmp_path, capsys, format):
    wide = families.build("qwen3_5_moe_text")
    tensors, config = tiny.read(tiny.save(wide, tmp_path / "wide", save_original_format=False))
    for stack in ("gate_up_proj", "down_proj"):
        tensors[f"mtp.layers.0.mlp.experts.{stack}"] = tensors[
            f"model.layers.0.mlp.experts.{stack}"
        ]
    source = tiny.write(tmp_path / "with mtp", tensors, config)
    for skip, parents in (("experts", "model.0 model.1 mtp.0"), ("layers.1.mlp", "model.1 mtp.0")):
        written, config = tiny.read(tiny.quantize(source, tmp_path / skip, format, "--skip", skip))
        scheme = config["quantization_config"]
        for parent in parents.replace(".", ".layers.").split():
            for name in (f"{e}.{part}_proj" for e in range(4) for part in ("gate", "up", "down")):
                assert is_listed(f"{parent}.mlp.experts.{name}", scheme)
        assert not [name for name in narrow(written) if is_listed(name, scheme)]
        assert re.search(r"warning: the experts in model\S+ .*stay wide", capsys.readouterr().err)
        # Engines take all of a model's experts stacked, or all singly.
        stacks = [name for name, t in written.items() if t.ndim == 3 and "model.layers" in name]
        assert ("gate_up_proj" in leaves(stacks)) == (skip == "experts")
        assert_both_read(tmp_path / skip, wide)


@pytest.mark.parametrize("skip", ["experts", "layers.0.feed_forward"])
def test_llama_4s_wide_experts_are_written_as_transformers_builds_them(tmp_path, run, skip):
    wide = families.build("llama4_text")
    run(wide, "--format", "fp8-channel", "--skip", skip)
    assert_both_read(tmp_path / "out", wide)


@pytest.mark.parametrize(("family", "format"), [("dbrx", "fp8-block"), ("afmoe", None)])
def test_experts_that_stay_wide_get_a_warning(run, family, format):
    wide, words = families.build(family), r"the experts in \S+\.experts.* stay wide"
    assert re.search(f"warning: .*{words}", run(wide, *(["--format", format] if format else []))[2])
    with pytest.warns(ng.PerformanceWarning, match=words):
        ng.quantize_(wide, format)


def test_gemma_4s_experts_are_left_wide(tmp_path, run):
    sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    wide = families.build("gemma4_text", enable_moe_block=True, **sizes)
    said = run(wide, "--format", "fp8-channel")[2]
    assert re.search(r"the experts in \S+ and 1 more stay wide: transformers cannot read", said)
    assert_both_read(tmp_path / "out", wide, bound=0.25)  # Its norms amplify each branch's error.


class Reader(torch.nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.is_tied = is_tied
        self.plain, self.cast, self.trained, self.flagged = (Linear(32, 32) for _ in range(4))
        self.inner = torch.nn.ModuleList([Sequential(Linear(32, 32))])
        torch.nn.init.eye_(self.plain.weight)

    def forward(self, x):
        x = self.cast(self.plain(x).to(self.cast.weight.dtype))
        if self.training and x.requires_grad:
            x = x @ self.trained.weight
        if self.is_tied:
            x = x @ self.flagged.weight
        return self.finish(x)

    def finish(self, x):
        return x @ self.inner[0][0].weight


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_layer_whose_weight_is_read_in_inference_stays_wide(is_tied):
    model, x = Reader(is_tied).eval(), torch.randn(3, 32)
    expected = model(x)
    ng.quantize_(model, "nvfp4")
    assert set(tiny.narrow_layers(model)) == {"plain", "trained", *["flagged"] * (not is_tied)}
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_t5_runs_in_each_format():
    wide = families.build("t5", transformers.AutoModelForSeq2SeqLM)
    for format in FORMATS:
        logits = families.logits(ng.quantize_(copy.deepcopy(wide), format))
        assert tiny.distance(logits, families.logits(wide)) < (0.35 if format == "nvfp4" else 0.15)


def test_hooks_move_and_layers_that_compute_more_stay_wide():
    torch.manual_seed(0)
    model, x = Sequential(*(Linear(32, 32) for _ in range(3))), torch.randn(3, 32)
    model[0].register_forward_pre_hook(lambda _, args, kwargs: ((-args[0],), {}), with_kwargs=True)
    handle = model[0].register_forward_hook(lambda _, __, out: out * 9)
    torch.nn.utils.prune.l1_unstructured(model[1], "weight", 0.5)
    model[2].forward = lambda x: Linear.forward(model[2], x).relu()
    expected, first = model(x), model[0](x)
    assert list(tiny.narrow_layers(ng.quantize_(model))) == ["0"]
    assert (model(x) - expected).norm() < 0.06 * expected.norm()
    handle.remove()
    assert (model[0](x) * 9 - first).norm() < 0.06 * first.norm()


def test_a_peft_model_keeps_its_adapter():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(families.build("llama"), settings).eval()
    expected = families.logits(model)
    assert len(tiny.narrow_layers(ng.quantize_(model))) == 14
    assert tiny.distance(families.logits(model), expected) < 0.15


def test_wrong_readers_and_weights_without_values_are_refused():
    for readers in ("vllm", ["trtllm"]):
        with pytest.raises(ValueError, match="readers is"):
            ng.quantize_(Sequential(Linear(16, 16)), readers=readers)
    with pytest.raises(ValueError, match="0 is on the meta device"):
        ng.quantize_(Sequential(Linear(16, 16, device="meta")))
