"""Runs many forward passes of a model side by side, and stops them all at each layer.

Each pass is a greenlet inside the model's own `forward`. So nothing need be known of how its blocks
are joined, no part runs twice, and a layer's weights are needed only while the passes stand at it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Module

Call = tuple[Tensor, ...]
"""What one pass gives a layer."""


def run_in_step(
    model: Module,
    layers: Mapping[str, Module],
    samples: Sequence[Callable[[], object]],
    answer: Callable[[str, list[Call]], Iterable[Tensor]],
) -> None:
    """Run samples that each call the model, with `answer` in the place of the layers.

    `answer` gets a layer's name and the calls that wait for it, and gives their outputs in order.
    """
    from greenlet import GreenletExit, getcurrent, greenlet

    main, passes = getcurrent(), [greenlet(sample) for sample in samples]
    rank = {name: index for index, name in enumerate(layers)}
    waiting: dict[greenlet, tuple[str, Call]] = {}

    def wait(name: str, /, *arguments: Tensor, **named: Tensor) -> Any:
        waiting[getcurrent()] = name, (*arguments, *named.values())
        return main.switch()

    def end(*_arguments: object, **_named: object) -> NoReturn:
        raise GreenletExit

    forwards: dict[Module, Any] = {x: functools.partial(wait, name) for name, x in layers.items()}
    # The logits would cost more than any layer.
    if isinstance(head := getattr(model, "get_output_embeddings", lambda: None)(), Module):
        forwards[head] = end
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        for each in passes:
            each.switch()
        while waiting:
            # Passes part ways where the data decides which layers run.
            name = min((name for name, _ in waiting.values()), key=rank.__getitem__)
            here = [each for each in passes if each in waiting and waiting[each][0] == name]
            outputs = answer(name, [waiting.pop(each)[1] for each in here])
            for each, output in zip(here, outputs, strict=True):
                each.switch(output)
    finally:
        for each in passes:
            each.throw()
        for module, forward in before.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward
