"""Adds our fusion to the passes that vLLM runs over each piece of a compiled model."""

import functools
import inspect
import operator
from collections import Counter
from typing import Any

from torch.fx import Graph, Node
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.distributed.parallel_state import is_global_first_rank

from narrowgemm.integrations.backend import _fusion, _matching
from narrowgemm.integrations.backend._matching import Norm
from narrowgemm.integrations.backend._summary import counted, fused, say


def read_norm(result: Node) -> Norm | None:
    """Know the two norms of vLLM's IR, which are lowered to kernels only after all passes."""
    is_item = result.target is operator.getitem and result.args[1] == 0
    call = result.all_input_nodes[0] if is_item else result
    if call.kwargs:
        return None
    # A last argument would narrow the variance to some of the columns.
    arguments = call.args[:-1] if call.args[-1:] == (None,) else call.args
    match str(call.target), arguments:
        case "vllm_ir.rms_norm.default", (Node() as x, Node() as weight, float(eps)):
            return Norm(x, weight, eps)
        case "vllm_ir.fused_add_rms_norm.default", (
            Node() as x,
            Node() as residual,
            Node() as weight,
            float(eps),
        ):
            sums = tuple(user for user in call.users if user.args[1:] == (1,))
            if len(call.users) == 1 + len(sums):
                return Norm(x, weight, eps, residual, sums)
    return None


_UUID: str = InductorPass.hash_source(
    inspect.getsource(_fusion), inspect.getsource(_matching), read_norm
)


class FusionPass(InductorPass):  # type: ignore[misc]
    """Counts what it fuses."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def __call__(self, graph: Graph) -> None:
        self.counts += _fusion.fuse_steps(graph, read_norm) + Counter(piece=1)

    def uuid(self) -> str:
        return _UUID


@functools.cache
def install(engine: str) -> None:
    """Run after vLLM's own fusions and after a user's pass, so that those match what they did.

    A model's back end copies its config as the model is built, before we have taken a layer. So
    the pass cannot come through `inductor_compile_config`, whose one place stays the user's.
    """
    configure, compile_model = VllmBackend.configure_post_pass, VllmBackend.__call__

    @functools.wraps(configure)
    def configure_and_add(backend: Any) -> None:
        configure(backend)
        backend.pass_manager.add(FusionPass())

    @functools.wraps(compile_model)
    def compile_and_report(backend: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_model(backend, *args, **kwargs)
        for each in backend.pass_manager.passes:
            if isinstance(each, FusionPass) and each.counts:  # A cached graph meets no pass.
                pieces = counted(each.counts["piece"], "piece")
                line = (
                    f"{fused(each.counts)} in the {pieces} that it compiled; like layers share one"
                )
                say(f"{engine}: {line}", is_first_rank=is_global_first_rank())
        return compiled

    VllmBackend.configure_post_pass = configure_and_add
    VllmBackend.__call__ = compile_and_report
