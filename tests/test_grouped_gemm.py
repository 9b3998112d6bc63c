"""Every configuration of every kernel on grouped products, with good and bad indices."""

import dataclasses
import random

import pytest
import torch

import narrowgemm as ng
from graphs import capture
from grouped_cases import Groups, build, of_sizes
from operands import FP8, bits
from sweep import Family, best_and_worst, families

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

KINDS = ("offsets", "counts", "indices")
# Around every tile height, with empty groups first, between and last.
RAGGED = (0, 1, 9, 0, 0, 65, 130, 321, 16, 0)
INT32 = torch.iinfo(torch.int32)


@pytest.fixture(params=families(grouped=True))
def family(request, lost_contexts):
    return Family(request.param, stepwise=lost_contexts > 0)


def draws(count, low, high):
    generator = random.Random(count)
    return [generator.randint(low, high) for _ in range(count)]


def assert_exact(family, groups, few=False, **options):
    if family.name.startswith("cpu"):
        options = {"n": 24, "k": 144, **options}
    problem = build(groups, family.device, **options)
    labels = family.labels(problem)
    family.assert_right(problem, problem.exactly(), best_and_worst(labels) if few else labels)


@pytest.mark.parametrize("kind", KINDS)
def test_ragged_groups(family, kind):
    assert_exact(family, of_sizes(kind, RAGGED, alignment=128 if kind == "indices" else 1))


@pytest.mark.parametrize("kind", KINDS)
def test_gaussian_values_are_within_the_bound(family, kind):
    groups = of_sizes(kind, (5, 0, 70, 33))
    family.assert_right(build(groups, family.device, n=200, k=528, values="gaussian"))


