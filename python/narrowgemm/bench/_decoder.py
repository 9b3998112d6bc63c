"""One decoding step of a model of Llama's form, with random weights, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Sizes:
    """A model's shape, and the position of the token that it decodes."""

    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int


def _linear(n: int, k: int, random: torch.Generator, gain: float = 1.0) -> torch.nn.Module:
    layer = torch.nn.Linear(k, n, bias=False, device="meta")
    weight = torch.empty(n, k, dtype=_DTYPE, device=random.device)
    layer.weight = torch.nn.Parameter(weight.normal_(0, gain / k**0.5, generator=random), False)
    return layer


class _Block(torch.nn.Module):
    """q, k and v are one product, and so are the gate and the up projection, as in engines."""

    def __init__(self, sizes: Sizes, random: torch.Generator) -> None:
        super().__init__()
        self.sizes, self.width = sizes, sizes.hidden // sizes.heads
        # All blocks together add about as much as the embedding holds, so errors do not compound.
        gain = sizes.layers**-0.5
        heads = sizes.heads + 2 * sizes.kv_heads
        self.qkv_proj = _linear(heads * self.width, sizes.hidden, random)
        self.o_proj = _linear(sizes.hidden, sizes.hidden, random, gain)
        self.gate_up_proj = _linear(2 * sizes.intermediate, sizes.hidden, random)
        self.down_proj = _linear(sizes.hidden, sizes.intermediate, random, gain)

    def forward(self, x: Tensor, norm: Tensor, turn: Tensor, cache: Tensor) -> Tensor:
        sizes, batch = self.sizes, len(x)
        qkv = self.qkv_proj(functional.rms_norm(x, norm.shape, norm)).view(batch, -1, self.width)
        rotated = qkv[:, : -sizes.kv_heads] @ turn
        cache[0, :, :, -1] = rotated[:, sizes.heads :]
        cache[1, :, :, -1] = qkv[:, -sizes.kv_heads :]
        # The heads that share a key stand in for a run of queries.
        queries = rotated[:, : sizes.heads].unflatten(1, (sizes.kv_heads, -1))
        attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1])
        x = x + self.o_proj(attended.reshape(batch, -1))
        gate, up = self.gate_up_proj(functional.rms_norm(x, norm.shape, norm)).chunk(2, dim=1)
        out: Tensor = x + self.down_proj(functional.silu(gate) * up)
        return out


class Decoder(torch.nn.Module):
    """The same sizes and device give the same weights."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__()
        random = torch.Generator(device).manual_seed(0)
        self.sizes, self.width = sizes, sizes.hidden // sizes.heads
        self.embedding = torch.randn(
            sizes.vocabulary, sizes.hidden, dtype=_DTYPE, device=device, generator=random
        )
        self.blocks = torch.nn.ModuleList(_Block(sizes, random) for _ in range(sizes.layers))
        self.lm_head = _linear(sizes.vocabulary, sizes.hidden, random)
        self.norm = self.embedding.new_ones(sizes.hidden)
        # At one position, the rotary embedding is one matrix.
        angles = (sizes.context - 1) * 5e5 ** -(torch.arange(0, self.width, 2) / self.width)
        cos, sin = angles.cos().diag(), angles.sin().diag()
        self.turn = torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)]).to(self.norm)

    def new_cache(self, batch: int) -> Tensor:
        """Return random keys and values for every layer and position."""
        sizes, random = self.sizes, torch.Generator(self.norm.device).manual_seed(batch)
        shape = (sizes.layers, 2, batch, sizes.kv_heads, sizes.context, self.width)
        return self.norm.new_empty(shape).normal_(generator=random)

    def weight_bytes(self) -> int:
        """Return the size of all weights and scales."""
        return sum(t.nbytes for t in (self.embedding, *self.parameters(), *self.buffers()))

    def forward(self, tokens: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits that follow a token of each sequence, and the likeliest tokens."""
        x = self.embedding[tokens]
        for block, keys_and_values in zip(self.blocks, cache, strict=True):
            x = block(x, self.norm, self.turn, keys_and_values)
        logits = self.lm_head(functional.rms_norm(x, self.norm.shape, self.norm))
        return logits, logits.argmax(dim=1)
