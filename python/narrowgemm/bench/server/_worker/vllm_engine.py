"""vLLM as an `engine.Engine`, with its scheduler in this process so that batches are repeatable."""

import importlib.metadata
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import vllm
from vllm.distributed import get_world_group
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.sampling_params import RequestOutputKind
from vllm.utils import deep_gemm, flashinfer

from . import inspection, weights
from .engine import Tokens
from .profile import Profile

_LOAD_FORMAT = "gaussian"
_SPARE_STEPS = 4  # The scheduler runs ahead of the answers.
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    # Greedy sampling does not use the first, and the second compiles for every M in advance.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


def _shard_of(module: Any) -> int:
    is_replicated = isinstance(module, ReplicatedLinear) or getattr(module, "disable_tp", False)
    is_split = hasattr(module, "quant_method") and not is_replicated
    return int(get_world_group().rank) if is_split else 0


class _Loader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        WorkerExtension.bench_checksum = weights.fill(model, _shard_of)


register_model_loader(_LOAD_FORMAT)(_Loader)


class WorkerExtension:
    """Joins each of vLLM's workers, whose import of this module also registers the loader."""

    bench_checksum: int | None = None

    def bench_facts(self: Any) -> dict[str, Any]:
        """Return the facts of this rank."""
        has_deep_gemm = bool(deep_gemm.is_deep_gemm_supported())
        return inspection.facts(self.get_model(), self.device) | {
            "weights": self.bench_checksum,
            "deep_gemm": has_deep_gemm,
            "ue8m0": has_deep_gemm and bool(deep_gemm.is_deep_gemm_e8m0_used()),
            "flashinfer": self.device.type == "cuda" and bool(flashinfer.has_flashinfer()),
        }

    def bench_start_profile(self: Any) -> None:
        """Start to record this rank's kernels."""
        self.bench_profile = Profile(self.device)

    def bench_stop_profile(self: Any) -> Any:
        """Return them."""
        return self.bench_profile.stop()


def _greedy(tokens: int, **others: Any) -> Any:
    return vllm.SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **others
    )


class Engine:
    """See `engine.Engine`."""

    def __init__(
        self,
        model: str,
        *,
        sequences: Sequence[int],
        tokens: int,
        context: int,
        cache_bytes: int,
        adapters: Sequence[str],
        rank: int,
        options: dict[str, Any],
    ) -> None:
        os.environ.update(_DEFAULTS | dict(os.environ), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        self._adapters = [LoRARequest(path, 1 + i, path) for i, path in enumerate(adapters)]
        lora = {"enable_lora": True, "max_loras": len(adapters), "max_lora_rank": rank}
        settings: dict[str, Any] = {
            "skip_tokenizer_init": True,
            "language_model_only": True,
            "enable_prefix_caching": False,
            "max_model_len": context,
            "max_num_seqs": max(16, *sequences),
            "max_num_batched_tokens": max(tokens, *sequences),
            # The cache's size is given, so this is only the share that must be free at the start.
            "gpu_memory_utilization": 0.02,
            "kv_cache_memory_bytes": cache_bytes,
            **(lora if adapters else {}),
            **options,
        }
        graphs = {"cudagraph_capture_sizes": sorted(sequences)}
        settings["compilation_config"] = graphs | options.get("compilation_config", {})
        extension = f"{__name__}.{WorkerExtension.__name__}"
        self._llm = vllm.LLM(
            model, load_format=_LOAD_FORMAT, worker_extension_cls=extension, **settings
        )
        self._tokens = settings["max_num_batched_tokens"]
        self._names = (f"decode-{number}" for number in itertools.count())
        self.vocabulary = self._llm.llm_engine.model_config.get_vocab_size()

    def _adapter(self, prompt: Tokens) -> Any:
        return self._adapters[prompt[0] % len(self._adapters)] if self._adapters else None

    def _generate(self, prompts: list[Tokens], sampling: Any) -> Any:
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        adapters = list(map(self._adapter, prompts)) if self._adapters else None
        return self._llm.generate(given, sampling, use_tqdm=False, lora_request=adapters)

    def facts(self) -> dict[str, Any]:
        """See `engine.Engine`."""
        found: dict[str, Any] = self._llm.collective_rpc("bench_facts")[0]
        found["versions"] = {"vllm": vllm.__version__}
        if found["flashinfer"]:
            found["versions"]["flashinfer"] = importlib.metadata.version("flashinfer-python")
        return found

    def prefill(self, prompt: Tokens) -> None:
        """See `engine.Engine`."""
        self._generate([prompt], _greedy(1))

    def decode(self, prompts: list[Tokens], steps: int) -> Iterator[None]:
        """Follow the last sequence alone: a server handles answers in another process."""
        engine = self._llm.llm_engine
        tokens = 1 + steps + sum(map(len, prompts)) // self._tokens + _SPARE_STEPS
        for prompt in prompts:
            kind = RequestOutputKind["DELTA" if prompt is prompts[-1] else "FINAL_ONLY"]
            sampling = _greedy(tokens, output_kind=kind)
            (rendered,) = engine.renderer.render_cmpl([{"prompt_token_ids": prompt}])
            engine.add_request(
                next(self._names), rendered, sampling, lora_request=self._adapter(prompt)
            )
        seen, was_whole = 0, True
        while engine.has_unfinished_requests():
            for answer in engine.step():
                if seen <= steps:
                    was_whole &= not answer.finished
                    if seen:
                        yield
                seen += 1
        if not was_whole:
            raise RuntimeError(
                f"{len(prompts)} sequences did not fit in one step; "
                "raise the option kv_cache_memory_bytes or max_num_seqs"
            )

    def score(self, prompts: list[Tokens]) -> list[list[float]]:
        """See `engine.Engine`."""
        return [
            _values(answer.prompt_token_ids[1:], answer.prompt_logprobs[1:])
            for answer in self._generate(prompts, _greedy(1, prompt_logprobs=0))
        ]

    def repeat(self, prompts: list[Tokens], times: int) -> list[list[float]]:
        """Rely on vLLM reporting log-probabilities from before it masks the other tokens."""
        sampling = [_greedy(times, logprobs=0, allowed_token_ids=prompt[:1]) for prompt in prompts]
        answers = [answer.outputs[0] for answer in self._generate(prompts, sampling)]
        return [
            _values(prompt[:1] * times, answer.logprobs)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def start_profile(self) -> None:
        """See `engine.Engine`."""
        self._llm.collective_rpc("bench_start_profile")

    def stop_profile(self) -> Any:
        """See `engine.Engine`."""
        return self._llm.collective_rpc("bench_stop_profile")[0]


def _values(tokens: Tokens, entries: Any) -> list[float]:
    return [round(entry[token].logprob, 4) for token, entry in zip(tokens, entries, strict=True)]
