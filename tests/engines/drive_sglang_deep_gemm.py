"""Drives SGLang's DeepGEMM wrapper, which needs a GPU."""

import time

from sglang.srt.layers import deep_gemm_wrapper as wrapper

# isort: split
import torch
from driving import assert_matmul, drive, drive_dense, drive_grouped, empty, halves, writing

import narrowgemm as ng

assert wrapper.ENABLE_JIT_DEEPGEMM

# A shape's first call is preceded by a warm-up over every M. Once is enough for this test.
started = time.monotonic()
drive_dense(wrapper.gemm_nt_f8f8bf16)
print(f"the dense products and their warm-up took {time.monotonic() - started:.1f} s")
wrapper.compile_utils._ENABLE_JIT_DEEPGEMM_PRECOMPILE = False

drive_grouped(wrapper.grouped_gemm_nt_f8f8bf16_contig, wrapper.grouped_gemm_nt_f8f8bf16_masked)

x, w = halves(8, 512), halves(256, 512)
work = writing(wrapper.gemm_nt_bf16bf16f32, x, w, empty(8, 256, dtype=torch.float32))
drive("bf16", work, lambda out: assert_matmul(out, x, w), x)

with wrapper.configure_deep_gemm_num_sms(64):
    assert ng.settings().num_sms == 64
    drive_dense(wrapper.gemm_nt_f8f8bf16)
assert ng.settings().num_sms > 64
