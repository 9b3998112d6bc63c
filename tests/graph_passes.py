"""Runs a pass over the graph that Inductor would have, whose C++ takes long to build."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops


def compiled_with(graph_pass, function):
    """The function, which runs as the graph that `graph_pass` leaves."""

    def rewrite(module, _):
        remove_noop_ops(module.graph)
        graph_pass(module.graph)
        module.recompile()
        return make_boxed_func(module)

    torch._dynamo.reset()
    backend = aot_autograd(
        fw_compiler=rewrite,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    return torch._inductor.config.patch(enable_auto_functionalized_v2=False)(compiled)
