"""Drives vLLM's `utils/deep_gemm.py`."""

import vllm.utils.deep_gemm as wrapper
from driving import DEVICE, drive_dense, drive_grouped

import narrowgemm as ng
from front_support import product

assert DEVICE == "cpu" or wrapper.is_deep_gemm_supported()
drive_dense(wrapper.fp8_gemm_nt)
drive_grouped(wrapper.m_grouped_fp8_gemm_nt_contiguous, wrapper.fp8_m_grouped_gemm_nt_masked)

# These stay with a real DeepGEMM, which needs a GPU.
if DEVICE == "cuda":
    w_scale = product(DEVICE, 1, 256, 512)[3].unsqueeze(0)
    laid_out = wrapper.transform_sf_into_required_layout(
        sf=w_scale, mn=256, k=512, recipe=(1, 128, 128), num_groups=1, is_sfa=False
    )
    assert laid_out.equal(w_scale)
    assert wrapper.get_mk_alignment_for_contiguous_layout() == [128, 128]
    assert ng.settings().dependent_launch is True
    wrapper.set_num_sms(64)
    assert wrapper.get_num_sms() == ng.settings().num_sms == 64
