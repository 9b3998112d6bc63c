"""An SGLang plugin that lets its wheel for GPUs serve on the CPU, in plain torch."""

import functools
import sys

import torch


def _gloo_alone(make_group, *args, **options):
    return make_group(*args, **options | {"use_pynccl": False, "use_custom_allreduce": False})


def _unpinned(make):
    return lambda *args, pin_memory=False, **options: make(*args, **options)


def without_pinning():
    """The attributes to set, since SGLang's LoRA pins memory, which needs a GPU."""
    yield torch.Tensor, "pin_memory", lambda tensor: tensor
    for name in ("arange", "empty", "tensor", "zeros"):
        yield torch, name, _unpinned(getattr(torch, name))


def register():
    if "sglang.srt.managers.scheduler" not in sys.modules:
        return
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.moe.token_dispatcher import standard
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.rotary_embedding import base
    from sglang.srt.model_executor import model_runner

    for change in without_pinning():
        setattr(*change)
    base._is_cpu = True  # Or it would import vLLM's kernel.
    standard.get_device = lambda: "cpu"
    # Shards are to be those of a GPU. Only SGLang's build for the CPU can load padded ones.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    # The configuration chooses its methods by the GPU, which is to be Hopper.
    config = compressed_tensors.CompressedTensorsConfig
    config._check_scheme_supported = lambda self, capability, error=True: capability <= 90
    parallel_state.init_model_parallel_group = functools.partial(
        _gloo_alone, parallel_state.init_model_parallel_group
    )
