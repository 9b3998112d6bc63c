"""NVFP4 from its definition, in plain torch on the CPU."""

import torch

from operands import round_up

LAYOUTS = ("128x4", "8x4", "linear")
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# One row of x and one of w, with their global scales, scale bytes and packed codes.
EXAMPLE_X = [
    *(0, 0.25, 0.5, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.125, -0.75, -1.5, -3, -5.5, -6),
    *(10.5, -7, 3, 1, 0.5, -0.25, 8, -9, 2, 4, -5, 6, 0, 1.5, -2.5, 10),
]
EXAMPLE = (
    (EXAMPLE_X, 256.0, "787e", "0021426476a8dbffe71381f6425d207b"),
    ([3.0] * 16 + [-0.8125] * 16, 896.0, "7e6f", "77" * 8 + "ff" * 8),
)


def pack(nibbles):
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).to(torch.uint8)


def nearest_code(magnitudes):
    """Count the midpoints passed. A tie passes only those below an even code."""
    codes = torch.zeros(magnitudes.shape, dtype=torch.uint8)
    for code in range(1, 8):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += ~(magnitudes <= midpoint if code % 2 else magnitudes < midpoint)
    return codes


def quantize(x, global_scale):
    """The codes and the linear scales."""
    blocks = x.cpu().float().unflatten(-1, (-1, 16))
    g = torch.as_tensor(global_scale, dtype=torch.float32).cpu()
    g = g.reshape(()) if g.numel() == 1 else g[..., None, None]
    amax = blocks.abs().amax(-1, keepdim=True)
    wanted = torch.where(amax == 0, 0, amax * (g * torch.tensor(1 / 6)))
    scale = wanted.clamp(max=448).abs().to(torch.float8_e4m3fn)
    factor = torch.where(scale.float() == 0, 0, 1 / (scale.float() * (1 / g)))
    nibbles = nearest_code((blocks * factor).abs()) | blocks.signbit().to(torch.uint8) << 3
    return pack(nibbles.flatten(-2)), scale.view(torch.uint8).squeeze(-1) & 127


def tile(linear, layout, padding=0):
    """Linear scales [..., R, C] in another layout, as [..., padded R, padded C]."""
    if layout == "linear":
        return linear
    *batch, rows, columns = linear.shape
    shape = (*batch, round_up(rows, int(layout[:-2])), round_up(columns, 4))
    tiles = shape[-1] // 4
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    if layout == "128x4":
        offsets = (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    else:
        offsets = (r // 8 * tiles + c // 4) * 32 + r % 8 * 4 + c % 4
    tiled = linear.new_full((*batch, shape[-2] * shape[-1]), padding)
    tiled[..., offsets.flatten()] = linear.flatten(-2)
    return tiled.view(shape)
