"""SGLang's LoRA back ends as contenders."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from narrowgemm.bench import _peers
from narrowgemm.bench._adapted_layers import AdaptedLinear
from narrowgemm.bench._harness import Contender
from narrowgemm.bench._lora_work import Layer, Work

_TRITON, _V2 = "triton", "triton_v2"
_CSGMV, _LONG_CHUNKS, _SPLIT_K = "csgmv", "csgmv, 128", "csgmv, split-K"
NAMES = (_TRITON, _V2, _CSGMV, _LONG_CHUNKS, _SPLIT_K)

_SPLITS = (4, 8, 16)
_MODULES = (
    "chunked_embedding_lora_a",
    "chunked_sgmv_expand",
    "chunked_sgmv_shrink",
    "embedding_lora_a",
    "gate_up_lora_b",
    "kv_b_lora_absorbed",
    "qkv_lora_b",
    "sgemm_lora_a",
    "sgemm_lora_b",
)


def contenders(work: Work) -> list[Contender]:
    """Return each back end that imports and does this work, once for each of its settings."""
    found = []
    if functions := _functions():
        library = SimpleNamespace(**functions)
        chunks = {_TRITON: None, _CSGMV: 16} | ({_LONG_CHUNKS: 128} if work.batch.prefill else {})
        found += [work.contender(name, work.call(library, size)) for name, size in chunks.items()]
        if isinstance(work, Layer) and not work.batch.prefill:
            found += [_split_k(work, functions, splits) for splits in _SPLITS]
    if isinstance(work, Layer) and (runner := _peers.load(_peers.SGLANG_V2)):
        found.append(_triton_v2(work, runner))
    return found


def _functions() -> dict[str, Any]:
    """Return the `triton` and `csgmv` back ends' functions, ready for weights of a new shape."""
    modules = [_peers.load(f"{_peers.SGLANG}.{name}") for name in _MODULES]
    if not all(modules):
        return {}
    members = {name: value for module in modules for name, value in vars(module).items()}
    # Its shrink keeps compiled kernels by a key that leaves out the pool's rank.
    for member in members.values():
        if type(member).__name__ == "CachedKernel":
            member.kernel_cache.clear()
    return members


def _split_k(layer: Layer, functions: dict[str, Any], splits: int) -> Contender:
    shrink = "chunked_sgmv_lora_shrink_forward"
    library = SimpleNamespace(**functions)
    setattr(library, shrink, functools.partial(functions[shrink], split_k=splits))
    return layer.contender(_SPLIT_K, layer.call(library, 16), label=f"{splits} splits")


def _triton_v2(layer: Layer, module: Any) -> Contender:
    """The first call sorts the tokens, as a model's first layer does for all the others."""
    batch, offsets = layer.batch, tuple(layer.edges.tolist())

    # Within the call, so that the harness records a failure here as it does any other.
    @functools.cache
    def prepare() -> tuple[Any, Any]:
        info, workspace = batch.by_adapter(), module.LoraWorkspace()
        runner = module.DenseLoraRunner(workspace, max_loras=batch.adapters, device=batch.device)
        runner.begin_batch(
            token_slots=batch.by_token(),
            lora_ranks=info.lora_ranks,
            scalings=info.scalings,
            num_tokens=batch.tokens,
            phase=module.Phase.PREFILL if batch.prefill else module.Phase.DECODE,
            graph_mode=True,
        )
        sizes = batch.rank, layer.x.shape[1], offsets[-1]
        plan = runner.plan_for(module.DenseLoraKind.LINEAR, *sizes, num_tokens=batch.tokens)
        if not isinstance(layer, AdaptedLinear):  # A second stream would have nothing to overlap.
            plan = dataclasses.replace(plan, overlap=module.Overlap.NONE)
        return runner, plan

    def call(i: int, base: Callable[[], Tensor]) -> Any:
        runner, plan = prepare()
        return runner.apply(layer.x, base, plan, a=layer.a[i], b=layer.b[i], offsets=offsets)

    if isinstance(layer, AdaptedLinear):
        return layer.whole(_V2, lambda i: call(i, lambda: layer.their_base(i)), None)
    return layer.contender(_V2, lambda i, out: call(i, lambda: out))
