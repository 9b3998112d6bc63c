"""Seeded LoRA adapters for a configuration, in PEFT's files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from narrowgemm.checkpoints import _files

_SIZE = 0.5  # Of an update, where a layer keeps its input's variance. A lost one then shows.
# The projections of attention and of the MLPs, so no router, gate or head.
_TARGET = re.compile(r".*\.layers\.\d+\..*\.([qkvo]|qkv|gate|up|gate_up|down)_proj")


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    return {
        name: (layer.out_features, layer.in_features)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and _TARGET.fullmatch(name)
    }


def write_adapters(config: dict[str, Any], folders: Sequence[Path], rank: int) -> None:
    """Write one into each folder, for the model of this configuration without its quantisation."""
    if not (shapes := _shapes(config)):
        raise ValueError(f"{config['model_type']} has no layer such as q_proj for the adapters")
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    for index, folder in enumerate(folders):
        seeded, factors = torch.Generator().manual_seed(index), {}
        for name, (n, k) in shapes.items():
            for factor, rows, columns in (("A", rank, k), ("B", n, rank)):
                values = torch.randn(rows, columns, generator=seeded) * (_SIZE / columns) ** 0.5
                factors[f"base_model.model.{name}.lora_{factor}.weight"] = values.bfloat16()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(factors, folder / "adapter_model.safetensors")
        _files.write_json(folder / "adapter_config.json", settings)
