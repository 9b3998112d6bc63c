"""Adapters' folders, written by PEFT or by torch alone."""

import copy
import json

import pytest
import safetensors.torch
import torch

Q = "model.layers.0.self_attn.q_proj"


def write_adapter(folder, factors, **settings):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": tensor for name, tensor in factors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def factors(name=Q, n=256, k=256, rank=4):
    return {
        f"{name}.lora_A.weight": torch.randn(rank, k) / 16,
        f"{name}.lora_B.weight": torch.randn(n, rank),
    }


def train(model, folder, **settings):
    """Have PEFT save an adapter whose factors are random."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | settings)
    theirs = peft.get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for name, parameter in theirs.named_parameters():
            if any(f".lora_{kind}." in name for kind in ("A", "B", "embedding_A", "embedding_B")):
                parameter.normal_(std=0.1)
    theirs.save_pretrained(folder)
    return folder


def in_peft(model, folder):
    return (
        pytest.importorskip("peft").PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()
    )


def edit(folder, rename=lambda name: name, **settings):
    """Change a saved adapter. A tensor that is renamed to None is dropped."""
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    path = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({rename(k): v for k, v in tensors.items() if rename(k)}, path)
    return folder


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
