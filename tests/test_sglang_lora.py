"""SGLang's LoRA wrappers and batches around layers that are ours."""

import contextlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.lora import layers, lora_moe_runners
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode

import sglang_support as support
from engine_adapters import assert_adapted, expert_fault, factors, product
from graphs import capture
from narrowgemm.integrations._sglang import _decision, _experts, _lora, _plugin
from servers.sglang_plugin.sglang_on_cpu import without_pinning
from sglang_support import ATTENTION, EXPERTS, HIDDEN, MLP, tokens

RANKS, SCALINGS, MOST = [16, 0, 5], [0.5, 0.0, 2.0], 16  # Slot 1 serves requests without adapter.
CHOSEN = [2, 0, 1, 1, 0, 2, 2, 1, 0]
MARLIN = {"moe_runner_backend": "marlin"}

device, read = support.device, support.read


@contextlib.contextmanager
def server(device, rank=0, **arguments):
    """Give the back end, and a function that picks each token's slot as a step of decode does."""
    arguments |= {"enable_lora": True, "max_device_loras": len(RANKS)}
    with support.server(device, rank, is_forced=True, **arguments), contextlib.ExitStack() as stack:
        for change in without_pinning() if device == "cpu" else ():
            stack.enter_context(mock.patch.object(*change))
        _plugin._hook_lora()
        backend = ChunkedSgmvLoRABackend(len(RANKS), torch.device(device), None)
        backend.init_decode_cuda_graph_batch_info(len(CHOSEN), 1)

        def choose(slots, is_graph=True):
            batch = SimpleNamespace(forward_mode=ForwardMode.DECODE, batch_size=len(slots))
            backend.prepare_lora_batch(batch, slots, RANKS, SCALINGS, is_graph)
            backend.batch_info.has_active_lora = any(RANKS[slot] for slot in slots)

        yield backend, choose


def fill(layer, wholes, device):
    """Load two adapters into a pool of NaN, each rank its own slices. Return their factors."""
    updates, pool = {}, None
    for slot, rank in enumerate(RANKS):
        if not rank:
            continue
        pairs = [factors(whole, rank) for whole in wholes]
        a, b = (torch.cat(each) for each in zip(*pairs, strict=True))
        a, b = layer.slice_lora_a_weights(a), layer.slice_lora_b_weights(b)
        shapes = (len(wholes) * MOST, a.shape[1]), (len(b), MOST)
        pool = pool or [a.new_full((len(RANKS), *x), torch.nan, device=device) for x in shapes]
        pool[0][slot, : len(a)], pool[1][slot, :, :rank] = a, b
        updates[slot] = [(a, b * SCALINGS[slot]) for a, b in pairs]
    layer.set_lora_info(*pool)
    return updates


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("spelling", ["fp8-block", "fp8-channel", "fp8 by tensor", "nvfp4", "awq"])
def test_column_parallel_layers(read, device, spelling, rank, ranks):
    source, x = read(spelling), tokens(len(CHOSEN), HIDDEN, device)
    wholes = [source.values[f"{ATTENTION}.{part}_proj"] for part in "qkv"]
    values = torch.cat([whole.chunk(ranks)[rank] for whole in wholes])
    with server(device, rank, tp_size=ranks) as (backend, choose):
        layer = layers.QKVParallelLinearWithLoRA(support.qkv_layer(source, device), backend)
        updates = {
            slot: [(a, b.chunk(ranks)[rank]) for a, b in pairs]
            for slot, pairs in fill(layer, wholes, device).items()
        }
        with mock.patch.object(layer, "apply_lora", side_effect=AssertionError):
            choose(CHOSEN, is_graph=False)
            out = layer(x)[0]
            assert_adapted(out, x, values, updates, CHOSEN, layer.bias)
            choose(CHOSEN)
            replay = capture(lambda: out.copy_(layer(x)[0]), device)
            choose(CHOSEN[::-1])
            replay()
    assert_adapted(out, x, values, updates, CHOSEN[::-1], layer.bias)


def test_adapters_of_some_fused_parts_stay_with_sglang(read, device):
    with server(device) as (backend, choose):
        layer = layers.QKVParallelLinearWithLoRA(
            support.qkv_layer(read("fp8-block"), device), backend
        )
        layer.set_lora_info(
            *(torch.zeros(3, *x).bfloat16() for x in ((MOST, HIDDEN), (HIDDEN, MOST)))
        )
        choose(CHOSEN)
        with mock.patch.object(layer, "apply_lora") as theirs:
            assert layer(tokens(len(CHOSEN), HIDDEN, device))[0] is theirs.return_value


