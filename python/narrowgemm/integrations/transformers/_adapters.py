"""Serves several PEFT adapters over one model."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from narrowgemm._lora import LoraPlan, LoraPool
from narrowgemm.nn import QuantizedLinear, _wide

if TYPE_CHECKING:
    from narrowgemm.checkpoints._peft import Adapter, Update


class _Layer:
    """One module's adapters. An embedding's input to the pool is its token's column of A."""

    def __init__(self, module: Module, slots: int, max_rank: int, dtype: torch.dtype) -> None:
        n, k = _sizes(module)
        device = next(iter((*module.parameters(), *module.buffers()))).device
        self.dtype, self.table = dtype, None
        if isinstance(module, Embedding):
            self.table = torch.zeros(slots, k, max_rank, dtype=dtype, device=device)
            k = max_rank
        self.scale = 1.0 if self.table is None else float(getattr(module, "embed_scale", 1))
        self.pool = LoraPool(slots, k, n, max_rank, dtype=dtype, device=device)

    def load(self, slot: int, update: "Update") -> None:
        a = update.a
        if self.table is not None:
            self.table[slot].zero_()[:, : len(a)].copy_(a.T)
            a = torch.eye(len(a), self.table.shape[2])
        self.pool.load(slot, a, update.b, update.scaling * self.scale)

    def add_updates(self, x: Tensor, slots: Tensor, plan: LoraPlan, out: Tensor) -> Tensor:
        if self.table is not None:
            x = self.table[slots.clamp(0, self.pool.slots - 1), x.flatten()]
        x, rows = x.reshape(-1, x.shape[-1]).to(self.dtype), out.reshape(-1, out.shape[-1])
        if out.dtype == self.dtype:
            return self.pool.apply(x, plan, rows).view(out.shape)
        return out + self.pool.apply(x, plan, torch.zeros_like(rows, dtype=self.dtype)).view(
            out.shape
        )


def _sizes(module: Module) -> tuple[int, int]:
    """N and K, which for an embedding are its width and its vocabulary."""
    if isinstance(module, Embedding):
        return module.embedding_dim, module.num_embeddings
    if isinstance(module, QuantizedLinear):
        return module.out_features, module.in_features
    n, k = _wide.weight_of(module).shape
    return n, k


