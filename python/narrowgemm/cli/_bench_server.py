"""`narrowgemm bench server`."""

import contextlib
import dataclasses
import json as json_format
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from narrowgemm.bench import server
from narrowgemm.bench.server._models import BUILT_IN, DEFAULTS
from narrowgemm.cli import _bench_common as common
from narrowgemm.cli._output import FormatName
from narrowgemm.cli._plain import say

_MODELS = f"config.json, its folder, a Hub name, or {', '.join(BUILT_IN)}; by default the Qwens."


def bench_server(
    models: Annotated[list[str] | None, typer.Argument(help=_MODELS)] = None,
    format: Annotated[
        FormatName | None, typer.Option(help="In place of the configuration's own, if any.")
    ] = None,
    sequences: Annotated[str, typer.Option(help="Sequences in a decode step.")] = "1,16,64",
    prefill: Annotated[int, typer.Option(min=1, help="Tokens in the prefill.")] = 4096,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep the first layers only.")] = None,
    adapters: Annotated[
        int, typer.Option(min=0, max=256, help="Also race each model with so many LoRA adapters.")
    ] = 0,
    rank: Annotated[int, typer.Option(min=1, max=512, help="Of those adapters.")] = 16,
    option: Annotated[
        list[str] | None, typer.Option(help="For each engine, such as tensor_parallel_size=2.")
    ] = None,
    unquantised: Annotated[
        bool, typer.Option("--unquantised", help="Also compare with the 16-bit model's answers.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Turns behind each median.")] = 5,
    side_by_side: Annotated[
        bool, typer.Option("--side-by-side", help="Start all the engines at once.")
    ] = False,
    caches: Annotated[Path | None, typer.Option(help="Keep the engines' caches here.")] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for an engine to start.")] = 1800,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use vLLM's build for the CPU.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Pass this to narrowgemm run.")] = False,
    json: Annotated[Path, typer.Option(help="Where to write the results.")] = Path("server.json"),
    markdown: Annotated[Path | None, typer.Option(help="Also write the tables here.")] = None,
) -> None:
    """Race vLLM as it is against vLLM under `narrowgemm run`, on a model with random weights."""
    common.check_outputs({"--json": json, "--markdown": markdown})
    counts = common.split("--sequences", sequences, common.COUNT, "1,16,64")
    if not counts:
        raise ValueError("--sequences is empty; it should be positive sizes, such as 1,16,64")
    options = server.Options(
        sequences=sorted(set(map(int, counts))),
        prefill=prefill,
        rounds=rounds,
        engine_options=dict(map(_engine_option, option or ())),
        side_by_side=side_by_side,
        caches=caches,
        timeout=timeout,
        cpu=cpu,
    )
    loaded = [
        server.load_model(source, format=format.value if format else None, layers=layers)
        for source in dict.fromkeys(models or DEFAULTS)
    ]
    loaded += [model.with_adapters(adapters, rank) for model in loaded if adapters]
    ours = dataclasses.replace(server.OURS, run=["--force"] * force)
    contenders = [server.STOCK, ours, *[server.UNQUANTISED] * unquantised]
    began = time.monotonic()

    def report(event: str) -> None:
        say(f"{time.monotonic() - began:4.0f} s  {event}", err=True)

    with common.interrupted_by_sigterm():
        results = server.run(loaded, contenders, options, path=json, on_event=report)
    common.show_results(results, markdown, written=json)
    for case in results.cases:
        for name, timing in case.times.items():
            if timing.error:
                raise RuntimeError(f"{case.problem['model']}, {name}: {timing.error}")


def _engine_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if not equals or not name.isidentifier():
        raise ValueError(f"--option is {text!r}; it should be like tensor_parallel_size=2")
    with contextlib.suppress(ValueError):
        return name, json_format.loads({"True": "true", "False": "false"}.get(value, value))
    return name, value
