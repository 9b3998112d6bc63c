"""Finds the format of weights as an engine has loaded them, and makes operands of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from narrowgemm._errors import UnsupportedError
from narrowgemm._formats import FORMATS
from narrowgemm._operand import Description, Operand, assemble, describe, tensors_of
from narrowgemm._spellings import Int4, Microscaled, Packing

_BLOCK_FORMATS = {FORMATS[name].extent: name for name in ("fp8-block", "fp8-block32")}
_SIDE, _SMALL_SIDE = (rows for rows, _ in _BLOCK_FORMATS)
_UNLOADED = torch.finfo(torch.float32).min  # What the engines fill scales with before loading.
_E4M3_NAN = 0x7F

# Replaces a module's parameter, given its name.
Store = Callable[[Module, str, Tensor], None]


def store_parameter(module: Module, name: str, tensor: Tensor) -> None:
    """Make `tensor` a plain parameter. It keeps the loader of the one that it replaces."""
    parameter = Parameter(tensor.data, requires_grad=False)
    if (loader := getattr(getattr(module, name), "weight_loader", None)) is not None:
        parameter.weight_loader = loader  # type: ignore[attr-defined]
    setattr(module, name, parameter)


def _read(module: Module, name: str) -> Tensor:
    """An engine's subclass of `Parameter` would send eager calls the slow way."""
    tensor: Tensor = getattr(module, name)
    return tensor if is_compiling() or type(tensor) is Parameter else tensor.data


@dataclass(frozen=True)
class Prepared:
    """The names of a module's tensors, which are now just as an `Operand` keeps them."""

    description: Description
    codes: str
    scale: str
    third: str | None = None
    """NVFP4's global scales, or INT4's zero points."""
    has_up_scale: bool = False
    """The global scales are `[2, E]`: the gate's, and then `moe`'s `up_scale`."""

    @property
    def format(self) -> str:
        """The format's name."""
        return self.description.format

    def operand(self, module: Module) -> Operand:
        """Wrap the tensors that the module holds at this moment."""
        codes, scale = _read(module, self.codes), _read(module, self.scale)
        if self.third is None:
            return assemble(self.description, codes, scale)
        third = _read(module, self.third)
        return assemble(self.description, codes, scale, third[0] if self.has_up_scale else third)

    def up_scale(self, module: Module) -> Tensor | None:
        """Likewise for `moe`."""
        return _read(module, self.third)[1] if self.third and self.has_up_scale else None


