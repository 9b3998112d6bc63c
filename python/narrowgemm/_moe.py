"""The expert layer, for weights of any format."""

from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members, named_tensors, word
from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import formats_that_meet
from narrowgemm._leading import leading_shape, merge, merge_output, restore
from narrowgemm._operand import Operand
from narrowgemm._operand_checks import require_tensor
from narrowgemm._operation import operation
from narrowgemm._options import Options

run_moe = operation("moe")


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Operand | Tensor,
    down: Operand | Tensor,
    *,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    scale: float = 1.0,
    expected_rows: int = 0,
    out: Tensor | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute each token's weighted sum of `down(silu(gate(x)) * up(x))` over its experts.

    FP8 weights meet their input quantised as `matmul` needs it, and other weights meet it in 16
    bits. The sum is FP32, in top-k order. An id outside the local experts adds nothing. T stands
    for any number of leading dimensions. Autocast casts plain tensors as for `F.linear`, unless
    `out` is given.

    Args:
        x: `[T, H]` tokens; bfloat16, float16 or float32.
        expert_ids: `[T, top_k]`, int32 or int64.
        expert_weights: `[T, top_k]`, of any type that `x` may have.
        gate_up: `[E, 2 * I, H]`, the gate's rows first: an `Operand`, or a 16-bit tensor.
        down: `[E, H, I]`, in a format that meets the same activations.
        expert_map: Under expert parallelism, each id's place in the weights, or -1: int32 or int64,
            with an element for each expert of the whole layer. It is read on the device.
        first_expert: In place of a map, the id of the expert whose weights come first.
        scale: Multiplies the sum before it is rounded.
        expected_rows: A typical expert's tokens, for the planner only. 0 assumes that tokens choose
            evenly among the map's experts, or without one among the local ones.
        out: `[T, H]`, to write into. It may be `x` itself.
        kernel: Forces a kernel on both GEMMs.
        options: This call's own settings.

    Returns:
        `out`, or a new tensor of the shape and type of `x`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes this pair of formats.
    """
    require_tensor("x", x)
    if isinstance(scale, Tensor):
        raise InvalidArgumentError("scale is a tensor; it should be a number")
    if out is None and any_autocast():
        x, gate_up, down = autocast(x), autocast_plain(gate_up), autocast_plain(down)
    first, second = format_of("gate_up", gate_up), format_of("down", down)
    if formats_that_meet(first) != formats_that_meet(second):
        raise UnsupportedError(
            f"no expert layer has gate_up in {word(gate_up)} and down in {word(down)}; they "
            "should meet activations of one format"
        )
    leading, whole = None, out
    if x.ndim != 2:
        leading = leading_shape("x", x)
        if out is not None:
            inputs = named_tensors(
                x=None if out is x else x,
                expert_ids=expert_ids,
                expert_weights=expert_weights,
                expert_map=expert_map,
                gate_up=gate_up,
                down=down,
            )
            out = merge_output("out", out, leading, inputs)
        x = merge("x", x, leading)
        expert_ids = merge("expert_ids", expert_ids, leading)
        expert_weights = merge("expert_weights", expert_weights, leading)
    if out is None:
        out = x.new_empty(x.shape)
    weights = (*members(gate_up), *members(down))
    run_moe(
        x,
        expert_ids,
        expert_weights,
        *weights,
        expert_map,
        out,
        scale,
        first_expert,
        expected_rows,
        kernel,
        options,
    )
    return out if leading is None else restore(out, leading, whole)
