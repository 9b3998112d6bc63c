"""The decode suite: tokens a second and memory of a whole model, in each format."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench._decoder import Decoder, Sizes
from narrowgemm.bench._harness import Contender, Harness, Outputs, Rotation
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import MISSING, Table, of_suite, ratio_cell, time_cell
from narrowgemm.nn._convert import Format

_NAME = "decode"
_LLAMA = Sizes("Llama 3 8B", 32, 4096, 14336, 32, 8, 128256, 1024)
_TINY = Sizes("tiny", 2, 256, 384, 4, 2, 96, 8)
_BATCHES = (1, 16)
_STEPS = Rotation(copies=1, calls=2)
_WIDE = "BF16"
# How far the logits may be from BF16's, as a share of their norm: about twice the format's price.
_MAX_ERRORS: dict[Format | None, float] = {
    None: 0.02,
    "fp8-block": 0.1,
    "fp8-channel": 0.1,
    "nvfp4": 0.25,
}


def _step(harness: Harness, model: Decoder, format: Format | None, wide: Tensor) -> Case:
    batch, on_gpu = len(wide), harness.on_gpu
    tokens, cache = _tokens(model, batch), model.new_cache(batch)
    errors = []

    def check(outputs: Outputs) -> str | None:
        errors.append(float((outputs[0] - wide).norm() / wide.norm()))
        return None if errors[-1] <= _MAX_ERRORS[format] else f"its error is {errors[-1]:.1%}"

    setting = functools.partial(ng.configure, dependent_launch="auto")
    contender = Contender(format or _WIDE, lambda _: model(tokens, cache), check, setting)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated() if on_gpu else 0
    times = harness.race([contender], _STEPS)
    times[contender.name].relative_error = errors[-1] if errors else None
    problem = {"model": model.sizes.name, "m": batch, "weight_bytes": model.weight_bytes()}
    if on_gpu:
        working = torch.cuda.max_memory_allocated() - resting
        problem["peak_bytes"] = model.weight_bytes() + cache.nbytes + working
    return Case(_NAME, problem, times)


def _tokens(model: Decoder, batch: int) -> Tensor:
    return torch.arange(batch, device=model.norm.device) % model.sizes.vocabulary


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    batches = options.tokens or _BATCHES
    wide: list[Tensor] = []
    for format in _MAX_ERRORS:
        model = Decoder(_LLAMA if harness.on_gpu else _TINY, harness.device)
        if format is None:
            wide = [model(_tokens(model, m), model.new_cache(m))[0].float() for m in batches]
        else:
            ng.quantize_(model, format)
        for logits in wide:
            yield _step(harness, model, format, logits)
        del model
    torch.cuda.empty_cache()


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = sorted(of_suite(all_cases, _NAME), key=lambda case: case.problem["m"])
    wide_us = {case.problem["m"]: case.us(_WIDE) for case in cases if _WIDE in case.times}
    rows = []
    for case in cases:
        ((name, timing),) = case.times.items()
        batch, us = case.problem["m"], timing.valid_us
        sizes = (case.problem.get(key) for key in ("weight_bytes", "peak_bytes"))
        before = wide_us.get(batch)
        rows.append(
            [
                case.problem["model"],
                str(batch),
                name,
                time_cell(case, name),
                f"{batch * 1e6 / us:.0f}" if us else MISSING,
                ratio_cell(before / us if before and us else None),
                *(MISSING if size is None else f"{size / 1e9:.2f}" for size in sizes),
                MISSING if timing.relative_error is None else f"{timing.relative_error:.1%}",
            ]
        )
    header = ["model", "sequences", "format", "µs a step", "tokens/s", "speed-up"]
    header += ["weights, GB", "peak, GB", "logits' error"]
    return [Table("Decoding with random weights", header, rows)]


SUITE = Suite(_cases, _tables)
