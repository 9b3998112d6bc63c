"""Serves several PEFT adapters over one model."""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._lora import LoraPlan
from narrowgemm._settings import settings
from narrowgemm.integrations.transformers._adapters import _media, _rows
from narrowgemm.integrations.transformers._adapters._choice import Choice, Choices, is_recording
from narrowgemm.integrations.transformers._adapters._expert_layer import (
    ExpertLayer,
    expert_sizes,
    is_routed,
)
from narrowgemm.integrations.transformers._adapters._layer import Layer, device_of, sizes
from narrowgemm.integrations.transformers._adapters._rows import Batch, Rows


class Adapters:
    """Slots for LoRA adapters over a model, quantised or not. Each sequence picks its own.

    The updates are computed from the unquantised activations and are never merged into the weights.
    The model may be quantised, moved or cast before or after they are loaded.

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
        self._model: Any = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
        self._slots, self._max_rank = slots, max_rank
        self._layers: dict[str, Layer | ExpertLayer] = {}
        self._loaded: set[int] = set()
        self._choices = Choices()
        self._media: set[str] = set()
        self._wrapped: list[Module] = []
        # `generate` calls an encoder on its own, and a language model may get more than the text.
        for name, module in self._model.named_modules():
            is_model = hasattr(module, "base_model_prefix")
            if not name or (is_model and _rows.media_model(self._model, name) is None):
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                module.register_forward_pre_hook(enter, with_kwargs=True)
                module.register_forward_hook(leave, always_call=True)

    def load(self, slot: int, path_or_name: str | os.PathLike[str]) -> None:
        """Read an adapter that PEFT has saved, from a folder or the Hub, into a slot.

        Raises:
            ValueError: It is damaged, is more than plain LoRA, or does not fit the model. The slot
                has not been changed.
        """
        from narrowgemm.checkpoints._peft import Adapter
        from narrowgemm.integrations.transformers._adapters._fit import fit

        self._check_slot(slot)
        updates = fit(Adapter(path_or_name), self._model, self._max_rank)
        dtype = self._dtype()
        for name in updates.keys() - self._layers.keys():
            module = self._model.get_submodule(name)
            kind = ExpertLayer if is_routed(module) else Layer
            self._layers[name] = kind(name, module, self._slots, self._max_rank, dtype)
        self._follow_model()
        self.unload(slot)
        for name, update in updates.items():
            self._layers[name].load(slot, update)
        self._loaded.add(slot)

    def unload(self, slot: int) -> None:
        """Empty a slot."""
        self._check_slot(slot)
        self._loaded.discard(slot)
        for layer in self._layers.values():
            layer.unload(slot)

    @contextlib.contextmanager
    def use(self, slots: Sequence[int | None] | Tensor) -> Iterator[None]:
        """Apply adapters within a `with` statement. Outside one, the model runs without any.

        Each thread and each asyncio task has its own choice.

        Args:
            slots: For each sequence of the batch its slot, or None or -1. Where the batch is a
                multiple of their number, as in a beam search, each serves that many neighbours. A
                tensor on the model's device is checked now, and read there at each pass.

        Raises:
            ValueError: A slot is empty. Or, from the model: the slots differ, and an adapted layer
                gets rows whose sequence cannot be known.
        """
        fixed = None
        if not isinstance(slots, Tensor):
            fixed = [-1 if slot is None else operator.index(slot) for slot in slots]
            slots = torch.tensor(fixed, dtype=torch.int64)
        if slots.ndim != 1 or not len(slots) or slots.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"slots has shape {list(slots.shape)} and dtype {slots.dtype}; "
                "it should have one per sequence, of int32 or int64"
            )
        if not is_recording(slots):
            for slot in set(slots.tolist()) - {-1} - self._loaded:
                raise ValueError(f"slot {slot} holds no adapter; these do: {sorted(self._loaded)}")
        self._follow_model()
        with self._choices.choose(Choice(slots.to(device_of(self._model)), fixed)):
            yield

    def _check_slot(self, slot: int) -> None:
        if not 0 <= operator.index(slot) < self._slots:
            raise ValueError(f"slot is {slot}; it should be from 0 to {self._slots - 1}")

    def _dtype(self) -> torch.dtype:
        dtypes = (p.dtype for p in self._model.parameters() if p.element_size() == 2)
        return torch.float16 if next(dtypes, None) == torch.float16 else torch.bfloat16

    def _follow_model(self) -> None:
        """Catch up with modules that are new to us, or have been replaced, moved or cast."""
        dtype = self._dtype()
        for name, layer in self._layers.items():
            module = _rows.path_to(self._model, name)[-1]  # Quicker than get_submodule.
            if not (layer.hook in module._forward_hooks or layer.hook in module._forward_pre_hooks):
                self._attach(layer, module)
            layer.follow(module, dtype)

    def _attach(self, layer: Layer | ExpertLayer, module: Module) -> None:
        from narrowgemm.integrations.transformers._adapters._fit import is_adaptable

        if isinstance(layer, ExpertLayer):
            fits = is_routed(module) and expert_sizes(module) == layer.sizes
        else:
            fits = is_adaptable(module) and sizes(module) == layer.sizes
        if not fits:
            raise ValueError(f"{layer.name} has been replaced by a module of another kind or size")
        rows = _rows.rows_of(self._model, layer.name)
        if isinstance(layer, ExpertLayer):
            hook = functools.partial(self._adapt_experts, layer, rows)
            layer.hook = module.register_forward_pre_hook(hook, with_kwargs=True).id
        else:
            hook = functools.partial(self._adapt, layer, rows)
            # It goes first, so that other hooks see the adapted result.
            layer.hook = module.register_forward_hook(hook, prepend=True, with_kwargs=True).id
        if rows is Rows.MEDIA:
            self._media.add(layer.name)
            self._watch(_rows.media_model(self._model, layer.name))

    def _watch(self, model: Any) -> None:
        """Stand between a multimodal model and the methods that run its towers."""
        if model not in self._wrapped:
            self._wrapped.append(model)
            _wrap(model, "generate", self._generate)  # It encodes images before the first pass.
            for owner, kind in itertools.product({model, model.base_model}, _media.KINDS):
                _wrap(owner, f"get_{kind}_features", self._encode, model.config, kind)

    def _enter(self, entry: str, _: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        choice, batches = self._choices.current(), self._choices.batches
        if choice is None or (batches and batches[-1].slot is not None):
            return
        # Each pass sorts its tokens anew, so that a CUDA graph of it follows the chosen slots.
        batch = Batch(entry, args, kwargs)
        if batch.input is not None:
            _check_count(batch.input, choice)
        batches.append(batch)

    def _leave(self, entry: str, *_: object) -> None:
        batches = self._choices.batches
        if batches and batches[-1].entry == entry:
            batches.pop()

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._enter("generate()", None, args, kwargs)
        try:
            return generate(*args, **kwargs)
        finally:
            self._leave("generate()")

    def _encode(
        self, config: Any, kind: str, encode: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        choice, batches = self._choices.current(), self._choices.batches
        if choice is None or choice.is_uniform or not batches or batches[-1].slot is not None:
            return encode(*args, **kwargs)

        def run(slot: int) -> Any:
            batches.append(Batch("encode()", (), {}))
            batches[-1].slot = slot
            try:
                return encode(*args, **kwargs)
            finally:
                batches.pop()

        slots, features = choice.read(), None
        if slots is not None and any(
            self._layers[name].factors.keys() & slots for name in self._media
        ):
            features = _media.encode(run, kind, config, batches[-1].input, slots)
        # Without known owners, the first adapted layer that it reaches refuses.
        return encode(*args, **kwargs) if features is None else features

    def _adapt(
        self, layer: Layer, rows: Rows, _: Module, args: Any, kwargs: dict[str, Any], out: Any
    ) -> Any:
        choice, batches = self._choices.current(), self._choices.batches
        if choice is None:
            return out
        x = args[0] if args else next(iter(kwargs.values()))
        layer.check(x, out)
        batch = batches[-1] if batches else Batch("", (x,), {})
        inputs, slots = x if batch.input is None else batch.input, choice.slots
        is_mixed = batch.slot is None and not choice.is_uniform
        if is_mixed and layer.is_embedding and _rows.is_shared_positions(rows, x, inputs):
            x, out = x.expand(inputs.shape[0], -1), out.repeat(inputs.shape[0], 1, 1)
        else:
            slots = _slots_of(layer, rows, x, batch, choice)
        if not out.numel():
            return out
        return layer.add_updates(x, *self._plan(batch, slots, out, layer.device), out)

    def _adapt_experts(
        self, layer: ExpertLayer, rows: Rows, _: Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """One update comes before the activation, so the module is given them to add itself."""
        choice, batches = self._choices.current(), self._choices.batches
        if choice is None:
            return None
        # The two paths round differently, and in this mode the neighbours must not choose one.
        if choice.avoids(layer.factors) and (
            is_recording(choice.slots) or not settings().batch_invariant
        ):
            return None
        given = dict(zip(("hidden_states", "top_k_index"), args, strict=False)) | kwargs
        x, top_k_index = given["hidden_states"], given["top_k_index"]
        if not top_k_index.numel():
            return None
        slots = _slots_of(layer, rows, x, batches[-1] if batches else Batch("", (x,), {}), choice)
        updates = (*kwargs.get("_updates", ()), layer.updates(slots, top_k_index))
        return args, kwargs | {"_updates": updates}

    def _plan(
        self, batch: Batch, slots: Tensor, out: Tensor, device: torch.device
    ) -> tuple[Tensor, LoraPlan]:
        """Each row's slot and their order, which a call's layers share."""
        count, rows = slots.shape[0], out.numel() // out.shape[-1]
        for known, each, plan in batch.plans:
            if known == count and each.shape[0] == rows and each.device == device:
                return each, plan
        each = slots.to(device)[:, None].expand(-1, rows // count).flatten()
        plan = LoraPlan(each, self._slots)
        batch.plans.append((count, each, plan))
        return each, plan


def _wrap(owner: Module, method: str, wrapper: Callable[..., Any], *args: Any) -> None:
    """The signature is kept, since `generate` reads it."""
    if inner := getattr(owner, method, None):
        outer = functools.partial(wrapper, *args, inner)
        setattr(owner, method, functools.update_wrapper(outer, inner))


def _check_count(inputs: Tensor, choice: Choice) -> None:
    sequences, slots = inputs.shape[0], choice.slots.shape[0]
    if sequences % slots:
        raise ValueError(f"the batch has {sequences} sequences, but {slots} slots are in use")


def _slots_of(
    layer: Layer | ExpertLayer, rows: Rows, x: Tensor, batch: Batch, choice: Choice
) -> Tensor:
    """Return the slots among which the rows of a layer's input are divided evenly, in order."""
    if batch.slot is not None:
        return choice.slots.new_full((1,), batch.slot)
    if not choice.is_uniform:
        inputs = x if batch.input is None else batch.input
        if _rows.is_by_sequence(rows, x, isinstance(layer, Layer) and layer.is_embedding, inputs):
            _check_count(inputs, choice)
            return choice.slots
        _check_alike(layer, rows, x, choice)
    return choice.slots[:1]


def _check_alike(layer: Layer | ExpertLayer, rows: Rows, x: Tensor, choice: Choice) -> None:
    """Rows of unknown sequences can be served only if all sequences want the same of the layer."""
    slots = choice.read()
    if slots is not None and len({slot if slot in layer.factors else -1 for slot in slots}) == 1:
        return
    fault = f"gets an input of shape {list(x.shape)}, and its rows' sequences cannot be known"
    if rows is Rows.MEDIA:
        fault = "is among the vision or audio layers, and its inputs' sequences cannot be known"
    raise ValueError(
        f"{layer.name} {fault}, so sequences cannot adapt it differently; "
        "run each adapter's sequences as a batch of their own, with one slot"
    )
