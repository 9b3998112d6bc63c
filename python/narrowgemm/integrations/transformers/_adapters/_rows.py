"""Tells whether a layer's rows are the batch's sequences, one after another."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Module, ModuleDict, ModuleList

from narrowgemm._lora import LoraPlan
from narrowgemm.integrations.transformers._adapters._media import KINDS
from narrowgemm.nn import GroupedExperts

_INPUTS = ("input_ids", "inputs", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")
_MEDIA = re.compile(
    r"vision|visual|image|video|audio|speech|modal|connector|projector|resampler|qformer|vqmodel"
)
_STACK = re.compile(r"(layers?|blocks?|^h)$")
# Shapes show these layouts too, except where another size happens to equal the batch's.
_NOT_BY_SEQUENCE = re.compile(r"(^|[._])(rel|relative|distance|altup)([._]|$)")
_TIME_FIRST = re.compile(r"FSMT..coder|XLNetLayer|(LEDEncoder|Longformer)SelfAttention")


class Rows(enum.Enum):
    """What a layer's place in the model says of its input."""

    SEQUENCES = enum.auto()
    GATHERED = enum.auto()
    """It is one of several alternatives, so a flat input holds tokens that a router picked."""
    TIME_FIRST = enum.auto()
    MEDIA = enum.auto()
    """Images, video or sound, of which a sequence may have any number."""
    UNKNOWN = enum.auto()


class Batch:
    """One call of the model, or of a model within it."""

    def __init__(self, entry: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = [*args, *(kwargs.get(name) for name in _INPUTS), *kwargs.values()]
        tensors = [x for x in given if isinstance(x, Tensor) and x.ndim]
        self.entry = entry
        self.input = tensors[0] if tensors else None
        self.slot: int | None = None
        """The slot of every row, while images are encoded for one."""
        self.plans: list[tuple[int, Tensor, LoraPlan]] = []
        """How many slots the rows were divided among, each row's slot, and their order."""


def _is_multimodal(model: Any) -> bool:
    """Whether it takes media beside its text. Whisper's sound, for one, is the batch itself."""
    if not hasattr(type(model), "base_model_prefix"):
        return False
    if any(getattr(model.config, f"{kind}_token_id", None) is not None for kind in KINDS):
        return True
    return "input_ids" in model.main_input_name and any(
        map(_MEDIA.search, model.config.sub_configs)
    )


def media_model(root: Module, name: str) -> Any:
    """Return the multimodal model of whose towers or projectors a module is part, or None."""
    path = path_to(root, name)
    depth = next((i for i, module in enumerate(path[:-1]) if _is_multimodal(module)), None)
    if depth is None:
        return None
    model, inner = path[depth], ".".join(name.split(".")[depth:])
    is_head = path[-1] is model.get_output_embeddings() or inner in ("score", "classifier")
    is_text = model.config.is_encoder_decoder or model.get_decoder() in path
    is_other = not (is_head or is_text or path[-1] is model.base_model)
    return model if is_other or _MEDIA.search(inner) else None


def rows_of(model: Module, name: str) -> Rows:
    """Classify a layer by its place."""
    path, parts = path_to(model, name), name.split(".")
    if media_model(model, name) is not None:
        return Rows.MEDIA
    if _NOT_BY_SEQUENCE.search(name):
        return Rows.UNKNOWN
    if not isinstance(path[-1], Embedding) and any(map(_puts_time_first, path)):
        return Rows.TIME_FIRST
    lists = [
        part
        for part, module in zip(parts, path[1:], strict=True)
        if isinstance(module, (ModuleList, ModuleDict))
    ]
    is_listed = len(lists) > 1 or not all(map(_STACK.search, lists))
    # A whole stack of experts gets every token.
    outer = parts[:-1] if isinstance(path[-1], GroupedExperts) else parts
    is_expert = any("expert" in part and "shared" not in part for part in outer)
    return Rows.GATHERED if is_listed or is_expert else Rows.SEQUENCES


def path_to(model: Any, name: str) -> list[Any]:
    """Return the modules from the model down to the one of that name."""
    path = [model]
    for part in name.split("."):
        path.append(path[-1]._modules[part])
    return path


def _puts_time_first(module: Module) -> bool:
    return bool(_TIME_FIRST.fullmatch(type(module).__name__)) or any(
        getattr(part, "batch_first", True) is False for part in (module, *module.children())
    )


def is_by_sequence(rows: Rows, x: Tensor, is_embedding: bool, batch: Tensor) -> bool:
    """Whether the rows of `x` divide evenly among the sequences of the model's input, in order."""
    lead, count = x.shape if is_embedding else x.shape[:-1], batch.shape[0]
    if rows in (Rows.MEDIA, Rows.UNKNOWN) or not lead:
        return False
    if batch is x and rows is Rows.TIME_FIRST:  # No model's input shows the batch's size.
        return False
    has_length = batch.ndim > (2 if batch.is_floating_point() else 1)
    length = batch.shape[1] if has_length else 1
    if len(lead) == 1:
        if is_embedding:  # Positions come without a batch.
            return batch.ndim == 1 and lead[0] == count
        if rows is Rows.TIME_FIRST:
            return lead[0] == count
        return rows is Rows.SEQUENCES and (lead[0] == count * length or lead[0] == count)
    if lead[1] == count:
        is_transposed = not is_embedding and x.stride(0) < x.stride(1)
        return lead[0] == 1 == length or (
            lead[0] == count and rows is not Rows.TIME_FIRST and not is_transposed
        )
    # Vision models cut each image into equally many windows.
    return lead[0] == count or (batch.ndim > 3 and lead[0] % count == 0)


def is_shared_positions(rows: Rows, ids: Tensor, batch: Tensor) -> bool:
    """Whether an embedding is looked up once, for the model to broadcast over the batch."""
    return rows is Rows.SEQUENCES and batch.ndim > 1 and ids.shape == (1, batch.shape[1])
