"""Adapters of routed experts, against PEFT and against float64."""

import copy

import pytest
import torch

import narrowgemm as ng
import tiny_models as tiny
from graphs import capture
from lora_files import edit, factors, in_peft, train, write_adapter
from narrowgemm.nn._wide import stacks_of

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = "model.layers.0.mlp.experts"
# Each GEMM rounds its input: to E4M3 for FP8 weights, and to bfloat16 for NVFP4 ones.
ROUNDING = {"fp8-block": 0.1, "fp8-channel": 0.1, "nvfp4": 0.02}
COUNT, HIDDEN, INNER = 3, 64, 48


def assert_rows_close(actual, expected, share):
    """Each element is within a share of its row's largest."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert ((actual - expected).abs() <= share * expected.abs().amax(-1, keepdim=True)).all()


def stacks(model, folder, targets=BOTH, **settings):
    return train(model, folder, target_modules=[], target_parameters=targets, **settings)


def experts_output(model, tokens):
    """The first layer's, whose input and routing are the same while only experts are quantised."""
    (mlp,), seen = (m for name, m in model.named_modules() if name.endswith("layers.0.mlp")), []
    with mlp.register_forward_hook(lambda _, __, out: seen.append(out)), torch.no_grad():
        model(tokens.to(model.device), use_cache=False)
    return seen[0][0] if isinstance(seen[0], tuple) else seen[0]


def quantized(wide, format, device):
    """`wide` is given the same values, so that only the rounding of activations differs."""
    model = copy.deepcopy(wide).to(device)
    ng.quantize_(model, format, skip=["self_attn"], readers=["narrowgemm"])
    for name, ours in model.named_modules():
        if isinstance(ours, ng.nn.GroupedExperts):
            for stack, w in zip(
                stacks_of(wide.get_submodule(name)), (ours.gate_up, ours.down), strict=True
            ):
                stack.copy_(w.dequantize(torch.bfloat16))
    return model


@pytest.mark.parametrize(
    ("kind", "sizes", "format", "targets", "settings"),
    [
        ("moe", {"moe_intermediate_size": 96}, "fp8-block", BOTH, {}),
        ("moe", {}, "nvfp4", BOTH[1:], {"use_rslora": True}),
        ("mixtral", {}, "fp8-channel", BOTH[:1], {"rank_pattern": {"gate_up_proj": 9}}),
        ("gpt_oss", {}, "fp8-block", BOTH, {"alpha_pattern": {"down_proj": 3}}),
    ],
)
def test_stacks_give_pefts_result(tmp_path, device, kind, sizes, format, targets, settings):
    torch.manual_seed(0)
    wide, tokens = tiny.build(kind, 1, **sizes), tiny.TOKENS[:2]
    folder, model = (
        stacks(wide, tmp_path, targets, **settings),
        quantized(wide, format, device),
    )
    expected, plain = experts_output(in_peft(wide, folder), tokens), experts_output(model, tokens)
    adapters = ng.Adapters(model, 1)
    adapters.load(0, folder)
    with adapters.use([0, None]):
        out = experts_output(model, tokens)
    assert_rows_close(out[0], expected[0], ROUNDING[format])
    assert_rows_close(out[1], plain[1], 0.03)
    assert (plain[0].cpu() - expected[0]).norm() > 0.3 * expected[0].norm()
    with adapters.use([None, None]):
        assert torch.equal(experts_output(model, tokens), plain)


def test_single_experts_give_pefts_result(tmp_path, device):
    torch.manual_seed(0)
    wide, tensors = tiny.build("mixtral", 1), {}
    for expert in range(4):
        for part, shape in {"w1": (128, 256), "w3": (128, 256), "w2": (256, 128)}.items():
            tensors |= factors(f"model.layers.0.block_sparse_moe.experts.{expert}.{part}", *shape)
    folder = write_adapter(tmp_path / "a", tensors, target_modules=["w1", "w2", "w3"])
    model = quantized(wide, "fp8-block", device)
    adapters = ng.Adapters(model, 1)
    adapters.load(0, folder)
    with adapters.use([0]):
        out = experts_output(model, tiny.TOKENS)
    assert_rows_close(
        out, experts_output(in_peft(wide, folder), tiny.TOKENS), ROUNDING["fp8-block"]
    )