SIZES = {
    "one_group": [300],
    "all_on_one": [0, 0, 0, 200, 0],
    "none_at_all": [0, 0, 0],
    "one_token": [0, 1, 0, 0],
    "512_groups": [max(size, 0) for size in draws(512, -3, 9)],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", SIZES)
def test_extreme_counts(family, kind, sizes):
    shape = {"n": 8, "k": 16} if sizes == "512_groups" else {}
    assert_exact(family, of_sizes(kind, SIZES[sizes]), few=True, **shape)


def test_a_single_token_may_split_k(family):
    assert_exact(family, of_sizes("offsets", [0, 1, 0, 0, 1, 0], spare=1), k=1040)


HARD = {
    "unassigned_rows": Groups("indices", [0] * 128 + [-1] * 128 + [1] * 128, 2, 384),
    "boundary_inside_a_tile": of_sizes("indices", (128, 130, 65), 64, spare=63),
    "empty_middle_group": of_sizes("indices", (128, 0, 65), 64, spare=63),
    **{f"room_for_{room}": Groups("counts", [8, 0, 1, 5], 4, 4 * room) for room in (8, 16, 32)},
}


@pytest.mark.parametrize("name", HARD)
def test_hard_cases(family, name):
    assert_exact(family, HARD[name], n=128, k=128)


@pytest.mark.parametrize("zero_gaps", [False, True])
@pytest.mark.parametrize("alignment", [128, 24])
def test_aligned_offsets(family, alignment, zero_gaps):
    groups = of_sizes("offsets", (3, 0, 128, 130, 0, 40), alignment)
    assert_exact(family, dataclasses.replace(groups, zero_gaps=zero_gaps), few=True)


def wild(limits):
    return {
        "offsets": Groups("offsets", [-5, 20, 7, limits.min, 33, limits.max, 50], 7, 70),
        "aligned": Groups("offsets", [5, 9, limits.min, 40, 3, limits.max, 50], 7, 70, 16, True),
        "counts": Groups("counts", [-1, 21, limits.max, limits.min, 3], 5, 100),
        "indices": Groups("indices", [*draws(90, -2, 4), limits.max, limits.min, 1, 1], 3, 94),
    }


@pytest.mark.memcheck
@pytest.mark.parametrize("name", wild(INT32))
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_bad_values_give_what_is_documented(family, name, dtype):
    assert_exact(family, wild(torch.iinfo(dtype))[name], few=True, index_dtype=dtype)


def test_a_64_bit_index_is_not_cut_to_32(family):
    groups = Groups("indices", [1, 2**32 + 1, 0, -(2**32)], 2, 4)
    assert_exact(family, groups, few=True, index_dtype=torch.int64)


LONG = {
    "rows_in_fours": of_sizes("indices", (40_001, 1, 0, 25_530, 4_500), 8, spare=0),
    "rows": of_sizes("indices", (40_000, 1, 0, 25_530, 4_500), 8),
    "runs": Groups("indices", draws(3000, -1, 2), 3, 3000),
    "groups": dataclasses.replace(of_sizes("offsets", draws(1100, 0, 3), 4), zero_gaps=True),
}


@pytest.mark.parametrize("name", LONG)
def test_indices_that_take_several_passes(family, name):
    problem = build(LONG[name], family.device, n=8, k=16, x_layout="packed", w_layout="packed")
    family.assert_right(problem, problem.exactly(), family.labels(problem)[:2])


OPTIONS = {
    "packed_scales": {"ue8m0": "xw", "x_scale_layout": "packed"},
    "scales_per_row": {"per_row": True},
    "fp16": {"out_dtype": torch.float16, "out_layout": "padded"},
    "fp32": {"out_dtype": torch.float32},
    "padded_output": {"n": 328, "out_layout": "padded"},
    "strided_scales": {"x_scale_layout": "strided", "w_scale_layout": "odd_transposed"},
    "packed_operands": {"x_layout": "packed", "w_layout": "packed", "x_scale_layout": "packed"},
    "odd_output": {"n": 77, "out_layout": "odd_transposed"},
    "odd_operands": {"k": 131, "x_layout": "strided", "w_layout": "transposed"},
}


@pytest.mark.parametrize("kind", ["counts", "indices"])
@pytest.mark.parametrize("name", OPTIONS)
def test_formats_and_strides(family, kind, name):
    assert_exact(family, of_sizes(kind, (7, 0, 70), alignment=8), few=True, **OPTIONS[name])


@pytest.mark.parametrize("sms", [1, 7])
def test_few_sms_do_all_the_work(family, sms):
    ng.configure(num_sms=sms, dependent_launch=True)
    assert_exact(family, of_sizes("indices", RAGGED, alignment=32), few=True)


# A tile of each height follows one of each height. The last group's tiles make several bands.
SLABS = (1, 1, 2, 1, 3, 1, 4, 2, 2, 3, 2, 4, 3, 3, 4, 4, 1, 5, 38)
UNEVEN = [64 * slabs - 7 * i % 64 for i, slabs in enumerate(SLABS)]


@pytest.mark.hopper
@pytest.mark.memcheck
@pytest.mark.parametrize(("sms", "n"), [(2, 136), (7, 328), (0, 328)])
@pytest.mark.parametrize("k", [128, 400, 1024, 1168, 2304])
@pytest.mark.parametrize("scales", ["transposed", "packed"])
def test_tiles_of_all_heights_share_the_ragged_loop(scales, k, sms, n):
    ng.configure(num_sms=sms, dependent_launch=True)
    groups = of_sizes("indices", UNEVEN, alignment=3)
    problem = build(groups, "cuda", n=n, k=k, x_scale_layout=scales)
    labels = [c.label for c in problem.explain().candidates if c.kernel.startswith("sm90_ragged")]
    assert len(labels) == 2
    expected = problem.exactly()
    for label in labels:
        assert not expected.mistakes(problem.run(kernel=label)).any(), label


def test_batch_invariant_rows_have_the_bits_of_the_dense_product(device):
    ng.configure(batch_invariant=True)
    groups = of_sizes("offsets", (1, 40, 150), spare=0)
    problem = build(groups, device, k=1040, values="gaussian", out_dtype=torch.float32)
    out = problem.run()
    for group, rows in enumerate(map(slice, [0, *groups.values], groups.values)):
        x, x_scale, w, w_scale = problem.operands
        dense = ng.fp8_block_gemm(
            x[rows], x_scale[rows], w[group], w_scale[group], out_dtype=torch.float32
        )
        assert torch.equal(out[rows], dense)


@pytest.mark.hopper
def test_the_ragged_loop_has_the_bits_of_the_tile_loop():
    ng.configure(batch_invariant=True)
    problem = build(of_sizes("offsets", UNEVEN[:8], spare=0), "cuda", k=1168, values="gaussian")
    ragged, tiled = (
        problem.run(kernel=f"sm90_{loop}_block_256x128") for loop in ("ragged", "tile")
    )
    assert torch.equal(ragged, tiled)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dependent_launch", [False, True])
def test_a_replay_follows_the_new_counts(device, kind, dependent_launch):
    ng.configure(dependent_launch=dependent_launch, constant_weights=dependent_launch)
    routings = [(100, 0, 20), (0, 20, 100), (20, 100, 0)]
    problem = build(of_sizes(kind, routings[0]), device, poison=False)
    out, staged = problem.run(), problem.index.clone()
    replay = capture(lambda: (torch.add(staged, 0, out=problem.index), problem.run(out)), device)
    for sizes in routings[1:]:
        problem.groups = of_sizes(kind, sizes)
        staged.copy_(torch.tensor(problem.groups.values))
        bits(out).fill_(-1)
        replay()
        assert not problem.exactly().mistakes(out).any()


@pytest.mark.gpu
def test_weights_above_4_gib():
    count, n, k = 260, 4096, 4096
    if torch.cuda.mem_get_info()[0] < 2 * count * n * k:
        pytest.skip("needs 9 GB of GPU memory")
    w = torch.zeros(count, n, k, dtype=torch.uint8, device="cuda").view(FP8)
    w[-1] = torch.randint(-4, 5, (n, k), device="cuda").float().to(FP8)
    x = torch.randint(-4, 5, (130, k), device="cuda").float().to(FP8)
    scales = torch.ones(130, 32, device="cuda"), torch.ones(count, 32, 32, device="cuda")
    indices = torch.full((130,), count - 1, device="cuda")
    expected = (x.double() @ w[-1].double().T).bfloat16()
    operands = x, scales[0], w, scales[1]
    plan = ng.explain(ng.fp8_grouped_gemm, *operands, indices=indices)
    for kernel in {candidate.kernel for candidate in plan.candidates}:
        out = ng.fp8_grouped_gemm(*operands, indices=indices, kernel=kernel)
        assert torch.equal(out, expected), kernel


def test_no_tokens_and_no_k(device):
    x, x_scale, w, w_scale = build(of_sizes("offsets", (2, 3), spare=0), device).operands
    offsets = torch.tensor([2, 5], device=device)
    assert ng.fp8_grouped_gemm(x[:0], x_scale[:0], w, w_scale, offsets=offsets).shape == (0, 136)
    empty = (operand[..., :0] for operand in (x, x_scale, w, w_scale))
    assert torch.equal(ng.fp8_grouped_gemm(*empty, offsets=offsets).cpu(), torch.zeros(5, 136))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"offsets": None}, "0 of offsets, counts and indices"),
        (lambda a: {"indices": a["offsets"]}, "2 of offsets, counts and indices"),
        (lambda a: {"offsets": a["offsets"][:1]}, r"offsets has shape \[1\]; it should be \[2\]"),
        (lambda a: {"offsets": a["offsets"].float()}, "offsets has dtype float32"),
        (lambda a: {"offsets": None, "indices": a["offsets"]}, r"indices has shape \[2\]"),
        (lambda a: {"offsets": None, "counts": a["offsets"]}, "x has 2 dimensions"),
        (lambda a: {"w": a["w"][0]}, "w has 2 dimensions"),
        (lambda a: {"w": a["w"][:0]}, "w has 0 groups"),
        (lambda a: {"x": a["x"][:, :256]}, r"x has shape \[8, 256\]"),
        (lambda a: {"x_scale": a["x_scale"][:, :2]}, "x_scale has shape"),
        (lambda a: {"w_scale": a["w_scale"][:1]}, "w_scale has shape"),
        (lambda a: {"out": a["out"][:7]}, "out has shape"),
        (lambda a: {"expected_rows": -1}, "expected_rows is -1"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    problem = build(of_sizes("offsets", (2, 3)), "cpu")
    arguments = dict(zip(("x", "x_scale", "w", "w_scale"), problem.operands, strict=True))
    arguments |= {"offsets": problem.index, "out": torch.ones(problem.shape)}
    with pytest.raises(RuntimeError, match=message):
        ng.fp8_grouped_gemm(**arguments | change(arguments))
    assert (arguments["out"] == 1).all()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"out_dtype": torch.float32}, "16-bit rows"),
        ({"n": 132}, "16-byte vectors"),
        ({"per_row": True}, "weights of another format"),
    ],
)
def test_the_ragged_loop_says_what_it_cannot_do(options, reason):
    refused = build(of_sizes("counts", RAGGED), "cpu", **options).explain("h100").refused
    why = refused.get("sm90_ragged_block_256x128")
    assert reason in why if reason else why is None


def test_hopper_plans_never_share_weights_between_tiles():
    labels = [c.label for c in build(of_sizes("counts", RAGGED), "cpu").explain("h100").candidates]
    assert labels[0].startswith("sm90")
    assert any("cluster_m=1" in label for label in labels)
    assert not any("cluster_m=2" in label for label in labels)
