"""A checkpoint's settings may hold anything. The answer is a quick error that names the cause."""

import json
import re

import pytest
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny
from narrowgemm.cli import main

pytestmark = pytest.mark.timeout(60)

MANY = 10**7
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 16, "intermediate_size": 32, "num_key_value_heads": 2}
SEQ2SEQ = {"vocab_size": 16, "d_model": 32, "num_layers": 1, "d_ff": 32, "d_kv": 4}
FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "qwen3": ("Qwen3ForCausalLM", TEXT),
    "mixtral": ("MixtralForCausalLM", TEXT),
    "gpt2": ("GPT2LMHeadModel", SMALL | {"vocab_size": 16}),
    "gptj": ("GPTJForCausalLM", SMALL | {"vocab_size": 16, "rotary_dim": 16}),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        SMALL | {"vocab_size": 16, "attention_types": [[["global"], 1]]},
    ),
    "t5": ("T5ForConditionalGeneration", SEQ2SEQ),
    "switch": (
        "SwitchTransformersForConditionalGeneration",
        SEQ2SEQ | {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1},
    ),
    "swin": ("SwinModel", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": SMALL | {"intermediate_size": 32}},
    ),
}


def save(family, folder):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    return tiny.save(kind(kind.config_class(**json.loads(json.dumps(settings)))), folder)


def change(path, key, value):
    section = settings = json.loads(path.read_text()) if path.exists() else {}
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    section.pop("layer_types", None)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        *(("llama", "num_hidden_layers", n) for n in (MANY, 10**30, 50_000, 0, -1, True, "2", 1e7)),
        *(("llama", key, MANY) for key in ("num_labels", "vocab_size", "intermediate_size")),
        ("llama", "num_attention_heads", 0),
        ("llama", "intermediate_size", -8),
        ("llama", "vocab_size", 10**30),
        ("qwen3", "num_hidden_layers", 10**10),
        ("mixtral", "num_local_experts", 50_000),
        ("mixtral", "num_experts_per_tok", 0),
        ("mixtral", "num_local_experts", 0),
        ("gpt2", "n_head", -1),
        ("gpt2", "n_head", MANY),
        ("gpt2", "n_layer", MANY),
        ("gpt2", "n_layer", 0),
        ("gptj", "n_positions", 10**9),
        ("gpt_neo", "max_position_embeddings", 10**5),
        ("gpt_neo", "attention_types", [[["global"], 10**9]]),
        ("t5", "num_decoder_layers", MANY),
        ("switch", "num_experts", 50_000),
        ("swin", "depths", [1, MANY]),
        ("llava", "text_config.num_hidden_layers", MANY),
        ("llava", "vision_config.num_hidden_layers", 50_000),
        ("llava", "vision_config.num_hidden_layers", 0),
    ],
    ids=str,
)
def test_an_absurd_count_is_named(tmp_path, family, key, value):
    change(save(family, tmp_path) / "config.json", key, value)
    with pytest.raises(ValueError, match=rf"config\.json .*{key} = "):
        ng.from_pretrained(tmp_path)
    torch.nn.Sequential(torch.nn.Linear(1, 1))  # No bound stays behind.


def test_large_numbers_that_cost_nothing_are_accepted(tmp_path):
    expected = tiny.logits(ng.from_pretrained(save("qwen3", tmp_path)))
    for key, value in [("max_position_embeddings", 10 * 2**20), ("max_window_layers", 80)]:
        change(tmp_path / "config.json", key, value)
    assert torch.equal(tiny.logits(ng.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(
    ("command", "file", "key", "value", "words"),
    [
        *(
            (command, "config.json", "num_hidden_layers", MANY, "num_hidden_layers")
            for command in ("quantize model out", "eval model text", "demo --model model")
        ),
        ("eval model text", "config.json", "architectures", 3, "config.json"),
        ("eval model text", "config.json", "rope_parameters", {"rope_type": "x"}, "config.json"),
        ("eval model text", "generation_config.json", "max_new_tokens", "many", "generation_c"),
        ("eval model text", "tokenizer_config.json", "added_tokens_decoder", 3, "tokenizer"),
        ("eval model text", "tokenizer_config.json", "model_max_length", "long", "tokenizer"),
        ("demo --model model", "tokenizer_config.json", "chat_template", "{% if", "chat template"),
        ("demo --model model", "generation_config.json", "min_length", "x", "generation_c"),
    ],
)
def test_a_command_fails_in_one_line(
    tmp_path, monkeypatch, capsys, command, file, key, value, words
):
    monkeypatch.chdir(tmp_path)
    change(tiny.save(tiny.build("llama", layers=1), tmp_path / "model") / file, key, value)
    (tmp_path / "text").write_text("the sun")
    options = ["--layers", "1", "--device", "cpu"] if command.startswith("demo") else []
    assert main([*command.split(), *options]) == 1
    assert re.search(rf"(^|\n)narrowgemm: .*{words}.*\n\Z", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_bad_generation_settings_are_a_value_error(tmp_path):
    change(save("llama", tmp_path) / "generation_config.json", "max_new_tokens", "many")
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        ng.from_pretrained(tmp_path)
