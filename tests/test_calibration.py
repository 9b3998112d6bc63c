"""Calibration of tiny models, by the command and in place, judged on text that it did not see."""

import copy
import functools
import json
import random

import pytest
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.cli import main
from narrowgemm.conversion._readers import READERS
from narrowgemm.integrations.transformers._hollow import HollowModel
from narrowgemm.integrations.transformers._plan import Plan

pytest.importorskip("greenlet")
pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

TEXT = "".join(random.Random(0).choices(tiny.LETTERS[1:], k=640))
WINDOWS = torch.tensor([tiny.LETTERS.index(letter) for letter in TEXT]).view(-1, 1, 64)
OURS, ON_CPU = ("--for", "narrowgemm"), ("--device", "cpu")
_SMALL = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64}


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return str(path)


def small(kind):
    return tiny.build(kind, layers=1 + (kind == "deepseek"), **_SMALL)


def in_place(wide, format, data=None, **options):
    model = copy.deepcopy(wide)
    return ng.quantize_(model, format, readers=["narrowgemm"], calibrate=data, **options)


def error(model, wide):
    ours, theirs = tiny.logits(tiny.widened(model, wide)), tiny.logits(copy.deepcopy(wide).float())
    return tiny.distance(ours, theirs)


def assert_same_bytes(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for name in ours:
        both = (x[name].flatten().view(torch.uint8) for x in (ours, theirs))
        assert torch.equal(*both), name


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "int4"),
        ("gpt2", "fp8-block"),
        ("phi3", "mxfp8"),
        ("mixtral", "nvfp4"),
        ("llama4", "fp8-channel"),
        ("gpt_oss", "mxfp4"),
        ("deepseek", "fp8-block"),
    ],
)
def test_the_command_gains_on_other_text_as_quantize_does(tmp_path, text, kind, format):
    wide = small(kind).float()
    source = tiny.save(wide, tmp_path / "wide", max_shard_size="200kB")
    out = tiny.quantize(source, tmp_path / "out", format, *OURS, *ON_CPU, "--calibrate", text)
    assert {path.name for path in out.iterdir() if path.is_dir()} == set()
    loaded = ng.from_pretrained(out, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ours = in_place(wide, format, text, tokenizer=tokenizer)
    tiny.assert_same_weights(tiny.widened(loaded, wide), tiny.widened(ours, wide))
    assert error(loaded, wide) < 0.6 * error(in_place(wide, format), wide)


def test_a_model_on_its_device_gains_and_is_left_in_order(device):
    wide = small("mixtral").to(device).train()
    model = in_place(wide, "nvfp4", list(WINDOWS))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    wide, free = wide.eval(), in_place(wide, "nvfp4")
    assert error(model, wide) < 0.6 * error(free, wide)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8-block"])
def test_the_command_gains_on_a_gpu(tmp_path, text, format):
    wide = small("mixtral")
    source = tiny.save(wide, tmp_path / "wide")
    out = tiny.quantize(source, tmp_path / "out", format, *OURS, "--calibrate", text)
    assert error(ng.from_pretrained(out), wide) < 0.6 * error(in_place(wide, format), wide)


def test_an_expert_without_tokens_gets_the_search_without_data():
    wide = small("mixtral")
    router = wide.model.layers[0].mlp.gate
    ids = (torch.arange(64)[:, None] + torch.arange(2)) % 3
    router.register_forward_hook(lambda _m, _x, out: (*out[:-1], ids))
    stacks = [
        tiny.experts_of(in_place(wide, "nvfp4", data).model.layers[0].mlp.experts)
        for data in (list(WINDOWS), None)
    ]
    for ours, free in zip(*stacks, strict=True):
        assert [torch.equal(*pair) for pair in zip(ours, free, strict=True)] == [0, 0, 0, 1]


@pytest.mark.parametrize(("kind", "format"), [("llama", "fp8-channel"), ("mixtral", "nvfp4")])
def test_static_scales_are_those_of_the_largest_input(tmp_path, text, kind, format):
    wide = small(kind)
    source, options = tiny.save(wide, tmp_path / "wide"), ("--calibrate", text, *OURS, *ON_CPU)
    out = tiny.quantize(source, tmp_path / "out", format, *options, "--static-activations")
    tensors, config = tiny.read(out)
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] == ("local" if format == "nvfp4" else False)
    role = "input_global_scale" if format == "nvfp4" else "input_scale"
    layers = [key.removesuffix("weight_scale") for key in tensors if key.endswith("weight_scale")]
    assert all(tensors[layer + role].shape == (1,) for layer in layers)

    loaded = ng.from_pretrained(out, dtype=torch.float32)
    twin, seen = tiny.widened(loaded, wide), {}
    linears = [n for n, m in loaded.named_modules() if isinstance(m, ng.nn.QuantizedLinear)]
    for name in linears:
        twin.get_submodule(name).register_forward_pre_hook(
            lambda _, x, name=name: seen.update({name: float(x[0].abs().max())})
        )
    twin(WINDOWS[:, 0])
    for name in linears:
        expected = 2688 / seen[name] if format == "nvfp4" else seen[name] / 448
        assert float(tensors[f"{name}.{role}"]) == pytest.approx(expected, rel=2**-7), name
        assert loaded.get_submodule(name).input_scale == tensors[f"{name}.{role}"]
    assert tiny.distance(tiny.logits(loaded), tiny.logits(twin)) < 0.2


