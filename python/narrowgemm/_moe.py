"""The expert layer, for weights of any format."""

from typing import Any

from torch import Tensor

from narrowgemm._arguments import autocast_plain, format_of, members, named_tensors
from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import leading_shape, merge, merge_output, restore
from narrowgemm._linear import activations_code
from narrowgemm._lora import LoraPlan
from narrowgemm._lora_arguments import expert_lora_members
from narrowgemm._lora_pool import ExpertLoraPool
from narrowgemm._operand import Operand
from narrowgemm._operand_checks import require_tensor
from narrowgemm._operation import operation
from narrowgemm._options import Options
from narrowgemm._steps import Activation, activation_members, find_activation

run_moe = operation("moe")
_run_adapted = operation("lora_moe")


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Operand | Tensor,
    down: Operand | Tensor,
    *,
    activation: Activation | str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    weigh_input: bool = False,
    gate_up_lora: ExpertLoraPool | None = None,
    down_lora: ExpertLoraPool | None = None,
    adapters: Tensor | LoraPlan | None = None,
    activations: str | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    pow2_scales: bool = False,
    expert_map: Tensor | None = None,
    first_expert: int = 0,
    scale: float = 1.0,
    addend: Tensor | None = None,
    expected_rows: int = 0,
    out: Tensor | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute each token's weighted sum of `down(activation(gate_up(x)))` over its experts.

    An expert computes what `mlp` does. The sum is FP32, in top-k order. An id outside the local
    experts adds nothing. T stands for any number of leading dimensions. Autocast casts `x` and
    plain weights as for `F.linear`, unless `out` is given.

    Args:
        x: `[T, H]` tokens; bfloat16, float16 or float32.
        expert_ids: `[T, top_k]`, int32 or int64.
        expert_weights: `[T, top_k]`, of any type that `x` may have.
        gate_up: `[E, 2 * I, H]`, the gate's rows first unless the activation is interleaved, or
            `[E, I, H]` for an activation without a gate. An `Operand`, or a 16-bit tensor.
        down: `[E, H, I]`, in any format.
        activation: An `Activation`, or the name of one.
        gate_up_bias: One for each row of each matrix of `gate_up`.
        down_bias: `[E, H]`. Where tensor-parallel ranks share out I, only one of them passes it.
        up_scale: Float32, one element or `[E]`. It multiplies u before the activation, for gate
            and up whose global scales differ.
        weigh_input: Each weight multiplies the expert's input and not its result, as in Llama 4.
        gate_up_lora: A pool of adapters of the local experts' first GEMM. `up_scale` does not
            multiply their updates.
        down_lora: One of the second, with as many slots.
        adapters: With either: `[T]`, each token's slot or -1; or a `LoraPlan` of that.
        activations: As in `linear`, the format to which the inputs of both GEMMs are quantised,
            other than "nvfp4". Without a static scale, "fp8-tensor" is "fp8-token".
        gate_up_input_scale: The first GEMM's static FP8 scale: float32, one element or `[E]`.
        down_input_scale: The second one's.
        pow2_scales: Rounds each FP8 scale that is found up to a power of two.
        expert_map: Under expert parallelism, each id's place in the weights, or -1: int32 or int64,
            with an element for each expert of the whole layer. It is read on the device.
        first_expert: In place of a map, the id of the expert whose weights come first.
        scale: Multiplies the sum before it is rounded.
        addend: `[T, H]`, which is added after that, such as a shared expert's result. It may be
            `out` itself.
        expected_rows: A typical expert's tokens, for the planner only. 0 assumes that tokens choose
            evenly among the map's experts, or without one among the local ones.
        out: `[T, H]`, to write into. It may be `x` itself.
        kernel: Forces a kernel on both GEMMs.
        options: This call's own settings.

    Returns:
        `out`, or a new tensor of the shape and type of `x`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
        UnsupportedError: No kernel takes a pair of formats.
    """
    require_tensor("x", x)
    if isinstance(scale, Tensor):
        raise InvalidArgumentError("scale is a tensor; it should be a number")
    if out is None and any_autocast():
        x, gate_up, down = autocast(x), autocast_plain(gate_up), autocast_plain(down)
    function = activation_members(find_activation("activation", activation))
    code = activations_code(activations, "gate_up", gate_up, format_of("gate_up", gate_up))
    activations_code(activations, "down", down, format_of("down", down))
    adapted: tuple[Any, ...] = ()
    if gate_up_lora is not None or down_lora is not None or adapters is not None:
        adapted = expert_lora_members(x, adapters, gate_up_lora=gate_up_lora, down_lora=down_lora)

    leading, whole = None, out
    if x.ndim != 2:
        leading = leading_shape("x", x)
        if out is not None:
            inputs = named_tensors(
                x=None if out is x else x,
                expert_ids=expert_ids,
                expert_weights=expert_weights,
                gate_up=gate_up,
                down=down,
                gate_up_input_scale=gate_up_input_scale,
                down_input_scale=down_input_scale,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                up_scale=up_scale,
                expert_map=expert_map,
            )
            out = merge_output("out", out, leading, inputs)
        if addend is not None:
            addend = out if addend is whole else merge("addend", addend, leading)
        x = merge("x", x, leading)
        expert_ids = merge("expert_ids", expert_ids, leading)
        expert_weights = merge("expert_weights", expert_weights, leading)
    if out is None:
        out = x.new_empty(x.shape)
    (_run_adapted if adapted else run_moe)(
        x,
        expert_ids,
        expert_weights,
        *function,
        *members(gate_up),
        *members(down),
        gate_up_input_scale,
        down_input_scale,
        gate_up_bias,
        down_bias,
        up_scale,
        expert_map,
        addend,
        out,
        scale,
        first_expert,
        expected_rows,
        code,
        bool(pow2_scales),
        bool(weigh_input),
        *adapted,
        kernel,
        options,
    )
    return out if leading is None else restore(out, leading, whole)
