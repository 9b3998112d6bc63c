"""What the quantised linear layers share, and their cutting into shards."""

import abc

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._autograd import forbid_derivatives, is_transformed
from narrowgemm._errors import InvalidArgumentError
from narrowgemm.nn._module import QuantizedModule, require


class QuantizedLinear(QuantizedModule, abc.ABC):
    """Computes `x @ weight.T + bias` for `x` of `[..., K]`, and gives the result the dtype of `x`.

    `x` is bfloat16, float16 or float32, and autocast casts it as for `torch.nn.Linear`. A
    derivative through the result raises.
    """

    def __init__(self, out_features: int, in_features: int, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = out_features, in_features
        if bias is not None:
            require("bias", bias, bias.dtype, out_features)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        shape = x.shape
        if not shape or shape[-1] != self.in_features:
            raise InvalidArgumentError(
                f"x has shape {list(shape)}; it should be [..., {self.in_features}]"
            )
        if any_autocast():
            x = autocast(x)
        # Every kind of layer refuses a derivative, also one that multiplies with torch.
        tracked = (x.requires_grad and torch.is_grad_enabled()) or is_transformed()
        rows, is_matrix = x.detach() if tracked else x, len(shape) == 2
        out = self._multiply(rows if is_matrix else rows.reshape(-1, self.in_features))
        if tracked:
            forbid_derivatives(out, [x, *self.buffers(recurse=False)])
        return out if is_matrix else out.view(*shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        """Describe the layer as `torch.nn.Linear` does."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    @abc.abstractmethod
    def dequantize(self) -> Tensor:
        """Return the weight's values as a new `[N, K]` tensor of float32."""

    @abc.abstractmethod
    def _multiply(self, x: Tensor) -> Tensor:
        """Apply the layer to `[M, K]`."""

    @abc.abstractmethod
    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> "QuantizedLinear":
        """Return the layer of those elements. It may share this one's memory."""


def shard(layer: QuantizedLinear, dim: int, start: int, stop: int) -> QuantizedLinear:
    """Copy a part of a layer for tensor parallelism. Codes and scales keep their values.

    Args:
        layer: The whole layer, or a shard of it.
        dim: 0 cuts the weight's rows, and the shards' outputs are concatenated. 1 cuts its
            columns: the outputs are summed, so only the shard that starts at 0 has the bias.
        start: The first row or column. A column is a multiple of 16, except with a scale per
            channel or tensor. Block FP8 is fastest at multiples of 64.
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
    part = layer._cut(rows, columns, bias)
    # A view would keep the whole weight alive.
    part._apply(torch.clone)
    return part.train(layer.training)
