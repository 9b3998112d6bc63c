"""PEFT's adapters over quantised models, against PEFT itself over the same weights."""

import asyncio
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import narrowgemm as ng
import tiny_models as tiny
from graphs import capture
from lora_files import Q, factors, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SLOW = r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\3\4\5\6\7\8\9\d"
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
        (factors(), {"init_lora_weights": "astra"}, "init_lora_weights = 'astra'"),
        (factors(), {"init_lora_weights": "of_next_year"}, "init_lora_weights"),
        (factors(), {"use_of_next_year": True}, "use_of_next_year"),
        (factors(), {"shift": 0}, "shift"),
        (factors(), {"kasa_config": {}}, "kasa_config"),
        (factors(), {"enable_lora": [True, False, True]}, "enable_lora"),
        (factors(), {"bias": "some"}, "bias"),
        (factors(), {"target_modules": [3]}, "target_modules"),
        (factors(), {"target_modules": ["v_proj"]}, "none remains"),
        (factors(), {"rank_pattern": {"(": 4}}, "rank_pattern.*malformed"),
        (factors(), {"alpha_pattern": {SLOW: 4}}, "alpha_pattern.*too long"),
        (factors(), {"exclude_modules": "((a{999}){999}){999}"}, "exclude_modules.*too large"),
        (factors(), {"lora_alpha": 10**400}, "should be a number"),
        (factors(), {"lora_alpha": 1e300}, "too large for float32"),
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
    with pytest.raises(ValueError, match=r"these folders hold an adapter: .*adapter$"):
        adapters.load(1, tmp_path)
    for slots, words in (([0, 1], "slot 1 holds no"), ([7], "slot 7"), ([0.5], "int32 or int64")):
        with pytest.raises(ValueError, match=words), adapters.use(torch.tensor(slots)):
            pass


@pytest.fixture
def small(tmp_path):
    """A model of one layer, its adapters, an input, and the output for each slot."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 48)).bfloat16().requires_grad_(False)
    adapters, x = ng.Adapters(model, 2), torch.randn(2, 3, 64).bfloat16()
    expected = {None: model(x).float()}
    for slot in range(2):
        pair = factors("0", 48, 64)
        adapters.load(slot, write_adapter(tmp_path / str(slot), pair))
        a, b = pair.values()
        expected[slot] = expected[None] + 2 * x.float() @ a.T @ b.T
    return model, adapters, x, expected


def assert_close(actual, expected):
    assert (actual.float().cpu() - expected).norm() < 0.03 * expected.norm()


def test_adapters_outlast_quantising_casting_and_moving(tmp_path, small, device):
    model, adapters, x, expected = small
    wide = weakref.ref(model[0].weight)
    with adapters.use([0]):
        ng.quantize_(model)
        assert_close(model(x), expected[0])
    gc.collect()
    assert wide() is None
    for dtype in (torch.float16, torch.float32, torch.bfloat16):
        model.to(device, dtype)
        with torch.inference_mode(), adapters.use([1]):
            assert_close(model[0](x=x.to(device, dtype)), expected[1])
        adapters.load(0, tmp_path / "0")
    adapters.load(0, tmp_path / "1")
    with adapters.use([0]):
        assert_close(model(x.to(device)), expected[1])


def test_a_module_that_is_replaced_keeps_its_adapters(small):
    model, adapters, x, expected = small
    state, model[0] = model[0].state_dict(), torch.nn.Linear(64, 48).bfloat16()
    model[0].requires_grad_(False).load_state_dict(state)
    with adapters.use([0]):
        assert_close(model(x), expected[0])
    model[0] = torch.nn.Linear(64, 8)
    with pytest.raises(ValueError, match="0 has been replaced"), adapters.use([0]):
        pass


def test_a_copy_has_adapters_of_its_own(small):
    model, adapters, x, expected = small
    with adapters.use([0]):
        twin, its_adapters = copy.deepcopy((model, adapters))
    assert_close(twin(x), expected[None])
    adapters.unload(1)
    with its_adapters.use([1]):
        assert_close(twin(x), expected[1])
        assert_close(model(x), expected[None])


def test_two_sets_of_adapters_add_up(tmp_path, small):
    model, adapters, x, expected = small
    more = ng.Adapters(model, 1)
    more.load(0, tmp_path / "1")
    with more.use([0]):
        assert_close(model(x), expected[1])
        with adapters.use([0]):
            assert_close(model(x), expected[0] + expected[1] - expected[None])


def test_each_thread_has_its_own_choice(small):
    model, adapters, x, expected = small
    meeting = threading.Barrier(3, timeout=60)

    def serve(slot):
        with adapters.use([slot]):
            meeting.wait()
            out = model(x)
            meeting.wait()
        return out

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(serve, slot) for slot in range(2)]
        meeting.wait()
        plain, stray = model(x), pool.submit(model, x).exception()
        meeting.wait()
    assert_close(plain, expected[None])
    assert "another thread has chosen adapters" in str(stray)
    for slot, result in enumerate(results):
        assert_close(result.result(), expected[slot])
    with adapters.use([1]), ThreadPoolExecutor(1) as streamer:
        assert_close(streamer.submit(model, x).result(), expected[1])


def test_each_task_has_its_own_choice(small):
    model, adapters, x, expected = small

    async def serve(slot):
        with adapters.use([slot]):
            await asyncio.sleep(0)
            return model(x)

    async def both():
        return await asyncio.gather(serve(0), serve(1))

    for slot, out in enumerate(asyncio.run(both())):
        assert_close(out, expected[slot])
    assert_close(model(x), expected[None])


@pytest.mark.parametrize("scale", [1e7, 1e-7])
def test_factors_beyond_float16_work_in_it(tmp_path, small, scale):
    model, adapters, x, expected = small
    a, b = safetensors.torch.load_file(tmp_path / "0/adapter_model.safetensors").values()
    pair = {"0.lora_A.weight": a * scale, "0.lora_B.weight": b / scale}
    model.half()
    adapters.load(1, write_adapter(tmp_path / "uneven", pair))
    with adapters.use([1]):
        assert_close(model(x.half()), expected[0])


def test_a_module_with_two_names_is_refused(tmp_path):
    layer = torch.nn.Linear(64, 64)
    folder = write_adapter(tmp_path / "adapter", factors("0", 64, 64))
    with pytest.raises(ValueError, match="0, a module that has several names"):
        ng.Adapters(torch.nn.Sequential(layer, layer), 1).load(0, folder)
