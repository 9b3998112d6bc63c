"""Decides whether we serve a layer that an adapter describes, and runs it."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._errors import REFUSALS, UnsupportedError
from narrowgemm._formats import PLAIN, formats_that_meet
from narrowgemm._linear import linear
from narrowgemm._matmul import matmul
from narrowgemm._mlp import mlp
from narrowgemm._moe import moe
from narrowgemm._operand import Operand
from narrowgemm._options import DependentLaunch, Options
from narrowgemm._registry import Device
from narrowgemm._steps import Activation, RMSNorm
from narrowgemm.integrations import _environment, _routing
from narrowgemm.integrations.backend._tuning import require_tuned
from narrowgemm.integrations.backend._weights import Prepared, Store, Weights, store_parameter

# How the checkpoint quantises a layer's input. None keeps it in 16 bits.
Activations = Literal["dynamic", "static"] | None

_MOST_EXPERTS = 4096
_SWIGLU = Activation("swiglu")


def first_reason(*reasons: tuple[object, str]) -> str | None:
    """Of pairs of a condition and a reason to refuse, the first reason that applies."""
    return next((reason for applies, reason in reasons if applies), None)


def untimed(applies: object, what: str) -> str | None:
    """The reason to leave layers that have run with us only on the CPU, unless we are forced."""
    if not applies or _environment.is_forced():
        return None
    return f"{what} have not been timed on a GPU, and --force is not given"


def _held(module: Module, name: str | None) -> Tensor | None:
    return None if name is None else getattr(module, name)


def _options(dependent_launch: DependentLaunch | None) -> Options:
    # An engine writes weights only between its steps, or behind an event of another stream.
    return Options(constant_weights=True, dependent_launch=dependent_launch)


def _has_static_scale(weights: Prepared, activations: Activations) -> bool:
    return activations == "static" and PLAIN not in formats_that_meet(weights.format)


def _keep_largest(module: Module, name: str, store: Store) -> None:
    """As in the engines, one static scale serves all parts and experts."""
    store(module, name, getattr(module, name).data.max().float())


def _require_served(
    module: Module,
    weights: Weights,
    activations: Activations,
    dtype: torch.dtype,
    device: Device | None,
) -> None:
    outline = weights.outline(module)
    if dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedError(f"the model runs in {dtype}")
    if activations is None and PLAIN not in formats_that_meet(outline.format):
        raise UnsupportedError("the checkpoint keeps activations in 16 bits")
    if activations == "static" and weights.block is not None:
        raise UnsupportedError("the activations have static scales")
    if reason := untimed(weights.start is not None, "shards that cut through scale blocks"):
        raise UnsupportedError(reason)
    if cause := _environment.deterministic_setting():
        _routing.become_batch_invariant(cause)
    place = getattr(module, weights.codes).device if device is None else device
    require_tuned(outline, dtype, place)


@dataclass(frozen=True)
class LinearCall:
    """Runs a linear layer that is prepared. `torch.compile` can trace it."""

    weights: Prepared
    input_scale: str | None
    options: Options
    pow2_scales: bool = False

    def __call__(
        self,
        module: Module,
        x: Tensor,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
        **lora: Any,
    ) -> Any:
        """Return `x @ w.T + bias`, for `x` of `[..., K]` in 16 bits. The rest is as in `linear`."""
        scale = _held(module, self.input_scale)
        return linear(
            x,
            self.weights.operand(module),
            before=norm,
            residual=residual,
            bias=bias,
            activations=None if scale is None else "fp8-tensor",
            input_scale=scale,
            pow2_scales=self.pow2_scales,
            out=out,
            options=self.options,
            **lora,
        )

    def joins(self, down: "LinearCall") -> bool:
        """Whether `mlp` can run both layers, for which it has one way to quantise."""
        is_alike = (self.input_scale is None) == (down.input_scale is None)
        return is_alike and (self.pow2_scales, self.options) == (down.pow2_scales, down.options)

    def then(
        self,
        down: "LinearCall",
        modules: tuple[Module, Module],
        biases: tuple[Tensor | None, Tensor | None],
        activation: Activation,
        x: Tensor,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Any:
        """`mlp` with this layer for gate and up."""
        scale = _held(modules[0], self.input_scale)
        return mlp(
            x,
            self.weights.operand(modules[0]),
            down.weights.operand(modules[1]),
            activation=activation,
            norm=norm,
            residual=residual,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            activations=None if scale is None else "fp8-tensor",
            gate_up_input_scale=scale,
            down_input_scale=_held(modules[1], down.input_scale),
            pow2_scales=self.pow2_scales,
            options=self.options,
        )

    def on_codes(
        self,
        module: Module,
        codes: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        bias: Tensor | None = None,
    ) -> Tensor:
        """The same for FP8 tokens, which an engine's fused kernel has quantised."""
        w, rows = self.weights.operand(module), codes.flatten(0, -2)
        if (group := formats_that_meet(w.format)[0]).startswith("fp8-group"):
            x = Operand(rows, scale.flatten(0, -2), group)
        else:
            format = "fp8-tensor" if scale.numel() == 1 else "fp8-token"
            x = Operand(rows, scale.reshape(-1, 1), format)
        result = matmul(x, w, bias=bias, out_dtype=dtype, options=self.options)
        return result.view(*codes.shape[:-1], w.shape[0])


