"""Many LoRA adapters in one batch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import merge, merge_output, restore
from narrowgemm._operation import operation
from narrowgemm._options import Options, followed

# Slices are packed by an adapter's rank, and the kernels move 8 elements at a time.
_RANK_STEP = 8

# The library's limits, which are checked here too, before any sorting or allocating.
_MAX_TOKENS, _MAX_SLICES = 2**26, 64

run_shrink = operation("lora_shrink")
run_expand = operation("lora_expand")
run_lookup = operation("lora_lookup")


def _padded(rank: int) -> int:
    return -(-rank // _RANK_STEP) * _RANK_STEP


class LoraPlan:
    """A batch's tokens, sorted by adapter. One plan serves the pools of all layers.

    It is built on the device without synchronising, so a CUDA graph that holds its construction
    follows the values of `adapters` at each replay.

    Args:
        adapters: Each token's slot, int32 or int64, in the shape of the input without K. Any other
            number, such as -1, is none.
        slots: The number of slots in each pool.
    """

    def __init__(self, adapters: Tensor, slots: int) -> None:
        if adapters.dtype not in (torch.int32, torch.int64):
            raise InvalidArgumentError(
                f"adapters has shape {list(adapters.shape)} and dtype {adapters.dtype}; "
                "it should be of int32 or int64"
            )
        if adapters.numel() > _MAX_TOKENS:
            raise InvalidArgumentError(
                f"adapters has {adapters.numel()} entries; it should have at most 2^26"
            )
        if slots < 1:
            raise InvalidArgumentError(f"slots is {slots}; it should be 1 or more")
        self._shape = tuple(adapters.shape)
        # Tokens without an adapter sort before the first segment or after the last.
        ordered, self._permutation = adapters.flatten().contiguous().sort(stable=True)
        self._slots = torch.arange(slots + 1, dtype=adapters.dtype, device=adapters.device)
        self._starts = torch.searchsorted(ordered, self._slots)


class LoraPool:
    """Room for several adapters of one linear layer, each of its own rank. All slots start empty.

    Args:
        slots: How many adapters it holds.
        in_features: K.
        out_features: N, or the widths of layers that are fused into one, such as q, k and v.
        max_rank: The largest rank that a slot can take.
        dtype: bfloat16 or float16, as the activations are.
        device: Where the adapters are kept.
    """

    def __init__(
        self,
        slots: int,
        in_features: int,
        out_features: int | Sequence[int],
        max_rank: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        widths = (out_features,) if isinstance(out_features, int) else tuple(out_features)
        for name, size in (
            ("slots", slots),
            ("in_features", in_features),
            ("out_features", min(widths, default=0)),
            ("max_rank", max_rank),
        ):
            if size < 1:
                raise InvalidArgumentError(f"{name} is {size}; it should be 1 or more")
        if len(widths) > _MAX_SLICES:
            raise InvalidArgumentError(
                f"out_features has {len(widths)} widths; it should have at most 64"
            )
        if dtype not in (torch.bfloat16, torch.float16):
            raise InvalidArgumentError(f"dtype is {dtype}; it should be bfloat16 or float16")
        self._widths, self._max_rank = widths, max_rank
        rank, edges = _padded(max_rank), [0, *itertools.accumulate(widths)]
        self._a = torch.empty(slots, len(widths) * rank, in_features, dtype=dtype, device=device)
        self._b = self._a.new_empty(slots, edges[-1], rank)
        self._ranks = self._a.new_zeros(slots, dtype=torch.int32)
        self._scalings = self._a.new_zeros(slots, len(widths), dtype=torch.float32)
        self._offsets = self._a.new_tensor(edges, dtype=torch.int32)

    @property
    def slots(self) -> int:
        """How many adapters it holds."""
        return self._a.shape[0]

    @torch.no_grad()
    def load(
        self,
        slot: int,
        a: Tensor | Sequence[Tensor | None],
        b: Tensor | Sequence[Tensor | None],
        scaling: float | Sequence[float] = 1.0,
    ) -> None:
        """Copy an adapter, whose update is `scaling * x @ a.T @ b.T`, into a slot.

        The pool's tensors stay where they are, so captured graphs see the new adapter.

        Args:
            slot: Its place. What was there is replaced.
            a: `[rank, K]`, on any device. Fused layers have one each, of any ranks, or None.
            b: `[N, rank]`, likewise.
            scaling: PEFT's `lora_alpha / r`. Fused layers may have one each.
        """
        self._check_slot(slot)
        count = len(self._widths)
        downs, ups = ([m] if isinstance(m, Tensor) else list(m) for m in (a, b))
        scalings = list(scaling) if isinstance(scaling, Sequence) else [scaling] * count
        for name, given in (("a", downs), ("b", ups), ("scaling", scalings)):
            if len(given) != count:
                raise InvalidArgumentError(
                    f"{name} has {len(given)} entries; it should have {count}, one for each layer"
                )
        rank = _padded(max(map(self._rank_of, downs, ups, self._widths)))

        self._a[slot].zero_()
        self._b[slot].zero_()
        layers = zip(downs, ups, self._b[slot].split(list(self._widths)), strict=True)
        for i, (down, up, place) in enumerate(layers):
            if down is not None and up is not None:
                self._a[slot, i * rank : i * rank + len(down)].copy_(down)
                place[:, : len(down)].copy_(up)
        self._scalings[slot].copy_(torch.tensor(scalings))
        self._ranks[slot].fill_(rank)

    def unload(self, slot: int) -> None:
        """Empty a slot, whose tokens then get no update."""
        self._check_slot(slot)
        self._ranks[slot].zero_()

    def apply(
        self, x: Tensor, adapters: Tensor | LoraPlan, out: Tensor, *, options: Options | None = None
    ) -> Tensor:
        """Add each token's update to the base layer's output, in place.

        S stands for any number of leading dimensions.

        Args:
            x: `[S, K]`, the layer's input. Autocast casts it, if the pool has another dtype.
            adapters: `[S]`, each token's slot or -1; or a `LoraPlan` of that, which saves a sort.
            out: `[S, N]`, the base layer's output.
            options: Settings for this call alone.

        Returns:
            `out`.

        Raises:
            InvalidArgumentError: An argument is wrong. Nothing has been written.
        """
        plan = adapters if isinstance(adapters, LoraPlan) else LoraPlan(adapters, self.slots)
        leading, slots = plan._shape, self.slots
        if plan._slots.shape[0] != slots + 1:
            raise InvalidArgumentError(
                f"adapters is a plan for {len(plan._slots) - 1} slots; it should be for {slots}"
            )
        if any_autocast() and x.dtype != self._a.dtype:
            x = autocast(x)
        for name, tensor, width in (("x", x, self._a.shape[2]), ("out", out, self._b.shape[1])):
            if tensor.shape != (*leading, width) or tensor.dtype != self._a.dtype:
                raise InvalidArgumentError(
                    f"{name} has shape {list(tensor.shape)} and dtype {tensor.dtype}; for this "
                    f"pool and these adapters it should be {[*leading, width]}, of {self._a.dtype}"
                )
        if len(leading) == 1:
            return self._add_updates(x, plan, out, options)
        rows = merge_output("out", out, leading, {})
        return restore(self._add_updates(merge("x", x, leading), plan, rows, options), leading, out)

    def _add_updates(
        self, x: Tensor, plan: LoraPlan, out: Tensor, options: Options | None
    ) -> Tensor:
        slots, slices = self.slots, len(self._widths)
        batch = (plan._starts, None, plan._slots, self._ranks, plan._permutation, slots)
        shrunk = x.new_empty((x.shape[0], self._a.shape[1]))
        run_shrink(x, self._a, shrunk, slices, *batch, None, followed(options))
        run_expand(
            shrunk, self._b, out, self._scalings, self._offsets, slices, *batch, None, options
        )
        return out

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self.slots:
            raise InvalidArgumentError(f"slot is {slot}; it should be from 0 to {self.slots - 1}")

    def _rank_of(self, a: Tensor | None, b: Tensor | None, width: int) -> int:
        if a is None and b is None:
            return 0
        if a is None or b is None:
            raise InvalidArgumentError("a or b is None for a layer; both or neither should be")
        k = self._a.shape[2]
        if a.ndim != 2 or a.shape[1] != k or len(a) > self._max_rank:
            raise InvalidArgumentError(
                f"a has shape {list(a.shape)}; it should be [rank, {k}], "
                f"with a rank of at most {self._max_rank}"
            )
        if b.shape != (width, len(a)):
            raise InvalidArgumentError(
                f"b has shape {list(b.shape)}; it should be [{width}, {len(a)}]"
            )
        return len(a)
