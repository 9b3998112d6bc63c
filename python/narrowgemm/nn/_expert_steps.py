"""An expert layer as two grouped GEMMs, for what `moe` cannot put between or before them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm._autograd import forbid_derivatives
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import PLAIN, formats_that_meet
from narrowgemm._fused import activate
from narrowgemm._leading import leading_shape, merge, restore
from narrowgemm._matmul import matmul
from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import quantize
from narrowgemm._steps import Activation
from narrowgemm.nn._expert_updates import ExpertUpdates

_E4M3_MAX = 448.0


def run(
    tokens: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Operand | Tensor,
    down: Operand | Tensor,
    *,
    limit: float | None,
    updates: Sequence[ExpertUpdates] = (),
    **options: Any,
) -> Tensor:
    """Compute what `moe` would with these options, plus `updates`. Nothing is read on the host."""
    leading = leading_shape("hidden_states", tokens)
    if top_k_weights.shape != top_k_index.shape:
        raise InvalidArgumentError(
            f"top_k_weights has shape {list(top_k_weights.shape)}; it should be that of "
            f"top_k_index, {list(top_k_index.shape)}"
        )
    x = merge("hidden_states", tokens.detach(), leading)
    shares = merge("top_k_weights", top_k_weights.detach(), leading)
    ids, places = merge("top_k_index", top_k_index, leading).flatten().long(), options["expert_map"]
    if places is not None:
        is_known = (ids >= 0) & (ids < len(places))
        ids = torch.where(is_known, places[ids.clamp(0, len(places) - 1)].long(), -1)
    is_local = (ids >= 0) & (ids < len(down))
    groups, order = torch.where(is_local, ids, -1).sort(stable=True)
    experts = groups.clamp(min=0)
    plans = [update.plan(top_k_index, order) for update in updates]

    def adapted(name: str, rows: Tensor, out: Tensor) -> Tensor:
        for update, plan in zip(updates, plans, strict=True):
            out = update.add(name, rows, plan, out)
        return out

    def product(name: str, rows: Tensor, w: Operand | Tensor) -> Tensor:
        bias, static = options[f"{name}_bias"], options[f"{name}_input_scale"]
        # A static scale saturates its inputs.
        bound = limit if static is None else static.expand(len(w))[experts, None] * _E4M3_MAX
        rows = rows if bound is None else rows.float().clamp(-bound, bound).to(rows.dtype)
        out = _multiply(rows, w, groups, options["activations"], options["pow2_scales"])
        return out if bias is None else out + bias[experts]

    routed, function = x[order // shares.shape[1]], options["activation"]
    hidden = product("gate_up", routed, gate_up)
    if options["up_scale"] is not None:
        gate, up = hidden.chunk(2, dim=1)
        hidden = torch.cat([gate, up * options["up_scale"].expand(len(down))[experts, None]], dim=1)
    hidden = adapted("gate_up", routed, hidden).to(x.dtype)
    hidden = activate(hidden, function) if isinstance(function, Activation) else function(hidden)
    hidden = hidden.to(x.dtype)
    rows = adapted("down", hidden, product("down", hidden, down))
    rows = rows[order.argsort()] * shares.reshape(-1, 1)
    rows = torch.where(is_local[:, None], rows, 0).view(*shares.shape, down.shape[1])
    out = restore(rows.sum(dim=1).to(x.dtype), leading)
    forbid_derivatives(out, [tokens, top_k_weights])
    return out


def _multiply(
    x: Tensor, w: Operand | Tensor, groups: Tensor, activations: str | None, pow2_scales: bool
) -> Tensor:
    rows: Operand | Tensor = x
    if isinstance(w, Operand):
        format = activations or formats_that_meet(w.format)[0]
        if format != PLAIN:
            rows = quantize(x, format, pow2_scales=pow2_scales)
        elif x.dtype == torch.float32:
            rows = x.bfloat16()
    elif w.dtype == torch.float32:  # No grouped GEMM takes it, so each expert gets every row.
        return (x @ w.mT)[groups.clamp(min=0), torch.arange(len(x), device=x.device)]
    return matmul(rows, w, indices=groups, out_dtype=torch.float32)