@dataclass(frozen=True)
class Linear:
    """One rank's shard of a linear layer.

    Attributes:
        weights: Its `[N, K]` weights.
        dtype: Of its input and output.
        activations: 4-bit weights meet 16-bit activations whatever this is, as in the engines
            on Hopper. Dynamic scales are for each token, or each 128 of a token.
        input_scale: The name of the static scales, one for each fused part or for all.
        dependent_launch: As in `Options`.
        pow2_scales: Whether the checkpoint wants dynamic scales to be powers of two.
    """

    weights: Weights
    dtype: torch.dtype
    activations: Activations = "dynamic"
    input_scale: str = "input_scale"
    dependent_launch: DependentLaunch | None = None
    pow2_scales: bool = False

    def kind(self, module: Module) -> str:
        """What a `Summary` calls such layers."""
        return f"{self.weights.format(module)} linear"

    def refusal(self, module: Module, device: Device | None = None) -> str | None:
        """Why the engine should keep this layer, if it should. The module stays as it is.

        `device` is where the layer will run, if its weights are elsewhere.
        """
        try:
            _require_served(module, self.weights, self.activations, self.dtype, device)
        except REFUSALS as error:
            return str(error)
        return None

    def prepare(self, module: Module, store: Store = store_parameter) -> LinearCall:
        """Take the layer, in place of the engine's own work on freshly loaded weights."""
        weights, options = self.weights.prepare(module, store), _options(self.dependent_launch)
        if not _has_static_scale(weights, self.activations):
            return LinearCall(weights, None, options, self.pow2_scales or weights.format == "mxfp8")
        _keep_largest(module, self.input_scale, store)
        return LinearCall(weights, self.input_scale, options)


@dataclass(frozen=True)
class ExpertsCall:
    """Runs an expert layer that is prepared."""

    gate_up: Prepared
    down: Prepared
    layer: "Experts"
    input_scales: tuple[str, str] | tuple[None, None]
    options: Options

    def __call__(
        self,
        module: Module,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        expert_map: Tensor | None = None,
        scale: float = 1.0,
        out: Tensor | None = None,
        **lora: Any,
    ) -> Tensor:
        """`moe` on the module's weights."""
        gate_up, down = self.gate_up.operand(module), self.down.operand(module)
        layer, expected_rows = self.layer, 0
        if layer.global_experts and layer.global_experts > len(gate_up):
            expected_rows = math.ceil(expert_ids.numel() / layer.global_experts)
        return moe(
            x,
            expert_ids,
            expert_weights,
            gate_up,
            down,
            activation=layer.activation,
            gate_up_bias=_held(module, layer.biases[0]),
            down_bias=_held(module, layer.biases[1]),
            up_scale=self.gate_up.up_scale(module),
            weigh_input=layer.weighs_input,
            gate_up_input_scale=_held(module, self.input_scales[0]),
            down_input_scale=_held(module, self.input_scales[1]),
            pow2_scales=gate_up.format == "mxfp8",
            expert_map=expert_map,
            first_expert=layer.first_expert,
            scale=scale,
            expected_rows=expected_rows,
            out=out,
            options=self.options,
            **lora,
        )


@dataclass(frozen=True)
class Experts:
    """One rank's shard of an expert layer. The methods are those of `Linear`.

    Attributes:
        gate_up: As in `moe`.
        down: `[E, H, I]`.
        dtype: Of its input and output.
        activations: As for `Linear`.
        global_experts: The experts of all ranks together, if the engine gives no `expert_map`.
        activation: Or the engine's words for one that we lack.
        biases: The names of those of gate and up, and of down, which every rank adds.
        input_scales: Likewise those of the static scales.
        weighs_input: Whether the router's weights multiply the tokens, and not the results.
        dependent_launch: As in `Options`.
        first_expert: The id of this rank's first expert, if ids are global and there is no map.
    """

    gate_up: Weights
    down: Weights
    dtype: torch.dtype
    activations: Activations = "dynamic"
    global_experts: int | None = None
    activation: Activation | str = _SWIGLU
    biases: tuple[str | None, str | None] = (None, None)
    input_scales: tuple[str, str] = ("w13_input_scale", "w2_input_scale")
    weighs_input: bool = False
    dependent_launch: DependentLaunch | None = None
    first_expert: int = 0

    def kind(self, module: Module) -> str:
        """What a `Summary` calls such layers."""
        return f"{self.gate_up.format(module)} expert"

    def refusal(self, module: Module, device: Device | None = None) -> str | None:
        """Why the engine should keep this layer, if it should. The module stays as it is."""
        count = len(getattr(module, self.gate_up.codes))
        if reason := first_reason(
            (isinstance(self.activation, str), f"the activation is {self.activation}"),
            # The engines do not agree on whether those weights multiply the bias too.
            (self.weighs_input and any(self.biases), "they weigh the input, and have biases"),
            (not 0 < count <= _MOST_EXPERTS, f"this rank has {count} experts"),
        ):
            return reason
        try:
            for weights in (self.gate_up, self.down):
                _require_served(module, weights, self.activations, self.dtype, device)
        except REFUSALS as error:
            return str(error)
        return None

    def prepare(self, module: Module, store: Store = store_parameter) -> ExpertsCall:
        """Take the layer, in place of the engine's own work on freshly loaded weights."""
        gate_up, down = self.gate_up.prepare(module, store), self.down.prepare(module, store)
        options = _options(self.dependent_launch)
        if not _has_static_scale(gate_up, self.activations):
            return ExpertsCall(gate_up, down, self, (None, None), options)
        for name in self.input_scales:
            _keep_largest(module, name, store)
        return ExpertsCall(gate_up, down, self, self.input_scales, options)
