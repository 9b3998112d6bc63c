"""The routed experts of a mixture-of-experts layer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from narrowgemm._autocast import autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._experts import fp8_experts
from narrowgemm._leading import leading_shape, merge, restore
from narrowgemm._operation import widen_e8m0
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._module import QuantizedModule, ceil_div, require


def swiglu(gate_up: Tensor) -> Tensor:
    """Compute `silu(gate) * up` from the two side by side."""
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class Fp8Experts(QuantizedModule):
    """FP8 experts with SwiGLU, as one call of `fp8_experts`.

    Each scale is float32 or `float8_e8m0fnu`, with a row for every 128 of its weight's or for every
    one, and a column for every 128 of its weight's or for all.

    Args:
        gate_up_proj: `[E, 2 * I, H]`, `float8_e4m3fn`, the gate's rows first.
        gate_up_proj_scale_inv: Its scales, which multiply.
        down_proj: `[E, H, I]`, `float8_e4m3fn`.
        down_proj_scale_inv: Its scales.
    """

    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    down_proj: Tensor
    down_proj_scale_inv: Tensor

    def __init__(
        self,
        gate_up_proj: Tensor,
        gate_up_proj_scale_inv: Tensor,
        down_proj: Tensor,
        down_proj_scale_inv: Tensor,
    ) -> None:
        super().__init__()
        require("down_proj", down_proj, torch.float8_e4m3fn, "E", "H", "I")
        self.num_experts, hidden, inner = down_proj.shape
        require("gate_up_proj", gate_up_proj, down_proj.dtype, self.num_experts, 2 * inner, hidden)
        gate_up_proj_scale_inv = widen_e8m0(gate_up_proj_scale_inv)
        down_proj_scale_inv = widen_e8m0(down_proj_scale_inv)
        for name, scale, n, k in (
            ("gate_up_proj_scale_inv", gate_up_proj_scale_inv, 2 * inner, hidden),
            ("down_proj_scale_inv", down_proj_scale_inv, hidden, inner),
        ):
            rows = n if scale.shape[1:2] == (n,) else ceil_div(n, BLOCK)
            columns = 1 if scale.shape[1:] == (n, 1) else ceil_div(k, BLOCK)
            require(name, scale, torch.float32, self.num_experts, rows, columns)
        self._hold(
            gate_up_proj=gate_up_proj,
            gate_up_proj_scale_inv=gate_up_proj_scale_inv,
            down_proj=down_proj,
            down_proj_scale_inv=down_proj_scale_inv,
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Give each of `[T, H]` tokens the weighted sum of its `[T, top_k]` experts' outputs."""
        _, hidden, inner = self.down_proj.shape
        return fp8_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            self.gate_up_proj,
            self.gate_up_proj_scale_inv.expand(-1, -1, ceil_div(hidden, BLOCK)),
            self.down_proj,
            self.down_proj_scale_inv.expand(-1, -1, ceil_div(inner, BLOCK)),
        )

    def extra_repr(self) -> str:
        """Give the sizes."""
        return "experts={}, hidden={}, intermediate={}".format(*self.down_proj.shape)


def _is_recorded(x: Tensor) -> bool:
    """Whether the call may be replayed or transformed, so that the host cannot read its values."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class LinearExperts(Module):
    """Experts made of linear layers of any formats, which run one after another.

    An eager call reads the routing on the host, and gives each expert its own tokens. Under a
    tracer, `torch.func` or a CUDA graph's capture it cannot, so every expert runs on every token.

    Args:
        gate_up: For each expert, the layers whose outputs side by side go to `activation`.
        down: Each expert's last layer.
        activation: By default SwiGLU, with the gate first.
    """

    def __init__(
        self,
        gate_up: Sequence[Sequence[Module]],
        down: Sequence[Module],
        activation: Callable[[Tensor], Tensor] = swiglu,
    ) -> None:
        super().__init__()
        if len(gate_up) != len(down):
            raise InvalidArgumentError(f"gate_up has {len(gate_up)} experts; down has {len(down)}")
        self.num_experts = len(down)
        self.gate_up = ModuleList(ModuleList(parts) for parts in gate_up)
        self.down = ModuleList(down)
        self.activation = activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Give each of `[T, H]` tokens the weighted sum of its `[T, top_k]` experts' outputs."""
        leading = leading_shape("hidden_states", hidden_states)
        if top_k_weights.shape != top_k_index.shape:
            raise InvalidArgumentError(
                f"top_k_weights has shape {list(top_k_weights.shape)}; it should be that of "
                f"top_k_index, {list(top_k_index.shape)}"
            )
        x = autocast(merge("hidden_states", hidden_states, leading))
        top_k_index = merge("top_k_index", top_k_index, leading)
        top_k_weights = merge("top_k_weights", top_k_weights, leading)
        total = torch.zeros_like(x, dtype=torch.float32)
        blind = _is_recorded(x)
        for expert in range(self.num_experts) if blind else top_k_index.unique().tolist():
            if not 0 <= expert < self.num_experts:
                continue
            chosen = top_k_index == expert
            shares = torch.where(chosen, top_k_weights.float(), 0).sum(dim=1, keepdim=True)
            if blind:
                update = self._expert(expert, x) * shares
                total = total + torch.where(chosen.any(dim=1, keepdim=True), update, 0)
            else:
                tokens = chosen.any(dim=1).nonzero().squeeze(1)
                total[tokens] += self._expert(expert, x[tokens]) * shares[tokens]
        return restore(total.to(x.dtype), leading)

    def _expert(self, index: int, x: Tensor) -> Tensor:
        gate_up = torch.cat([part(x) for part in self.gate_up[index].children()], dim=-1)
        out: Tensor = self.down[index](self.activation(gate_up))
        return out


class DealtExperts(LinearExperts):
    """Llama 4's form, whose input already has an equal run of rows for each expert."""

    def forward(self, hidden_states: Tensor, *_: Tensor) -> Tensor:
        """Apply each expert to its run."""
        runs = hidden_states.view(self.num_experts, -1, hidden_states.shape[-1]).unbind()
        return torch.cat([self._expert(expert, run) for expert, run in enumerate(runs)])
