"""A block FP8 MLP, sharded over the ranks of `torchrun`.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_mlp.py

It uses a GPU for each rank where there are enough, and else the CPU. With two ranks, each shard is
192 wide, so the cut falls inside a block of scales.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Linear, Module

import narrowgemm as ng

HIDDEN, INTERMEDIATE, TOKENS = 512, 384, 16
# A cut in K regroups the activations, so the results agree within FP8's error and not bitwise.
MAX_DIFFERENCE = 0.05


class Mlp(Module):
    """Llama's MLP."""

    def __init__(self, gate_proj: Module, up_proj: Module, down_proj: Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Tensor) -> Tensor:
        """Apply it, or this rank's share of it."""
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


@torch.inference_mode()
def main() -> None:
    """Compare the sum of the ranks' results with the whole MLP's."""
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # Every rank makes the same weights and tokens.
    layers = [Linear(HIDDEN, INTERMEDIATE) for _ in range(2)] + [Linear(INTERMEDIATE, HIDDEN)]
    whole = ng.quantize_(Mlp(*layers), "fp8-block").to(device)
    x = torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16)

    start, stop = INTERMEDIATE * rank // ranks, INTERMEDIATE * (rank + 1) // ranks
    mine = Mlp(
        ng.nn.shard(whole.gate_proj, 0, start, stop),
        ng.nn.shard(whole.up_proj, 0, start, stop),
        ng.nn.shard(whole.down_proj, 1, start, stop),
    )
    out = mine(x).float()
    dist.all_reduce(out)
    dist.destroy_process_group()

    expected = whole(x).float()
    difference = float((out - expected).norm() / expected.norm())
    print(f"Rank {rank} held {start}:{stop}. The sum is {difference:.2%} from the whole MLP's.")
    if not difference <= MAX_DIFFERENCE:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
