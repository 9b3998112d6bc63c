"""Routing: from a router's logits, or its input, to each token's experts and their weights."""

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import either
from narrowgemm._leading import leading_shape, merge, restore
from narrowgemm._operand_checks import require_tensor
from narrowgemm._operand_quantize import require_values
from narrowgemm._operation import operation
from narrowgemm._options import Options

run_route = operation("route")

# The values of `ng_scoring`.
SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt-softplus": 2}


def route(
    x: Tensor,
    top_k: int,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    expert_scale: Tensor | None = None,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
    shared_experts: int = 0,
    shared_gates: bool = False,
    padding: Tensor | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's `top_k` of E experts, and return their ids and weights for `moe`.

    Ids come best first. A tie goes to the lower id, and NaN counts as the greatest value, so they
    are always distinct and in range. Logits, scores and weights are float32. Autocast casts `x`
    and `weight` as for `F.linear`, and leaves given logits as they are.

    Args:
        x: `[..., E]` logits, or with `weight` the tokens, `[..., H]`; bfloat16, float16 or float32.
        top_k: From 1 to E, which is at most 4096.
        weight: The router's `[E, H]`. The logits are then `x @ weight.T`. Unless both have one
            16-bit dtype, torch multiplies them, in float32.
        bias: `[E]`, which is added to the logits.
        scoring: "softmax", "sigmoid" or "sqrt-softplus", which makes scores of the logits.
        renormalize: Divides the chosen scores by their sum.
        selection_bias: `[E]`, which is added to the scores for choosing, and not for weighing.
        groups: Divides the experts into this many equal runs. One counts by the sum of its best two
            with `selection_bias`, and otherwise by its best.
        top_groups: Experts are chosen only within this many of the best runs.
        scale: Multiplies the routed experts' weights.
        expert_scale: `[E]`, which multiplies them too.
        table: `[V, top_k]`, int32 or int64. In place of a choice, the ids are `table[token_ids]`. A
            token or an id that is out of range gives the id -1 and the weight 0.
        token_ids: With `table`, of the leading shape of `x`; int32 or int64.
        shared_experts: Appends this many ids, from E on, each with the weight 1.
        shared_gates: Their weights are instead the sigmoids of as many further logits. These come
            last, so `x` or `weight`, and `bias`, have `E + shared_experts` of them.
        padding: Of the leading shape of `x`; bool or uint8. Where it is true, all ids are -1 and
            all weights 0, so those tokens cost `moe` nothing.
        kernel: Forces the kernel that chooses.
        options: This call's own settings.

    Returns:
        int32 ids and float32 weights, both `[..., top_k + shared_experts]`.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    require_values("x", x)
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise InvalidArgumentError(
            f"scoring is {scoring!r}; it should be {either(tuple(SCORINGS))}"
        )
    if isinstance(scale, Tensor):
        raise InvalidArgumentError("scale is a tensor; it should be a number")
    _require_count("top_k", top_k, 1)
    _require_count("shared_experts", shared_experts, 0)
    if weight is not None:
        require_values("weight", weight)
        if any_autocast():
            x, weight = autocast(x), autocast(weight)
        if x.dtype != weight.dtype or x.dtype == torch.float32:
            x, weight = _wide_logits(x, weight), None
    if padding is not None:
        require_tensor("padding", padding)
        padding = padding.view(torch.uint8) if padding.dtype == torch.bool else padding

    leading = None
    if x.ndim != 2:
        leading = leading_shape("x", x)
        x = merge("x", x, leading)
        if token_ids is not None:
            require_tensor("token_ids", token_ids)
            token_ids = merge("token_ids", token_ids, leading, 0)
        if padding is not None:
            padding = merge("padding", padding, leading, 0)
    shape = x.shape[0], top_k + shared_experts
    ids, weights = x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)
    run_route(
        x,
        weight,
        bias,
        selection_bias,
        expert_scale,
        table,
        token_ids,
        padding,
        ids,
        weights,
        SCORINGS[scoring],
        bool(renormalize),
        scale,
        groups,
        top_groups,
        shared_experts,
        bool(shared_gates),
        kernel,
        options,
    )
    return (ids, weights) if leading is None else (restore(ids, leading), restore(weights, leading))


def _require_count(name: str, value: int, least: int) -> None:
    """It sizes the results, before the library sees it."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= 4096:
        raise InvalidArgumentError(
            f"{name} is {value!r}; it should be an integer, from {least} to the number of experts"
        )


def _wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    """The library has no GEMM of float32, and a router's weights are never rounded."""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or x.device != weight.device:
        raise InvalidArgumentError(
            f"weight has shape {list(weight.shape)} on {weight.device}; it should be [E, H] for x "
            f"of {list(x.shape)} on {x.device}"
        )
    return torch.nn.functional.linear(x.float(), weight.float())
