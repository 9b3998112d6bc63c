"""Makes linear layers from operands, and from the parts of other layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import FORMATS
from narrowgemm._operand import Operand
from narrowgemm.nn import _operands
from narrowgemm.nn._block_linear import BLOCK_FORMATS, Fp8BlockLinear
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._nvfp4_linear import Nvfp4Linear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear


def layer_of(w: Operand, bias: Tensor | None = None, **options: Any) -> QuantizedLinear:
    """Make a `QuantizedLinear`, of its format's own class if there is one."""
    row = FORMATS[w.format]
    if w.format in BLOCK_FORMATS.values() and w.scale.dtype == torch.float32:
        block, offset = row.extent, w.offset
        return Fp8BlockLinear(w.codes, w.scale, bias, block_size=block, offset=offset, **options)
    kind = {"float32": Fp8ScaledLinear, "e4m3": Nvfp4Linear}.get(row.scales, QuantizedLinear)
    layer: QuantizedLinear = object.__new__(kind)
    QuantizedLinear.__init__(layer, w, bias, **options)
    return layer


def wide_layer(weight: Tensor, bias: Tensor | None = None) -> torch.nn.Linear:
    """Make an unquantised layer of these tensors."""
    n, k = weight.shape
    layer = torch.nn.Linear(k, n, bias=bias is not None, device="meta")
    state = {"weight": weight} | ({} if bias is None else {"bias": bias})
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)


def shard(layer: QuantizedLinear, dim: int, start: int, stop: int) -> QuantizedLinear:
    """Copy a part of a layer for tensor parallelism. Codes and scales keep their values.

    Args:
        layer: The whole layer, or a shard of it.
        dim: 0 cuts the weight's rows, and the shards' outputs are concatenated. 1 cuts its
            columns: the outputs are summed, so only the shard that starts at 0 has the bias.
        start: The first row or column. A column is a multiple of 16 in block FP8 and NVFP4, and of
            32 in the MX formats and INT4. Block FP8 is fastest at multiples of 64.
        stop: The one after the last.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    if not isinstance(layer, QuantizedLinear):
        raise InvalidArgumentError(
            f"layer is a {type(layer).__name__}; it should be a QuantizedLinear"
        )
    if dim not in (0, 1):
        raise InvalidArgumentError(f"dim is {dim}; it should be 0 for rows or 1 for columns")
    cuts = [slice(0, layer.out_features), slice(0, layer.in_features)]
    if not 0 <= start < stop <= cuts[dim].stop:
        raise InvalidArgumentError(
            f"start and stop are {start} and {stop}; "
            f"they should satisfy 0 <= start < stop <= {cuts[dim].stop}"
        )
    cuts[dim] = slice(start, stop)
    rows, columns = cuts
    bias = None if layer.bias is None or columns.start else layer.bias[rows]
    # A checkpoint's groups need not divide a part of K.
    options = {"spelling": None if dim else layer.spelling, **layer._options()}
    whole = layer if isinstance(layer, Fp8BlockLinear) else layer_of(layer.operand, **options)
    if isinstance(whole, Fp8BlockLinear):
        part = whole._cut(rows, columns, bias)
    else:
        part = layer_of(_operands.cut(whole.operand, rows, columns), bias, **options)
    part._dtype = layer._dtype
    # A view would keep the whole weight alive.
    part._apply(torch.clone)
    return part.train(layer.training)


def part_of(layer: Any, dim: int, start: int, stop: int) -> Any:
    """As `shard`, for a wide layer too."""
    if isinstance(layer, QuantizedLinear):
        return shard(layer, dim, start, stop)
    bias = layer.bias if layer.bias is None or dim else layer.bias[start:stop]
    return wide_layer(
        layer.weight.narrow(dim, start, stop - start), None if dim and start else bias
    )


def joined(layers: Sequence[QuantizedLinear]) -> QuantizedLinear | None:
    """Return a layer whose outputs are theirs side by side, if one can give exactly those."""
    first = layers[0]
    if len(layers) == 1:
        return first
    if not all(map(has_operand, layers)) or len({x.bias is None for x in layers}) > 1:
        return None
    singles = [
        [x.item() if isinstance(x, Tensor) else x for x in (*each._options().values(), whole)]
        for each in layers
        for whole in [each.operand.global_scale]
    ]
    w = _operands.join([x.operand for x in layers])
    if w is None or any(each != singles[0] for each in singles):
        return None
    bias = None if first.bias is None else torch.cat([x.bias for x in layers])
    return layer_of(w, bias, **first._options())


def has_operand(layer: torch.nn.Module) -> bool:
    """Whether it is quantised in a format that the kernels take."""
    if isinstance(layer, Fp8BlockLinear):
        return layer.block_size in BLOCK_FORMATS
    return isinstance(layer, QuantizedLinear)
