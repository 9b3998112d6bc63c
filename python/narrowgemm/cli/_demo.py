"""`narrowgemm demo`."""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench._environment import pick_device
from narrowgemm.bench._harness import Contender, Harness, Outputs, summarise
from narrowgemm.bench._tables import Table
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.cli import _layers
from narrowgemm.cli._output import DeviceOption, show
from narrowgemm.cli._plain import plain, say
from narrowgemm.integrations.transformers._text import load_with_tokenizer, reply

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
_EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_EXPERT_MODEL_MEMORY = 6 * 2**30
_HEADER = ("layer", "M x N x K", "FP8 error", "FP8 µs", "BF16 µs", "kernel")
_MAX_BF16_ERROR = 0.01
_SYNTHETIC = "Synthetic data"
_PROMPT = "What does a lighthouse keeper do?"
_REPLY_TOKENS = 48


def demo(
    model: Annotated[
        str | None, typer.Option(help=f"A Hugging Face name or a folder. By default {_MODELS[0]}.")
    ] = None,
    layers: Annotated[int, typer.Option(min=1, help="How many of its layers to take.")] = 14,
    save: Annotated[Path | None, typer.Option(help="Write them, with their inputs, here.")] = None,
    load: Annotated[Path | None, typer.Option(help="Run such a file, and not a model.")] = None,
    experts: Annotated[
        bool, typer.Option(help=f"Without --model, also run {_EXPERT_MODEL}, a download of 2.7 GB.")
    ] = True,
    device: DeviceOption = None,
) -> None:
    """Quantise a real model's linear layers to FP8, compare them with BF16, and let it reply."""
    if model is not None and load:
        raise ValueError("--model and --load both give the layers; pass one of them")
    harness = Harness(pick_device(device), rounds=5)
    found, source = _layers.load(load) if load else _find_layers(model, layers)
    if save:
        # The file is made to be passed on, so it does not tell where the model lies.
        is_folder = not load and Path(source).expanduser().is_dir()
        _layers.save(found, Path(source).resolve().name if is_folder else source, save)
        say(f"Saved {len(found)} layers to {save}.")
    with harness.running():
        rows = [_run_layer(harness, layer) for layer in found]
    show(Table(f"{plain(source)} on {ng.device_info(harness.device).name}", _HEADER, rows))
    typer.echo(
        "\nThe error is the norm of the difference from the unquantised product, over that"
        " product's norm.\nIt comes from rounding the operands to FP8: every element agrees with"
        " their exact product."
    )
    if not load and source != _SYNTHETIC:
        network, tokenizer = load_with_tokenizer(source, harness.device, torch.bfloat16)
        ng.quantize_(network, "fp8-block")
        typer.echo(f"\nThe whole model in block FP8\n> {_PROMPT}")
        say(reply(network, tokenizer, _PROMPT, _REPLY_TOKENS))
        if experts and model is None:
            _show_experts(harness.device)


def _show_experts(device: torch.device) -> None:
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < _EXPERT_MODEL_MEMORY:
        typer.echo("\nThis machine has too little memory for the model with experts.")
        return
    from narrowgemm.integrations.transformers._config import load_tokenizer

    typer.echo(f"\nLoading {_EXPERT_MODEL}, which has experts. --no-experts leaves it out.")
    try:
        checkpoint = Checkpoint(_EXPERT_MODEL)
        tokenizer = load_tokenizer(checkpoint)
    except ValueError as error:
        say(f"It did not load: {error}", err=True)
        return
    settings = ng.NarrowGemmConfig("fp8-block", readers=["narrowgemm"])
    network = ng.from_pretrained(checkpoint.folder, device=device, quantization_config=settings)
    layers = [each for each in network.modules() if isinstance(each, ng.nn.GroupedExperts)]
    wide, held = sum(map(checkpoint.nbytes, checkpoint.files)), network.get_memory_footprint()
    typer.echo(
        f"In block FP8 it takes {held / 1e9:.1f} GB, in place of {wide / 1e9:.1f}. Each of its "
        f"{len(layers)} layers of {layers[0].num_experts} experts is one call.\n> {_PROMPT}"
    )
    say(reply(network, tokenizer, _PROMPT, _REPLY_TOKENS))


def _find_layers(model: str | None, count: int) -> tuple[list[_layers.Layer], str]:
    for name in _MODELS if model is None else [model]:
        try:
            return _layers.record(name, count), name
        except Exception as error:  # The hub, its HTTP client and each model raise their own.
            if model is not None:
                cause = error if isinstance(error, ValueError) else summarise(error)
                raise ValueError(f"--model {name} did not load: {cause}") from error
            say(f"{name} did not load: {summarise(error)}", err=True)
    typer.echo("No model could be loaded, so the data below are synthetic.")
    return _layers.synthetic(), _SYNTHETIC


def _run_layer(harness: Harness, layer: _layers.Layer) -> list[str]:
    x, weight = layer.input.to(harness.device), layer.weight.to(harness.device)
    x_codes, x_scale = ng.quantize_fp8(x, "group")
    w_codes, w_scale = ng.quantize_fp8(weight, "block")
    out = ng.fp8_block_gemm(x_codes, x_scale, w_codes, w_scale)

    exact = x.double() @ weight.double().T
    reference = _checker.Reference(
        _checker.decode_blocks(x_codes, x_scale),
        _checker.decode_blocks(w_codes, w_scale, (128, 128)),
    )
    sum_error = _checker.FP8_TENSOR_CORES if harness.on_gpu else _checker.FP32_SUMS

    def error_of(result: torch.Tensor) -> float:
        return float((result - exact).norm() / exact.norm().clamp_min(1e-300))

    def check_fp8(outputs: Outputs) -> str | None:
        verdict = reference.check(outputs[0], sum_error)
        return None if verdict.passed else str(verdict)

    def check_bf16(outputs: Outputs) -> str | None:
        error = error_of(outputs[0])
        return None if error <= _MAX_BF16_ERROR else f"its error is {error:.2%}"

    rotation = harness.rotation(harness.copies(w_codes.nbytes))
    codes = [w_codes.clone() for _ in range(rotation.copies)]
    weights = [weight.clone() for _ in range(rotation.copies)]
    fp8 = Contender(
        "FP8",
        lambda i: (ng.fp8_block_gemm(x_codes, x_scale, codes[i], w_scale, out=out),),
        check_fp8,
    )
    bf16 = Contender("BF16", lambda i: (torch.nn.functional.linear(x, weights[i]),), check_bf16)
    times = harness.race([fp8, bf16], rotation, brisk=True)
    for name, timing in times.items():
        if timing.error:
            raise RuntimeError(f"{name} failed on {layer.name}: {timing.error}")
    return [
        plain(layer.name),
        " x ".join(map(str, (len(x), *weight.shape))),
        f"{error_of(out):.2%}",
        *(f"{timing.us:.1f}" for timing in times.values()),
        ng.explain(ng.fp8_block_gemm, x_codes, x_scale, w_codes, w_scale).kernel,
    ]