class Adapters:
    """Slots for LoRA adapters over a model, quantised or not. Each sequence picks its own.

    The updates are computed from the unquantised activations and are never merged into the weights.
    Make this after the model is quantised and on its device.

    Args:
        model: A model whose inputs have the batch first.
        slots: How many adapters it can hold at once.
        max_rank: The largest rank that a slot can take.
    """

    def __init__(self, model: Module, slots: int, max_rank: int = 64) -> None:
        if slots < 1 or max_rank < 1:
            raise ValueError(
                f"slots and max_rank are {slots} and {max_rank}; both should be 1 or more"
            )
        self._model, self._slots, self._max_rank = model, slots, max_rank
        self._layers: dict[Module, _Layer] = {}
        self._loaded: set[int] = set()
        self._chosen: Tensor | None = None
        self._plans: list[tuple[Tensor, LoraPlan]] = []
        self._device = next(iter((*model.parameters(), *model.buffers()))).device
        # Each pass sorts its tokens anew, so that a CUDA graph of it follows the chosen slots.
        for entry in {model, getattr(model, "base_model", model)}:
            entry.register_forward_pre_hook(self._forget_plans)

    @torch.no_grad()
    def load(self, slot: int, path_or_name: str | os.PathLike[str]) -> None:
        """Read an adapter that PEFT has saved, from a folder or the Hub, into a slot.

        Raises:
            ValueError: It is damaged, is more than plain LoRA, or does not fit the model. The slot
                has not been changed.
        """
        from narrowgemm.checkpoints._peft import read_adapter

        self._check_slot(slot)
        adapter = read_adapter(path_or_name)
        updates = {self._target(adapter, name): update for name, update in adapter.updates.items()}
        self._check_others(adapter)
        self.unload(slot)
        is_half = any(p.dtype == torch.float16 for p in self._model.parameters())
        for module, update in updates.items():
            if module not in self._layers:
                dtype = torch.float16 if is_half else torch.bfloat16
                self._layers[module] = layer = _Layer(module, self._slots, self._max_rank, dtype)
                module.register_forward_hook(functools.partial(self._adapt, layer))
            self._layers[module].load(slot, update)
        self._loaded.add(slot)

    def unload(self, slot: int) -> None:
        """Empty a slot."""
        self._check_slot(slot)
        self._loaded.discard(slot)
        for layer in self._layers.values():
            layer.pool.unload(slot)

    @contextlib.contextmanager
    def use(self, slots: Sequence[int | None] | Tensor) -> Iterator[None]:
        """Apply adapters within a `with` statement. Outside one, the model runs without any.

        Args:
            slots: For each sequence of the batch its slot, or None or -1. Where the batch is a
                multiple of their number, as in a beam search, each serves that many neighbours. A
                tensor on the model's device is read there at each pass, and is not checked.
        """
        if not isinstance(slots, Tensor):
            for slot in set(slots) - {None, -1} - self._loaded:
                raise ValueError(f"slot {slot} holds no adapter; these do: {sorted(self._loaded)}")
            slots = torch.tensor([-1 if slot is None else slot for slot in slots])
        if slots.ndim != 1 or not len(slots):
            raise ValueError(
                f"slots has shape {list(slots.shape)}; it should have one per sequence"
            )
        before, self._chosen = self._chosen, slots.to(self._device)
        self._forget_plans()
        try:
            yield
        finally:
            self._chosen = before
            self._forget_plans()

    def _forget_plans(self, *_: object) -> None:
        self._plans.clear()

    def _adapt(self, layer: _Layer, _: Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
        if self._chosen is None:
            return out
        sequences, tokens = self._chosen.shape[0], out.numel() // out.shape[-1]
        if out.shape[0] % sequences:
            raise ValueError(
                f"the batch has {out.shape[0]} sequences, but {sequences} slots are in use"
            )
        known = [entry for entry in self._plans if entry[0].shape[0] == tokens]
        if not known:
            slots = self._chosen[:, None].expand(-1, tokens // sequences).flatten()
            known = [(slots, LoraPlan(slots, self._slots))]
            self._plans += known
        return layer.add_updates(inputs[0], *known[0], out)

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self._slots:
            raise ValueError(f"slot is {slot}; it should be from 0 to {self._slots - 1}")

    def _module(self, name: str) -> Any:
        """The adapter may have been trained with or without a head or a vision tower."""
        prefix = getattr(self._model, "base_model_prefix", "")
        for spelling in (
            name,
            f"{prefix}.{name}",
            name.removeprefix(f"{prefix}."),
            name.replace("model.language_model.", "model."),
            name.replace("model.", "model.language_model.", 1),
        ):
            with contextlib.suppress(AttributeError):
                return self._model.get_submodule(spelling)
        return None

    def _target(self, adapter: "Adapter", name: str) -> Module:
        module: Module | None = self._module(name)
        update = adapter.updates[name]
        # An expert sees only some of the tokens, and not in their sequences' order.
        if (
            module is None
            or ".experts." in name
            or not (isinstance(module, (QuantizedLinear, Embedding)) or _wide.is_linear(module))
        ):
            raise ValueError(
                f"{adapter.path} adapts {name}, which is no dense linear layer or embedding here"
            )
        shape, rank = (len(update.b), update.a.shape[1]), len(update.a)
        if shape != _sizes(module):
            raise ValueError(
                f"{adapter.path} adapts {name} as {list(shape)}; "
                f"the model's is {list(_sizes(module))}"
            )
        if rank > self._max_rank:
            raise ValueError(
                f"{name} in {adapter.path} has rank {rank}; max_rank is {self._max_rank}"
            )
        return module

    def _check_others(self, adapter: "Adapter") -> None:
        """PEFT saves a copy of each embedding or head that it adapts. Nothing else can be used."""
        for name, saved in adapter.others.items():
            owner, _, leaf = name.rpartition(".")
            ours = getattr(self._module(owner), leaf, None)
            if isinstance(ours, Tensor) and ours.element_size() > 1:
                coarser = min(ours.dtype, saved.dtype, key=lambda dtype: dtype.itemsize)
                if torch.equal(ours.to("cpu", coarser), saved.to(coarser)):
                    continue
            raise ValueError(
                f"{name} in {adapter.path} is no LoRA factor and no copy of the model's own "
                "tensor, so it cannot be applied"
            )
