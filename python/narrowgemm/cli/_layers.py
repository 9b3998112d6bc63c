"""The demo's data: linear layers with their inputs, from a model, a file or a random generator."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from narrowgemm.calibration._tokens import longest_context
from narrowgemm.integrations.transformers._text import load_with_tokenizer
from narrowgemm.nn import _wide

_TEXT = (
    "A lighthouse keeper's day began at dusk, when the lamp was lit and the clockwork that turned"
    " the lens was wound. Through the night he trimmed the wick, noted the weather every four"
    " hours, and watched for ships that came too near the rocks. In fog he rang a bell or fired a"
    " small cannon. By morning the glass was black with soot, and all of it had to be polished"
    " before he could sleep. Supplies came by boat once a month, if the sea allowed it."
)


@dataclass(frozen=True)
class Layer:
    """A weight [N, K] and the input [tokens, K] that it was given, in BF16."""

    name: str
    weight: Tensor
    input: Tensor


def record(model: str, count: int) -> list[Layer]:
    """Run a causal language model, named or in a folder, and keep `count` of its linear layers."""
    network, tokenizer = load_with_tokenizer(model, torch.device("cpu"), torch.float32)
    tokens = tokenizer(_TEXT, return_tensors="pt").input_ids
    tokens = tokens[:, : longest_context(network, tokens.shape[1])]
    if tokens.numel() == 0:
        raise ValueError("its tokenizer gives no tokens")

    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def watch(name: str, module: torch.nn.Module, weight: Tensor) -> None:
        def keep(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
            seen[name] = weight, inputs[0].flatten(0, -2).bfloat16()

        module.register_forward_pre_hook(keep)

    # The output layer is left out, since checkpoints keep it unquantised.
    for name, module in network.base_model.named_modules():
        if _wide.is_linear(module):
            watch(name, module, _wide.weight_of(module))
    with torch.no_grad():
        network.base_model(tokens)
    if not seen:
        raise ValueError("it has no unquantised linear layers")
    names = _spread({name: weight.shape for name, (weight, _) in seen.items()}, count)
    return [Layer(n, seen[n][0].detach().bfloat16().contiguous(), seen[n][1]) for n in names]


def _spread(shapes: dict[str, torch.Size], count: int) -> list[str]:
    """Pick layers from the first block to the last: each shape once, then each role in turn."""
    if count >= len(shapes):
        return list(shapes)
    by_role = defaultdict(list)
    for name in shapes:
        by_role[re.sub(r"\d+", "", name)].append(name)
    roles = list(by_role.values())
    role_shapes = [shapes[names[0]] for names in roles]
    order = sorted(range(len(roles)), key=lambda i: role_shapes[:i].count(role_shapes[i]))
    picked: list[str] = []
    turn = 0
    while len(picked) < count:
        if names := roles[order[turn % len(order)]]:
            picked.append(names.pop(len(picked) * (len(names) - 1) // max(count - 1, 1)))
        turn += 1
    return picked


def synthetic() -> list[Layer]:
    """Return Gaussian layers with a small model's shapes."""
    random = torch.Generator().manual_seed(0)
    return [
        Layer(
            f"gaussian.{index}",
            torch.randn(n, k, generator=random).div_(k**0.5).bfloat16(),
            torch.randn(96, k, generator=random).bfloat16(),
        )
        for index, (n, k) in enumerate([(576, 576), (1536, 576), (576, 1536)])
    ]


def save(layers: list[Layer], source: str, path: Path) -> None:
    """Write NAME.weight and NAME.input for each layer, and where they came from."""
    tensors = {f"{layer.name}.weight": layer.weight for layer in layers}
    tensors |= {f"{layer.name}.input": layer.input.clone() for layer in layers}
    path.write_bytes(safetensors.torch.save(tensors, {"source": source}))


def load(path: Path) -> tuple[list[Layer], str]:
    """Read what `save` wrote."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            source = (file.metadata() or {}).get("source", path.name)
            keys = file.keys()
            names = [key.removesuffix(".input") for key in keys if key.endswith(".input")]
            layers = [
                Layer(
                    name, *(file.get_tensor(f"{name}.{p}").bfloat16() for p in ("weight", "input"))
                )
                for name in names
            ]
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path} is not a file from `demo --save`: {error}") from error
    if not layers:
        raise ValueError(f"{path} is not a file from `demo --save`: it holds no NAME.input")
    for layer in layers:
        weight, x = list(layer.weight.shape), list(layer.input.shape)
        if len(weight) != 2 or weight[1:] != x[1:] or 0 in weight + x:
            raise ValueError(
                f"{layer.name} in {path} has weight {weight} and input {x};"
                " they should be [N, K] and [tokens, K], and not empty"
            )
    return layers, source
