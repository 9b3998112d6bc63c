"""How checkpoints store MXFP4, MXFP8 and INT4 weights: their tensors' names, dtypes and packing.

A spelling turns such tensors into an operand and back without changing a value. Any leading
dimensions are a stack.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._nibbles import MX_BLOCK, SYMMETRIC_ZERO_POINT, pack, unpack
from narrowgemm._operand import Operand

Packing = Literal["compressed-tensors", "gptq", "gptqmodel", "gptq_v2", "awq"]
"""`gptq` stores each zero point less 1, modulo 16. `gptqmodel` takes those ones from the whole
word, so that a zero point of 0 borrows from the next. The others store them as they are."""

_WORD = 8  # The codes in an int32.
_ONES = 0x11111111
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Spelling(Protocol):
    """One way to store a format."""

    def read(self, tensors: Mapping[str, Tensor]) -> Operand:
        """Return the operand, on the tensors' device, with scales as the kernels read them."""

    def write(self, operand: Operand) -> dict[str, Tensor]:
        """Return the tensors. Those that need no repacking share the operand's memory."""


@dataclass(frozen=True)
class Microscaled:
    """MXFP4 or MXFP8, whose writers differ only in names and dtypes."""

    format: Literal["mxfp4", "mxfp8"]
    codes: str
    scale: str = "weight_scale"
    codes_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype = torch.uint8
    in_blocks: bool = False
    """The codes of each block are a dimension of their own."""

    def read(self, tensors: Mapping[str, Tensor]) -> Operand:
        """As `Spelling.read`."""
        codes, scale = tensors[self.codes], tensors[self.scale].contiguous()
        if self.format == "mxfp8":
            return Operand(codes, scale, "mxfp8")
        codes = codes.view(torch.uint8) if codes.dtype == torch.int8 else codes
        codes = codes.flatten(-2) if self.in_blocks else codes
        return Operand(codes, scale, "mxfp4", scale_layout="linear").to_layout("128x4")

    def write(self, operand: Operand) -> dict[str, Tensor]:
        """As `Spelling.write`."""
        linear = operand.to_layout("linear") if operand.scale_layout else operand
        codes = linear.codes.view(self.codes_dtype)
        codes = codes.unflatten(-1, (-1, MX_BLOCK // 2)) if self.in_blocks else codes
        return {self.codes: codes, self.scale: linear.scale.view(self.scale_dtype)}


@dataclass(frozen=True)
class Int4:
    """INT4, eight codes to an int32."""

    packing: Packing = "compressed-tensors"
    symmetric: bool = True
    """Every zero point is 8, so the operand needs none."""
    long_groups: int | None = None
    """The size of a group, if it does not divide K. The operand repeats such a group's scale."""
    has_index: bool = False
    """GPTQ's `g_idx` is stored, with each k's group in order."""

    @property
    def names(self) -> tuple[str, str, str]:
        """Of the codes, the scales and the zero points."""
        if self.packing == "compressed-tensors":
            return "weight_packed", "weight_scale", "weight_zero_point"
        return "qweight", "scales", "qzeros"

    def shapes(self, n: int, k: int, groups: int) -> tuple[list[int], list[int], list[int]]:
        """Likewise their shapes, for one matrix."""
        n_words, k_words = math.ceil(n / _WORD), math.ceil(k / _WORD)
        if self.packing == "compressed-tensors":
            return [n, k_words], [n, groups], [n_words, groups]
        return (
            [k, n_words] if self.packing == "awq" else [k_words, n],
            [groups, n],
            [groups, n_words],
        )

    def zero_points(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Return those that are stored, as uint8 `[..., N, groups]`."""
        _, scale, zeros = self.names
        if zeros not in tensors:
            return None
        is_upright = self.packing == "compressed-tensors"
        words = tensors[zeros].mT if is_upright else tensors[zeros]
        values = self._unpack(_add(words, _ONES) if self.packing == "gptqmodel" else words)
        values = values[..., : tensors[scale].shape[-2 if is_upright else -1]].mT
        return (values + 1) & 15 if self.packing == "gptq" else values

    def read(self, tensors: Mapping[str, Tensor]) -> Operand:
        """As `Spelling.read`."""
        words, scale = (tensors[name] for name in self.names[:2])
        if self.packing == "compressed-tensors":
            codes = _as_bytes(words)
        else:
            scale = scale.mT
            is_awq = self.packing == "awq"
            codes = pack(self._unpack(words).mT).contiguous() if is_awq else _as_bytes(words.mT)
        zeros = self.zero_points(tensors)
        if self.symmetric and zeros is not None:
            if not zeros.is_meta and (zeros != SYMMETRIC_ZERO_POINT).any():
                raise InvalidArgumentError(
                    f"{self.names[2]} is not 8 throughout, as this layer's is"
                )
            zeros = None

        k = 2 * codes.shape[-1]
        size = k // scale.shape[-1]
        if self.long_groups:
            size = math.gcd(k, self.long_groups)
            places = torch.arange(0, k, size, device=scale.device) // self.long_groups
            scale, zeros = scale[..., places], None if zeros is None else zeros[..., places]
        zeros = None if zeros is None else zeros.contiguous()
        return Operand(
            codes,
            scale.contiguous(),
            "int4",
            scale_layout="linear",
            group_size=size,
            zero_point=zeros,
        ).to_layout("128x4")

    def write(self, operand: Operand) -> dict[str, Tensor]:
        """As `Spelling.write`."""
        linear, (*stack, n, k) = operand.to_layout("linear"), operand.shape
        assert linear.group_size is not None
        size = self.long_groups or linear.group_size
        scale, zeros = linear.scale, linear.zero_point
        if zeros is None:
            zeros = torch.full_like(scale, SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
        scale, zeros = (each[..., :: size // linear.group_size] for each in (scale, zeros))
        zeros = self._pack((zeros.mT + (15 if self.packing == "gptq" else 0)) & 15)
        zeros = _add(zeros, -_ONES) if self.packing == "gptqmodel" else zeros
        words = linear.codes.contiguous().view(torch.int32)
        if self.packing == "compressed-tensors":
            parts = [words, scale] if linear.zero_point is None else [words, scale, zeros.mT]
            extras = {"weight_shape": torch.tensor([n, k], device=scale.device).expand(*stack, 2)}
        else:
            words = self._pack(unpack(linear.codes).mT) if self.packing == "awq" else words.mT
            parts = [words, scale.mT, zeros]
            index = torch.arange(k, dtype=torch.int32, device=scale.device) // size
            extras = {"g_idx": index.expand(*stack, k)} if self.has_index else {}
        named = dict(zip(self.names, parts, strict=False)) | extras
        return {name: tensor.contiguous() for name, tensor in named.items()}

    def _unpack(self, words: Tensor) -> Tensor:
        """Return a uint8 for each code along the last dimension, in the order of their columns."""
        values = unpack(_as_bytes(words))
        if self.packing != "awq":
            return values
        places = [_AWQ_ORDER.index(column) for column in range(_WORD)]
        return torch.unflatten(values, -1, (-1, _WORD))[..., places].flatten(-2)

    def _pack(self, values: Tensor) -> Tensor:
        values = torch.nn.functional.pad(values, (0, -values.shape[-1] % _WORD))
        if self.packing == "awq":
            values = values.unflatten(-1, (-1, _WORD))[..., _AWQ_ORDER].flatten(-2)
        return pack(values).flatten().view(torch.int32).view(*values.shape[:-1], -1)


def _add(words: Tensor, number: int) -> Tensor:
    """Add modulo 2^32."""
    return (words.long() + number).int()


def _as_bytes(words: Tensor) -> Tensor:
    # A dimension of one element may have any stride, which a view of another dtype refuses.
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


GPT_OSS = Microscaled("mxfp4", "blocks", "scales", in_blocks=True)


def usual(operand: Operand) -> Spelling:
    """Return compressed-tensors' spelling, which `narrowgemm quantize` writes."""
    if operand.format == "mxfp4":
        return Microscaled("mxfp4", "weight_packed")
    if operand.format == "mxfp8":
        return Microscaled("mxfp8", "weight", codes_dtype=torch.float8_e4m3fn)
    if operand.format == "int4":
        return Int4(symmetric=operand.zero_point is None)
    raise InvalidArgumentError(
        f'the format is "{operand.format}"; it should be "mxfp4", "mxfp8" or "int4"'
    )
