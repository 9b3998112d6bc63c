"""The linear layer of any format."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowgemm import _spellings
from narrowgemm._autocast import autocast
from narrowgemm._autograd import forbid_derivatives
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import FORMATS, PLAIN, formats_that_meet
from narrowgemm._linear import linear
from narrowgemm._operand import Operand, assemble, describe, tensors_of
from narrowgemm.nn import _operands
from narrowgemm.nn._module import QuantizedModule, require, require_codes, single
from narrowgemm.nn._weight import Weight, refuse_change

# The third is a global scale or zero points.
_BUFFERS = ("weight_codes", "weight_scales", "weight_third", "input_scale")
# What checkpoints call them, in the formats that have one spelling.
_ROLES = {
    "nvfp4": ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
    **{
        name: ("weight", "weight_scale_inv" if row.extent[1] else "weight_scale", "", "input_scale")
        for name, row in FORMATS.items()
        if row.scales == "float32"
    },
}


class QuantizedLinear(QuantizedModule, torch.nn.Linear):
    """Computes `x @ weight.T + bias` for `x` of `[..., K]`, and gives the result the dtype of `x`.

    `x` is bfloat16, float16 or float32, and autocast casts it as for `torch.nn.Linear`. A
    derivative through the result raises. `state_dict` has the names and layouts of checkpoints.

    Args:
        operand: `[N, K]`, in any format.
        bias: `[N]`.
        activations: As for `linear`. With FP8 weights, "16-bit" leaves `x` wide, which no kernel
            takes, so each call decodes the weight.
        input_scale: As for `linear`: a static scale for all activations.
        pow2_scales: Rounds the activations' own scales up to powers of two, as MXFP8 always does.
        input_limit: First holds each activation to this magnitude.
        spelling: How `state_dict` stores the weight. By default as `narrowgemm quantize` does.
    """

    # transformers then shards no tensor but the bias.
    _hf_quantized_needs_local_tp = True
    input_scale: Tensor | None

    def __init__(
        self,
        operand: Operand,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        input_scale: Tensor | None = None,
        pow2_scales: bool = False,
        input_limit: float | None = None,
        spelling: "_spellings.Spelling | None" = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(operand, Operand) or operand.ndim != 2:
            raise InvalidArgumentError(f"operand is {operand!r}; it should be an Operand of [N, K]")
        self.out_features, self.in_features = operand.shape
        if bias is not None:
            require("bias", bias, bias.dtype, self.out_features)
            bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)
        is_met = activations == PLAIN and PLAIN in formats_that_meet(operand.format)
        self.activations = None if is_met else activations
        pow2_scales |= operand.format == "mxfp8" and activations is None
        self.pow2_scales, self.input_limit = pow2_scales and input_scale is None, input_limit
        self.spelling = spelling
        self._is_plain = self.activations != PLAIN and input_limit is None
        self._dtype = torch.bfloat16 if bias is None else bias.dtype
        operand = _operands.tiled(operand)
        self._description = describe(operand)
        self._hold(**_named(operand), input_scale=single("input_scale", input_scale))

    @property
    def operand(self) -> Operand:
        """The codes and scales, in the module's own memory."""
        return assemble(self._description, *self._held()[:3])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The weight's values, in the model's dtype. They are decoded on use, and are read-only."""
        if torch.compiler.is_compiling():
            return self._values(self._dtype)
        like, codes = torch.empty(self._shape(), dtype=self._dtype, device="meta"), self._held()[0]
        return Weight(like, codes.device, lambda: self._values(like.dtype), self._multiply)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "_product", None) != self._multiply:  # PEFT puts it back as it unloads.
            refuse_change()

    def forward(self, input: Any = None, *, x: Any = None) -> Tensor:
        """Apply the layer. `x` is another name for `input`."""
        x = input if x is None else x
        if not self._is_plain:
            return self._multiply(x, self._parameters["bias"])
        # An eager call is bound by the host, where each attribute of a module costs a microsecond.
        held: Any = self._buffers
        codes, scales, third = held["weight_codes"], held["weight_scales"], held["weight_third"]
        try:
            return linear(
                x,
                assemble(self._description, codes, scales, third),
                bias=self._parameters["bias"],
                activations=self.activations,
                input_scale=held["input_scale"],
                pow2_scales=self.pow2_scales,
            )
        except InvalidArgumentError:
            self._check_input(x)  # The operation would blame the weight.
            raise

    def dequantize(self) -> Tensor:
        """Return the weight's values as a new `[N, K]` tensor of float32."""
        return self._values(torch.float32)

    def extra_repr(self) -> str:
        """Describe the layer as `torch.nn.Linear` does, and name its format."""
        return f"{torch.nn.Linear.extra_repr(self)}, format={self._description.format}"

    def _shape(self) -> tuple[int, int]:
        """Of a rank's own part, where the layer's features are those of the whole."""
        n, columns = self._held()[0].shape
        return n, columns * FORMATS[self._description.format].packing

    def _check_input(self, x: Tensor) -> None:
        if isinstance(x, Tensor) and x.shape[-1:] != self._shape()[1:]:
            raise InvalidArgumentError(
                f"x has shape {list(x.shape)}; it should be [..., {self._shape()[1]}]"
            ) from None

    def _values(self, dtype: torch.dtype) -> Tensor:
        return self.operand.dequantize(torch.float32 if dtype.itemsize > 4 else dtype).to(dtype)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self._check_input(x)
        if self.input_limit is not None:
            limit = min(self.input_limit, torch.finfo(x.dtype).max)
            x = x.clamp(-limit, limit)
        if self.activations == PLAIN:
            x = autocast(x)
            return self._multiply_decoded(x, bias, x.dtype)
        options = {key: value for key, value in self._options().items() if key != "input_limit"}
        out: Tensor = linear(x, self.operand, bias=bias, **options)
        return out

    def _multiply_decoded(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        bias = None if bias is None else bias.detach().to(dtype)
        out = torch.nn.functional.linear(x.detach().to(dtype), self._values(dtype), bias).to(
            x.dtype
        )
        forbid_derivatives(out, [x, *self.buffers(recurse=False)])
        return out

    def _options(self) -> dict[str, Any]:
        """The constructor's keywords that say what becomes of the activations."""
        names = ("activations", "input_scale", "pow2_scales", "input_limit")
        return {name: getattr(self, name) for name in names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(self.get_buffer("weight_codes").new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)

    def _held(self) -> list[Any]:
        return [self._buffers[name] for name in _BUFFERS]

    def _write(self) -> dict[str, Tensor]:
        """Return all but the bias by their names in a checkpoint."""
        format, (codes, scale, third, static) = self._description.format, self._held()
        if format not in _ROLES:
            stored = (self.spelling or _spellings.usual(self.operand)).write(self.operand)
            return stored if static is None else stored | {"input_scale": static}
        if format == "nvfp4":
            scale, third = _operands.untiled(self.operand).scale, third.view(1)
        elif format == "fp8-tensor":
            scale = scale.view(1)
        pairs = zip(_ROLES[format], (codes, scale, third, static), strict=True)
        return {role: tensor for role, tensor in pairs if tensor is not None}

    def _read(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """Undo `_write`."""
        format = self._description.format
        if format not in _ROLES:
            operand = (self.spelling or _spellings.usual(self.operand)).read(stored)
            return _named(_operands.tiled(operand)) | {"input_scale": stored.get("input_scale")}
        held = dict(zip(_BUFFERS, map(stored.get, _ROLES[format]), strict=True))
        codes, scale, third, _ = held.values()
        assert codes is not None and scale is not None
        if format == "nvfp4":
            operand = Operand(codes, scale, format, global_scale=third, scale_layout="linear")
            return held | _named(_operands.tiled(operand))
        return held | {"weight_scales": scale.view(-1, 1)} if format == "fp8-tensor" else held

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _BUFFERS:
            destination.pop(prefix + name, None)
        destination.update({prefix + role: _alone(x) for role, x in self._write().items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        own = self._write()
        keys = {role: prefix + role for role in own}
        held = dict(zip(_BUFFERS, self._held(), strict=True))
        if absent := [key for key in keys.values() if key not in state_dict]:
            missing += absent  # Codes mean nothing under other scales, so none is taken.
        else:
            for role, key in keys.items():
                require_codes(key, state_dict[key], own[role])
            held = self._read({role: state_dict[key] for role, key in keys.items()})
        state = {key: tensor for key, tensor in state_dict.items() if key not in keys.values()}
        state |= {prefix + name: tensor for name, tensor in held.items() if tensor is not None}
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


def _alone(tensor: Tensor) -> Tensor:
    """Give a part of a storage, as in a joined MLP, a storage of its own over the same memory.

    `torch.save` would write the whole, and safetensors' `save_model` would refuse it.
    """
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.is_contiguous():
        return tensor
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    if storage.nbytes() == tensor.nbytes:
        return tensor
    part = storage[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(part, 0, tensor.shape, tensor.stride())


def _named(operand: Operand) -> dict[str, Tensor | None]:
    return dict(zip(_BUFFERS[:3], (*tensors_of(operand), None), strict=False))