class Block(torch.nn.Module):
    """Its last expert has another format, and so a stack of its own."""

    def __init__(self):
        super().__init__()
        shapes = {"gate": (HIDDEN, INNER), "up": (HIDDEN, INNER), "down": (INNER, HIDDEN)}
        layers = {
            part: [torch.nn.Linear(*shape, bias=e == COUNT - 1).bfloat16() for e in range(COUNT)]
            for part, shape in shapes.items()
        }
        self.layers = layers
        firsts = list(zip(layers["gate"], layers["up"], strict=True))
        self.experts = ng.nn.LinearExperts(firsts, layers["down"])
        self.experts.up_scale = torch.tensor([2.0])  # It scales the weights, and not an update.
        for layer in layers["up"][:-1]:
            layer.weight.detach().mul_(2)

    def forward(self, x, ids, shares):
        return self.experts(x.flatten(0, 1), ids.flatten(0, 1), shares.flatten(0, 1)).view(x.shape)

    def reference(self, x, ids, shares, adapter):
        def product(part, expert, rows):
            layer, name = self.layers[part][expert], f"experts.{expert}.{part}_proj.lora_"
            weight = layer.weight.double()
            if f"{name}A.weight" in adapter:
                a, b = (adapter[f"{name}{side}.weight"].double() for side in "AB")
                weight = weight + 8 / len(a) * b @ a
            return rows @ weight.T + (0 if layer.bias is None else layer.bias.double())

        x, out = x.double(), 0
        for e in range(COUNT):
            hidden = torch.nn.functional.silu(product("gate", e, x)) * product("up", e, x)
            out += product("down", e, hidden) * (shares * (ids == e)).sum(1, keepdim=True)
        return out


def singles(rank, names):
    tensors = {}
    for name in names:
        n, k = (HIDDEN, INNER) if "down" in name else (INNER, HIDDEN)
        tensors[f"experts.{name}_proj.lora_A.weight"] = torch.randn(rank, k) / 8
        tensors[f"experts.{name}_proj.lora_B.weight"] = torch.randn(n, rank) / 8
    return tensors


