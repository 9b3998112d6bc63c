"""Finds the modules that an adapter's tensors belong to, and checks that they fit."""

import functools
import inspect
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from narrowgemm.checkpoints._peft import Adapter, Update
from narrowgemm.integrations.transformers._adapters._expert_fit import ExpertFactors
from narrowgemm.integrations.transformers._adapters._expert_layer import Place
from narrowgemm.integrations.transformers._adapters._layer import sizes
from narrowgemm.nn import Nvfp4Linear, QuantizedLinear, _wide

# Rounding to each format changes a weight by up to about 2.7% and 10% of its norm.
_FP8_ERROR, _NVFP4_ERROR = 0.035, 0.12


class _Names:
    """An adapter may have been trained with or without a head or a tower, or under older names."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.modules: dict[str, Module] = dict(model.named_modules(remove_duplicate=False))

    def find(self, saved: str) -> str | None:
        return self._respell(saved) or self._respell(self._rename(saved))

    def _respell(self, name: str) -> str | None:
        prefix = getattr(self._model, "base_model_prefix", "")
        spellings = (
            name,
            f"{prefix}.{name}",
            name.removeprefix(f"{prefix}."),
            name.replace("model.language_model.", "model."),
            name.replace("model.", "model.language_model.", 1),
        )
        return next((spelling for spelling in spellings if spelling in self.modules), None)

    def _rename(self, name: str) -> str:
        key = f"{name}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")

    @functools.cached_property
    def _renamings(self) -> list[Any]:
        if not hasattr(self._model, "base_model_prefix"):
            return []
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        rules = get_model_conversion_mapping(self._model)
        return [rule for rule in rules if isinstance(rule, WeightRenaming)]


def fit(adapter: Adapter, model: Any, max_rank: int) -> dict[str, Any]:
    """Return the updates that PEFT would apply, by their modules' names in the model.

    A module of experts has a dictionary of them, by their places.
    """
    names = _Names(model)
    if any(map(adapter.replaces, names.modules)):
        raise adapter.refusal("modules_to_save")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    places = Counter(id(child) for parent in model.modules() for child in parent._modules.values())
    updates, ignored = {}, []
    experts: dict[str, dict[Place, Update]] = {}
    for saved, pair in adapter.factors.items():
        if routed := ExpertFactors.find(adapter, saved, names.find, names.modules):
            dealt, held = routed.updates(), experts.get(routed.name, {})
            if places[id(names.modules[routed.name])] > 1 or any(at in held for at in dealt):
                raise ValueError(f"{adapter.path} adapts {saved}, a module that has several names")
            for (gemm, _, _), update in dealt.items():
                _check_update(adapter, saved, update, routed.sizes[gemm][2:], max_rank)
            if dealt:
                experts.setdefault(routed.name, held).update(dealt)
            else:
                ignored.append(saved)
            continue
        name = names.find(saved) or saved
        module = names.modules.get(name)
        if module is None or ".experts." in f".{name}" or not is_adaptable(module):
            raise ValueError(
                f"{adapter.path} adapts {saved}, which is no dense linear layer or embedding here"
            )
        aliases: tuple[str, ...] = (name, saved)
        is_inner_linear = not (module is head or isinstance(module, Embedding))
        if adapter.targets_weight(aliases):
            if _may_be_transposed(module, names.modules[name.rpartition(".")[0]]):
                raise adapter.refusal("target_parameters")
            aliases = (f"{name}.weight", f"{saved}.weight")
        elif not adapter.targets(aliases, is_inner_linear=is_inner_linear):
            ignored.append(saved)
            continue
        # PEFT adapts such a module in one of its places, and a hook cannot tell them apart.
        if places[id(module)] > 1 or name in updates:
            raise ValueError(f"{adapter.path} adapts {saved}, a module that has several names")
        updates[name] = adapter.update(aliases, pair["A"], pair["B"])
    if adapter.targets_stacks() and not experts:
        raise adapter.refusal("target_parameters")
    if adapter.ties_head():
        tied = _tied_updates(adapter, updates, names.modules)
        ignored = [saved for saved in ignored if names.find(saved) not in tied]
        updates |= tied
    for name, update in updates.items():
        _check_update(adapter, name, update, sizes(names.modules[name]), max_rank)
    _check_others(adapter, names)
    if ignored:
        fault = (
            f"target_modules, exclude_modules and layers_to_transform leave out {len(ignored)} of "
            f"the layers in {adapter.path}, such as {ignored[0]}"
        )
        if not updates and not experts:
            raise ValueError(f"{fault}, and none remains")
        warnings.warn(f"{fault}; as in PEFT, those are not adapted", stacklevel=3)
    return updates | experts


def is_adaptable(module: Module) -> bool:
    """Whether it is a linear layer, or an embedding whose argument is the row to look up."""
    if isinstance(module, Embedding):
        return type(module).forward is Embedding.forward or hasattr(module, "embed_scale")
    return isinstance(module, (QuantizedLinear, torch.nn.Linear)) or _wide.is_conv1d(module)


def _may_be_transposed(module: Module, parent: Module) -> bool:
    """Whether its wide weight is `[K, N]`. A quantised layer no longer shows that it was Conv1D."""
    return isinstance(module, Embedding) or hasattr(inspect.getmodule(parent), "Conv1D")


def _tied_updates(
    adapter: Adapter, updates: dict[str, Update], modules: dict[str, Module]
) -> dict[str, Update]:
    tied = {}
    for source, update in updates.items():
        if not isinstance(modules[source], Embedding):
            continue
        for name, module in modules.items():
            weight = module._parameters.get("weight")
            if name != source and weight is modules[source].weight:
                same = isinstance(module, Embedding)
                a, b = (update.a, update.b) if same else (update.b.T, update.a.T)
                tied[name] = adapter.update((name,), a, b)
    return tied


def _check_update(
    adapter: Adapter, name: str, update: Update, wanted: tuple[int, int], max_rank: int
) -> None:
    shape, rank = (len(update.b), update.a.shape[1]), len(update.a)
    if shape != wanted:
        raise ValueError(
            f"{adapter.path} adapts {name} as {list(shape)}; the model's is {list(wanted)}"
        )
    if rank > max_rank:
        raise ValueError(f"{name} in {adapter.path} has rank {rank}; max_rank is {max_rank}")
    a, b = (float(factor.double().abs().max()) for factor in (update.a, update.b))
    if abs(update.scaling) * a * b > 2.0**100:
        raise ValueError(f"{name} in {adapter.path} has an update that is too large for float32")


def _check_others(adapter: Adapter, names: _Names) -> None:
    """PEFT saves a copy of each embedding or head that it adapts. Nothing else can be used."""
    for name, saved in adapter.others.items():
        owner, _, leaf = name.rpartition(".")
        if _is_copy(saved, names.modules.get(names.find(owner) or owner), leaf):
            continue
        trains_biases = leaf == "bias" and adapter.config.get("bias") not in (None, "none")
        raise ValueError(
            f"{name} in {adapter.path} is no LoRA factor and no copy of the model's own tensor, "
            "so it cannot be applied" + (f": {adapter.refusal('bias')}" if trains_biases else "")
        )


def _is_copy(saved: Tensor, module: Module | None, leaf: str) -> bool:
    """Whether it differs from the module's tensor by rounding alone."""
    if isinstance(module, QuantizedLinear) and leaf == "weight":
        values = module.dequantize().float().cpu()
        error = _NVFP4_ERROR if isinstance(module, Nvfp4Linear) else _FP8_ERROR
        return values.shape == saved.shape and bool(
            (values - saved.float()).norm() <= error * values.norm()
        )
    ours = getattr(module, leaf, None)
    if not isinstance(ours, Tensor) or ours.is_meta or ours.shape != saved.shape:
        return False
    # In pieces, since an embedding takes gigabytes in float32.
    pieces = zip(*(t.detach().flatten().split(1 << 24) for t in (ours, saved)), strict=True)
    return all(torch.allclose(x.float().cpu(), y.float(), 2**-7, 2**-24) for x, y in pieces)
