"""Every kernel and configuration that `ng.matmul` reaches, in each format and grouping."""

import random

import pytest
import torch

import narrowgemm as ng
from graphs import capture
from grouped_cases import Groups, of_sizes
from matmul_cases import (
    BF16,
    FP16,
    FP32,
    GROUPED,
    GROUPINGS,
    NVFP4_PAIRS,
    PAIRS,
    build,
    groups_of,
    on_each_family,
    spoil,
)
from operands import bits
from sweep import best_and_worst, kernels_per_32

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

# Around the tiles' heights, with empty groups first, between and last.
RAGGED = (0, 1, 9, 0, 0, 65, 130, 321, 16, 7, 0)
W4A16 = ("w4_bf16",)


def assert_right(family, pair, groups, few=False, change=None, **options):
    if family.device == "cpu":
        options, few = options | {"n": 24, "k": 160}, True
    problem = build(family.device, pair, groups, **options)
    if change:
        change(problem)
    labels = family.labels(problem)
    labels = best_and_worst(labels) if few else labels
    family.assert_right(problem, problem.judge(family.name), labels)


@on_each_family(*PAIRS)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_every_format_in_every_grouping(family, pair, grouping):
    assert_right(family, pair, groups_of(grouping, (70, 0, 5, 13)), n=200, k=544)


@on_each_family("bf16", "channel", "block", "w4_bf16", "w4a4")
@pytest.mark.parametrize("grouping", ["dense", "batched", *GROUPED])
@pytest.mark.parametrize(
    "epilogue",
    [
        {"bias": "each", "alpha": -0.37},
        {"bias": "one", "addend": FP32, "out_dtype": FP16},
        {"addend": BF16, "in_place": True},
    ],
    ids=["bias_by_group", "addend", "in_place"],
)
def test_bias_alpha_and_addend(family, pair, grouping, epilogue):
    assert_right(family, pair, groups_of(grouping, (70, 0, 5, 13)), few=True, **epilogue)


@on_each_family(*NVFP4_PAIRS, "mx_bf16", "mx_fp16", "mx_fp8", "int4_bf16", "int4_fp16")
@pytest.mark.parametrize("kind", GROUPED)
def test_ragged_4_bit_groups(family, pair, kind):
    assert_right(family, pair, of_sizes(kind, RAGGED), n=264, k=352)


def draws(count, low, high):
    generator = random.Random(count)
    return [generator.randint(low, high) for _ in range(count)]


SIZES = {
    "one_group": [300],
    "whole_tiles": [256, 128, 0, 64, 192, 16, 8],
    "all_on_one": [0, 0, 0, 200, 0],
    "none_at_all": [0, 0, 0],
    "one_token": [0, 1, 0, 0],
    "decode": [max(size, 0) for size in draws(128, -3, 3)],
}


@on_each_family(*W4A16)
@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("sizes", SIZES)
def test_extreme_counts(family, pair, kind, sizes):
    shape = {"n": 72, "k": 64} if sizes == "decode" else {}
    assert_right(family, pair, of_sizes(kind, SIZES[sizes]), few=True, **shape)


SHAPES = {
    "long_k_may_be_split": {"n": 72, "k": 2336},
    "one_block": {"n": 8, "k": 32},
    "half_a_word": {"n": 131, "k": 464, "strides": "padded", "out_layout": "odd_pitch"},
    "many_columns": {"n": 648, "k": 96, "out_layout": "padded"},
    "fp16": {"out_dtype": FP16},
    "fp32": {"out_dtype": FP32},
    "transposed_output": {"n": 77, "out_layout": "odd_transposed"},
    "linear_scales": {"layouts": ("linear", "linear")},
    "8x4_scales": {"layouts": ("8x4", "8x4")},
    "strided": {"k": 48, "strides": "strided"},
}


