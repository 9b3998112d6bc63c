"""Finds the format of weights as an engine has loaded them, and makes operands of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter

from narrowgemm._errors import UnsupportedError
from narrowgemm._formats import FORMATS
from narrowgemm._operand import Operand, assemble

_BLOCK = FORMATS["fp8-block"].extent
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

    format: str
    codes: str
    scale: str
    global_scale: str | None

    def operand(self, module: Module) -> Operand:
        """Wrap the tensors that the module holds at this moment."""
        codes, scale = _read(module, self.codes), _read(module, self.scale)
        if self.global_scale is None:
            return assemble((self.format, None, (0, 0)), codes, scale)
        global_scale = _read(module, self.global_scale)
        return assemble((self.format, "128x4", (0, 0)), codes, scale, global_scale)


@dataclass(frozen=True)
class Weights:
    """One rank's matrix `[N, K]`, or stack `[E, N, K]`, as the checkpoint stores it.

    Attributes:
        codes: The name of the module's attribute that holds the codes.
        scale: That of the scales: one for each block, row, part or matrix.
        block: The rows and columns of FP8 that share a scale, if the scales are by block.
        parts: The rows of each matrix that the engine has fused into this one, if it has.
        global_scale: That of NVFP4's global scales: one for each part or matrix.
        global_scale_divides: True in compressed-tensors, and False in ModelOpt.
    """

    codes: str
    scale: str
    block: tuple[int, int] | None = None
    parts: tuple[int, ...] = ()
    global_scale: str | None = None
    global_scale_divides: bool = True

    def format(self, module: Module) -> str:
        """The format's name, which says nothing of whether we serve these weights."""
        codes = getattr(module, self.codes)
        if self.global_scale is not None:
            return "nvfp4"
        if codes.dtype != torch.float8_e4m3fn:
            return str(codes.dtype).removeprefix("torch.")
        if self.block is not None:
            return "fp8-block"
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
        """Rearrange the scales in the module as the kernels read them. The codes stay."""
        operand = self._operand(module, getattr(module, self.codes).device)
        store(module, self.codes, operand.codes)
        store(module, self.scale, operand.scale)
        if self.global_scale is not None and operand.global_scale is not None:
            store(module, self.global_scale, operand.global_scale)
        return Prepared(operand.format, self.codes, self.scale, self.global_scale)

    def _check(self, module: Module) -> None:
        format = self.format(module)
        if format not in FORMATS:
            raise UnsupportedError("we have no kernel for this format")
        if self.block is not None and tuple(self.block) != _BLOCK:
            raise UnsupportedError("the scale blocks are {} x {}".format(*self.block))
        if self.block is not None and any(rows % _BLOCK[0] for rows in self.parts[:-1]):
            raise UnsupportedError("a fused part ends inside a scale block")
        if self.global_scale is not None:
            stack = getattr(module, self.codes).shape[:-2]
            scales = getattr(module, self.global_scale).data.reshape(*stack, -1)
            if (scales != scales[..., :1]).any():
                raise UnsupportedError("the fused parts have different global scales")
            if (getattr(module, self.scale).data.view(torch.uint8) == _E4M3_NAN).any():
                raise UnsupportedError("some scales are NaN")

    def _operand(self, module: Module, device: torch.device) -> Operand:
        codes, scale = (getattr(module, name).data.to(device) for name in (self.codes, self.scale))
        format, stack = self.format(module), codes.shape[:-2]
        if self.global_scale is not None:
            given = getattr(module, self.global_scale).data.to(device, torch.float32)
            first = given.reshape(*stack, -1)[..., 0].clone()
            divisor = first if self.global_scale_divides else first.reciprocal()
            stored = Operand(codes, scale, format, global_scale=divisor, scale_layout="linear")
            return stored.to_layout("128x4")
        scale = scale.float()
        if format == "fp8-block":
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