def test_a_square_layer_that_sglang_holds_transposed(read, device):
    source, x = read("fp8-channel"), tokens(len(CHOSEN), HIDDEN, device)
    values = source.values[f"{ATTENTION}.o_proj"]
    with server(device) as (backend, choose):
        layer = layers.RowParallelLinearWithLoRA(support.output_layer(source, device), backend)
        updates = fill(layer, [values], device)
        choose(CHOSEN)
        assert_adapted(layer(x)[0], x, values, updates, CHOSEN)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_row_parallel_layer_reduces_once(read, device, rank):
    source, x = read("fp8-block"), tokens(len(CHOSEN), HIDDEN // 2, device)
    whole, reduce = source.values[f"{ATTENTION}.o_proj"], mock.Mock(side_effect=torch.neg)
    with server(device, rank, tp_size=2) as (backend, choose):
        base = support.output_layer(source, device)
        base.reduce_results = True
        base.bias = torch.nn.Parameter(torch.randn(HIDDEN, device=device).bfloat16())
        layer = layers.RowParallelLinearWithLoRA(base, backend)
        updates = {
            slot: [(a.chunk(2, 1)[rank], b)]
            for slot, [(a, b)] in fill(layer, [whole], device).items()
        }
        choose(CHOSEN)
        with mock.patch.object(layers, "tensor_model_parallel_all_reduce", reduce):
            out = layer(x)[0]
    reduce.assert_called_once()
    assert_adapted(-out, x, whole.chunk(2, 1)[rank], updates, CHOSEN, 0 if rank else base.bias)


def fill_experts(layer, wholes, stacks, local, shard, device):
    """As SGLang's pool does: B is scaled, and every rank is padded with zeros."""
    pools, updates = [], {}
    for slot, rank in enumerate(RANKS):
        pairs = [factors(w, MOST, stack) for w, stack in zip(wholes, stacks, strict=True)]
        for a, b in pairs:
            a[:, rank:], b[..., rank:] = 0, 0
        updates[slot] = [product(*pair) for pair in pairs]
        (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = pairs
        first = torch.cat([gate_a, up_a], 1), torch.cat([shard(gate_b, 1), shard(up_b, 1)], 1)
        pools.append([x[local] if len(x) > 1 else x for x in (*first, shard(down_a, 2), down_b)])
    layer.set_lora_info(*(torch.stack(each).to(device) for each in zip(*pools, strict=True)))
    return updates


@pytest.mark.parametrize(
    ("spelling", "layout", "is_shared"),
    [
        *itertools.product(["fp8-block", "nvfp4"], ["alone", "tp", "ep"], [False, True]),
        *(
            (spelling, "tp", False)
            for spelling in ("fp8-channel", "fp8 by tensor", "awq", "kimi mxfp4")
        ),
    ],
)
def test_experts(read, device, spelling, layout, is_shared):
    source, names = read(spelling), ("gate", "up", "down")
    values = [[source.values[f"{MLP}.{e}.{x}_proj"] for x in names] for e in range(EXPERTS)]
    x, topk = tokens(len(CHOSEN), HIDDEN, device), support.routing(len(CHOSEN), device)
    sizes = {"alone": {}, "tp": {"tp_size": 2}, "ep": {"tp_size": 2, "ep_size": 2}}[layout]
    local = slice(EXPERTS // 2 if layout == "ep" else 0, EXPERTS)
    one, every = (1 if is_shared else EXPERTS,), (EXPERTS,)
    stacks = [(one, every), (one, every), (every, one)]

    def shard(tensor, dim):
        return tensor.chunk(2, dim)[1] if layout == "tp" else tensor

    def weights_of(slot, expert):
        gate, up, down = (
            w + more[expert] for w, more in zip(values[expert], updates[slot], strict=True)
        )
        return torch.cat([shard(gate, 0), shard(up, 0)]), shard(down, 1)

    def fault(out, slots):
        ids = topk.topk_ids.where(topk.topk_ids >= local.start, -1)
        return expert_fault(out, x, ids, topk.topk_weights, slots, EXPERTS, weights_of)

    resolved = MARLIN if spelling in ("nvfp4", "kimi mxfp4") else None
    with server(device, int(bool(sizes)), resolved=resolved, **sizes) as (backend, choose):
        base = support.expert_layer(source, device)
        assert _decision.call_of(base)
        layer = layers.FusedMoEWithLoRA(base, backend, experts_shared_outer_loras=is_shared)
        updates = fill_experts(layer, values[0], stacks, local, shard, device)
        backend.init_cuda_graph_moe_buffers(len(CHOSEN), len(RANKS), x.dtype, layer)
        unadapted = [1] * len(CHOSEN)
        choose(unadapted)
        out = layer(x, topk).clone()
        assert fault(out, unadapted) is None
        # SGLang captures with no adapter in use.
        with mock.patch.object(lora_moe_runners, "get_is_capture_mode", lambda: True):
            replay = capture(lambda: out.copy_(layer(x, topk)), device)
            for slots in (CHOSEN, CHOSEN[::-1]):
                choose(slots)
                backend.batch_info.has_active_lora = False
                replay()
                assert fault(out, slots) is None and fault(out, unadapted)
        choose(CHOSEN, is_graph=False)
        assert fault(layer(x, topk), CHOSEN) is None


@pytest.mark.parametrize(
    ("mode", "arguments", "options", "reason"),
    [
        ("1", {}, {}, "our LoRA layers are not tuned, and --force is not given"),
        ("force", {"lora_backend": "triton"}, {}, "--lora-backend is triton"),
        ("force", {"max_device_loras": 5000}, {}, "LoRA has 5000 slots for 4 experts"),
        ("force", {}, {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0}, "its pool interleaves"),
        ("force", {"lora_target_modules": ["qkv_proj"], "lora_backend": "triton"}, {}, None),
    ],
)
def test_experts_that_lora_keeps_from_us(read, device, mode, arguments, options, reason):
    with (
        support.server(device, enable_lora=True, **arguments),
        mock.patch.object(support, "processed", lambda layer, _: layer),
    ):
        os.environ["NARROWGEMM_ENGINES"] = mode
        layer = support.expert_layer(read("fp8-block"), device, **options)
        refusal = _experts.judge(layer.quant_method, layer, mock.Mock()).refusal
    assert refusal.startswith(f"LoRA may adapt them: {reason}") if reason else refusal is None


def test_a_release_whose_lora_has_moved_keeps_it(device):
    with support.server(device, is_forced=True, enable_lora=True):
        assert _lora.hooks("SGLang")
        with mock.patch.dict(lora_moe_runners.__dict__, LoRAInfo=object):
            assert _lora.refusal().startswith("SGLang's LoRA has changed: ")
            assert not _lora.hooks("SGLang")
