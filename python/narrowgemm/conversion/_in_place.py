"""Quantises a model that is in memory."""

import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from logging import getLogger
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module

from narrowgemm._log import PerformanceWarning
from narrowgemm.calibration._model import Calibration
from narrowgemm.calibration._samples import DEFAULT_TOKENS, Batch, Data, batches_of
from narrowgemm.calibration._static import check_static
from narrowgemm.conversion._choice import Choice, choose
from narrowgemm.conversion._holders import models_around, needed_wide
from narrowgemm.conversion._install import fuse_blocks, successor
from narrowgemm.conversion._readers import ENGINES, READERS, Reader
from narrowgemm.nn import QuantizedLinear, _wide
from narrowgemm.nn._convert import Format, largest_magnitude, quantize_weight
from narrowgemm.nn._experts import Expert, replace_experts
from narrowgemm.nn._module import QuantizedModule

M = TypeVar("M", bound=Module)
Make = Callable[[str, int | None, str, Tensor, float, Tensor | None], QuantizedLinear]
"""Gives a layer from a module's name, any expert and part, the weight, its amax and its bias."""


def quantize_(
    model: M,
    format: Format | None = None,
    *,
    skip: Sequence[str] = (),
    readers: Collection[Reader] = READERS,
    calibrate: Data | None = None,
    tokenizer: Any = None,
    calibration_tokens: int = DEFAULT_TOKENS,
    static_activations: bool = False,
) -> M:
    """Replace a model's linear layers and experts with quantised ones, on their own devices.

    It chooses the same layers as `narrowgemm quantize`, and logs which stay wide and why. Hooks on
    a replaced module move to the new one.

    Args:
        model: Any module that holds `torch.nn.Linear` layers, or a transformers model or part.
        format: "fp8-block", "fp8-channel" or "mxfp8"; or for the weights alone "nvfp4", "mxfp4" or
            "int4". By default block FP8, unless `readers` would misread this model in it.
        skip: More modules to keep wide, with all that they hold. A pattern is a run of whole parts
            of a dotted name, with shell wildcards: "down_proj", "layers.0", "layers.*.self_attn".
        readers: The programs whose needs count. `["narrowgemm"]` quantises all that we can run.
        calibrate: Sample inputs, by which weights are rounded for the least error in each layer's
            output: the path of a text file, a list of texts or of rows with a "text", or batches
            for the model, each a tensor or a dictionary of its keyword arguments.
        tokenizer: The model's, for text.
        calibration_tokens: How many of a text's first tokens are used.
        static_activations: Gives each layer one scale for all its activations, from the largest in
            calibration. It is for "fp8-channel", and for "nvfp4", whose activations it quantises.

    Returns:
        `model`.

    Raises:
        ValueError: An argument or a weight is wrong. The model has not been changed.
    """
    if getattr(model, "_device_mesh", None) is not None:
        raise ValueError(
            "the model is sharded across processes; quantise it as it loads, with NarrowGemmConfig"
        )
    around = models_around(model)
    choice = choose(model, format, skip, readers, kept=needed_wide(model, around))
    if not choice.modules:
        done = any(isinstance(module, QuantizedModule) for module in model.modules())
        raise ValueError(f"the model {'is already quantised' if done else choice.why_empty()}")
    if calibrate is not None:
        if static_activations:
            check_static(choice.format, choice.modules, {*readers} & {*ENGINES})
        batches = batches_of(model, calibrate, tokenizer, calibration_tokens)
        convert(model, choice, _calibrated(model, choice, batches, static_activations))
    elif static_activations:
        raise ValueError("static_activations needs calibrate")
    else:
        convert(model, choice)
    report(choice)
    if "transformers.modeling_utils" in sys.modules:
        from narrowgemm.conversion._saving import make_savable

        make_savable(model, readers)
        for each in around:
            make_savable(each, readers)
    return model


def report(choice: Choice) -> None:
    """Say what stays wide, and why."""
    for line in choice.warnings_of_experts():
        warnings.warn(line, PerformanceWarning, stacklevel=3)
    for reason, names in choice.reasons().items():
        getLogger("narrowgemm").warning("Left wide: %s, since %s", _wide.some(names), reason)


def rounding(choice: Choice) -> Make:
    """Return the way to make layers that needs no data."""
    format, size = choice.format, choice.group_size
    return lambda _name, _expert, _part, w, amax, bias: quantize_weight(w, format, amax, bias, size)


def _calibrated(model: Module, choice: Choice, batches: Sequence[Batch], is_static: bool) -> Make:
    calibration = Calibration(choice.format, choice.group_size, is_static, {})
    for line in calibration.run(model, choice.modules, batches, _amaxes(choice)):
        getLogger("narrowgemm").warning("%s", line)
    return lambda name, expert, part, *rest: calibration.layer([(name, expert, part)], *rest)


def _amaxes(choice: Choice) -> dict[str, float]:
    """Return the largest magnitude among the weights that share each module's global scale."""
    amaxes: dict[str, float] = defaultdict(float)
    for name, module in choice.modules.items():
        own = (largest_magnitude(name, w) for w in _wide.weights_of(module))
        amaxes[choice.scale_groups[name]] = max(amaxes[choice.scale_groups[name]], *own)
    return {name: amaxes[choice.scale_groups[name]] for name in choice.modules}


def convert(model: Module, choice: Choice, make: Make | None = None) -> None:
    """Replace the chosen modules. `choice` lets go of each, so that its weight is freed at once."""
    make, names = make or rounding(choice), list(choice.modules)
    amaxes = _amaxes(choice)
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[id(module)].append(name)
    for name in names:
        wide = choice.modules.pop(name)
        ours: Module
        if _wide.is_linear(wide):
            amax, bias = amaxes[name], getattr(wide, "bias", None)
            ours = make(name, None, "", _wide.weight_of(wide), amax, bias)
        else:
            ours = replace_experts(wide, _experts(name, wide, make), _wide.count_of(wide))
        module = successor(wide, ours)
        for place in places[id(wide)]:
            model.set_submodule(place, module)
    fuse_blocks(model, names)


def _experts(name: str, wide: Module, make: Make) -> Iterator[Expert]:
    for expert, (first, down) in enumerate(zip(*_wide.stacks_of(wide), strict=True)):
        biases = [_wide.bias_of(wide, stack, expert) for stack in _wide.stack_names(wide)]
        yield quantize_expert(name, wide, expert, [first], down, biases, make)


def quantize_expert(
    name: str,
    wide: Module,
    expert: int,
    firsts: Sequence[Tensor],
    down: Tensor,
    biases: Sequence[Tensor | None],
    make: Make,
) -> Expert:
    """Quantise one of the experts of `wide`. Its gate and up projection share a global scale."""
    *parts, last = _wide.parts_of(wide)
    layer = functools.partial(make, name, expert)
    amax = max(largest_magnitude(name, weight) for weight in firsts)
    # Checkpoints hold the gate and the up projection apart, each with blocks of its own.
    firsts = firsts if len(firsts) == len(parts) else firsts[0].chunk(len(parts))
    return (
        [layer(part, weight, amax, biases[0]) for part, weight in zip(parts, firsts, strict=True)],
        layer(last, down, largest_magnitude(name, down), biases[1]),
    )