@dataclass(frozen=True)
class Weights:
    """One rank's matrix `[N, K]`, or stack `[E, N, K]`, as the checkpoint stores it.

    Attributes:
        codes: The name of the module's attribute that holds the codes.
        scale: That of the scales: one for each block, row, part or matrix.
        block: The rows and columns of FP8 that share a scale, if the scales are by block.
        start: Where a shard of experts starts in I, if it cuts through blocks of 128 x 128 and the
            engine has repeated their scales over those of `block`. Gate and up have `parts`.
        parts: The rows of each matrix that the engine has fused into this one, if it has.
        global_scale: That of NVFP4's global scales: one for each part or matrix.
        global_scale_divides: True in compressed-tensors, and False in ModelOpt.
        packing: A microscaled format, or how a checkpoint packs INT4.
        zero_point: The name of INT4's zero points, unless all are 8.
    """

    codes: str
    scale: str
    block: tuple[int, int] | None = None
    parts: tuple[int, ...] = ()
    global_scale: str | None = None
    global_scale_divides: bool = True
    packing: Literal["mxfp4", "mxfp8"] | Packing | None = None
    zero_point: str | None = None
    start: int | None = None

    def format(self, module: Module) -> str:
        """The format's name, which says nothing of whether we serve these weights."""
        codes = getattr(module, self.codes)
        if self.packing is not None:
            return self.packing if self.packing in FORMATS else "int4"
        if self.global_scale is not None:
            return "nvfp4"
        if codes.dtype != torch.float8_e4m3fn:
            return str(codes.dtype).removeprefix("torch.")
        if self.block is not None:
            return "fp8-block32" if _SMALL_SIDE in self.block else "fp8-block"
        has_rows = getattr(module, self.scale).numel() == math.prod(codes.shape[:-1])
        return "fp8-channel" if has_rows else "fp8-tensor"

    def outline(self, module: Module) -> Operand:
        """An operand like the one that `prepare` would give, on the meta device.

        Raises:
            UnsupportedError: No operand means what these tensors do.
            InvalidArgumentError: They do not fit one another.
        """
        self._check(module)
        return self._operand(module, torch.device("meta"))

    def prepare(self, module: Module, store: Store) -> Prepared:
        """Rearrange the module's scales, and GPTQ's or AWQ's codes, as the kernels read them."""
        operand = self._operand(module, getattr(module, self.codes).device)
        tensors, third = tensors_of(operand), self.global_scale or self.zero_point
        has_up_scale = self._has_unequal_parts(module)
        if has_up_scale:
            divisors = self._divisors(module, operand.device)
            tensors[2] = torch.stack([divisors[:, 0], divisors[:, 0] / divisors[:, 1]])
        for name, tensor in zip((self.codes, self.scale, third), tensors, strict=False):
            store(module, name, tensor)  # type: ignore[arg-type]
        return Prepared(describe(operand), self.codes, self.scale, third, has_up_scale)

    def _divisors(self, module: Module, device: torch.device) -> Tensor:
        """NVFP4's global scales, with a last dimension for the parts."""
        assert self.global_scale is not None
        given: Tensor = getattr(module, self.global_scale).data.to(device, torch.float32)
        given = given.reshape(*getattr(module, self.codes).shape[:-2], -1)
        return given if self.global_scale_divides else given.reciprocal()

    def _has_unequal_parts(self, module: Module) -> bool:
        if self.global_scale is None:
            return False
        divisors = self._divisors(module, getattr(module, self.global_scale).device)
        return bool((divisors != divisors[..., :1]).any())

    def _check(self, module: Module) -> None:
        format = self.format(module)
        if format not in FORMATS:
            raise UnsupportedError("we have no kernel for this format")
        if self.block is not None and self.start is None and self.block not in _BLOCK_FORMATS:
            raise UnsupportedError("the scale blocks are {} x {}".format(*self.block))
        if self.block is not None and any(rows % self.block[0] for rows in self.parts[:-1]):
            raise UnsupportedError("a fused part ends inside a scale block")
        if self.global_scale is not None:
            is_gate_up = getattr(module, self.codes).ndim == 3 and len(self.parts) == 2
            if not is_gate_up and self._has_unequal_parts(module):
                raise UnsupportedError("the fused parts have different global scales")
            if (getattr(module, self.scale).data.view(torch.uint8) == _E4M3_NAN).any():
                raise UnsupportedError("some scales are NaN")

    def _operand(self, module: Module, device: torch.device) -> Operand:
        codes, scale = (getattr(module, name).data.to(device) for name in (self.codes, self.scale))
        format, stack = self.format(module), codes.shape[:-2]
        if self.packing in ("mxfp4", "mxfp8"):
            return Microscaled(self.packing, "codes", "scale").read(
                {"codes": codes, "scale": scale}
            )
        if self.packing is not None:
            spelling, parts = Int4(self.packing, self.zero_point is None), [codes, scale]
            parts += [getattr(module, self.zero_point).data.to(device)] if self.zero_point else []
            return spelling.read(dict(zip(spelling.names, parts, strict=False)))
        if self.global_scale is not None:
            divisor = self._divisors(module, device)[..., 0].clone()
            stored = Operand(codes, scale, format, global_scale=divisor, scale_layout="linear")
            return stored.to_layout("128x4")
        scale = scale.float()
        if self.start is not None:
            return self._cut_blocks(codes, scale)
        if self.block is not None:
            # ModelOpt gives each block two dimensions of its own.
            return Operand(codes, scale.squeeze((-3, -1)) if scale.ndim == 4 else scale, format)
        scale = scale.reshape(*stack, -1, 1)
        if scale.shape[-2] == 1:
            return Operand(codes, scale, "fp8-tensor")
        if format == "fp8-tensor" and scale.shape[-2] == len(self.parts):
            # Parts that the checkpoint has fused share one scale, which fills only one place.
            scale = torch.where(scale == _UNLOADED, scale.amax(-2, keepdim=True), scale)
            # A scale for each row spares the parts a second rounding, to their largest scale.
            each = zip(scale.split(1, -2), self.parts, strict=True)
            scale = torch.cat([one.expand(*stack, rows, 1) for one, rows in each], -2)
        return Operand(codes, scale, "fp8-channel")

    def _cut_blocks(self, codes: Tensor, scale: Tensor) -> Operand:
        """Keep to the faster kernels of 128 columns if the cuts are at multiples of 64."""
        assert self.block is not None and self.start is not None
        rows, columns = self.block
        if _SMALL_SIDE in self.block:
            scale = scale.repeat_interleave(rows // _SMALL_SIDE, -2)
            return Operand(
                codes, scale.repeat_interleave(columns // _SMALL_SIDE, -1), "fp8-block32"
            )
        if self.parts:
            scale = scale[..., :: _SIDE // columns].repeat_interleave(rows, -2)
            return Operand(codes, scale, "fp8-group")
        offset = self.start % _SIDE
        firsts = [max(k, 0) // columns for k in range(-offset, codes.shape[-1], _SIDE)]
        scale = scale[..., :: _SIDE // rows, firsts].contiguous()
        return Operand(codes, scale, "fp8-block", offset=(0, offset))