def inputs(sequences):
    ids = torch.randint(COUNT, (sequences, 8, 2))
    ids[:, 0, 0], ids[:, 1, 0] = -1, COUNT  # These are no experts, and no other slot's either.
    return torch.randn(sequences, 8, HIDDEN).bfloat16(), ids, torch.rand(sequences, 8, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_sequence_gets_its_own(tmp_path, device, compiled):
    torch.manual_seed(0)
    block, given = Block().to(device), inputs(6)
    every = [f"{e}.{part}" for e in range(COUNT) for part in ("gate", "up", "down")]
    first, second = singles(11, every), singles(3, ["0.up", "2.gate"]) | singles(5, ["1.down"])
    adapters = ng.Adapters(block, 3, max_rank=24)
    adapters.load(1, write_adapter(tmp_path / "old", singles(24, every), r=24))
    for pool in adapters._layers["experts"]._pools.values():
        pool._factors.a.fill_(torch.nan), pool._factors.b.fill_(torch.nan)
    adapters.load(0, write_adapter(tmp_path / "a", first, r=11))
    adapters.load(1, write_adapter(tmp_path / "b", second, r=3, rank_pattern={"down_proj": 5}))
    slots, moved = torch.zeros(6, dtype=torch.int64, device=device), [x.to(device) for x in given]
    run = torch.compile(block, fullgraph=True, backend="eager") if compiled else block
    with adapters.use(slots), torch.no_grad():
        out = run(*moved)
        replay = capture(lambda: out.copy_(run(*moved)), device)
        slots.copy_(torch.tensor([1, 0, -1, 2, 3, -(2**63)]))
        replay()
    for i, adapter in enumerate([second, first, {}, {}, {}, {}]):
        assert_rows_close(out[i], block.reference(*(x[i] for x in given), adapter), 0.02)


def test_two_adapters_objects_add_and_an_unloaded_slot_is_gone(tmp_path, device):
    torch.manual_seed(0)
    block, given = Block().to(device), inputs(1)
    tensors = [singles(4, ["0.gate", "1.up"]), singles(4, ["0.down", "2.up"])]
    one, other = ng.Adapters(block, 1), ng.Adapters(block, 1)
    one.load(0, write_adapter(tmp_path / "a", tensors[0]))
    other.load(0, write_adapter(tmp_path / "b", tensors[1]))
    with one.use([0]), other.use([0]):
        for adapter in (tensors[0] | tensors[1], tensors[1]):
            out = block(*(x.to(device) for x in given))
            assert_rows_close(out[0], block.reference(*(x[0] for x in given), adapter), 0.02)
            one.unload(0)


def test_experts_right_under_a_numbered_layer_are_found(tmp_path):
    block, given = Block(), inputs(1)
    adapters = ng.Adapters(torch.nn.ModuleDict({"layers": torch.nn.ModuleList([block])}), 1)
    a, b = torch.randn(COUNT, 4, INNER) / 8, torch.randn(HIDDEN, 4, COUNT) / 8
    pair = {"lora_A.weight": a.flatten(0, 1), "lora_B.weight": b.flatten(1)}
    tensors = {f"layers.0.experts.{name}": x for name, x in pair.items()}
    adapters.load(0, write_adapter(tmp_path / "a", tensors, target_parameters=BOTH[1:]))
    each = {f"experts.{e}.down_proj.lora_A.weight": a[e] for e in range(COUNT)}
    each |= {f"experts.{e}.down_proj.lora_B.weight": b[..., e] for e in range(COUNT)}
    with adapters.use([0]):
        assert_rows_close(block(*given)[0], block.reference(*(x[0] for x in given), each), 0.02)


def test_neighbours_change_no_bit_in_batch_invariant_mode(tmp_path, device):
    wide = tiny.build("moe", 1)
    model = quantized(wide, "fp8-block", device)
    adapters, outs = ng.Adapters(model, 1), []
    adapters.load(0, stacks(wide, tmp_path))
    ng.configure(batch_invariant=True)
    for slots in ([None, None, None], [None, 0, 0]):
        with adapters.use(slots):
            outs.append(experts_output(model, tiny.TOKENS)[0])
    assert torch.equal(*outs)


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        (factors(f"{EXPERTS}.4.up_proj"), {}, "4.up_proj, which is no layer of the 4 experts"),
        (factors(f"{EXPERTS}.0.other"), {}, "0.other, which is no layer"),
        (factors(f"{EXPERTS}.0.up_proj", k=128), {}, r"as \[256, 128\]"),
        (factors(f"{EXPERTS}.0.up_proj") | factors(f"{EXPERTS}.0.w3"), {}, "several names"),
        (factors(f"{EXPERTS}.0.up_proj"), {"target_modules": ["q_proj"]}, "none remains"),
        (factors(EXPERTS), {}, "no stack that target_parameters names"),
        (factors(EXPERTS, 256, 512), {"target_parameters": BOTH[:1]}, r"matrices of \[512, 256\]"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, tensors, settings, words):
    adapters = ng.Adapters(ng.quantize_(tiny.build("moe", 1)), 1)
    with pytest.raises(ValueError, match=words):
        adapters.load(0, write_adapter(tmp_path / "a", tensors, **settings))


@pytest.mark.parametrize(
    ("kind", "is_wide", "version", "words"),
    [
        ("moe", True, "0.22.0", "wide experts"),
        ("llama4", False, "0.22.0", "not told their tokens' routing"),
        ("moe", False, "0.18.1", "may be transposed"),
        ("moe", False, None, "may be transposed"),
    ],
)
def test_other_experts_are_refused(tmp_path, kind, is_wide, version, words):
    wide = tiny.build(kind, 1)
    folder = edit(stacks(wide, tmp_path), peft_version=version)
    with pytest.raises(ValueError, match=words):
        ng.Adapters(wide if is_wide else quantized(wide, "fp8-block", "cpu"), 1).load(0, folder)
