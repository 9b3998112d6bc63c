"""Turns the tensors that a checkpoint holds for one weight into a layer."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from narrowgemm._nvfp4 import BLOCK as NVFP4_BLOCK
from narrowgemm._nvfp4 import as_bytes
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.checkpoints._schemes import Scheme
from narrowgemm.nn import Fp8BlockLinear, Fp8ScaledLinear, Nvfp4Linear, QuantizedLinear
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._module import ceil_div

WIDE_DTYPES = ("BF16", "F16", "F32", "F64")

_CODES = ("weight", "weight_packed")
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_INPUT_SCALES = ("input_scale", "activation_scale")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2", "input_global_scale")
_KNOWN = {*_CODES, *_WEIGHT_SCALES, *_INPUT_SCALES, *_GLOBAL_SCALES, "bias", "weight_shape"}
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# These serve a quantised KV cache, which transformers' models do not have.
_CACHE_SCALE = re.compile(r"(^|\.)(q|k|v|kv|prob|output)_(scale|zero_point)$")
_STACKED = re.compile(r"(.*experts\.(?:gate_up|down)_proj)(?:_(\w+))?")
_NAN = 0x7F


def group_by_layer(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return each layer's tensors by their roles. A stack of experts counts as one layer."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if _CACHE_SCALE.search(name):
            continue
        layer, _, role = name.rpartition(".")
        if stacked := _STACKED.fullmatch(name):
            layer, role = stacked[1], stacked[2] or "weight"
            role = f"weight_{role}" if f"weight_{role}" in _KNOWN else role
        layers[layer][role] = name
    return layers


def is_quantized(checkpoint: Checkpoint, roles: dict[str, str]) -> bool:
    """Whether a layer's tensors are anything but a wide weight and its like."""
    if roles.keys() & {"weight_packed", "weight_scale_inv", "weight_scale", "qweight"}:
        return True
    return "weight" in roles and checkpoint.dtypes[roles["weight"]] not in WIDE_DTYPES


