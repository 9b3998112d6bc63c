"""Stores weights as the writers of MXFP4, MXFP8, NVFP4 and INT4 do, in plain torch.

Each function returns a weight's tensors by their roles, and the float32 values that they mean.
"""

import torch

from narrowgemm._checker import decode_mxfp4, decode_nvfp4
from nvfp4_reference import nearest_code, pack, quantize


def _to_words(codes, order=range(8)):
    """Eight codes of the last dimension to an int32, whose nibble i has column `order[i]`."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8))
    return sum(codes[..., column::8] << 4 * i for i, column in enumerate(order)).int()


def store_int4(weight, packing, size, symmetric, dtype=torch.float16):
    (n, k), group = weight.shape, torch.arange(weight.shape[1]) // size
    amax = torch.stack([part.abs().amax(1) for part in weight.float().split(size, 1)], 1)
    scale = (amax / 6).to(dtype)
    zeros = torch.full(scale.shape, 8)
    if not symmetric:
        zeros = torch.randint(6, 10, scale.shape, generator=torch.Generator().manual_seed(n))
        zeros[:2, 0] = torch.tensor([0, 15])
    steps = scale.float()[:, group]
    codes = ((weight / steps).round() + zeros[:, group]).clamp(0, 15)
    if packing == "compressed-tensors":
        tensors = {"weight_packed": _to_words(codes), "weight_scale": scale}
        tensors["weight_shape"] = torch.tensor([n, k])
        if not symmetric:
            tensors["weight_zero_point"] = _to_words(zeros.T).T
    elif packing == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        tensors = {"qweight": _to_words(codes.T, order), "qzeros": _to_words(zeros.T, order)}
        tensors["scales"] = scale.T
    else:
        stored = (zeros - int(packing == "gptq")) % 16
        tensors = {"qweight": _to_words(codes).T, "qzeros": _to_words(stored.T), "scales": scale.T}
        if packing == "gptqmodel":
            tensors["qzeros"] -= 0x11111111
        tensors["g_idx"] = group.int()
    return tensors, (codes - zeros[:, group]) * steps


def _exponents(weight, largest):
    amax = weight.float().abs().unflatten(-1, (-1, 32)).amax(-1)
    exponents = (amax / largest).log2().ceil()
    return (exponents + 127).byte(), (2**exponents).repeat_interleave(32, -1)


def store_mxfp4(weight, codes="weight", scale="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    exponents, steps = _exponents(weight, 6)
    packed = pack(nearest_code((weight / steps).abs()) | weight.signbit().byte() << 3).contiguous()
    tensors = {codes: packed.view(dtypes[0]), scale: exponents.view(dtypes[1])}
    return tensors, decode_mxfp4(packed, exponents).float()


def store_mxfp8(weight, scale="weight_scale"):
    exponents, steps = _exponents(weight, 448)
    codes = (weight / steps).to(torch.float8_e4m3fn)
    return {"weight": codes, scale: exponents}, codes.float() * steps


def store_nvfp4(weight):
    """As ModelOpt does, for activations of NVFP4."""
    whole = weight.float().abs().max() / (6 * 448)
    codes, scale = quantize(weight, 1 / whole)
    tensors = {"weight": codes, "weight_scale": scale.view(torch.float8_e4m3fn)}
    tensors |= {"weight_scale_2": whole, "input_scale": torch.tensor(0.01)}
    return tensors, (decode_nvfp4(codes, scale) * whole).float()
