"""Drives a real DeepGEMM that `narrowgemm run` has taken over, on a Hopper GPU."""

import deep_gemm
import pytest
from driving import DEVICE, assert_matmul, drive_dense, empty, halves

import narrowgemm as ng
from front_support import product

deep_gemm.set_pdl(True)
deep_gemm.set_num_sms(64)
assert deep_gemm._C.get_pdl() and ng.settings().dependent_launch is True
assert deep_gemm._C.get_num_sms() == ng.settings().num_sms == 64
drive_dense(deep_gemm.fp8_gemm_nt)

x, w, out = halves(128, 512), halves(256, 512), empty(128, 256)
deep_gemm.bf16_gemm_nt(x, w, out)
assert_matmul(out, x, w)

x, x_scale, w, w_scale = product(DEVICE, 128, 256, 512)
with pytest.raises(RuntimeError, match="Assertion error"):
    deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), out, recipe=(1, 32, 32))