def test_the_commands_model_holds_no_weight_but_gives_one_that_is_read(tmp_path):
    wide = small("mixtral")
    checkpoint = Checkpoint(tiny.save(wide, tmp_path))
    hollow = HollowModel(
        checkpoint, Plan(checkpoint, "fp8-block", (), READERS), torch.device("cpu")
    )
    for layer in (*hollow.layers.values(), hollow.model.lm_head):
        assert all(x.untyped_storage().nbytes() == 4 for x in layer.parameters())
    name = "model.layers.0.self_attn.k_proj"
    assert torch.equal(hollow.layers[name].weight, wide.get_submodule(name).weight.float())


def test_eval_finds_the_original_of_a_calibrated_checkpoint_and_no_other(tmp_path, text, capsys):
    wide = small("llama")
    source = tiny.save(wide, tmp_path / "wide")
    out = tiny.quantize(source, tmp_path / "out", "nvfp4", "--calibrate", text)
    command = ["eval", str(out), text, "--tokens", "20", "--dtype", "float32"]
    assert main(command) == 0
    assert "unquantised (FP32)" in capsys.readouterr().out
    wide.model.layers[0].mlp.up_proj.weight[0, 0] *= 1.1
    tiny.save(wide, source)
    assert main(command) == 0
    assert "is not at hand" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, (), "No such file"),
        (b"", (), "gives 0 tokens; calibration needs 512"),
        (TEXT[:500].encode(), (), "gives 500 tokens; calibration needs 512"),
        (TEXT[:90].encode() * 99, (), "mostly repeats itself"),
        (b"\x89PNG" + bytes(range(256)), (), "is not Unicode text"),
        (TEXT.encode(), ("--static-activations",), "need fp8-channel or nvfp4, not fp8-block"),
        (TEXT.encode(), ("--static-activations", "--format", "fp8-channel"), "vLLM and SGLang"),
    ],
    ids=["missing", "empty", "short", "repeats", "binary", "static blocks", "static experts"],
)
def test_bad_input_is_refused_before_any_work(tmp_path, capsys, content, options, message):
    source, path = tiny.save(tiny.build("mixtral", layers=1), tmp_path / "wide"), tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    assert main(
        ["quantize", str(source), str(tmp_path / "out"), "--calibrate", str(path), *options]
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_every_form_of_the_same_text_gives_the_same_bytes(tmp_path):
    wide = small("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save(wide, tmp_path))
    calibrated = functools.partial(in_place, wide, "mxfp4", tokenizer=tokenizer, skip=["self_attn"])
    lines = f"{TEXT[:300]}\n{TEXT[301:]}"
    expected = calibrated([lines])
    (tmp_path / "windows.txt").write_text(lines, "utf-16", newline="\r\n")
    (tmp_path / "thrice.txt").write_text(lines * 3, "utf-8-sig")
    ids = torch.tensor(tokenizer(lines).input_ids).view(-1, 64)
    padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    padded = {name: torch.nn.functional.pad(x, (3, 0)) for name, x in padded.items()}
    rows = [{"text": lines, "id": 1}]
    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0]))
    files = (tmp_path / "windows.txt", str(tmp_path / "thrice.txt"), tmp_path / "rows.jsonl")
    for data in (*files, rows, padded):
        assert_same_bytes(calibrated(data), expected)


class Looped(torch.nn.Module):
    """Uses one layer twice, one for some batches only, and one never."""

    def __init__(self):
        super().__init__()
        self.twice, self.rarely, self.never = (torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.twice(input=self.twice(x))
        return self.rarely(x) if len(x) > 200 else x


def test_any_module_is_calibrated_as_far_as_it_runs(caplog):
    torch.manual_seed(0)
    wide, x = Looped(), torch.randn(800, 8) @ torch.randn(8, 64)
    model, free = in_place(wide, "int4", x[:500].split(300)), in_place(wide, "int4")
    assert "saw no input of never" in caplog.text
    assert torch.equal(model.never.dequantize(), free.never.dequantize())
    for name, rows in (("twice", x[500:]), ("rarely", wide.twice(wide.twice(x[500:])))):
        ours, before = (
            (rows @ (getattr(m, name).dequantize() - getattr(wide, name).weight).T).norm()
            for m in (model, free)
        )
        assert ours < 0.5 * before, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrate": []}, "calibrate is empty"),
        ({"calibrate": "text.txt"}, "pass the model's tokenizer"),
        ({"calibrate": [(1, 2)]}, "only texts, or only tensors"),
        ({"calibrate": torch.ones(9, 64) * torch.nan}, "the input of twice holds NaN"),
        ({"calibrate": {"y": torch.ones(9, 64)}}, "does not run on the data"),
        ({"calibrate": torch.ones(9, 32)}, "twice takes 64 features"),
        ({"calibrate": torch.ones(300, 64), "static_activations": True}, "no input of never"),
        ({"static_activations": True}, "needs calibrate"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = Looped()
    with pytest.raises(ValueError, match=message):
        ng.quantize_(model, "nvfp4", **options)
    assert all(type(x) is torch.nn.Linear and "forward" not in vars(x) for x in model.children())
