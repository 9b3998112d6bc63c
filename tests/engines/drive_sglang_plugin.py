"""Loads plugins as SGLang's processes do, and drives its LoRA back ends and dense products."""

# These bind their kernels before the hooks are applied, as in a scheduler.
from sglang.srt.lora.backend import chunked_backend, triton_backend
from sglang.srt.lora.utils import LoRABatchInfo
from sglang.srt.plugins import HookRegistry, load_plugins

# isort: split
import importlib
import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from driving import DEVICE, LORA_KERNELS, assert_matmul, drive, halves, integers
from sglang.kernels.ops import gemm
from sglang.kernels.ops.gemm import fused_a_gemm, tiny_gemm

from front_support import product
from lora_cases import Case, requests
from narrowgemm._checker import FP8_TENSOR_CORES
from narrowgemm.compat import sglang as ours

load_plugins()

assert HookRegistry._patched == set(HookRegistry._hooks)
for target in HookRegistry._patched:
    module, _, name = target.rpartition(".")
    if module.startswith("sglang.kernels.") and name != "tiny_gemm_bf16":
        theirs = inspect.signature(getattr(importlib.import_module(module), name))
        assert list(theirs.parameters) == list(inspect.signature(getattr(ours, name)).parameters)


def drive_lora(backend, form):
    case = Case(requests(0, 3, 9, 7), [8, 0, 16], 16, exact=True)
    backend.batch_info = LoRABatchInfo(**vars(case.info(form, DEVICE)))
    x = case.rows(64).to(DEVICE)

    def drive_layer(name, edges, call):
        slices = len(edges) - 1
        a, b = case.pool(slices * 16, 64, rank_dim=0, slices=slices), case.pool(96, 16, rank_dim=1)
        base = case.rows(96)
        on_device = [each.to(DEVICE) for each in (a, b, base)]

        def verify(out):
            shrunk = case.shrink(x.cpu(), a, slices).value
            case.expand(shrunk, b, base, edges).check(out, label=name)

        def work():
            return call(*on_device[:2], on_device[2].clone())

        drive(f"{backend.name} {name}", work, verify, x, LORA_KERNELS)

    whole, two, three = integers([0, 96]), integers([0, 48, 96]), integers([0, 64, 80, 96])
    drive_layer(
        "linear",
        (0, 96),
        lambda a, b, base: backend.run_lora_b_sgemm(
            x=backend.run_lora_a_sgemm(x, a), weights=b, output_offset=whole, base_output=base
        ),
    )
    drive_layer(
        "gate and up",
        (0, 48, 96),
        lambda a, b, base: backend.run_gate_up_lora(x, a, b, output_offset=two, base_output=base),
    )
    drive_layer(
        "qkv", (0, 64, 80, 96), lambda a, b, base: backend.run_qkv_lora(x, a, b, three, 64, base)
    )

    ids, table = torch.arange(len(x), device=DEVICE) % 40, case.pool(16, 40, rank_dim=0).to(DEVICE)

    def verify_embedding(out):
        assert out.cpu().equal(case.look_up(ids.cpu(), table.cpu()))

    def embed():
        return backend.run_lora_a_embedding(ids, table, 40)

    drive(f"{backend.name} embedding", embed, verify_embedding, table, LORA_KERNELS)


drive_lora(triton_backend.TritonLoRABackend(3, torch.device(DEVICE)), "requests")
# Only the chunk size is read from the server's configuration.
with mock.patch.object(
    chunked_backend, "get_lora", lambda: SimpleNamespace(max_lora_chunk_size=16)
):
    chunked = chunked_backend.ChunkedSgmvLoRABackend(3, torch.device(DEVICE), None)
drive_lora(chunked, "graph_chunks")

x, w = halves(4, 1024), halves(256, 1024)
for name, work in {
    "fused A": lambda: fused_a_gemm.dsv3_fused_a_gemm(x, w.T),
    "router": lambda: tiny_gemm.tiny_gemm_bf16(x, w, out_dtype=torch.float32),
}.items():
    drive(name, work, lambda out: assert_matmul(out, x, w), x)

codes, _, weight, _ = product(DEVICE, 7, 256, 512)
x_scale, w_scale = torch.rand(7, 1, device=DEVICE) / 64, torch.rand(256, 1, device=DEVICE) / 64
bias = halves(256)


def scaled():
    return gemm.fp8_scaled_mm(codes, weight.T, x_scale, w_scale, out_dtype=bias.dtype, bias=bias)


def verify_scaled(out):
    values = codes.double() * x_scale, weight.double() * w_scale
    assert_matmul(out, *values, FP8_TENSOR_CORES, bias=bias)


drive("fp8_scaled_mm", scaled, verify_scaled, codes)
verify_scaled(torch.compile(scaled, fullgraph=True, backend="aot_eager")())
