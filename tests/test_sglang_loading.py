"""SGLang's own models load what `quantize` writes. They skip in silence what does not fit."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.rotary_embedding import base
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_parallel

import families
import sglang_support as support
import tiny_models
from narrowgemm.cli import main
from narrowgemm.integrations._sglang import _llama

UNSET = 0x7F

device = support.device


@pytest.fixture
def faults(tmp_path, monkeypatch, device):
    """Quantise a family, and give the parameters that got nothing, or codes in place of values."""
    monkeypatch.setattr(base, "_is_cpu", device == "cpu")  # Or it would import vLLM's kernel.

    def find(family, *options, load=lambda original, *given: original(*given)):
        wide, out = (
            tiny_models.save(families.build(family).bfloat16(), tmp_path / "a"),
            tmp_path / "b",
        )
        assert main(["quantize", str(wide), str(out), "--overwrite", *options]) == 0
        with support.server(device):
            alone = SimpleNamespace(
                rank_in_group=0, world_size=1, is_first_rank=True, is_last_rank=True
            )
            get_parallel().override_permanently(
                pp_group=alone, moe_ep_group=alone, moe_tp_group=alone
            )
            configs = ModelConfig(str(out)), LoadConfig()
            with support.building(device):
                model = loader._initialize_model(
                    *configs, loader._get_quantization_config(*configs)
                )
            held = {name: x.data for name, x in model.named_parameters() if x.ndim}
            for x in held.values():
                x.view(torch.uint8).fill_(UNSET)
            load(type(model).load_weights, model, list(tiny_models.read(out)[0].items()))
        return [
            name
            for name, x in held.items()
            if (x.view(torch.uint8) == UNSET).float().mean() > 0.2
            or (x.element_size() == 2 and x.abs().max() > 100)
        ]

    return find


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "mixtral", "olmo", "phi3", "qwen3", "qwen3_moe", "stablelm"]
)
def test_the_default_checkpoint_arrives_whole(faults, family):
    assert not faults(family)


def test_llamas_blocks_arrive_through_our_hook(faults):
    assert not faults("llama", "--format=fp8-block", load=_llama.load_weights)


def test_gpt_oss_would_get_codes_for_its_attention(faults):
    assert any("qkv_proj" in name for name in faults("gpt_oss", "--for=vllm"))
