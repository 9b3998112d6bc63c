"""What a transformers model's structure says about its layers, and who would misread them."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import FineGrainedFP8Config
from transformers.integrations import replace_with_fp8_linear
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from narrowgemm.conversion import _engines
from narrowgemm.conversion._hints import PACKED
from narrowgemm.conversion._names import StoredNames
from narrowgemm.conversion._readers import ENGINES, Obstacle
from narrowgemm.nn import _wide
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._convert import Format

_TOWERS = re.compile(
    r"(^|[._])(vision|visual|image|video|audio|speech|vqmodel|projector|connector|merger)([._]|$)"
)
_FUSED_ATTENTION = re.compile(r".*\.(qkv_proj|Wqkv)")
_TRANSFORMERS = ("transformers",)
# The families that an engine misreads in block FP8 at any size, with that engine and the cause.
_NOT_IN_BLOCKS = {
    "mistral3": ("vllm", "Mistral 3 in block FP8"),
    "persimmon": ("sglang", "Persimmon in block FP8"),  # It cannot tell which layers are wide.
    # SGLang 1.0 loads these with Llama's loader, which drops `weight_scale_inv`.
    **dict.fromkeys(
        ("llama", "llama4_text", "mistral", "ministral3", "phi3"),
        ("sglang", "this family's scales in block FP8 without `narrowgemm run`"),
    ),
}


def is_built_singly(experts: Module, format: Format) -> bool:
    """Whether transformers makes linear layers of these experts in a format, quantised or not."""
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {})
    return format != "fp8-block" and "compressed-tensors" in patch.get("quantization_methods", ())


class Family:
    """A transformers model, whose modules' names begin with `prefix` in the model that holds it."""

    def __init__(self, model: Any, prefix: str) -> None:
        self._model, self._prefix = model, prefix
        self._names = StoredNames(model)
        self._text = model.config.get_text_config()
        self._in_fp32 = {*model._keep_in_fp32_modules, *model._keep_in_fp32_modules_strict}
        tied = model.all_tied_weights_keys
        self._tied = {*tied, *tied.values()}
        self._splits_weights = self._names.splits_weights()
        # FP8 checkpoints may call their scales so, and transformers renames all of that name.
        self._loses_scales = (
            self._names.renames_scales() and "inkling2" not in self._text.model_type
        )
        self._language = tuple(
            f"{name}."
            for name, module in model.named_modules()
            if type(getattr(module, "config", None)) is type(self._text) is not type(model.config)
        )

    def holds(self, name: str) -> bool:
        """Whether a module is part of this model."""
        return name.startswith(self._prefix)

    def stored_name(self, name: str, module: Module) -> str:
        """Return the name by which checkpoints, and so engines, know a module."""
        tensor = "down_proj" if _wide.is_experts(module) else "weight"
        return self._names.stored(name.removeprefix(self._prefix), tensor)

    def expert_parts(self, name: str, module: Module, format: Format) -> tuple[str, ...] | None:
        """Return the names under which transformers reads these experts singly in a format."""
        if is_built_singly(module, format):
            return _wide.EXPERT_PARTS
        return self._names.expert_parts(name.removeprefix(self._prefix))

    def reason_to_stay_wide(
        self, name: str, module: Module, format: Format, readers: Collection[str]
    ) -> str | None:
        """Say why a linear layer or a layer's experts should not be quantised."""
        stored, name = self.stored_name(name, module), name.removeprefix(self._prefix)
        if readers and self._is_tower(name):
            return "it belongs to a vision or audio tower, which engines build wide"
        if readers and not any(part.isdigit() for part in name.split(".")):
            return "it lies outside the model's blocks"
        if _wide.is_experts(module):
            return None
        if readers and not _wide.multiplies_plainly(module):
            return "it computes more than a plain linear layer"
        if f"{name}.weight" in self._tied:
            return "its weight is tied to another"
        if self._names.is_rearranged(name):
            return "transformers rearranges its weight as it loads it"
        if any(f".{part}." in f".{name}.weight." for part in self._in_fp32):
            return "transformers keeps it in float32"
        return _engines.reason_to_stay_wide({name, stored}, self._text.model_type, format, readers)

    def _is_tower(self, name: str) -> bool:
        if self._language and not name.startswith(self._language):
            return True
        return bool(self._model.can_generate() and _TOWERS.search(name))

    def obstacles(
        self, name: str, module: Module, format: Format, is_fused: bool, has_wide_experts: bool
    ) -> Iterator[Obstacle]:
        """Give what would keep others from reading a module in a format."""
        if self._splits_weights:
            yield Obstacle(_TRANSFORMERS, "a quantised model whose weights it splits")
        if self._loses_scales and format == "fp8-block":
            yield Obstacle(_TRANSFORMERS, 'block FP8 beside other tensors named "scale"')
        if format != "fp8-block" and any(part in "weight_scale" for part in self._in_fp32):
            yield Obstacle(_TRANSFORMERS, f"{format} where it keeps scales in float32")
        if format != "fp8-block" and self._text.model_type == "ctrl":
            yield Obstacle(_TRANSFORMERS, f"CTRL in {format}, whose positions it cannot cast")
        if _wide.is_experts(module):
            yield from self._of_experts(name, module, format, has_wide_experts)
        elif _wide.is_conv1d(module):
            readers = ENGINES if format == "fp8-block" else (*_TRANSFORMERS, *ENGINES)
            yield Obstacle(readers, f"Conv1D layers in {format}", is_fatal=format != "fp8-block")
        if format != "fp8-block":
            return

        shapes = [weight.shape[-2:] for weight in _wide.weights_of(module)]
        sizes = {size for shape in shapes for size in shape}
        cause = f"block FP8 with a size that is no multiple of {BLOCK}"
        if any(size > BLOCK and size % BLOCK for size in sizes):
            yield Obstacle(_TRANSFORMERS, cause, is_fatal=False)
        whole = {k for _, k in shapes}
        if is_fused and not name.endswith("kv_a_proj_with_mqa"):
            whole |= sizes
        if _FUSED_ATTENTION.fullmatch(name):
            whole |= {*sizes, (shapes[0][0] - self._query_rows()) // 2}
        if any(size % BLOCK for size in whole):
            yield Obstacle(ENGINES, cause, is_fatal=False)
        if misread := _NOT_IN_BLOCKS.get(self._model.config.model_type):
            engine, cause = misread
            yield Obstacle((engine,), cause, is_fatal=False)

    def _of_experts(
        self, name: str, module: Module, format: Format, has_wide_experts: bool
    ) -> Iterator[Obstacle]:
        is_built = format != "fp8-block" or self._has_fp8_twin(module)
        if not (is_built and self.expert_parts(name, module, format)):
            yield Obstacle(_TRANSFORMERS, f"this family's experts in {format}")
        elif format == "nvfp4" and not is_built_singly(module, format):
            yield Obstacle(_TRANSFORMERS, "NVFP4 experts, whose global scales it drops")
        elif format == "mxfp8" and not is_built_singly(module, format):
            yield Obstacle(_TRANSFORMERS, "MXFP8 experts, which it takes for FP8 by channel")
        elif format in PACKED and any(
            has_wide_experts or "experts" not in name for name in self._names.rearranged()
        ):
            yield Obstacle(_TRANSFORMERS, f"experts in {format} beside wide weights that it joins")
        if self._text.model_type == "afmoe":
            yield Obstacle(("sglang",), "this family's experts, whose scales it never applies")
        if not _wide.has_single_form(module):
            yield Obstacle(ENGINES, "quantised experts with biases")
        elif not self.stored_name(name, module).endswith("experts"):
            yield Obstacle(ENGINES, "quantised experts that are stored under another name")

    def _has_fp8_twin(self, experts: Module) -> bool:
        """On a GPU transformers swaps in experts of its own, which it builds from the settings."""
        holder: Any = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"experts": experts})})
        holder.config = self._model.config
        try:
            replace_with_fp8_linear(holder, quantization_config=FineGrainedFP8Config())
        except Exception:  # It lacks a setting, or asserts.
            return False
        twin = holder.mlp.experts
        is_alike = twin.down_proj.shape == experts.get_parameter("down_proj").shape
        return (
            is_alike and _wide.known_activation(twin) == _wide.known_activation(experts) is not None
        )

    def _query_rows(self) -> int:
        heads = getattr(self._text, "num_attention_heads", 0)
        return int(heads * (getattr(self._text, "head_dim", 0) or 0) or self._text.hidden_size)
