"""Real vLLM servers on the CPU, asked over HTTP. `make test-vllm` runs these."""

import collections
import functools
import itertools
import re

import psutil
import pytest
import transformers

import tiny_models
from servers import serving
from servers.agreement import assert_agrees
from servers.served_models import SOURCES, prompts, write_adapter

EAGER = "--enforce-eager"
SAVED_GRAPH = r"saved AOT compiled function to (.*)"
Layout = collections.namedtuple("Layout", "options tensor pipeline expert", defaults=(1, 1, 1))
LAYOUTS = {
    "alone": Layout([EAGER]),
    "compiled": Layout([]),
    "pp2": Layout([EAGER, "--pipeline-parallel-size=2"], pipeline=2),
    "tp2": Layout([EAGER, "--tensor-parallel-size=2"], tensor=2),
    "ep2": Layout([EAGER, "--tensor-parallel-size=2", "--enable-expert-parallel"], 2, expert=2),
}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @functools.cache
    def source(name):
        return SOURCES[name](tmp_path_factory.mktemp(name))

    def quantize(name, format):
        out = tmp_path_factory.mktemp(f"{name}-{format}")
        return tiny_models.quantize(source(name), out, format, "--for=vllm", "--for=narrowgemm")

    return quantize


@pytest.fixture
def serve(tmp_path, tmp_path_factory):
    """All servers share one cache, as a user's do."""
    cache, count = tmp_path_factory.getbasetemp() / "vllm-cache", itertools.count()
    return lambda *arguments, **options: serving.serve(
        *arguments, log_file=tmp_path / f"{next(count)}.log", cache=cache, **options
    )


def assert_all_layers_are_ours(server, checkpoint, format, layout, lora=None):
    """Each rank reports all its layers as taken, and has run our GEMMs on just their shards."""
    config = transformers.AutoConfig.from_pretrained(checkpoint).to_dict()
    hidden, layers = config["hidden_size"], config["num_hidden_layers"] // layout.pipeline
    query, key = (
        config[heads] * config["head_dim"] // layout.tensor
        for heads in ("num_attention_heads", "num_key_value_heads")
    )
    shapes = [(query + 2 * key, hidden), (hidden, query)]
    experts = config.get("num_experts") or config.get("num_local_experts")
    if width := config.get("shared_expert_intermediate_size" if experts else "intermediate_size"):
        shapes += [(2 * width // layout.tensor, hidden), (hidden, width // layout.tensor)]
    took = f"took {layers * len(shapes)} {format} linear layers"
    if experts:
        took += f", {layers} {format} expert layers"
        width = config["moe_intermediate_size"] * layout.expert // layout.tensor
        groups = experts // layout.expert
        shapes += [(2 * width, hidden, groups), (hidden, width, groups)]
    ranks = layout.tensor * layout.pipeline
    assert sorted(server.report()) == sorted([took, *filter(None, [lora])] * ranks)
    assert server.gemms() == [set(shapes)] * ranks


@pytest.mark.parametrize(
    ("model", "format", "layout"),
    [
        ("smollm2", "fp8-channel", "alone"),
        ("smollm2", "nvfp4", "alone"),
        ("smollm2", "fp8-channel", "pp2"),
        ("even-smollm2", "fp8-block", "alone"),
        *(("even-smollm2", format, "tp2") for format in tiny_models.FORMATS),
        ("experts", "fp8-block", "compiled"),
        ("experts", "fp8-block", "tp2"),
        ("experts", "fp8-block", "ep2"),
        ("experts", "nvfp4", "tp2"),
        ("shared-experts", "fp8-channel", "ep2"),
    ],
)
def test_the_server_agrees_with_our_loader(serve, quantized, model, format, layout):
    checkpoint = quantized(model, format)
    with serve(checkpoint, *LAYOUTS[layout].options) as server:
        answers = server.complete(prompts(checkpoint))
    assert bool(re.search(SAVED_GRAPH, server.log())) == (layout == "compiled")
    assert_all_layers_are_ours(server, checkpoint, format, LAYOUTS[layout])
    assert_agrees(answers, checkpoint)


def test_a_stock_server_is_not_given_our_compiled_graph(serve, quantized):
    checkpoint = quantized("qwen3", "fp8-channel")  # On the CPU, vLLM keeps no graph of a Llama.
    with serve(checkpoint) as ours:
        assert_agrees(ours.complete(prompts(checkpoint)), checkpoint)
    assert_all_layers_are_ours(ours, checkpoint, "fp8-channel", LAYOUTS["compiled"])
    with serve(checkpoint, stock=True) as stock:
        assert_agrees(stock.complete(prompts(checkpoint)), checkpoint)
    assert "narrowgemm[" not in stock.log()
    first, second = (re.search(SAVED_GRAPH, each.log())[1] for each in (ours, stock))
    assert first != second


def test_a_back_end_that_the_user_names_wins(serve, quantized):
    checkpoint = quantized("dense", "fp8-channel")
    with serve(checkpoint, EAGER, "--linear-backend=torch") as server:
        assert_agrees(server.complete(prompts(checkpoint)), checkpoint)
    left = "left 8 fp8-channel linear layers: --linear-backend is torch"
    assert server.report() == ["took no layer", left]
    assert not server.gemms()


@pytest.mark.parametrize(
    ("model", "layout", "took"),
    [
        ("dense", "compiled", "took 8 LoRA linear layers"),
        ("dense", "tp2", "took 8 LoRA linear layers"),
        ("experts", "compiled", "took 6 LoRA linear layers, 2 LoRA expert layers"),
        ("experts", "ep2", "took 6 LoRA linear layers, 2 LoRA expert layers"),
    ],
)
def test_lora_runs_on_our_layers_and_ctrl_c_ends_every_process(
    serve, quantized, tmp_path, model, layout, took
):
    checkpoint = quantized(model, "fp8-block")
    adapters = {
        name: write_adapter(checkpoint, tmp_path / name, rank)
        for name, rank in (("one", 4), ("other", 12))
    }
    modules = ["--lora-modules", *(f"{name}={folder}" for name, folder in adapters.items())]
    with serve(checkpoint, *LAYOUTS[layout].options, "--enable-lora", *modules) as server:
        # There is one slot, so the adapters take turns in it.
        answers = {name: server.complete(prompts(checkpoint), name) for name in (None, *adapters)}
        processes = psutil.Process(server.process.pid).children(recursive=True)
        assert server.interrupt() == 0
        assert not psutil.wait_procs(processes, timeout=60)[1]
    assert re.search("this run used .*fp8-block linear layers", server.log())
    assert_all_layers_are_ours(server, checkpoint, "fp8-block", LAYOUTS[layout], took)
    for name, each in answers.items():
        assert_agrees(each, checkpoint, adapters.get(name))
    with pytest.raises(AssertionError):
        assert_agrees(answers["one"], checkpoint, adapters["other"])
