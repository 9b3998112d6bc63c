"""The native pool of adapters."""

import pytest
import torch

import narrowgemm as ng
from graphs import capture

K, WIDTHS = 136, (72, 20, 36)
RANKS = [(8, 8, 8), (3, None, 13), None, (16, 1, 5)]


def adapter(ranks, seed):
    """Small integers, so that the update is exact in FP16."""
    random = torch.Generator().manual_seed(seed)

    def values(*shape):
        return torch.randint(-1, 2, shape, generator=random).float()

    a = [rank and values(rank, K) for rank in ranks]
    b = [rank and values(width, rank) for rank, width in zip(ranks, WIDTHS, strict=True)]
    return a, b, [0.5, 2.0, -1.0 - seed % 2]


class Layer:
    def __init__(self, device, tokens=37):
        self.pool = ng.LoraPool(len(RANKS), K, WIDTHS, 16, dtype=torch.float16, device=device)
        self.adapters = {slot: adapter(ranks, slot) for slot, ranks in enumerate(RANKS) if ranks}
        for slot, loaded in self.adapters.items():
            self.pool.load(slot, *loaded)
        self.random = torch.Generator().manual_seed(tokens)
        self.x, self.base = (
            torch.randint(-2, 3, (tokens, width), generator=self.random).half().to(device)
            for width in (K, sum(WIDTHS))
        )

    def draw(self, dtype=torch.int64):
        slots = torch.randint(-2, len(RANKS) + 2, (len(self.x),), generator=self.random)
        return slots.to(self.x.device, dtype)

    def expected(self, slots):
        out, x = self.base.cpu().float(), self.x.cpu().float()
        for token, slot in enumerate(slots.tolist()):
            layers = zip(*self.adapters.get(slot, ()), out[token].split(WIDTHS), strict=True)
            for a, b, scaling, part in layers if slot in self.adapters else ():
                if a is not None:
                    part += scaling * (b @ (a @ x[token]))
        return out.to(self.base)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [0, 1, 150])
def test_each_token_gets_its_own_adapter_or_none(device, dtype, tokens):
    layer = Layer(device, tokens)
    slots, out = layer.draw(dtype), layer.base.clone()
    assert layer.pool.apply(layer.x, slots, out) is out
    assert torch.equal(out, layer.expected(slots))
    plan = ng.LoraPlan(slots, layer.pool.slots)
    assert torch.equal(layer.pool.apply(layer.x, plan, layer.base.clone()), out)


def test_a_graph_follows_new_indices_and_new_adapters(device):
    ng.configure(dependent_launch=True)
    layer = Layer(device)
    slots, out = layer.draw(), layer.base.clone()
    layer.pool.apply(layer.x, slots, out)
    replay = capture(lambda: layer.pool.apply(layer.x, slots, out), device)
    for step in range(3):
        layer.adapters[step] = adapter((2 + step, 16, None), 10 + step)
        layer.pool.load(step, *layer.adapters[step])
        layer.adapters.pop(step + 1, None)
        layer.pool.unload(step + 1)
        slots.copy_(layer.draw())
        out.copy_(layer.base)
        replay()
        assert torch.equal(out, layer.expected(slots))


def test_torch_compile_traces_a_whole_call():
    layer = Layer("cpu")
    compiled, slots = (
        torch.compile(layer.pool.apply, fullgraph=True, backend="aot_eager"),
        layer.draw(),
    )
    assert torch.equal(compiled(layer.x, slots, layer.base.clone()), layer.expected(slots))


@torch.no_grad()
def test_it_agrees_with_peft(device):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=12, lora_alpha=30, target_modules=["0"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, torch.nn.Sequential(torch.nn.Linear(512, 200)))
    layer = model.to(device, torch.bfloat16)[0]
    pool = ng.LoraPool(2, 512, 200, max_rank=12, device=device)
    pool.load(1, layer.lora_A.default.weight, layer.lora_B.default.weight, layer.scaling["default"])
    x = torch.randn(45, 512).to(device, torch.bfloat16)
    base, expected = layer.base_layer(x), layer(x)
    out = pool.apply(x, torch.ones(45, dtype=torch.int64, device=device), base.clone())
    assert (expected - base).abs().mean() > 0.3
    torch.testing.assert_close(out, expected, rtol=2**-6, atol=2**-5)


def test_bad_arguments_are_named_and_change_nothing():
    layer = Layer("cpu")
    pool, x, slots, out = layer.pool, layer.x, layer.draw(), layer.base.clone()
    a, b, _ = adapter((4, 4, 4), 0)
    for message, function, *arguments in [
        ("max_rank is 0", ng.LoraPool, 1, 8, 8, 0),
        ("slot is 4; it should be from 0 to 3", pool.load, 4, a, b),
        ("slot is -1", pool.unload, -1),
        ("a has 1 entries; it should have 3", pool.load, 0, a[0], b),
        ("both or neither", pool.load, 0, [*a[:2], None], b),
        ("a rank of at most 16", pool.load, 0, *adapter((4, 4, 17), 0)),
        (r"b has shape \[36, 4\]; it should be \[72, 4\]", pool.load, 0, a, b[::-1]),
        ("adapters has shape .*float32", pool.apply, x, slots.float(), out),
        ("a plan for 5 slots", pool.apply, x, ng.LoraPlan(slots, 5), out),
        (r"x has shape \[36, 136\]", pool.apply, x[1:], slots, out),
        ("out has shape .* torch.bfloat16", pool.apply, x, slots, out.bfloat16()),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*arguments)
    assert torch.equal(pool.apply(x, slots, out), layer.expected(slots))
