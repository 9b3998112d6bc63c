"""Rounds a model's layers in the order in which it runs them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._operand import Operand
from narrowgemm.calibration._experts import Experts
from narrowgemm.calibration._layer import Rounded, Weights, product
from narrowgemm.calibration._lockstep import Call, run_in_step
from narrowgemm.calibration._progress import progress_bar
from narrowgemm.calibration._samples import Batch, calls_of
from narrowgemm.calibration._static import static_scale
from narrowgemm.nn import QuantizedLinear, _convert, _operands, _wide
from narrowgemm.nn._convert import Format
from narrowgemm.nn._layers import layer_of
from narrowgemm.rounding import Moments, round_with_feedback

Matrix = tuple[str, int | None, str]
"""A layer's name, and for experts one of them and one of its parts."""


class Calibration:
    """Rounds each layer by the inputs that the layers already rounded give it.

    Args:
        format: Of the weights.
        group_size: Of INT4.
        is_static: Whether the layers get static scales for their activations.
        results: Where the rounded layers wait.
    """

    def __init__(
        self,
        format: Format,
        group_size: int | None,
        is_static: bool,
        results: MutableMapping[str, Rounded],
    ) -> None:
        self._format, self._group_size = format, group_size
        self._is_static, self._results = is_static, results

    def run(
        self,
        model: Module,
        layers: Mapping[str, Module],
        batches: Sequence[Batch],
        amaxes: Mapping[str, float],
        weights: Callable[[str], Weights] | None = None,
    ) -> list[str]:
        """Round the layers that the batches reach, and leave the model as it was.

        Args:
            model: It is run in evaluation mode.
            layers: Its linear layers and experts to round, by name.
            batches: Its inputs.
            amaxes: For each linear layer, the magnitude that sets NVFP4's global scale.
            weights: Where a layer's wide weights come from, if it does not hold them.

        Returns:
            Warnings.
        """
        shared = _SharedMoments()

        def answer(name: str, calls: list[Call]) -> Iterable[Tensor]:
            layer, is_new = layers[name], name not in self._results
            rounded = Rounded() if is_new else self._results[name]
            wide = weights(name) if weights else _own_weights(layer)
            # A caller's autocast would round the moments.
            with torch.autocast(_device_of(layer).type, enabled=False):
                if _wide.is_linear(layer):
                    outputs = self._linear(name, layer, wide, amaxes[name], rounded, calls, shared)
                else:
                    experts = Experts(name, layer, wide, self._round, rounded, _device_of(layer))
                    outputs = iter(experts.answer(calls))
            self._results[name] = rounded
            if is_new:
                advance()
            return outputs

        plain = {
            name: layer
            for name, layer in layers.items()
            if not _wide.is_linear(layer) or _wide.multiplies_plainly(layer)
        }
        modes = {module: module.training for module in model.modules()}
        try:
            with progress_bar("Calibrating", len(plain)) as advance, torch.no_grad():
                run_in_step(model.eval(), plain, calls_of(model, batches), answer)
        except torch.OutOfMemoryError as error:
            raise type(error)(f"calibration needs fewer tokens or a larger GPU: {error}") from None
        finally:
            for module, mode in modes.items():
                module.training = mode
        return self._judge([name for name in layers if name not in self._results], len(layers))

    def _round(
        self, weights: Sequence[Tensor], amaxes: Sequence[float], moments: Moments
    ) -> list[Operand]:
        operands = round_with_feedback(weights, self._format, amaxes, moments, self._group_size)
        return [operand.to("cpu") for operand in operands]

    def _linear(
        self,
        name: str,
        layer: Any,
        wide: Weights,
        amax: float,
        rounded: Rounded,
        calls: list[Call],
        shared: "_SharedMoments",
    ) -> Iterator[Tensor]:
        inputs, device = [call[0] for call in calls], _device_of(layer)
        k = layer.nx if _wide.is_conv1d(layer) else layer.in_features
        for x in inputs:
            if x.shape[-1:] != (k,):
                raise ValueError(f"{name} takes {k} features, but is given {list(x.shape)}")
            rounded.observe(name, x)
        if not rounded.operands:
            weight, moments = wide(None, False).to(device), shared.of(inputs, device)
            rounded.operands[None, ""] = self._round([weight], [amax], moments)[0]
        values = rounded.values(None, ("",), device)
        # Each input is let go once it is used.
        return (product(inputs.pop(0), values, layer.bias) for _ in range(len(calls)))

    def _judge(self, missed: list[str], count: int) -> list[str]:
        if not missed:
            return []
        cause = f"calibration saw no input of {_wide.some(missed)}"
        if len(missed) == count:
            raise ValueError(f"{cause}, which is every layer")
        if self._is_static:
            raise ValueError(f"{cause}, so it has no static scale to give; skip such layers")
        return [f"{cause}, so it rounded those weights without data"]

    def layer(
        self, matrices: Sequence[Matrix], weight: Tensor, amax: float, bias: Tensor | None
    ) -> QuantizedLinear:
        """Make the layer of a wide weight, whose rows are those of these matrices."""
        found = [self._results.get(name) for name, _, _ in matrices]
        parts = [x.operands[key[1:]] for x, key in zip(found, matrices, strict=True) if x]
        operand = _joined(parts) if len(parts) == len(matrices) else None
        if operand is None or operand.shape != weight.shape:
            return _convert.quantize_weight(weight, self._format, amax, bias, self._group_size)
        options = {}
        if self._is_static:
            largest = max(x.input_amaxes[matrices[0][2] == "down_proj"] for x in found if x)
            options = static_scale(self._format, largest, weight)
        return layer_of(operand.to(weight.device), bias, **options)


def _joined(parts: list[Operand]) -> Operand | None:
    """A checkpoint's blocks of FP8 may span the rows of two layers, and then no join is exact."""
    whole = parts[0] if len(parts) == 1 else _operands.join(parts)
    return whole if whole is not None and whole.format == parts[0].format else None


def _device_of(layer: Module) -> torch.device:
    return next(layer.parameters()).device


def _own_weights(layer: Module) -> Weights:
    weights = _wide.weights_of(layer)
    return lambda expert, is_down: weights[0] if expert is None else weights[is_down][expert]


class _SharedMoments:
    """Keeps the last layer's moments, since the next one often has the same input."""

    def __init__(self) -> None:
        self._inputs: list[weakref.ref[Tensor]] = []
        self._moments: Moments | None = None

    def of(self, inputs: list[Tensor], device: torch.device) -> Moments:
        is_same = [id(x()) for x in self._inputs] == [id(x) for x in inputs]
        if self._moments is None or self._moments.device != device or not is_same:
            self._inputs = [weakref.ref(x) for x in inputs]
            self._moments = Moments(1, inputs[0].shape[-1], device)
            for x in inputs:
                self._moments.add(0, x)
        return self._moments
