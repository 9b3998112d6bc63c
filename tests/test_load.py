"""What a server does to a library: many threads, endless replays, and very large tensors."""

import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import narrowgemm as ng
from graphs import capture
from operands import bits
from random_calls import OPERATORS, random_call
from trials import Batch, launch, moved, offered

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

BF16 = torch.bfloat16
THREADS = 8


@pytest.mark.parametrize("dependent_launch", [False, True])
def test_eight_threads_on_eight_streams(device, dependent_launch):
    if device == "cpu" and dependent_launch:
        pytest.skip("the setting means nothing on the CPU")
    ng.configure(dependent_launch=dependent_launch)
    rounds, together = 2 if device == "cpu" else 25, threading.Barrier(THREADS, timeout=120)

    # Every thread has calls of every operator, and some are refused, each with its own message.
    def batch_of(thread):
        calls = {100 * thread + i: name for i, name in enumerate(OPERATORS)}
        calls = {seed: random_call(seed, name) for seed, name in calls.items()}
        return Batch(calls, device, vary_settings=False)

    def serve(batch):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            fresh, first = batch.memory.clone(), None
            differs = torch.zeros((), dtype=torch.bool, device=device)
            for _ in range(rounds):
                together.wait()
                if stream:  # Work piles up behind this, and then all streams run at once.
                    torch.cuda._sleep(10**7)
                batch.memory.copy_(fresh)
                batch.launch()
                first = batch.memory.clone() if first is None else first
                differs |= (batch.memory != first).any()
            return batch.faults() + (["other bits in a later round"] if differs else [])

    batches = [batch_of(thread) for thread in range(THREADS)]
    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as pool:
        faults = [fault for found in pool.map(serve, batches) for fault in found]
    assert not faults, "\n".join(faults)


class DecodeStep:
    """A chain through every kind of product, in which each reads what the one before wrote."""

    TOKENS, HIDDEN, EXPERTS = 4, 512, 4

    def __init__(self, device):
        generator, hidden = torch.Generator().manual_seed(0), self.HIDDEN

        def weights(*shape):
            return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device, BF16)

        self.block = ng.quantize_fp8(weights(hidden, hidden), "block")
        self.pool = ng.LoraPool(2, hidden, hidden, 16, device=device)
        for slot, rank in enumerate((8, 16)):
            self.pool.load(slot, weights(rank, hidden), weights(hidden, rank))
        self.plan = ng.LoraPlan(torch.tensor([1, -1, 0, 1], device=device), 2)
        self.wide = weights(hidden, hidden)
        self.ids = torch.tensor([[0, 2], [2, 3], [-1, 0], [3, 0]], device=device)
        self.shares = torch.full(self.ids.shape, 0.5, device=device)
        self.gate_up = ng.quantize_fp8(weights(self.EXPERTS, 256, hidden), "block")
        self.down = ng.quantize_fp8(weights(self.EXPERTS, hidden, 128), "block")
        self.narrow = ng.quantize_nvfp4(weights(hidden, hidden), 1024.0)
        self.channel = ng.quantize_fp8(weights(hidden, hidden), "row")
        self.inputs = weights(2, self.TOKENS, hidden) * hidden**0.5
        self.outs = self.inputs.new_empty(5, self.TOKENS, hidden)

    def run(self, version):
        x, (a, b, c, d, e) = self.inputs[version], self.outs
        ng.fp8_block_gemm(*ng.quantize_fp8(x, "group"), *self.block, out=a)
        self.pool.apply(x, self.plan, a)
        ng.gemm(a, self.wide, out=b)
        ng.fp8_experts(b, self.ids, self.shares, *self.gate_up, *self.down, out=c)
        ng.nvfp4_gemm(c, None, *self.narrow, alpha=1 / 1024, out=d)
        ng.fp8_scaled_gemm(*ng.quantize_fp8(d, "row"), *self.channel, out=e)
        return self.outs


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.soak
def test_replays_give_the_same_bits_in_the_same_memory(device, record_property, worker_id):
    ng.configure(dependent_launch=True)
    replays, warm_up = (100_000, 2000) if device == "cuda" else (20, 2)
    step, on_cpu = DecodeStep(device), DecodeStep("cpu")
    expected = [step.run(version).clone() for version in (0, 1)]
    for version, outs in enumerate(expected):
        # A code that rounds the other way on one device moves all that follows a little.
        wanted = on_cpu.run(version).float().flatten(1)
        assert ((outs.cpu().flatten(1) - wanted).norm(dim=1) < 0.15 * wanted.norm(dim=1)).all()
    matches = torch.zeros(step.outs.shape, dtype=torch.int32, device=device)

    # Two inputs take turns in the same memory, so that a stale value is a wrong one.
    def work(version):
        return lambda: matches.add_(bits(step.run(version)) == bits(expected[version]))

    pool = torch.cuda.graph_pool_handle() if device == "cuda" else None
    turns = [capture(work(version), device, pool) for version in (0, 1)]

    def memory_after(count):
        for index in range(count):
            turns[index % 2]()
        if device == "cpu":
            return _resident_bytes(), 0, 0
        torch.cuda.synchronize()
        # The driver's figure is for the whole GPU, which other workers may share.
        used = -torch.cuda.mem_get_info()[0] if worker_id == "master" else 0
        return _resident_bytes(), torch.cuda.memory_reserved(), used

    before, start = memory_after(warm_up), time.monotonic()
    after = memory_after(replays - warm_up)
    microseconds = round((time.monotonic() - start) * 1e6 / (replays - warm_up))
    tally = {f"replays on {device}": replays, f"replays on {device}, us each": microseconds}
    record_property("tally", tally)
    assert matches.flatten(1).amin(1).tolist() == [replays] * len(matches)
    host, reserved, used = (new - old for old, new in zip(before, after, strict=True))
    assert host < 2**23 and reserved == 0 and used <= 0, (host, reserved, used)


