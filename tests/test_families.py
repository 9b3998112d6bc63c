"""Each family of causal language model is read right by transformers and by us, or is refused.

`--all-families` tries every one that transformers has, and prints the counts.
"""

import copy
import functools
import json
import re
import shutil
import warnings

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import families
import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.cli import main
from narrowgemm.nn._convert import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# Each has a trait of its own. True marks those that are refused.
SAMPLE = {
    ("llama", None): False,
    ("gpt2", None): False,
    ("gpt_oss", None): True,
    ("gemma3", None): False,
    ("llama4_text", None): False,
    ("deepseek_v32", None): False,
    ("qwen3_5_moe", None): False,
    ("granitemoe", None): False,
    ("nemotron_h", None): False,
    ("mamba", None): False,
    ("hrm_text", None): True,
    ("lfm2_moe", None): False,
    ("dbrx", None): False,
    ("sarvam_moe", None): False,
    ("falcon", None): False,
    ("hy_v4", None): False,
    ("inkling2_text", "fp8-block"): False,
    ("llama4_text", "fp8-block"): False,
    ("llama4_text", "nvfp4"): False,
    ("gemma4_text", "nvfp4"): False,
    ("gpt_oss", "fp8-channel"): True,
    ("gpt2", "fp8-channel"): True,
    ("granitemoe", "fp8-block"): False,
    ("falcon", "fp8-block"): False,
    ("mamba", "nvfp4"): False,
    ("falcon_mamba", None): False,
    ("nemotron_h", "nvfp4"): False,
    ("olmo2", "mxfp4"): False,
}
FOUR_BITS = ("nvfp4", "mxfp4", "int4")
# The most that rounding changes a weight. Under their best scales MXFP4 costs these 11.2%, and INT4
# nearly 12% where one group spans a whole uneven row.
WEIGHT_ERRORS = {"nvfp4": 0.11, "mxfp4": 0.12, "int4": 0.125}
_OURS = (ng.nn.QuantizedLinear, ng.nn.GroupedExperts)


def pytest_generate_tests(metafunc):
    cases = list(SAMPLE)
    if metafunc.config.getoption("--all-families"):
        names = families.causal_families()
        cases = [(name, format) for name in names for format in (None, *FORMATS)]
    metafunc.parametrize(("name", "format"), cases)


def error(actual, expected):
    return float((actual.detach().float() - expected.float()).norm() / expected.float().norm())


def tolerance(wide, is_four_bit):
    """Twice what noise of the format's size costs this family's logits, which some amplify."""
    noisy = copy.deepcopy(wide)
    torch.manual_seed(0)
    for weight in (weight for weight in noisy.parameters() if weight.ndim > 1):
        weight.mul_(1 + torch.randn_like(weight) * (0.095 if is_four_bit else 0.027))
    return 2 * tiny.distance(families.logits(noisy), families.logits(wide))


def check_transformers(out, wide, format, bound):
    theirs, report = type(wide).from_pretrained(out, dtype=torch.bfloat16, output_loading_info=True)
    assert not report["missing_keys"]
    assert tiny.distance(families.logits(theirs), families.logits(wide)) < bound
    # The logits could hide a few layers.
    expected = dict(wide.named_parameters())
    for name, value in theirs.named_parameters():
        if name in expected and expected[name].any():
            assert error(value, expected[name]) < WEIGHT_ERRORS.get(format, 0.03), name


