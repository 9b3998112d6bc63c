"""Fills a model with seeded Gaussians, quantised as a checkpoint of its format would store them.

A matrix keeps its input's variance, unless it writes to the residual stream. A layer's Gaussians
depend on its name and shape alone, so every format rounds the same model.
"""

import math
import re
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

# The gains of the projections into the residual stream, times the root of the number of layers.
# With more from attention, a sequence's tokens grow alike and all choose the same experts. With
# more from the experts, one changed choice causes others, until answers are unrelated.
_GAINS = {
    r"\b(o_proj|out_proj|wo|(self_)?(attn|attention)\.(dense|c_proj))\b": 1.4,
    r"\b(down_proj|w2|w2_weight\w*|fc2|dense_4h_to_h|mlp\.c_proj)\b": 2.8,
}
_LOGIT_STD = 2.0
_BIAS_STD = 0.02
_MOST_SIGMAS = 7.0  # Bounds the Gaussians where one scale serves a whole tensor.
_MOST_INPUT = 32.0
_E4M3_MAX = 448.0
_E2M1_MAX = 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_SAMPLE_STRIDE = 4099


def fill(model: nn.Module, shard_of: Callable[[nn.Module], int]) -> int:
    """Fill the parameters, before an engine lays them out for its kernels, and return a checksum.

    `shard_of` gives the rank for a module that is split among ranks, and otherwise 0.
    """
    numbers = (re.search(r"\.(\d+)\b", path) for path, _ in model.named_modules())
    depth = 1 + max((int(number[1]) for number in numbers if number), default=0)
    checksum = 0
    for path, module in model.named_modules():
        own = {name: each.data for name, each in module.named_parameters(recurse=False)}
        for name, parameter in own.items():
            if parameter.is_meta:
                raise ValueError(f"{path} is quantised as it loads; give a quantised configuration")
            shard = shard_of(module) if parameter.ndim > 1 else 0
            seed = f"{path}.{name.removesuffix('_packed')}/{shard}"
            seeded = torch.Generator(parameter.device).manual_seed(zlib.crc32(seed.encode()))
            gains = (g for pattern, g in _GAINS.items() if re.search(pattern, f"{path}.{name}"))
            _fill_parameter(path, module, name, own, seeded, next(gains, depth**0.5) / depth**0.5)
        for parameter in own.values():
            sample = parameter.reshape(-1)[::_SAMPLE_STRIDE].float()
            checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
    torch.cuda.empty_cache()  # Other engines may be starting on this GPU.
    return checksum


def _fill_parameter(
    path: str,
    module: nn.Module,
    name: str,
    own: dict[str, Tensor],
    seeded: torch.Generator,
    gain: float,
) -> None:
    parameter = own[name]

    def gaussians(std: float, *shape: int) -> Tensor:
        return parameter.new_empty(shape, dtype=torch.float32).normal_(0, std, generator=seeded)

    if "scale" in name:
        return  # A weight's scales are set with it, and the KV cache's keep their defaults.
    if "Norm" in type(module).__name__:
        if name == "weight" and not re.search(r"\.\d+\.", path):
            # Without random signs in the last norm, a tied head would only echo its input token.
            signed = gaussians(1, *parameter.shape).sign() * _LOGIT_STD / parameter.numel() ** 0.5
            parameter.copy_(parameter + (signed - 1))  # Some families store a weight less one.
        return
    is_matrix = parameter.ndim > 1 and "bias" not in name
    is_packed = is_matrix and parameter.dtype == torch.uint8
    if not (is_packed or parameter.is_floating_point()):
        if is_matrix and "weight" in name:
            raise ValueError(f"{path} is {parameter.dtype}; only FP8, FP4 and floats can be filled")
        parameter.zero_()
    elif not is_matrix:
        parameter.copy_(gaussians(_BIAS_STD, *parameter.shape))
    else:
        columns = parameter.shape[-1] * (2 if is_packed else 1)
        is_table = hasattr(module, "num_embeddings")
        std = 1.0 if is_table else gain / getattr(module, "input_size", columns) ** 0.5
        values = gaussians(std, *parameter.shape[:-1], columns)
        if parameter.element_size() == 1:
            values = _quantise(values, std, is_packed, name.removesuffix("_packed"), own)
        parameter.copy_(values)


def _quantise(
    values: Tensor, std: float, four_bits: bool, name: str, own: dict[str, Tensor]
) -> Tensor:
    """Set the scales of the weight `name`, and return its codes."""
    most = _E2M1_MAX if four_bits else _E4M3_MAX
    whole_range = _E4M3_MAX * (_E2M1_MAX if four_bits else 1)
    tensor_scale = _MOST_SIGMAS * std / whole_range
    stem = name.removesuffix("weight")
    # compressed-tensors stores the reciprocals of ModelOpt's global scales.
    constants = {
        f"{name}_scale_2": tensor_scale,
        f"{name}_global_scale": 1 / tensor_scale,
        f"{stem}input_scale": _MOST_INPUT / whole_range,
        f"{stem}input_global_scale": whole_range / _MOST_INPUT,
    }
    for key in constants.keys() & own.keys():
        own[key].fill_(constants[key])
    if own.keys() & {f"{name}_scale_2", f"{name}_global_scale"}:
        values /= tensor_scale

    scales = own[f"{name}_scale_inv" if f"{name}_scale_inv" in own else f"{name}_scale"]
    if scales.ndim < values.ndim:
        scales.fill_(tensor_scale)
        values /= tensor_scale
    else:
        values = _scale_blocks(values, scales, most)
    values.clamp_(-most, most)
    if not four_bits:
        return values
    midpoints = torch.tensor(_E2M1_MIDPOINTS, dtype=values.dtype, device=values.device)
    codes = (
        torch.bucketize(values.abs(), midpoints, out_int32=True).byte() | (values < 0).byte() * 8
    )
    return codes[..., ::2] | codes[..., 1::2] << 4


def _scale_blocks(values: Tensor, scales: Tensor, most: float) -> Tensor:
    """Divide each block by its scale. A block's sides are powers of two, or the whole side."""
    (n, k), (rows, columns) = values.shape[-2:], scales.shape[-2:]
    height, width = (
        size if count == 1 else 2 ** math.ceil(math.log2(size / count))
        for size, count in ((n, rows), (k, columns))
    )
    padding = (0, columns * width - k, 0, rows * height - n)
    padded = nn.functional.pad(values, padding) if any(padding) else values
    blocks = padded.unflatten(-1, (columns, width)).unflatten(-3, (rows, height))
    wanted = (torch.linalg.vector_norm(blocks, math.inf, (-3, -1)) / most).clamp_(min=1e-30)
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales, wanted = scales.view(torch.float8_e8m0fnu), wanted.log2().ceil().exp2()
    scales.copy_(wanted)
    blocks /= scales.float()[..., :, None, :, None]
    return padded[..., :n, :k]
