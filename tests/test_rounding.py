"""The scale search in MXFP4 and INT4, and error feedback, against references in FP64."""

import pytest
import torch

import narrowgemm as ng
from narrowgemm.rounding import Moments, round_weight, round_with_feedback

FORMATS = ["nvfp4", "mxfp4", "int4", "fp8-channel", "fp8-block"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
GRIDS = {"int4": torch.arange(-8.0, 8).double(), "nvfp4": E2M1, "mxfp4": E2M1}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def grid(format):
    values = GRIDS.get(format, E4M3)
    return values if format == "int4" else torch.cat([-values, values])


def steps_of(w):
    """Each weight's scale."""
    stored = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.float8_e8m0fnu}
    scale = w.scale.cpu().view(stored.get(w.format, w.scale.dtype)).double()
    scale = scale / w.global_scale.cpu().double() if w.format == "nvfp4" else scale
    if w.format == "fp8-block":
        return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w), : w.shape[1]]
    return scale.repeat_interleave(w.shape[1] // scale.shape[1], 1)


def correlated(k):
    """A source of inputs whose columns differ in size and depend on one another."""
    mixing = torch.randn(k, k) * torch.logspace(0, -2, k)[:, None] * torch.rand(k).mul(3).exp()
    return lambda tokens: torch.randn(tokens, k) @ mixing


def calibrated(weight, format, x):
    moments = Moments(1, weight.shape[1], weight.device)
    moments.add(0, x)
    return round_with_feedback([weight], format, [float(weight.abs().max())], moments)[0], moments


def without_data(weight, format):
    return round_weight(weight, format, float(weight.abs().max()))


def output_error(weight, w, x):
    return float((x.double() @ (w.dequantize().double() - weight.double()).cpu().T).norm())


@pytest.mark.parametrize("size", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize(("format", "k"), [("mxfp4", 256), ("int4", 256), ("int4", 96)])
def test_the_search_only_improves_a_group(device, format, k, size):
    weight = (torch.randn(64, k) ** 3 * size).bfloat16()
    weight[1] = 0
    plain = ng.quantize(weight, format, scale_layout="linear")
    searched = without_data(weight.to(device), format).to("cpu")
    before, after = (
        (w.dequantize().double() - weight.double()).view(*w.scale.shape, -1).square().sum(2)
        for w in (plain, searched)
    )
    kept = searched.scale == plain.scale
    assert (after[kept] == before[kept]).all()
    assert (after[~kept] < before[~kept]).all()
    assert kept[1].all() and not kept.all()
    distances = (weight.double()[..., None] - steps_of(searched)[..., None] * grid(format)).abs()
    least = distances.amin(2).square().view(*after.shape, -1).sum(2)
    torch.testing.assert_close(after, least, rtol=1e-5, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_is_nearest_to_what_the_earlier_errors_ask_for(device, format):
    weight = torch.randn(130, 288 if format != "int4" else 320).bfloat16()
    w, moments = calibrated(weight.to(device), format, correlated(weight.shape[1])(1000))
    group = 1 if "fp8" in format else w.shape[1] // w.scale.shape[1]
    order, feed, _ = (x[0].cpu() for x in moments.factor(group))
    wide, ours, steps = (x.cpu().double()[:, order] for x in (weight, w.dequantize(), steps_of(w)))
    aims = ours + (wide - ours) @ feed.double()
    least = (aims[..., None] - steps[..., None] * grid(format)).abs().amin(2)
    assert ((aims - ours).abs() <= least + 1e-4).all()


def test_the_factors_are_those_of_the_damped_moments(device):
    x, gains = correlated(64)(300), torch.rand(300)
    moments = Moments(2, 64, torch.device(device))
    for rows, some in zip(x.split(100), gains.split(100), strict=True):
        moments.add(1, rows, some.to(device))
    order, feed, costs = (each[1].cpu() for each in moments.factor(16))
    assert (order.view(4, 16) // 16 == order[::16, None] // 16).all()
    rows = (x * gains[:, None]).double()[:, order]
    expected = rows.T @ rows / rows.square().sum(0).median()
    assert expected.diagonal().argmax() == 0
    surplus = (feed * costs @ feed.T).double() - expected
    assert (surplus.diagonal() > 0).all()
    assert surplus.fill_diagonal_(0).abs().max() < 1e-5 * expected.max()


@pytest.mark.parametrize("format", FORMATS)
def test_other_inputs_gain_from_many_tokens_and_lose_nothing_by_few(device, format):
    weight, source = torch.randn(256, 128, device=device), correlated(128)
    held_out, free = source(2000), without_data(weight, format)
    baseline = output_error(weight, free, held_out)
    for x in (source(0), source(15), torch.zeros(99, 128)):
        assert torch.equal(calibrated(weight, format, x)[0].dequantize(), free.dequantize())
    for tokens, share in ((16, 1), (64, 0.8), (2000, 0.5)):
        w, _ = calibrated(weight, format, source(tokens))
        assert output_error(weight, w, held_out) < share * baseline, tokens


def test_dead_columns_a_huge_token_and_zero_weights_do_no_harm():
    weight, source = torch.randn(64, 128), correlated(128)
    weight[3], weight[:, 32:48] = 0, 0
    x, held_out = source(1000), source(1000)
    x[:, 100:], held_out[:, 100:], x[0, :3] = 0, 0, 1e6
    for format in FORMATS:
        errors = (calibrated(weight, format, x)[0], without_data(weight, format))
        ours, baseline = (output_error(weight, w, held_out) for w in errors)
        assert ours < 0.7 * baseline, format


def test_matrices_that_are_rounded_together_keep_their_own_inputs():
    weights, sources = torch.randn(3, 32, 64), [correlated(64) for _ in range(3)]
    weights[1] *= 100
    moments = Moments(3, 64, weights.device)
    for index, source in enumerate(sources):
        moments.add(index, source(500))
    rounded = round_with_feedback(weights, "nvfp4", weights.abs().amax((1, 2)).tolist(), moments)
    for weight, w, source in zip(weights, rounded, sources, strict=True):
        x = source(500)
        baseline = output_error(weight, without_data(weight, "nvfp4"), x)
        assert output_error(weight, w, x) < 0.6 * baseline
