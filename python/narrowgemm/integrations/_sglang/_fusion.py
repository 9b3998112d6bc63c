"""Moves norms and activations into our layers.

SGLang runs its models eagerly, so there is no graph to match. In the modules whose code we know,
a step returns a description of itself, and the next linear layer of ours carries it out.
"""

import copy
import functools
from collections import Counter
from typing import Any, NamedTuple

import sglang
import torch
from sglang.srt.runtime_context import (
    get_exec,
    get_forward,
    get_parallel,
    get_server_args,
)
from torch import Tensor
from torch.nn import Module

from narrowgemm._steps import Activation, RMSNorm
from narrowgemm.integrations import _environment
from narrowgemm.integrations._routing import Function
from narrowgemm.integrations._sglang._decision import call_of, has_lora
from narrowgemm.integrations.backend import first_reason
from narrowgemm.integrations.backend._summary import fused, say

_RELEASE = "1.0."  # Another one's modules may compute something else.
_MODELS = "sglang.srt.models"
# Each runs gate and up, the activation, and down. True if `down_proj` is told of the batch.
_MLPS = {
    f"{_MODELS}.deepseek_v2.DeepseekV2MLP": False,
    f"{_MODELS}.gemma2.Gemma2MLP": False,
    f"{_MODELS}.gemma3_causal.Gemma3MLP": False,
    f"{_MODELS}.glm4.Glm4MLP": False,
    f"{_MODELS}.glm4_moe.Glm4MoeMLP": False,
    f"{_MODELS}.llama.LlamaMLP": False,
    f"{_MODELS}.qwen2.Qwen2MLP": True,
    f"{_MODELS}.qwen2_moe.Qwen2MoeMLP": False,
}
# Their norms' results reach `qkv_proj` and the MLP, and nothing else.
_DECODER_LAYERS = {
    f"{_MODELS}.{module}.{name}DecoderLayer": f"{_MODELS}.{module}.{name}Attention"
    for module, name in (("llama", "Llama"), ("qwen2", "Qwen2"), ("qwen3", "Qwen3"))
}
_GELUS = {"none": "geglu", "tanh": "geglu-tanh"}


class Normed(NamedTuple):
    """A norm that has yet to run. Models take the number of tokens from a tuple's first member."""

    x: Tensor
    residual: Tensor | None
    norm: RMSNorm
    stream: Any = None
    """SGLang's record of the residual, which the layer brings up to date."""

    def finish(self, result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Take what a call with this norm has returned, and give the layer's output."""
        if isinstance(result, Tensor):
            return result
        out, self.stream.residual = result
        return out


class Activated(NamedTuple):
    """Gate and up, and their activation, which have yet to run."""

    x: Tensor | Normed
    gate_up: Any
    activation: Activation


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _is_untouched(*modules: Module) -> bool:
    """An offloader brings a module's weights in its own `forward`, which must then be called."""
    return not any("forward" in vars(module) for module in modules)


def _activation_of(mlp: Any) -> Activation | None:
    if _name(mlp.act_fn) == "sglang.srt.layers.activation.SiluAndMul":
        return Activation("swiglu", getattr(mlp, "swiglu_limit", None))
    if _name(mlp.act_fn) == "sglang.srt.layers.activation.GeluAndMul":
        return Activation(_GELUS[mlp.act_fn.approximate])
    return None


def _run_mlp(
    original: Function,
    mlp: Any,
    activation: Activation,
    tells: bool,
    x: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch = args[0] if args else kwargs.get("forward_batch")
    has_more = any(each is not None and each is not batch for each in (*args, *kwargs.values()))
    is_plain = isinstance(x, Normed) or (isinstance(x, Tensor) and x.shape[0] > 0)
    if has_more or not is_plain or get_forward().sp_active or isinstance(batch, Tensor):
        return original(x, *args, **kwargs)
    told = {"forward_batch": batch} if tells else {}
    return mlp.down_proj(Activated(x, mlp.gate_up_proj, activation), **told)[0]


def _fuse_mlp(mlp: Any) -> bool:
    gate_up, down, activation = mlp.gate_up_proj, mlp.down_proj, _activation_of(mlp)
    first, second = call_of(gate_up), call_of(down)
    if not (first and second and activation and first.joins(second)):
        return False
    if not _is_untouched(mlp, gate_up) or gate_up.gather_output or not down.input_is_parallel:
        return False
    mlp.forward = functools.partial(_run_mlp, mlp.forward, mlp, activation, _MLPS[_name(mlp)])
    return True


def _describe_norm(
    norm: Any, x: Tensor, residual: Tensor | None = None, addition: None = None
) -> Any:
    normed = Normed(x, residual, RMSNorm(norm.weight, norm.variance_epsilon))
    return normed if residual is None else (normed, residual)


def _prepare(original: Function, describing: Any, x: Any, batch: Any, **options: Any) -> Any:
    """The options capture the residual, add to it, or ask for SGLang's own quantiser."""
    if (
        torch.compiler.is_compiling()
        or any(each is not None for each in options.values())
        or not describing.reads_quantized(batch)
    ):
        return original(x, batch, **options)
    result = describing.prepare(x, batch)
    return result._replace(stream=batch.residual_stream) if isinstance(result, Normed) else result


def _fuse_norm(boundary: Any) -> bool:
    norm = boundary.norm
    is_plain = _name(norm) == "sglang.srt.layers.layernorm.RMSNorm" and not (
        norm.cast_x_before_out_mul
        or norm.fp32_residual
        or norm.override_orig_dtype
        or norm.variance_size_override
        or not norm.has_weight
    )
    # With other paths, ranks exchange the norm's result.
    if not is_plain or not _is_untouched(norm) or len(boundary.plan.paths) > 1:
        return False
    describing = copy.copy(boundary)
    describing.plan = copy.copy(boundary.plan)
    describing.plan.norm = functools.partial(_describe_norm, norm)
    boundary.prepare = functools.partial(_prepare, boundary.prepare, describing)
    return True


def _refusal() -> str | None:
    """Why every step stays with SGLang, if so."""
    arguments = get_server_args()
    return first_reason(
        (not _environment.fuses(), "NARROWGEMM_FUSION is 0"),
        (not sglang.__version__.startswith(_RELEASE), "we do not know this release's models"),
        (has_lora(), "LoRA reads their results"),
        (
            arguments.forward_hooks or arguments.debug_tensor_dump_output_folder,
            "hooks read their results",
        ),
        (get_exec().deterministic.rl_on_policy_target, "they must round as in training"),
    )


def _fuse_steps(model: Module) -> Counter[str]:
    modules: list[Any] = list(model.modules())
    mlps = {module for module in modules if _name(module) in _MLPS and _fuse_mlp(module)}
    counts = Counter(activation=len(mlps))
    for layer in modules:
        if _name(layer) not in _DECODER_LAYERS or not hasattr(layer, "ffn_boundary"):
            continue
        attention = layer.self_attn
        if _name(attention) == _DECODER_LAYERS[_name(layer)] and call_of(attention.qkv_proj):
            counts["norm"] += _fuse_norm(layer.attn_boundary)
        if layer.mlp in mlps:
            counts["norm"] += _fuse_norm(layer.ffn_boundary)
    return counts


def conclude(engine: str, model: Module) -> None:
    """Fuse what can be in a loaded model, and say so."""
    if not any(map(call_of, model.modules())):
        return
    reason = _refusal()
    line = f"left the norms and activations: {reason}" if reason else fused(_fuse_steps(model))
    say(f"{engine}: {line}", is_first_rank=get_parallel().tp_rank == 0)