TOKENS = {"x": 0, "x_scale": 0, "out": 0}
WEIGHTS = {"w": 0, "w_scale": 0, "out": 1}
POOL = {"weights": 0, "ranks": 0, "scalings": 0}
EXPERTS = dict.fromkeys(("w_gate_up", "w_gate_up_scale", "w_down", "w_down_scale"), 0)
ROUTED = {"x": 0, "expert_ids": 0, "expert_weights": 0, "out": 0}
PRODUCTS = ("fp8_scaled_gemm", "gemm", "nvfp4_gemm")

# The operand that passes 2^31 elements, the tensors that are repeated to make it so with their
# dimensions, and the sizes before that. A prime period lets an offset that wraps meet other values.
HUGE = [
    *((name, "x", TOKENS, {"m": 251, "n": 24, "k": 4096}) for name in PRODUCTS),
    *((name, "w", WEIGHTS, {"m": 5, "n": 251, "k": 4096}) for name in PRODUCTS),
    *((name, "out", TOKENS, {"m": 251, "n": 4096, "k": 64}) for name in PRODUCTS),
    ("fp8_grouped_gemm", "x", TOKENS | {"indices": 0}, {"m": 251, "n": 24, "k": 4096}),
    ("fp8_grouped_gemm", "out", TOKENS | {"indices": 0}, {"m": 251, "n": 4096, "k": 64}),
    ("fp8_experts", "x", ROUTED, {"m": 251, "n": 16, "k": 4096}),
    ("fp8_experts", "w_down", EXPERTS, {"m": 5, "n": 528, "k": 1040}),
    ("quantize_nvfp4", "codes", {"x": 0, "codes": 0, "scale": 0}, {"m": 251, "k": 4096}),
    ("dequantize_nvfp4", "codes", {"codes": 0, "scale": 0, "out": 0}, {"m": 251, "k": 4096}),
    ("convert_nvfp4_scales", "out", {"scale": 0, "out": 0}, {"m": 384, "k": 4096}),
    ("lora_shrink", "x", TOKENS, {"m": 251, "k": 4096, "groups": 1, "segments": 1}),
    ("lora_shrink", "weights", POOL, {"m": 9, "k": 4112}),
    ("lora_expand", "out", TOKENS, {"m": 251, "n": 4096, "groups": 1, "segments": 1}),
    ("lora_expand", "weights", POOL, {"m": 9, "n": 4112}),
    ("lora_lookup", "weights", POOL, {"m": 9, "k": 4112}),
]
SIMPLE = {"out": BF16, "bias": None, "batch": (), "heads": (), "groups": 3, "grouping": "indices"}
SIMPLE |= {
    "rank": 16,
    "slices": 1,
    "segments": 3,
    "all_tokens": True,
    "top_k": 1,
    "first_expert": 0,
}
SIMPLE |= dict.fromkeys(("x_layout", "w_layout", "layout"), "linear") | {"out_layout": "128x4"}
SIMPLE |= dict.fromkeys(("wild", "broadcast", "shuffled", "permuted", "extra", "offsets"), False)
SIMPLE |= dict.fromkeys(("one_x_scale", "one_w_scale", "scale_per_row"), False) | {"dtype": BF16}


def _repeated(tensor, dim, copies):
    counts = [copies if each == dim else 1 for each in range(tensor.ndim)]
    return bits(tensor).repeat(counts).view(tensor.dtype)


@pytest.mark.huge
@pytest.mark.parametrize(
    ("operator", "operand", "dims", "sizes"), HUGE, ids=[f"{row[0]}-{row[1]}" for row in HUGE]
)
def test_more_than_2_to_the_31_elements(device, operator, operand, dims, sizes):
    packed = {"dtype": torch.uint8} if operator == "nvfp4_gemm" else {}
    call = random_call(0, operator, **SIMPLE | packed | sizes)
    # The CPU has few copies, which checks this test's own arithmetic.
    copies = 2**31 // call.arguments[operand].numel() + 2 if device == "cuda" else 2
    dims = {name: dim for name, dim in dims.items() if name in call.tensors}
    needed = copies * sum(call.arguments[name].nbytes for name in dims)
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 2 * needed:
        pytest.skip(f"needs {2 * needed >> 30} GiB of free GPU memory")
    small = moved(call, device)
    arguments = small | {name: _repeated(small[name], dim, copies) for name, dim in dims.items()}
    for index, pool in (("slots", "weights"), ("expert_ids", "w_down")):
        if pool in dims:
            arguments[index] = small[index] + (copies - 1) * len(small[pool])
    if "rows" in arguments:
        arguments["rows"] *= copies

    by_family = {}
    for kernel, labels in offered(operator, arguments).items():
        by_family.setdefault(tuple(kernel.split("_")[:3]), labels[0])
    assert by_family and call.fault(call.arguments), "the call should have work to do"
    for label in [None] if operator == "fp8_experts" or device == "cpu" else by_family.values():
        stacks = {}
        for name in call.expected:
            dim = dims.get(name, 0)
            stacks[name] = arguments[name].unflatten(dim, (-1, small[name].shape[dim]))
            stacks[name] = stacks[name].movedim(dim, 0).copy_(call.arguments[name].to(device))
        launch(operator, arguments, label)
        # If each element's least and greatest copies are right, then all are.
        for extreme in (torch.amin, torch.amax):
            fault = call.fault({name: extreme(stack, 0).cpu() for name, stack in stacks.items()})
            assert fault is None, f"{label}: {fault}"
