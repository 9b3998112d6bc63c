"""Turns the tensors that a checkpoint holds for one weight into a layer."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm._formats import PLAIN
from narrowgemm._nibbles import MX_BLOCK
from narrowgemm._nvfp4 import BLOCK as NVFP4_BLOCK
from narrowgemm._nvfp4 import as_bytes
from narrowgemm._spellings import Microscaled, Spelling
from narrowgemm.checkpoints import _rounding
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.checkpoints._scheme import Scheme
from narrowgemm.checkpoints._spelt import EXPONENTS, Spelt
from narrowgemm.nn import Fp8BlockLinear, Fp8ScaledLinear, Nvfp4Linear, QuantizedLinear
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._module import ceil_div

WIDE_DTYPES = ("BF16", "F16", "F32", "F64")

_CODES = ("weight", "weight_packed", "qweight", "blocks")
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale", "scales")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2", "input_global_scale")
_KNOWN = {*_CODES, *_WEIGHT_SCALES, *_INPUT_SCALES, *_GLOBAL_SCALES, "bias"}
_OF_INT4 = {"weight_zero_point", "qzeros", "g_idx", "weight_g_idx"}
_SPELT = ("mxfp4", "int4")
_BYTES = (torch.uint8, torch.int8)
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# What writers leave behind that the model's shapes, the scales or the configuration also say.
_REDUNDANT = {
    "weight_shape",
    "input_scale_ub",
    *(f"{side}_quantizer._amax" for side in ("weight", "input", "output")),
}
# These serve a quantised KV cache, which transformers' models do not have.
_CACHE_SCALE = re.compile(
    r"(^|\.)((q|k|v|kv|prob|prob_output|output)_(global_scale|scale|zero_point)"
    r"|[kv]_proj\.[kv]_bias|[qkv]_bmm_quantizer\.\w+|(q|k|v|kv)_fake_quantizer\.qscale_act)$"
)
_STACKED = re.compile(r"(.*experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_QUANTIZER = re.compile(r"(.*)[._]((?:weight|input|output)_quantizer\.\w+)")
_NAN = 0x7F
# No activations call for a scale beyond these. transformers saves uninitialised ones.
_INPUT_SCALE_RANGE = (1e-20, 1e12)


def is_cache_scale(name: str) -> bool:
    """Whether a tensor is named like those of a quantised KV cache."""
    return bool(_CACHE_SCALE.search(name))


def group_by_layer(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return each layer's tensors by their roles. A stack of experts counts as one layer."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        if is_cache_scale(name):
            continue
        layer, _, role = name.rpartition(".")
        if leftover := _QUANTIZER.fullmatch(name):
            layer, role = leftover[1], leftover[2]
        elif stacked := _STACKED.fullmatch(name):
            layer, role = stacked[1], stacked[2] or "weight"
            role = f"weight_{role}" if f"weight_{role}" in _KNOWN else role
        if role in layers[layer]:
            raise ValueError(f"{layers[layer][role]} and {name} are the same tensor of the model")
        layers[layer][role] = name
    return layers


def is_quantized(checkpoint: Checkpoint, roles: dict[str, str]) -> bool:
    """Whether a layer's tensors are anything but a wide weight and its like."""
    if roles.keys() & {*_CODES, *_WEIGHT_SCALES} - {"weight", "scale", "scales"}:
        return True
    return "weight" in roles and checkpoint.dtypes[roles["weight"]] not in WIDE_DTYPES


def _is_int4(checkpoint: Checkpoint, roles: dict[str, str]) -> bool:
    return any(checkpoint.dtypes[roles[role]] == "I32" for role in roles.keys() & _CODES)


def refuse_extras(checkpoint: Checkpoint, roles: dict[str, str], *, wide: bool) -> None:
    """Refuse whatever else would change a layer's result. A wide one needs no input scale."""
    known = {"weight", "bias", "input_global_scale", *_INPUT_SCALES} if wide else _KNOWN
    for role, name in roles.items():
        if (
            role in known
            or role in _REDUNDANT
            or (role in _OF_INT4 and _is_int4(checkpoint, roles))
        ):
            continue
        if role not in _ZERO_POINTS or checkpoint.tensor(name).flatten().view(torch.uint8).any():
            raise ValueError(f"{name} belongs to a scheme that is not supported")


