"""Room for many LoRA adapters of one layer."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import merge, merge_output, restore
from narrowgemm._lora import Factors, LoraPlan, add_updates, plan_for
from narrowgemm._options import Options

# Slices are packed by an adapter's rank, and the kernels move 8 elements at a time.
_RANK_STEP = 8

# The library's limits, which are checked here too, before any allocating.
_MAX_SLICES, MAX_EXPERT_PAIRS = 64, 16384


def padded_rank(rank: int) -> int:
    """The least that is as large, and that the quickest kernels take."""
    return -(-rank // _RANK_STEP) * _RANK_STEP


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise InvalidArgumentError(f"{name} is {size}; it should be 1 or more")


class Pool:
    """What both kinds share. `stacks` has the leading dimensions of an adapter's A, and of B."""

    def __init__(
        self,
        slots: int,
        stacks: tuple[tuple[int, ...], tuple[int, ...]],
        in_features: int,
        out_features: int | Sequence[int],
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device | str | None,
    ) -> None:
        widths = (out_features,) if isinstance(out_features, int) else tuple(out_features)
        _require_positive(
            slots=slots,
            in_features=in_features,
            out_features=min(widths, default=0),
            max_rank=max_rank,
        )
        if len(widths) > _MAX_SLICES:
            raise InvalidArgumentError(
                f"out_features has {len(widths)} widths; it should have at most 64"
            )
        if dtype not in (torch.bfloat16, torch.float16):
            raise InvalidArgumentError(f"dtype is {dtype}; it should be bfloat16 or float16")
        self._widths, self._max_rank, self._stacks = widths, max_rank, stacks
        rank, edges = padded_rank(max_rank), [0, *itertools.accumulate(widths)]
        # Beside a stack, a factor that is shared is a stack of one.
        of_a, of_b = (stack or (1,) * any(stacks) for stack in stacks)
        a = torch.empty(slots, *of_a, len(widths) * rank, in_features, dtype=dtype, device=device)
        self._factors = Factors(
            a,
            a.new_empty(slots, *of_b, edges[-1], rank),
            a.new_zeros(slots, len(widths), dtype=torch.float32),
            None if any(stacks) else a.new_tensor(edges, dtype=torch.int32),
            a.new_zeros(slots, dtype=torch.int32),
        )

    @property
    def slots(self) -> int:
        """How many adapters it holds."""
        return self._factors.a.shape[0]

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
                Experts have `[E, rank, K]`, unless they share it.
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
        rank = padded_rank(max(map(self._rank_of, downs, ups, self._widths)))

        held = self._factors
        held.a[slot].zero_()
        held.b[slot].zero_()
        layers = zip(downs, ups, held.b[slot].split(list(self._widths), dim=-2), strict=True)
        for i, (down, up, place) in enumerate(layers):
            if down is not None and up is not None:
                held.a[slot].narrow(-2, i * rank, up.shape[-1]).copy_(down)
                place[..., : up.shape[-1]].copy_(up)
        held.scalings[slot].copy_(torch.tensor(scalings))
        held.ranks[slot].fill_(rank)

    def unload(self, slot: int) -> None:
        """Empty a slot, whose tokens then get no update."""
        self._check_slot(slot)
        self._factors.ranks[slot].zero_()

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self.slots:
            raise InvalidArgumentError(f"slot is {slot}; it should be from 0 to {self.slots - 1}")

    def _rank_of(self, a: Tensor | None, b: Tensor | None, width: int) -> int:
        if a is None and b is None:
            return 0
        if a is None or b is None:
            raise InvalidArgumentError("a or b is None for a layer; both or neither should be")
        k, (of_a, of_b) = self._factors.a.shape[-1], self._stacks
        rank = a.shape[-2] if a.ndim > 1 else 0
        if a.shape != (*of_a, rank, k) or rank > self._max_rank:
            raise InvalidArgumentError(
                f"a has shape {list(a.shape)}; it should be "
                f"[{', '.join(map(str, (*of_a, 'rank', k)))}], "
                f"with a rank of at most {self._max_rank}"
            )
        if b.shape != (*of_b, width, rank):
            raise InvalidArgumentError(
                f"b has shape {list(b.shape)}; it should be {[*of_b, width, rank]}"
            )
        return rank


class LoraPool(Pool):
    """Room for several adapters of one linear layer, each of its own rank. All slots start empty.

    `linear` and `mlp` take it, and `apply` adds its updates to any other layer's output.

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
        super().__init__(slots, ((), ()), in_features, out_features, max_rank, dtype, device)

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
        plan, held = plan_for(adapters, self.slots), self._factors
        leading = tuple(plan._adapters.shape)
        if any_autocast() and x.dtype != held.a.dtype:
            x = autocast(x)
        for name, tensor, width in (("x", x, held.a.shape[2]), ("out", out, held.b.shape[1])):
            if tensor.shape != (*leading, width) or tensor.dtype != held.a.dtype:
                raise InvalidArgumentError(
                    f"{name} has shape {list(tensor.shape)} and dtype {tensor.dtype}; for this "
                    f"pool and these adapters it should be {[*leading, width]}, of {held.a.dtype}"
                )
        if len(leading) == 1:
            return add_updates(x, held, plan._segments, out, options)
        rows = merge_output("out", out, leading, {})
        add_updates(merge("x", x, leading), held, plan._segments, rows, options)
        return restore(rows, leading, out)


class ExpertLoraPool(Pool):
    """Room for several adapters of one GEMM of routed experts, for `moe`. All slots start empty.

    Args:
        slots: How many adapters it holds.
        experts: E, those of this rank. `slots * experts` is at most 16384.
        in_features: K.
        out_features: N, or equal widths of layers that are fused into one, such as gate and up.
        max_rank: The largest rank that a slot can take.
        shared: The factor, "a" or "b", of which an adapter has one for all experts.
        dtype: bfloat16 or float16.
        device: Where the adapters are kept.
    """

    def __init__(
        self,
        slots: int,
        experts: int,
        in_features: int,
        out_features: int | Sequence[int],
        max_rank: int,
        *,
        shared: Literal["a", "b"] | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        _require_positive(experts=experts)
        if slots * experts > MAX_EXPERT_PAIRS:
            raise InvalidArgumentError(
                f"slots is {slots}; with {experts} experts it should be at most "
                f"{MAX_EXPERT_PAIRS // experts}"
            )
        if shared not in (None, "a", "b"):
            raise InvalidArgumentError(f'shared is {shared!r}; it should be "a", "b" or None')
        if not isinstance(out_features, int) and len(set(out_features)) > 1:
            raise InvalidArgumentError(
                f"out_features is {list(out_features)}; the widths should be equal"
            )
        stacks = () if shared == "a" else (experts,), () if shared == "b" else (experts,)
        super().__init__(slots, stacks, in_features, out_features, max_rank, dtype, device)
