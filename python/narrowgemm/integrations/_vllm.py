"""vLLM gets our kernels through `deep_gemm`. This removes two obstacles on the way."""

from typing import Any

from narrowgemm.integrations import _deep_gemm, _environment, _report

_OLDEST_NVCC = (12, 9)  # With an older one, or none, vLLM turns DeepGEMM off.


def attach(wrapper: Any) -> None:
    """Prepare `vllm.utils.deep_gemm`, which has not looked for DeepGEMM yet."""
    # An import of deep_gemm before vLLM's own could not see the copy inside vLLM.
    _deep_gemm.reconsider()

    find_nvcc = getattr(wrapper, "_deep_gemm_nvcc_path", None)
    if find_nvcc is None:
        return
    nvcc = find_nvcc()
    if _environment.is_forced():
        if nvcc is None or (wrapper._nvcc_version(nvcc) or _OLDEST_NVCC) < _OLDEST_NVCC:
            _deep_gemm.keep_vllm_weights()
        wrapper._deep_gemm_nvcc_path = lambda: "nvcc"
        wrapper._nvcc_version = lambda nvcc: None
    elif nvcc is None:
        # We leave it so, since vLLM would also send DeepGEMM work that only nvcc can compile.
        _report.logger().warning(
            "vLLM does not call deep_gemm without nvcc. narrowgemm needs none: give --force, "
            "unless the model uses DeepGEMM's other kernels"
        )
