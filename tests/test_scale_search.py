"""The search for each NVFP4 block's scale, against a reference in FP64."""

import copy

import pytest
import torch

import narrowgemm as ng
import nvfp4_reference
import tiny_models as tiny
from narrowgemm._checker import decode_nvfp4
from narrowgemm.rounding import _search


def quantized(weight):
    """The codes, the linear scales and the global scale that `quantize_` gives a weight."""
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
    model[0].weight = torch.nn.Parameter(weight)
    state = ng.quantize_(model, "nvfp4")[0].state_dict()
    codes, scale, divisor = (
        state[f"weight_{x}"].cpu() for x in ("packed", "scale", "global_scale")
    )
    return codes, scale.view(torch.uint8), divisor


def errors(weight, codes, scale, divisor):
    differences = decode_nvfp4(codes, scale) - weight.double() * divisor.double()
    return differences.unflatten(1, (-1, 16)).square().sum(2)


def errors_under(weight, scale, divisor):
    """Each block's least error under these scales, which is infinite if they clip it too far."""
    sizes = (weight.double() * divisor.double()).abs().unflatten(1, (-1, 16))
    steps = scale.to(torch.uint8).view(torch.float8_e4m3fn).double()
    grid = steps[..., None, None] * nvfp4_reference.MAGNITUDES.double()
    least = (sizes[..., None] - grid).square().amin(3).sum(2)
    return torch.where(sizes.amax(2) <= 7 * steps, least, torch.inf)


@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_block_gets_the_best_scale_near_the_plain_one(device, dtype, size):
    torch.manual_seed(0)
    # The rows reach down through the subnormal scales to 0.
    weight = torch.randn(96, 256) * 2 ** -torch.linspace(0, 22, 96)[:, None]
    weight[1], weight[2, ::2], weight[3] = 0, -0.0, weight[3] ** 3 / 8
    weight = (weight * size).to(dtype)
    codes, scale, divisor = quantized(weight.to(device))
    plain_codes, plain = nvfp4_reference.quantize(weight, divisor)
    ours, before = (errors(weight, *x, divisor) for x in ((codes, scale), (plain_codes, plain)))

    kept = scale == plain
    assert torch.equal(codes.view(96, -1, 8)[kept], plain_codes.view(96, -1, 8)[kept])
    assert kept[plain == 0].all()
    assert (ours < before)[~kept].all()
    assert ours.sum() < 0.85 * before.sum()
    near = [(plain.int() + offset).clamp(1, 0x7E) for offset in range(-2, 7)]
    least = torch.stack([errors_under(weight, each, divisor) for each in near]).amin(0)
    assert (ours <= least * 1.001)[plain != 0].all()


def test_a_tie_keeps_the_plain_scale_and_an_exact_fit_is_found(device):
    weight = torch.zeros(3, 16)
    weight[0, 0] = 2688  # The global scale is 1.
    weight[1, :3] = torch.tensor([6, -3, 1.5])  # Exact under 1, and under 1.5 too.
    weight[2, :3] = torch.tensor([6, -4.5, 0.75])  # Exact under 1.5 alone.
    codes, scale, _ = quantized(weight.to(device))
    assert scale.view(torch.float8_e4m3fn).flatten().tolist() == [448, 1, 1.5]
    assert torch.equal(decode_nvfp4(codes, scale), weight.double())


def test_chunks_strides_and_devices_give_the_same_bytes(device, monkeypatch):
    weight = torch.randn(37, 80, generator=torch.Generator().manual_seed(0)).half()
    expected, original = quantized(weight), weight.clone()
    for chunk in (1, 400):
        monkeypatch.setattr(_search, "_CPU_CHUNK", chunk)
        monkeypatch.setattr(_search, "_GPU_CHUNK", chunk)
        for each in (weight, weight.float(), weight.T.contiguous().T):
            assert all(map(torch.equal, quantized(each.to(device)), expected))
    assert torch.equal(weight, original)


def test_a_weight_of_one_block_is_left_as_it_was(device):
    weight = torch.randn(1, 16, device=device)
    original = weight.clone()
    quantized(weight)
    assert torch.equal(weight, original)


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_the_command_searches_as_quantize_does(tmp_path, kind):
    wide = tiny.build(kind, layers=1).bfloat16()
    source = tiny.save(wide, tmp_path / "wide")
    out = tiny.quantize(source, tmp_path / "out", "nvfp4", "--for", "narrowgemm")
    in_place = ng.quantize_(copy.deepcopy(wide), "nvfp4", readers=["narrowgemm"]).state_dict()
    loaded = ng.from_pretrained(out, device="cpu", dtype=torch.bfloat16).state_dict()
    assert loaded.keys() == in_place.keys()
    for name, tensor in loaded.items():
        ours, theirs = (x.flatten().view(torch.uint8) for x in (tensor, in_place[name]))
        assert torch.equal(ours, theirs), name

    tensors, originals = tiny.read(out)[0], tiny.read(source)[0]
    layers = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    assert any(".experts." in name for name in layers) == (kind == "moe")
    for name in layers:
        weight, divisor = originals[name], tensors[f"{name}_global_scale"]
        searched = tensors[f"{name}_packed"], tensors[f"{name}_scale"].view(torch.uint8)
        plain = nvfp4_reference.quantize(weight, divisor)
        ours, before = (errors(weight, *x, divisor) for x in (searched, plain))
        assert (ours <= before).all(), name
        assert ours.sum() < 0.85 * before.sum(), name
