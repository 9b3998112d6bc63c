"""Operand values, and memory layouts in which everything but the matrix itself is poison."""

import torch

FP8 = torch.float8_e4m3fn
OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Bytes of 0xFF are NaN in E4M3, FP16, BF16, FP32 and UE8M0 alike.
POISON = 0xFF
GUARD_BYTES = 512

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def ceil_div(a, b):
    return -(-a // b)


def round_up(a, b):
    return ceil_div(a, b) * b


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def ones(rows, columns, device):
    return torch.ones(rows, columns).to(FP8).to(device)


def random_codes(values, rows, columns, generator):
    if values == "integers":
        # 128 products of these add up exactly in the 14 bits of an FP8 tensor core.
        return torch.randint(-4, 5, (rows, columns), generator=generator).float().to(FP8)
    codes = (torch.randn(rows, columns, generator=generator) * 64).clamp(-448, 448)
    return (codes.abs() if values == "positive" else codes).to(FP8)


def pack_ue8m0(exponents):
    """Four biased exponents to a word. The last word's spare bytes are NaN."""
    rows, columns = exponents.shape
    packed = torch.full((rows, round_up(columns, 4)), POISON, dtype=torch.uint8)
    packed[:, :columns] = exponents
    return packed.view(torch.int32)


def placement(layout, rows, columns):
    """The first element's offset, the row stride and the column stride."""
    return {
        "packed": (0, columns, 1),
        "padded": (0, round_up(columns, 16) + 128, 1),
        "odd_pitch": (0, columns + 1 + columns % 2, 1),
        "misaligned": (1, round_up(columns, 16) + 16, 1),
        "transposed": (0, 1, round_up(rows, 4)),
        "odd_transposed": (1, 1, rows + 1 + rows % 2),
        "strided": (0, 3 * columns + 1, 3),
    }[layout]


class Guarded:
    """`count` poisoned matrices, each between guard bytes, stacked in `matrices`."""

    def __init__(self, count, shape, dtype, layout, device):
        rows, columns = shape
        offset, row_stride, column_stride = placement(layout, rows, columns)
        guard = GUARD_BYTES // dtype.itemsize
        span = offset + max(rows * row_stride, columns * column_stride)
        slot = round_up(span, guard) + 2 * guard
        self._geometry = (count, rows, columns), (slot, row_stride, column_stride), guard + offset
        self._memory = torch.full((count, slot), -1, dtype=_INTEGERS[dtype.itemsize], device=device)
        self.matrices = self._memory.view(dtype).as_strided(*self._geometry)

    def stray_writes(self):
        """For each matrix, how many elements of its padding and guards have changed."""
        changed = self._memory != -1
        changed.as_strided(*self._geometry).fill_(False)
        return changed.sum(1)


def lay_out(matrix, layout, device):
    """A copy of `matrix` in that layout, with NaN all around it."""
    copy = Guarded(1, matrix.shape, matrix.dtype, layout, device).matrices[0]
    bits(copy).copy_(bits(matrix))
    return copy


def token_major(scales, device):
    """A copy in the "transposed" layout, in an allocation that ends with its last element."""
    _, *strides = placement("transposed", *scales.shape)
    span = 1 + sum((extent - 1) * step for extent, step in zip(scales.shape, strides, strict=True))
    memory = torch.zeros(span, dtype=scales.dtype, device=scales.device)
    memory.as_strided(scales.shape, strides).copy_(scales)
    return memory.to(device).as_strided(scales.shape, strides)