@on_each_family("w4_bf16", "w4a4")
@pytest.mark.parametrize("kind", ["offsets", "counts"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_types_and_strides(family, pair, kind, name):
    few = name != "long_k_may_be_split"
    assert_right(family, pair, of_sizes(kind, (7, 0, 70, 1, 18)), few=few, **SHAPES[name])


@on_each_family("mx_bf16", "mx_fp16", "mx_fp8", "int4_bf16", "int4_fp16")
@pytest.mark.parametrize("layout", ["128x4", "8x4", "linear"])
@pytest.mark.parametrize(("n", "k"), [(72, 2336), (8, 32), (131, 1536)])
def test_scales_per_32_in_any_layout(family, pair, layout, n, k):
    for groups in (groups_of("dense", [13]), of_sizes("offsets", (7, 0, 70, 1, 18))):
        assert_right(family, pair, groups, n=n, k=k, layouts=(layout, layout))


@on_each_family("block32", "group32", "mxfp8")
@pytest.mark.parametrize("k", [8, 40, 48, 100, 128, 1185, 1200, 2304])
@pytest.mark.parametrize("strides", ["packed", "strided"])
def test_small_blocks_may_end_anywhere(family, pair, k, strides):
    for m in (3, 70):
        problem = build(family.device, pair, groups_of("dense", [m]), n=77, k=k, strides=strides)
        family.assert_right(problem, problem.judge(family.name), family.labels(problem))


def wild(limits):
    return {
        "offsets": Groups("offsets", [-5, 20, 7, limits.min, 33, limits.max, 50], 7, 70),
        "counts": Groups("counts", [-1, 21, limits.max, limits.min, 3], 5, 100),
        "indices": Groups("indices", [*draws(90, -2, 4), limits.max, limits.min, 1, 1], 3, 94),
    }


@pytest.mark.memcheck
@on_each_family("bf16", "channel", "w4_bf16", "w4a4")
@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_bad_values_give_what_is_documented(family, pair, kind, dtype):
    assert_right(family, pair, wild(torch.iinfo(dtype))[kind], few=True, index_dtype=dtype)


@on_each_family("bf16", "channel", "block32", "w4_bf16", "w4_fp16")
@pytest.mark.parametrize("kind", GROUPED)
def test_nan_in_one_group_reaches_no_other(family, pair, kind):
    def change(problem):
        rows = problem.group_of_rows() == 1
        spoil(problem.x, rows=rows)
        problem.x_values[rows] = torch.nan

    assert_right(family, pair, of_sizes(kind, (5, 6, 3, 70)), few=True, change=change)


@on_each_family("w4_bf16", "w4a4")
@pytest.mark.parametrize("sms", [1, 7])
def test_few_sms_do_all_the_work(family, pair, sms):
    ng.configure(num_sms=sms, dependent_launch=True, constant_weights=True)
    assert_right(family, pair, of_sizes("offsets", RAGGED), few=True, n=264)


def test_both_of_hoppers_4_bit_loops_take_ragged_groups():
    """A family that refuses a case skips it, which must not hide a kernel."""
    reached = set()
    for pair in ("w4_bf16", "w4_fp16"):
        plan = build("cpu", pair, of_sizes("offsets", RAGGED), n=264, k=352).explain("h100")
        assert plan.kernel.startswith("sm90_nvfp4")
        reached |= {each.kernel for each in plan.candidates}
    hoppers = {k.name for k in ng.kernels("nvfp4_gemm") if k.name.startswith("sm90")}
    assert reached >= {name for name in hoppers if "_fp4_" not in name}


def test_mxfp4_and_int4_reach_every_tuned_kernel():
    reached = set()
    for pair in ("mx_bf16", "mx_fp16", "mx_fp8", "int4_bf16", "int4_fp16"):
        problem = build("cpu", pair, of_sizes("offsets", RAGGED), n=264, k=352)
        assert problem.explain("h100").kernel.startswith("sm90")
        assert problem.explain("a100").kernel == "portable_sm80"
        reached |= {each.kernel for each in problem.explain("h100").candidates}
    assert reached >= {each.name for each in ng.kernels("w4_gemm") if each.name.startswith("sm90")}


def test_fp8_per_32_reaches_every_tuned_kernel():
    reached = set()
    for pair in ("block32", "group32", "mxfp8"):
        plan = build("cpu", pair, groups_of("dense", [70]), n=77, k=2304).explain("h100")
        assert plan.kernel in kernels_per_32()
        reached |= {each.kernel for each in plan.candidates}
    assert reached >= kernels_per_32()


@pytest.mark.parametrize("harm", ["neighbour", "unwritten", "stray"])
def test_a_fault_names_its_group_row_and_column(harm):
    problem = build("cpu", "w4_bf16", of_sizes("offsets", (4, 0, 5)), n=24, k=32)
    out = problem.run()
    problem.assert_right(out)
    row, value, words = {
        "neighbour": (4, out[3, 9], r"group 2 \(rows 4..8\): 1 wrong .* row 4, column 9"),
        "unwritten": (0, out[9, 9], r"group 0 \(rows 0..3\): .* column 9: its poison for"),
        "stray": (10, torch.nan, r"rows not to be written .* row 10, column 9: nan"),
    }[harm]
    out[row, 9] = value
    with pytest.raises(AssertionError, match=words):
        problem.assert_right(out)


@pytest.mark.parametrize(
    "pair", ["bf16", "channel", "block", "block32", "w4_bf16", "w4_fp16", "mx_bf16", "int4_bf16"]
)
def test_batch_invariant_rows_have_the_bits_of_the_dense_call(device, pair):
    ng.configure(batch_invariant=True)
    groups = of_sizes("offsets", (1, 40, 150), spare=0)
    problem = build(device, pair, groups, n=72, k=1056, out_dtype=FP32)
    out, x = problem.run(), problem.x
    for group, rows in enumerate(map(slice, [0, *groups.values], groups.values)):
        own = x[rows] if torch.is_tensor(x) else ng.Operand(x.codes[rows], x.scale[rows], x.format)
        assert torch.equal(out[rows], ng.matmul(own, problem.w[group], out_dtype=FP32)), group


@pytest.mark.parametrize("pair", ["bf16", "channel", "w4_bf16", "w4a4"])
@pytest.mark.parametrize("kind", GROUPED)
def test_a_replay_follows_the_new_counts(device, pair, kind):
    routings = [(100, 0, 20), (0, 20, 100), (20, 100, 0)]
    problem = build(device, pair, of_sizes(kind, routings[0]), n=72, k=96, poison=False)
    out, index = problem.run(), problem.index[kind]
    staged = index.clone()
    replay = capture(lambda: (torch.add(staged, 0, out=index), problem.run(out)), device)
    for sizes in routings[1:]:
        problem.groups = of_sizes(kind, sizes)
        vars(problem).pop("reference", None)
        staged.copy_(torch.tensor(problem.groups.values))
        bits(out).fill_(-1)
        replay()
        problem.assert_right(out)
