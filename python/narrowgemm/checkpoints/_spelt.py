"""Finds the spelling of a stored MXFP4 or INT4 weight, and checks its tensors against it."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from narrowgemm._nibbles import MX_BLOCK, SYMMETRIC_ZERO_POINT
from narrowgemm._spellings import Int4, Microscaled
from narrowgemm.checkpoints._scheme import Scheme

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
"""The dtypes of UE8M0 scales."""

_NAN = 255


@dataclasses.dataclass(frozen=True)
class Spelt:
    """One `[n, k]` weight's tensors by their roles, and the names that errors give them."""

    layer: str
    tensors: Mapping[str, Tensor]
    names: Mapping[str, str]
    n: int
    k: int

    def mxfp4(self, codes: str, scale: str) -> Microscaled:
        """Return the spelling whose tensors have these roles."""
        self._require_whole_blocks()
        in_blocks, blocks = self.tensors[codes].ndim == 3, self.k // MX_BLOCK
        self._require(
            codes, [self.n, blocks, MX_BLOCK // 2] if in_blocks else [self.n, self.k // 2]
        )
        self._require(scale, [self.n, blocks], *EXPONENTS)
        if self.tensors[scale].view(torch.uint8).max() == _NAN:
            raise ValueError(f"{self.names[scale]} holds NaN")
        dtypes = self.tensors[codes].dtype, self.tensors[scale].dtype
        return Microscaled("mxfp4", codes, scale, *dtypes, in_blocks=in_blocks)

    def int4(self, scheme: Scheme) -> Int4:
        """Return the spelling of a scheme that is declared as INT4."""
        if scheme.packing is None:
            raise ValueError(f"{self.layer} is INT4, but no scheme declares how it is packed")
        self._require_whole_blocks()
        spelling = Int4(scheme.packing, has_index="g_idx" in self.tensors)
        codes, scale, zeros = spelling.names
        self._require(codes, spelling.shapes(self.n, self.k, 0)[0], torch.int32)
        size = self._group_size(spelling, scheme)
        _, scale_shape, zeros_shape = spelling.shapes(self.n, self.k, math.ceil(self.k / size))
        self._require(scale, scale_shape, torch.bfloat16, torch.float16, torch.float32)
        if not self.tensors[scale].isfinite().all():
            raise ValueError(f"{self.names[scale]} holds NaN or an infinity")
        if zeros in self.tensors or not scheme.symmetric or scheme.packing.startswith("gptq"):
            self._require(zeros, zeros_shape, torch.int32)
        self._refuse_reordering(size)
        stored = spelling.zero_points(self.tensors)
        symmetric = stored is None or (scheme.symmetric and (stored == SYMMETRIC_ZERO_POINT).all())
        long_groups = size if self.k % size else None
        return dataclasses.replace(spelling, symmetric=bool(symmetric), long_groups=long_groups)

    def _group_size(self, spelling: Int4, scheme: Scheme) -> int:
        """GPTQModel may give a layer a size of its own, which its scales then show."""
        declared = min(scheme.block[1] if scheme.block else self.k, self.k)
        scale = self.tensors.get(spelling.names[1])
        groups = 0 if scale is None else scale.numel() // self.n
        if groups in (0, math.ceil(self.k / declared)) or self.k % (groups * MX_BLOCK):
            return declared
        return declared if spelling.packing == "compressed-tensors" else self.k // groups

    def _refuse_reordering(self, size: int) -> None:
        for role in self.tensors.keys() & {"g_idx", "weight_g_idx"}:
            self._require(role, [self.k])
            index = self.tensors[role]
            in_order = torch.arange(self.k, device=index.device) // size
            # compressed-tensors starts with -1 throughout.
            if (index != in_order).any() and (index != -1).any():
                raise ValueError(
                    f"{self.names[role]} reorders the groups (desc_act, or act-order), which is "
                    "not supported"
                )

    def _require_whole_blocks(self) -> None:
        if self.k % MX_BLOCK:
            raise ValueError(
                f"{self.layer} has {self.k} inputs; they should be a multiple of {MX_BLOCK}"
            )

    def _require(self, role: str, shape: list[int], *dtypes: torch.dtype) -> None:
        if role not in self.tensors:
            raise ValueError(f"{self.layer} is quantised, but has no {role}")
        tensor = self.tensors[role]
        if dtypes and tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(f"{self.names[role]} has dtype {tensor.dtype}; it should be {wanted}")
        if list(tensor.shape) != shape:
            raise ValueError(
                f"{self.names[role]} has shape {list(tensor.shape)}; it should be {shape}, for "
                f"{self.n} outputs and {self.k} inputs of 4 bits"
            )
