"""PEFT's adapters over quantised models, against PEFT itself over the same weights."""

import json

import pytest
import safetensors.torch
import torch

import narrowgemm as ng
import tiny_models as tiny
from graphs import capture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
Q = "model.layers.0.self_attn.q_proj"
SETTINGS = {
    "llama": [
        {
            "r": 5,
            "lora_alpha": 10,
            "target_modules": ["q_proj", "v_proj", "embed_tokens", "lm_head"],
        },
        {
            "r": 16,
            "use_rslora": True,
            "target_modules": r".*\.1\.mlp\..*_proj",
            # In sorted order, since some releases of PEFT sort the keys as they save them.
            "rank_pattern": {".*up_proj": 3, r"mlp\..*": 9},
            "alpha_pattern": {"down_proj": 20, "proj": 99},
        },
    ],
    "gpt2": [{"r": r, "target_modules": [name]} for r, name in ((4, "c_attn"), (12, "c_proj"))],
    # Its shared expert gets the tokens flattened.
    "shared": [{"r": r, "target_modules": ["shared_expert_gate", "o_proj"]} for r in (4, 8)],
}


def write_adapter(folder, factors, **settings):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": tensor for name, tensor in factors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def factors(name=Q, n=256, k=256):
    return {
        f"{name}.lora_A.weight": torch.randn(4, k) / 16,
        f"{name}.lora_B.weight": torch.randn(n, 4),
    }


@pytest.mark.parametrize(
    ("kind", "format", "dtype"),
    [
        ("llama", "fp8-block", torch.bfloat16),
        ("llama", "nvfp4", torch.float16),
        ("gpt2", "nvfp4", torch.float32),
        ("shared", "nvfp4", torch.bfloat16),
    ],
)
def test_each_sequence_gets_what_peft_gives_it(tmp_path, device, kind, format, dtype):
    peft = pytest.importorskip("peft")
    model = ng.quantize_(tiny.build(kind), format).to(device, dtype)
    adapters, expected = ng.Adapters(model, slots=3, max_rank=16), []
    for slot, settings in enumerate(SETTINGS[kind]):
        config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=kind == "gpt2", **settings)
        theirs = peft.get_peft_model(tiny.widened(model, tiny.build(kind)), config).eval()
        theirs.save_pretrained(tmp_path / str(slot))
        expected.append(tiny.logits(theirs))
        adapters.load(slot, tmp_path / str(slot))
    plain = tiny.logits(model)
    with adapters.use([1, None, 0]):
        mixed = tiny.logits(model)
        model.generate(tiny.TOKENS.to(device), max_new_tokens=2, num_beams=2)
    tolerance = 0.13 if format == "fp8-block" else 0.02
    for sequence, slot in ((0, 1), (2, 0)):
        assert tiny.distance(mixed[sequence], expected[slot][sequence]) < tolerance
        assert tiny.distance(plain[sequence], expected[slot][sequence]) > 3 * tolerance
    assert tiny.distance(mixed[1], plain[1]) < 0.01
    assert torch.equal(tiny.logits(model), plain)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_follows_the_slots_and_their_contents(tmp_path, device, compiled):
    torch.manual_seed(0)
    model = ng.quantize_(torch.nn.Sequential(torch.nn.Linear(64, 48))).to(device)
    adapters, pair = ng.Adapters(model, 2), factors("0", 48, 64)
    adapters.load(0, write_adapter(tmp_path / "first", factors("0", 48, 64)))
    x = torch.randn(3, 2, 64, device=device).bfloat16()
    plain, slots = model(x), torch.tensor([0, 0, 0], device=device)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with adapters.use(slots):
        out = run(x)
        replay = capture(lambda: out.copy_(run(x)), device)
        adapters.load(1, write_adapter(tmp_path / "second", pair))
        adapters.unload(0)
        slots.copy_(torch.tensor([0, 1, -1]))
        replay()
    a, b = (factor.to(device) for factor in pair.values())
    assert torch.equal(out[::2], plain[::2])
    torch.testing.assert_close(
        out[1].float(), plain[1] + 2 * x[1].float() @ a.T @ b.T, rtol=0.02, atol=0.05
    )


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        (factors(), {"use_dora": True}, "use_dora"),
        (factors(), {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (factors() | {f"{Q}.base_layer.bias": torch.ones(256)}, {"bias": "all"}, "bias = 'all'"),
        (factors(), {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        (factors(), {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        (factors(), {"peft_type": "IA3"}, "peft_type"),
        (factors(), {"r": 8}, "gives it rank 8"),
        (factors(), {"lora_alpha": "8"}, "should be a number"),
        (factors(k=128), {}, r"as \[256, 128\]"),
        (factors("model.layers.7.mlp.up_proj"), {}, "layers.7"),
        (factors() | {"model.norm.weight": torch.zeros(256)}, {}, "model.norm.weight"),
        (factors() | {"lm_head.base_layer.weight": torch.zeros(17, 256)}, {}, "lm_head.weight"),
        (factors() | {f"{Q}.lora_magnitude_vector": torch.ones(256)}, {}, "lora_magnitude_vector"),
        (dict(list(factors().items())[:1]), {}, "only one of"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_the_slot_kept(tmp_path, tensors, settings, words):
    model = ng.quantize_(tiny.build("llama", 1))
    adapters = ng.Adapters(model, 1)
    adapters.load(0, write_adapter(tmp_path / "good", factors()))
    with adapters.use([0]):
        before = tiny.logits(model)
        with pytest.raises(ValueError, match=words):
            adapters.load(0, write_adapter(tmp_path / "bad", tensors, **settings))
        assert torch.equal(tiny.logits(model), before)


def test_misuse_is_refused(tmp_path):
    model, folder = tiny.build("llama", 1), write_adapter(tmp_path / "adapter", factors())
    with pytest.raises(ValueError, match="has rank 4; max_rank is 2"):
        ng.Adapters(model, 1, max_rank=2).load(0, folder)
    adapters = ng.Adapters(model, 2)
    adapters.load(0, folder)
    with pytest.raises(ValueError, match="slot 1 holds no adapter"), adapters.use([0, 1, 0]):
        pass
    with pytest.raises(ValueError, match="3 sequences, but 2 slots"), adapters.use([0, 0]):
        tiny.logits(model)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ValueError, match="pickled weights are never read"):
        adapters.load(1, folder)