def check_transformers_on_a_gpu(out, wide, monkeypatch):
    """There it keeps block FP8, so exactly the quantised weights must land in its FP8 modules."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    theirs, report = type(wide).from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if "scale_inv" in key]
    for name, value in theirs.named_parameters():
        owner = theirs.get_submodule(name.rpartition(".")[0])
        assert value.dtype != tiny.E4M3 or isinstance(owner, (FP8Linear, FP8Experts)), name


def check_ours(model, wide, is_four_bit, bound):
    """Also give each of our modules the input that the wide one got."""
    calls = []
    modules = {n: m for n, m in model.named_modules() if isinstance(m, _OURS)}
    twin = copy.deepcopy(wide)
    for name in modules.keys() & dict(twin.named_modules()):
        twin.get_submodule(name).register_forward_hook(
            lambda _, inputs, out, name=name: calls.append(copy.deepcopy((name, inputs, out)))
        )
    assert tiny.distance(families.logits(model), families.logits(twin)) < bound
    assert calls
    for name, inputs, out in calls:
        is_linear = isinstance(modules[name], ng.nn.QuantizedLinear)
        # Experts are two GEMMs, and the error of a few dozen outputs varies widely.
        most = (0.13 if is_four_bit else 0.05) * (1 if is_linear and out.numel() > 256 else 2)
        assert not out.any() or error(modules[name](*inputs), out) < most, name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's model and its folder, or why there is none. Its formats share them."""

    @functools.lru_cache(1)
    def save(name):
        folder = tmp_path_factory.getbasetemp() / "wide family"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return families.saved(name, folder), folder
        except LookupError as fault:
            return None, str(fault)

    return save


def test_a_family_is_right_in_both_or_refused(
    tmp_path, capsys, monkeypatch, record_property, saved, name, format
):
    tally = {}
    record_property("tally", tally)

    def count(outcome):
        tally[f"families in {format or 'the default format'}, {outcome}"] = 1

    wide, source = saved(name)
    if wide is None:
        assert (name, format) not in SAMPLE or name not in transformers.CONFIG_MAPPING, source
        pytest.skip(source)
    bound = tolerance(wide, format in FOUR_BITS)
    check_for_us_alone(tmp_path, capsys, source, wide, format, bound)
    count("right for narrowgemm alone")
    out, options = tmp_path / "out", ["--format", format] if format else []
    capsys.readouterr()
    status = main(["quantize", str(source), str(out), *options])
    said = capsys.readouterr().err
    assert bool(status) == SAMPLE.get((name, format), bool(status)), said
    if status:
        assert not out.exists()
        assert re.search("is not written as .*transformers.* cannot read|holds no layer", said)
        count("refused")
        return

    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    is_warned = format == "fp8-block" and "transformers cannot read block FP8 with a size" in said
    if not is_warned:
        check_transformers(out, wide, format, bound)
        if settings["quant_method"] == "fp8" and not settings.get("dequantize"):
            check_transformers_on_a_gpu(out, wide, monkeypatch)
    model = ng.from_pretrained(out, dtype=torch.bfloat16)
    check_ours(model, wide, format in FOUR_BITS, bound)
    if "To quantise them" not in said:
        in_memory = ng.quantize_(copy.deepcopy(wide), format)
        assert torch.equal(families.logits(in_memory), families.logits(model))
    outcome = "right in both, with wide experts" if "experts in" in said else "right in both"
    count("written with the warning of sizes" if is_warned else outcome)


def check_for_us_alone(folder, capsys, source, wide, format, bound):
    """The command, `quantize_`, quantising while loading, and saving all give the same model."""
    flags = ["--for", "narrowgemm", *(["--format", format] if format else [])]
    assert main(["quantize", str(source), str(folder / "ours"), *flags]) == 0
    model = ng.from_pretrained(folder / "ours", dtype=torch.bfloat16)
    check_ours(model, wide, format in FOUR_BITS, bound)
    in_memory = ng.quantize_(copy.deepcopy(wide), format, readers=["narrowgemm"])
    if "To quantise them" in capsys.readouterr().err:
        check_ours(model := in_memory, wide, format in FOUR_BITS, bound)
    in_memory.save_pretrained(folder / "saved")
    settings = ng.NarrowGemmConfig(format, readers=["narrowgemm"])
    options = {"dtype": torch.bfloat16}  # Some families would declare float32.
    loaded = type(wide).from_pretrained(source, quantization_config=settings, **options)
    expected = families.logits(model)
    for other in (in_memory, loaded, ng.from_pretrained(folder / "saved", **options)):
        assert torch.equal(families.logits(other), expected)