@dataclasses.dataclass(frozen=True)
class Stored:
    """One weight's tensors by their roles, and the names that errors give them."""

    layer: str
    tensors: dict[str, Tensor]
    names: dict[str, str]

    @classmethod
    def read(cls, checkpoint: Checkpoint, layer: str, roles: dict[str, str]) -> "Stored":
        """Map all but the bias, which is loaded with the model's wide tensors."""
        tensors = {role: checkpoint.tensor(name) for role, name in roles.items() if role != "bias"}
        for role, tensor in tensors.items():
            if role not in _KNOWN and (role not in _ZERO_POINTS or tensor.float().any()):
                raise ValueError(f"{roles[role]} belongs to a scheme that is not supported")
        return cls(layer, tensors, roles)

    @property
    def codes(self) -> Tensor:
        """The weight, whatever its name."""
        return as_bytes(self.tensors[self._role(_CODES)])

    def has_shape(self, n: int, k: int) -> bool:
        """Whether the last two dimensions hold `[n, k]` elements."""
        return self.codes.shape[-2:] == (n, k / 2 if self.codes.dtype == torch.uint8 else k)

    def transposed(self) -> "Stored":
        """Swap the dimensions of the weight and of its grid of scales."""
        tensors = {role: t.T if t.ndim == 2 else t for role, t in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)

    def expert(self, index: int, count: int) -> "Stored":
        """Take one expert of a stack. A single scale serves all."""
        for role, tensor in self.tensors.items():
            if tensor.numel() > 1 and len(tensor) != count:
                raise self._misshapen(role, f"[{count}, ...], with an entry for each expert")
        tensors = {role: t[index] if t.numel() > 1 else t for role, t in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)

    def to_layer(
        self, n: int, k: int, scheme: Scheme, bias: Tensor | None, device: torch.device
    ) -> QuantizedLinear:
        """Check everything against an `[n, k]` weight, and make the layer."""
        role = self._role(_CODES)
        if self.codes.dtype not in (torch.float8_e4m3fn, torch.uint8):
            raise ValueError(
                f"{self.names[role]} has dtype {self.codes.dtype}; "
                "a quantised weight should be float8_e4m3fn, or uint8 of packed NVFP4"
            )
        if self.codes.ndim != 2 or not self.has_shape(n, k):
            raise self._misshapen(
                role, f"that of {n} outputs and {k} inputs, as config.json has it"
            )
        placed = dataclasses.replace(
            self, tensors={role: tensor.to(device) for role, tensor in self.tensors.items()}
        )
        bias = None if bias is None else bias.to(device)
        try:
            make = placed._nvfp4 if self.codes.dtype == torch.uint8 else placed._fp8
            return make(n, k, scheme, bias)
        except RuntimeError as error:
            raise ValueError(f"{self.layer}: {error}") from error

    def _fp8(self, n: int, k: int, scheme: Scheme, bias: Tensor | None) -> QuantizedLinear:
        for role in self.tensors.keys() & _GLOBAL_SCALES:
            raise ValueError(f"{self.names[role]} belongs to NVFP4, but the weight is FP8")
        role = self._role(_WEIGHT_SCALES)
        scale = self._widen(role)
        static = self._is_static(scheme, _INPUT_SCALES)
        input_scale = self._single(self._role(_INPUT_SCALES)) if static else None

        def fits(*shape: int) -> bool:
            # Some writers squeeze their scales, and others add dimensions.
            return [s for s in scale.shape if s != 1] == [s for s in shape if s != 1]

        if scheme.block is None and (fits() or (fits(n) and scale.shape != (1, n))):
            scale = scale.reshape(-1, 1)
            codes = self._without_nan(scale, (1 if len(scale) > 1 else n, k))
            return Fp8ScaledLinear(codes, scale, bias, input_scale=input_scale)
        block = scheme.block or (BLOCK, BLOCK)
        grid = [ceil_div(n, block[0]), ceil_div(k, block[1])]
        if not fits(*grid):
            others = "" if scheme.block else f", or [{n}, 1], or a single number"
            raise self._misshapen(role, f"{grid} for blocks of {block[0]} x {block[1]}{others}")
        scale = scale.reshape(grid)
        return Fp8BlockLinear(
            self._without_nan(scale, block),
            scale,
            bias,
            input_scale=input_scale,
            block_size=block,
            pow2_scales=scheme.pow2_scales,
        )

    def _nvfp4(self, n: int, k: int, scheme: Scheme, bias: Tensor | None) -> QuantizedLinear:
        role = self._role(("weight_scale",))
        scale, shape = self.tensors[role], (n, k // NVFP4_BLOCK)
        if scale.shape != shape:
            raise self._misshapen(role, f"{list(shape)}, for NVFP4's blocks of {NVFP4_BLOCK}")
        if scale.element_size() > 1:
            narrow = scale.to(torch.float8_e4m3fn)
            scale = narrow if torch.equal(narrow.to(scale.dtype), scale) else scale
        if scale.dtype != torch.float8_e4m3fn or scale.view(torch.uint8).max() >= _NAN:
            raise ValueError(f"{self.names[role]} should hold E4M3 numbers, none negative or NaN")

        def global_scale(dividing: str, multiplying: str) -> Tensor:
            role = self._role((dividing, multiplying))
            value = self._single(role, may_be_zero=role == "weight_scale_2")
            return value if role == dividing else value.reciprocal()

        inputs = ("input_global_scale", "input_scale")
        return Nvfp4Linear(
            self.codes,
            scale,
            global_scale("weight_global_scale", "weight_scale_2"),
            bias,
            input_global_scale=global_scale(*inputs) if self._is_static(scheme, inputs) else None,
        )

    def _is_static(self, scheme: Scheme, roles: tuple[str, ...]) -> bool:
        return bool(self.tensors.keys() & roles) if scheme.static is None else scheme.static

    def _role(self, options: tuple[str, ...]) -> str:
        found = [role for role in options if role in self.tensors]
        if not found:
            raise ValueError(f"{self.layer} is quantised, but has no {' or '.join(options)}")
        if len(found) > 1:
            raise ValueError(f"{self.layer} has both {' and '.join(found)}; it should have one")
        return found[0]

    def _misshapen(self, role: str, wanted: str) -> ValueError:
        shape = list(self.tensors[role].shape)
        return ValueError(f"{self.names[role]} has shape {shape}; it should be {wanted}")

    def _widen(self, role: str) -> Tensor:
        scale = self.tensors[role]
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        if not scale.is_floating_point():
            raise ValueError(f"{self.names[role]} has dtype {scale.dtype}; it should be a float")
        scale = scale.float()
        if not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"{self.names[role]} holds NaN, an infinity or a negative number")
        return scale

    def _single(self, role: str, may_be_zero: bool = False) -> Tensor:
        if self.tensors[role].numel() != 1:
            raise self._misshapen(role, "a single number")
        scale = self._widen(role)
        if not may_be_zero and scale == 0:
            raise ValueError(f"{self.names[role]} is 0; it should be positive")
        return scale

    def _without_nan(self, scale: Tensor, block: tuple[int, int]) -> Tensor:
        """AngelSlim writes a block of zeros as NaN codes under a scale of 0. Others are faults."""
        magnitudes = self.codes.view(torch.uint8) & _NAN
        if magnitudes.max() < _NAN:
            return self.codes
        rows, columns = (magnitudes == _NAN).nonzero(as_tuple=True)
        if scale[rows // block[0], columns // block[1]].any():
            raise ValueError(f"{self.names[self._role(_CODES)]} holds NaN")
        return (
            self.codes.view(torch.uint8).masked_fill(magnitudes == _NAN, 0).view(self.codes.dtype)
        )