@dataclasses.dataclass(frozen=True)
class Stored:
    """One weight's tensors by their roles, and the names that errors give them."""

    layer: str
    tensors: dict[str, Tensor]
    names: dict[str, str]

    @classmethod
    def read(cls, checkpoint: Checkpoint, layer: str, roles: dict[str, str]) -> "Stored":
        """Map all but the bias, which is loaded with the model's wide tensors."""
        refuse_extras(checkpoint, roles, wide=False)
        wanted = _KNOWN - {"bias"} | (_OF_INT4 if _is_int4(checkpoint, roles) else set())
        tensors = {role: checkpoint.tensor(name) for role, name in roles.items() if role in wanted}
        for role, tensor in tensors.items():
            if not tensor.numel():
                raise ValueError(f"{roles[role]} is empty")
        return cls(layer, tensors, roles)

    @property
    def has_codes(self) -> bool:
        """Whether the weight is here, and not its scales alone."""
        return bool(self.tensors.keys() & _CODES)

    @property
    def codes(self) -> Tensor:
        """The weight, whatever its name."""
        return as_bytes(self.tensors[self._role(_CODES)])

    @property
    def format(self) -> str | None:
        """The only format that these tensors can be. A wide weight leaves it to its scheme."""
        dtype, has_global_scale = self.codes.dtype, bool(self.tensors.keys() & _GLOBAL_SCALES)
        if dtype == torch.int32:
            return "int4"
        scales = (self.tensors[role] for role in self.tensors.keys() & _WEIGHT_SCALES)
        has_exponents = not has_global_scale and any(each.dtype in EXPONENTS for each in scales)
        if dtype in _BYTES and (has_exponents or "blocks" in self.tensors):
            return "mxfp4"
        if dtype == torch.uint8 or (has_global_scale and dtype.itemsize > 1):
            return "nvfp4"
        return "fp8" if dtype.itemsize == 1 else None

    def has_shape(self, n: int, k: int) -> bool:
        """Whether the last dimensions hold `[n, k]` elements."""
        shape = tuple(self.codes.shape)
        if "qweight" in self.tensors:
            return shape[-2:] in ((k / 8, n), (k, n / 8))
        if "blocks" in self.tensors:
            return shape[-3:] == (n, k / MX_BLOCK, MX_BLOCK / 2)
        is_packed = self.format in _SPELT or self.codes.dtype == torch.uint8
        return shape[-2:] == (n, k / (2 * self.codes.itemsize) if is_packed else k)

    def transposed(self) -> "Stored":
        """Swap the dimensions of the weight and of its grid of scales."""
        if self.format in _SPELT:  # Packed codes run along K, even for a transposed layer.
            return self
        # ModelOpt's grid is `[rows, 1, columns, 1]`.
        tensors = {x: t.squeeze((1, 3)) if t.ndim == 4 else t for x, t in self.tensors.items()}
        tensors = {role: t.T if t.ndim == 2 else t for role, t in tensors.items()}
        return dataclasses.replace(self, tensors=tensors)

    def expert(self, index: int, count: int) -> "Stored":
        """Take one expert of a stack. A single scale serves all."""
        for role, tensor in self.tensors.items():
            if tensor.numel() > 1 and len(tensor) != count:
                raise self._misshapen(role, f"[{count}, ...], with an entry for each expert")
        tensors = {role: t[index] if t.numel() > 1 else t for role, t in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)

    def parts(self, rows: Sequence[int], scheme: Scheme) -> "list[Stored] | None":
        """Cut fused layers apart, if they have kept a scale each where one would serve a layer."""
        singles = {*_INPUT_SCALES, *_GLOBAL_SCALES}
        if (
            self.format in ("fp8", None)
            and not scheme.block
            and (scheme.unblocked or scheme.activations)
        ):
            singles |= {*_WEIGHT_SCALES}
        own = {x for x in singles & self.tensors.keys() if self.tensors[x].numel() == len(rows)}
        if len(rows) == 1 or not own:
            return None

        def cut(role: str, tensor: Tensor) -> Sequence[Tensor]:
            if role in own:
                return tensor.flatten().unbind()
            if tensor.numel() == 1:
                return [tensor] * len(rows)
            if len(tensor) != sum(rows):
                raise self._misshapen(role, f"[{sum(rows)}, ...], to be cut like its other scales")
            return tensor.split_with_sizes(list(rows))

        pieces = {role: cut(role, tensor) for role, tensor in self.tensors.items()}
        return [
            dataclasses.replace(self, tensors={role: each[i] for role, each in pieces.items()})
            for i in range(len(rows))
        ]

    def to_layer(
        self, n: int, k: int, scheme: Scheme, bias: Tensor | None, device: torch.device
    ) -> QuantizedLinear:
        """Check everything against an `[n, k]` weight, and make the layer."""
        if self.format not in _SPELT:
            self._check_codes(n, k, scheme)
        placed = dataclasses.replace(
            self, tensors={role: tensor.to(device) for role, tensor in self.tensors.items()}
        )
        bias = None if bias is None else bias.to(device)
        try:
            if self.format in _SPELT:
                spelling = placed._spelling(n, k, scheme)
                return QuantizedLinear(spelling.read(placed.tensors), bias, spelling=spelling)
            make = placed._nvfp4 if "nvfp4" in (self.format, scheme.format) else placed._fp8
            return make(n, k, scheme, bias)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"{self.layer}: {error}") from error

    def _spelling(self, n: int, k: int, scheme: Scheme) -> Spelling:
        for role in self.tensors.keys() & {*_GLOBAL_SCALES, *_INPUT_SCALES}:
            raise ValueError(f"{self.names[role]} belongs to a scheme that is not supported")
        codes, scale = self._role(_CODES), self._role(_WEIGHT_SCALES)
        spelt = Spelt(self.layer, self.tensors, self.names, n, k)
        return spelt.int4(scheme) if self.format == "int4" else spelt.mxfp4(codes, scale)

    def _check_codes(self, n: int, k: int, scheme: Scheme) -> None:
        role, dtypes = self._role(_CODES), [torch.float8_e4m3fn, torch.uint8]
        if scheme.format in _SPELT:
            raise ValueError(
                f"{self.names[role]} is not packed, as {scheme.format.upper()} should be; "
                "llm-compressor packs it with save_compressed=True"
            )
        dtypes += [torch.bfloat16, torch.float16, torch.float32] if scheme.unrounded else []
        if self.codes.dtype not in dtypes:
            raise ValueError(
                f"{self.names[role]} has dtype {self.codes.dtype}; "
                "a quantised weight should be float8_e4m3fn, or packed codes of 4 bits"
            )
        if self.codes.ndim != 2 or not self.has_shape(n, k):
            raise self._misshapen(
                role, f"that of {n} outputs and {k} inputs, as config.json has it"
            )

    def _fp8(self, n: int, k: int, scheme: Scheme, bias: Tensor | None) -> QuantizedLinear:
        for role in self.tensors.keys() & _GLOBAL_SCALES:
            raise ValueError(f"{self.names[role]} belongs to NVFP4, but the weight is FP8")
        role = self._role(_WEIGHT_SCALES)
        scale = self._widen(role)
        input_scale = self._input_scale(scheme)
        inputs: dict[str, Any] = {"input_scale": input_scale}
        inputs["activations"] = PLAIN if scheme.activations == "wide" else None

        def fits(*shape: int) -> bool:
            # Some writers squeeze their scales, and others add dimensions.
            return [s for s in scale.shape if s != 1] == [s for s in shape if s != 1]

        # A row of scales beside a square weight may be one for each input.
        if scheme.block is None and (fits() or (fits(n) and (n != k or scale.shape != (1, n)))):
            scale = scale.reshape(-1, 1)
            codes = self._fp8_codes(scale, (1 if len(scale) > 1 else n, k))
            return Fp8ScaledLinear(codes, scale, bias, input_limit=scheme.input_limit, **inputs)
        if scheme.unblocked:
            raise self._misshapen(role, f"[{n}, 1], or a single number")
        rows, columns = scheme.block or (BLOCK, BLOCK)
        # A block that covers an axis is as good as the least that the GEMM takes.
        block = (
            rows if rows < n else ceil_div(n, BLOCK) * BLOCK,
            columns if columns < k else ceil_div(k, BLOCK) * BLOCK,
        )
        grid = [ceil_div(n, block[0]), ceil_div(k, block[1])]
        if not fits(*grid):
            others = "" if scheme.block else f", or [{n}, 1], or a single number"
            raise self._misshapen(role, f"{grid} for blocks of {rows} x {columns}{others}")
        scale, stored = scale.reshape(grid), self.tensors[role]
        is_mxfp8 = (rows, columns) == (1, MX_BLOCK) and stored.dtype in EXPONENTS and k > MX_BLOCK
        if is_mxfp8 and scheme.activations != "wide" and input_scale is None:
            codes = self._fp8_codes(scale, block)
            spelling = Microscaled("mxfp8", "weight", role, codes.dtype, stored.dtype)
            operand = spelling.read({"weight": codes, role: stored.reshape(grid)})
            return QuantizedLinear(operand, bias, spelling=spelling)
        return Fp8BlockLinear(
            self._fp8_codes(scale, block),
            scale,
            bias,
            block_size=block,
            pow2_scales=scheme.pow2_scales,
            **inputs,
        )

    def _input_scale(self, scheme: Scheme) -> Tensor | None:
        if scheme.activations != "static" and (
            scheme.activations or not self.tensors.keys() & _INPUT_SCALES
        ):
            return None
        role = self._role(_INPUT_SCALES)
        scale = self._single(role)
        if not _INPUT_SCALE_RANGE[0] < scale < _INPUT_SCALE_RANGE[1]:
            raise ValueError(f"{self.names[role]} is {float(scale):.3g}, so was never calibrated")
        return scale

    def _nvfp4(self, n: int, k: int, scheme: Scheme, bias: Tensor | None) -> QuantizedLinear:
        for role in self.tensors.keys() & {*_WEIGHT_SCALES} - {"weight_scale"}:
            raise ValueError(f"{self.names[role]} belongs to FP8, but the weight is of 4 bits")
        role = self._role(("weight_scale",))
        scale, shape = self.tensors[role], (n, k // NVFP4_BLOCK)
        if scale.shape != shape:
            raise self._misshapen(role, f"{list(shape)}, for NVFP4's blocks of {NVFP4_BLOCK}")
        if scale.is_floating_point() and scale.element_size() > 1:
            narrow = scale.to(torch.float8_e4m3fn)
            scale = narrow if torch.equal(narrow.to(scale.dtype), scale) else scale
        if scale.dtype != torch.float8_e4m3fn or scale.view(torch.uint8).max() >= _NAN:
            raise ValueError(f"{self.names[role]} should hold E4M3 numbers, none negative or NaN")

        def global_scale(dividing: str, multiplying: str) -> Tensor:
            role = self._role((dividing, multiplying))
            value = self._single(role, may_be_zero=role == "weight_scale_2")
            return value if role == dividing else value.reciprocal()

        whole, codes = global_scale("weight_global_scale", "weight_scale_2"), self.codes
        if codes.dtype != torch.uint8:
            steps = scale.float() / whole.reshape(1)
            codes = _rounding.to_nvfp4(self.names[self._role(_CODES)], codes, steps)
        # NVFP4 activations always have a stored scale, whatever is declared of FP8 ones.
        inputs = ("input_global_scale", "input_scale")
        is_static = scheme.activations == "static" or (
            scheme.activations != "wide" and self.tensors.keys() & {*inputs, *_INPUT_SCALES}
        )
        input_scale = global_scale(*inputs) if is_static else None
        return Nvfp4Linear(codes, scale, whole, bias, input_global_scale=input_scale)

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
        if scale.dtype == torch.uint8 and role in _WEIGHT_SCALES:
            scale = scale.view(torch.float8_e8m0fnu)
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

    def _fp8_codes(self, scale: Tensor, block: tuple[int, int]) -> Tensor:
        if self.codes.element_size() > 1:
            steps = self.tensors[self._role(_WEIGHT_SCALES)].reshape(scale.shape)
            return _rounding.to_fp8(self.names[self._role(_CODES)], self.codes, steps, block)
        # AngelSlim writes a block of zeros as NaN codes under a scale of 0. Others are faults.
        magnitudes = self.codes.view(torch.uint8) & _NAN
        if magnitudes.max() < _NAN:
            return self.codes
        rows, columns = (magnitudes == _NAN).nonzero(as_tuple=True)
        if scale[rows // block[0], columns // block[1]].any():
            raise ValueError(f"{self.names[self._role(_CODES)]} holds NaN")
        return (
            self.codes.view(torch.uint8).masked_fill(magnitudes == _NAN, 0).view(self.codes.dtype)
        )
