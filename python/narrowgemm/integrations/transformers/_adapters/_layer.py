"""One module's adapters."""

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from narrowgemm._lora import LoraPlan
from narrowgemm._lora_pool import LoraPool
from narrowgemm.nn import _wide

if TYPE_CHECKING:
    from narrowgemm.checkpoints._peft import Update


def sizes(module: Any) -> tuple[int, int]:
    """Return N and K, which for an embedding are its width and its vocabulary."""
    if isinstance(module, Embedding):
        return module.embedding_dim, module.num_embeddings
    if _wide.is_conv1d(module):
        return module.weight.shape[1], module.weight.shape[0]
    return module.out_features, module.in_features


def device_of(module: Module) -> torch.device:
    """Return where a module's tensors are. The CPU stands in for those that are offloaded."""
    own = (*module._parameters.values(), *module._buffers.values())  # Quicker to reach.
    tensors = itertools.chain(own, module.parameters(), module.buffers())
    device = next(tensor for tensor in tensors if tensor is not None).device
    return torch.device("cpu") if device.type == "meta" else device


class Layer:
    """A pool for one module. An embedding's input to it is its token's column of A.

    It holds no reference to the module, which `quantize_` may replace. It does keep the factors on
    the CPU, to fill a new pool when the module changes its device or dtype.
    """

    def __init__(
        self, name: str, module: Module, slots: int, max_rank: int, dtype: torch.dtype
    ) -> None:
        self.name, self.sizes = name, sizes(module)
        self.is_embedding = isinstance(module, Embedding)
        self.factors: dict[int, tuple[Tensor, Tensor, float]] = {}
        self.hook = -1
        self._slots, self._max_rank = slots, max_rank
        self._scale = float(getattr(module, "embed_scale", 1)) if self.is_embedding else 1.0
        self._allocate(device_of(module), dtype)

    def follow(self, module: Module, dtype: torch.dtype) -> None:
        """Move to the module's device and to `dtype`."""
        if (device_of(module), dtype) != (self.device, self._dtype):
            self._allocate(device_of(module), dtype)

    def load(self, slot: int, update: "Update") -> None:
        """Fill a slot."""
        self.factors[slot] = balanced(update.a, update.b, update.scaling * self._scale)
        self._fill(slot)

    def unload(self, slot: int) -> None:
        """Empty a slot."""
        self.factors.pop(slot, None)
        self._pool.unload(slot)

    def check(self, x: Any, out: Any) -> None:
        """Refuse a call that is no plain product or look-up, as a subclass may make."""
        n, k = self.sizes
        if isinstance(x, Tensor) and isinstance(out, Tensor):
            if self.is_embedding and out.shape == (*x.shape, n):
                return
            if not self.is_embedding and x.shape[-1] == k and out.shape == (*x.shape[:-1], n):
                return
        raise ValueError(f"{self.name} is not used as a plain layer, so it cannot be adapted")

    def add_updates(self, x: Tensor, slots: Tensor, plan: LoraPlan, out: Tensor) -> Tensor:
        """Return `out` with the update of each row's slot, in place where that is possible."""
        x = x.to(self.device)
        if self._table is not None:
            x = self._table[slots.clamp(0, self._slots - 1), x.flatten()]
        x, rows = x.reshape(-1, x.shape[-1]).to(self._dtype), out.reshape(-1, out.shape[-1])
        if out.dtype == self._dtype and out.device == self.device:
            return self._pool.apply(x, plan, rows).view(out.shape)
        return out + self._pool.apply(x, plan, x.new_zeros(rows.shape)).view(out.shape).to(out)

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        n, k = self.sizes
        table = None
        # Tensors made in inference mode could not be loaded into outside it.
        with torch.inference_mode(False):
            if self.is_embedding:
                table = torch.zeros(self._slots, k, self._max_rank, dtype=dtype, device=device)
                k = self._max_rank
            self._pool = LoraPool(self._slots, k, n, self._max_rank, dtype=dtype, device=device)
        self.device, self._dtype, self._table = device, dtype, table
        for slot in self.factors:
            self._fill(slot)

    def _fill(self, slot: int) -> None:
        a, b, scaling = self.factors[slot]
        if self._table is not None:
            self._table[slot].zero_()[:, : len(a)].copy_(a.T)
            a = torch.eye(len(a), self._max_rank)
        self._pool.load(slot, a, b, scaling)


def balanced(a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, Tensor, float]:
    """Move powers of two into the scaling, so that the factors and `x @ a.T` fit float16.

    The largest value in each row of A comes to about 1/16, and the largest of B to about 1.
    """
    a, b = a.double(), b.double()
    largest = a.abs().amax(dim=1)
    row_scales = 16 * 2.0 ** largest.frexp().exponent.double()
    b = b * row_scales * (largest > 0)
    scale = 2.0 ** int(b.abs().max().frexp().exponent)
    return (a / row_scales[:, None]).float(), (b / scale).float(), scaling * scale
