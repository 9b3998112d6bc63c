"""The portable suite: the kernels of GPUs other than Hopper, forced, against cuBLAS in BF16."""

import dataclasses
from collections.abc import Iterator, Sequence

import narrowgemm as ng
from narrowgemm.bench import _dense, _nvfp4, _variants
from narrowgemm.bench._block_operands import each_problem
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._nvfp4 import BF16, W4A4, W4A16
from narrowgemm.bench._product import Product, each_product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

_NAME = "portable"
_TOKENS = (1, 16, 128, 4096)
_SM89 = "SM89 form"
_CONTENDERS = (OURS, _SM89, W4A4, W4A16)
_VARIANTS = 24  # For each problem, unless --limit says otherwise.


def _forced(product: Product, name: str, kernel: str) -> Contender:
    """Return the planner's choice among one kernel's configurations."""
    with ng.configure(kernel=kernel):
        label = product.explain().label
    return dataclasses.replace(product.ours(name, label), rotation=product.rotation)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, _TOKENS, _dense.SHAPES)
    kernel = "portable_sm80" if harness.on_gpu else "cpu_threaded"
    if options.variants:
        limit = _VARIANTS if options.limit is None else options.limit
        for fp8 in each_problem(harness, problems):
            with ng.configure(kernel=kernel):
                case = _variants.product_case(harness, fp8, limit)
            yield case
        return

    in_nvfp4 = each_product(harness, problems, _nvfp4.Weights, _nvfp4.Operands)
    for fp8, fp4 in zip(each_problem(harness, problems), in_nvfp4, strict=True):
        contenders = [_forced(fp8, OURS, kernel)]
        if any(each.kernel == "portable_sm89" for each in fp8.explain().candidates):
            contenders.append(_forced(fp8, _SM89, "portable_sm89"))
        contenders += [_forced(fp4.in_mode(mode), mode, kernel) for mode in (W4A4, W4A16)]
        ours = [way for contender in contenders for way in both_ways(contender)]
        yield Case(_NAME, fp8.problem, harness.race([*ours, fp4.peer()], fp4.rotation))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = of_suite(all_cases, _NAME)
    title = f"Portable kernels ({OURS} is block FP8 in the SM80 form)"
    return [
        times_table(f"{title}, M x N x K, in µs", cases, [*_CONTENDERS, BF16], [BF16]),
        summary_table(title, cases, [(BF16, name) for name in _CONTENDERS]),
    ]


SUITE = Suite(_cases, _tables)
