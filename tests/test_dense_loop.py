"""What the shared sweeps leave open of the dense loop: its clusters, its bits and its waits."""

import dataclasses
import itertools

import pytest
import torch

import narrowgemm as ng
from block_gemm_cases import BF16, FP16, FP32, Case
from graphs import REPLAYS, capture, step_labels, weight_shape
from operands import FP8, round_up
from sweep import DENSE_LOOP, Exactly, families, family_of
from unblocked_gemm_cases import UnblockedCase

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

RECIPES = {"block": Case, "channel": UnblockedCase}

# 23 blocks: more than the deepest ring has stages, and one short of whole turns of the loop.
LONG_K = 2832

# Tiles of any height cut 1500 rows into an even number, and those of any width one of these Ns.
# On so few SMs each cluster takes several in turn.
PAIRED = {
    "paired": {"m": 1500, "n": 760, "k": LONG_K, "num_sms": 4},
    "paired-bias": {"m": 1500, "n": 888, "k": LONG_K, "num_sms": 6, "bias": BF16, "alpha": -0.37},
}
SIZES = {
    **PAIRED,
    # A ring holds several tiles at once, and the last warpgroups have no tokens.
    "short_k": {"m": 270, "n": 888, "k": 48, "num_sms": 2, "bias": FP32, "out_dtype": FP16},
    # Each tile takes three slots of weight scales, so the next one starts on the other of the two.
    "slots": {"m": 140, "n": 760, "k": 8336, "num_sms": 2},
    **{f"{m}_tokens": {"m": m, "n": 760, "k": LONG_K, "out_dtype": FP16} for m in (1, 2, 3)},
}

each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
on_the_dense_loop = pytest.mark.parametrize("family", families(DENSE_LOOP), indirect=True)
# On the CPU such a test checks its own expectations.
also_on_the_cpu = pytest.mark.parametrize(
    "family", [*families(DENSE_LOOP), "cpu_threaded"], indirect=True
)


@each_recipe
def test_every_kernel_meets_every_kind_of_cluster(recipe):
    labels = set()
    for options in PAIRED.values():
        ng.configure(num_sms=options["num_sms"])
        labels |= {each.label for each in recipe(**options).build("cpu").explain("h100").candidates}
    name = f"{DENSE_LOOP}_{'block' if recipe is Case else 'channel'}_"
    kernels = [each.name for each in ng.kernels() if each.name.startswith(name)]
    assert kernels
    for kernel, (m, n) in itertools.product(kernels, ((1, 1), (2, 1), (1, 2))):
        assert f"{kernel}:cluster_m={m},cluster_n={n}" in labels


@on_the_dense_loop
@each_recipe
@pytest.mark.parametrize("options", SIZES.values(), ids=SIZES)
def test_the_bits_are_those_of_the_unsplit_tile_loop(family, recipe, options):
    case = recipe(**options)
    ng.configure(num_sms=case.num_sms, batch_invariant=True)
    problem = case.build(family.device)
    labels = (each.label for each in problem.explain().candidates)
    expected = problem.run(kernel=next(each for each in labels if family_of(each) == "sm90_tile"))
    verdict = problem.reference.check(expected, family.sum_error)
    assert verdict.passed, verdict
    assert family.offered(problem)
    family.assert_right(problem, Exactly(expected))


@on_the_dense_loop
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_addend_follows_the_last_tiles_store_through_its_buffer(family, dtype, in_place):
    ng.configure(num_sms=2, batch_invariant=True)
    case = Case(530, 888, 48, bias=FP32, addend=dtype, in_place=in_place, out_dtype=dtype)
    problem = case.build(family.device)
    expected = problem.run(kernel="sm90_tile_block_128x128")
    assert family.offered(problem)
    family.assert_right(problem, Exactly(expected))


@also_on_the_cpu
@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (1, 1)], ids=["along_n", "along_k", "both"])
def test_weight_scales_may_be_broadcast(family, shape):
    problem = Case(70, 328, 592).build(family.device)
    problem.w_scale = problem.w_scale[: shape[0], : shape[1]].expand(3, 5)
    assert family.offered(problem)
    family.assert_right(problem)


def reading(before, problem, link):
    """The problem with one argument in the last bytes of the output `before`."""
    if link == "x":
        return dataclasses.replace(problem, x=before.view(FP8)[:, -problem.x.shape[1] :])
    if link == "bias":
        return dataclasses.replace(problem, bias=before[-1])
    rows, columns = getattr(problem, link).shape
    last = before.view(FP32).flatten()[-columns * round_up(rows, 4) :]
    return dataclasses.replace(problem, **{link: last.view(columns, -1).T[:rows]})


@also_on_the_cpu
@each_recipe
@pytest.mark.parametrize("rows", [5, 140])
def test_dependent_launch_waits_for_each_argument(family, recipe, rows):
    """Each step reads the zeros of the one before, which are NaN in any type until that has ended.

    Constant weights include their scales, so those have a chain without that promise.
    """
    n, k = weight_shape(family)
    problem = recipe(rows, max(n, k // 2), k).build(family.device)
    problem.x_scale.zero_()
    problem.w_scale.zero_()
    labels = step_labels(family, problem)
    outs = problem.outputs(len(labels) + 1).matrices

    for link in ("x", "x_scale", "bias", "w_scale"):
        ng.configure(dependent_launch=True, constant_weights=link != "w_scale")
        steps = [reading(before, problem, link) for before in outs[:-1]]
        replay = capture(
            lambda s=steps: list(map(type(problem).run, s, outs[1:], labels)), family.device
        )
        for _ in range(REPLAYS):
            outs.view(torch.int16).fill_(-1)[0].zero_()
            replay()
            family.judge(Exactly(outs[0]), outs[1:], labels, note=f"{link}: ")
    family.assert_no_faults()
