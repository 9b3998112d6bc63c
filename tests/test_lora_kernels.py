"""Every configuration of the LoRA kernels, on exact data between guard bytes."""

import functools

import pytest
import torch

import narrowgemm as ng
from graphs import grid_sizes
from lora_cases import Case, requests
from narrowgemm._lora import run_expand, run_lookup, run_shrink
from narrowgemm.compat.sglang._lora_batch import by_either
from operands import Guarded, bits

RANKS = [40, 0, 8, 21, 1]
CASES = {
    "decode": lambda: ([2, 0, 3, 3, 1, 4, 0], RANKS, 40),
    "prefill": lambda: ([0] * 150 + requests(1, 5, 5, 40), RANKS, 40),
    "many_slots": lambda: (requests(2, 140, 200, 2), [(7 * i) % 17 for i in range(140)], 16),
    "high_rank": lambda: ([0, 1, 1, 2] * 5, [256, 129, 272], 272),
}


def placed(matrices, layout, device):
    """A guarded copy of [count, rows, columns]."""
    guarded = Guarded(len(matrices), matrices.shape[1:], matrices.dtype, layout, device)
    bits(guarded.matrices).copy_(bits(matrices))
    return guarded


class Product:
    """A shrink or an expand of three slices."""

    def __init__(self, half, case, info, device, layout="padded", size=None):
        self.case, self.device, self.layout, self.info = case, device, layout, info
        rank, self.batch = case.max_rank, by_either(info)
        if half == "shrink":
            k = size or 1096
            x, weights = case.rows(k), case.pool(3 * rank, k, rank_dim=0, slices=3)
            self.base = torch.full((len(x), 3 * rank), -1, dtype=torch.int16).view(case.dtype)
            self.expected, self.offsets = case.shrink(x, weights, 3), None
        else:
            n = size or 600
            edges = (0, n // 2 + 1, n - 72, n - 3)
            x, weights = case.shrunk(slices=3), case.pool(n, rank, rank_dim=1)
            self.base, self.offsets = case.rows(n), torch.tensor(edges, device=device)
            self.expected = case.expand(x, weights, self.base, edges)
        self.x = placed(x[None], layout, device).matrices[0]
        self.weights = placed(weights, layout, device).matrices
        self.base = self.base.to(device)

    def run(self, out, kernel=None):
        if self.offsets is None:
            run_shrink(self.x, self.weights, out, 3, *self.batch, kernel)
        else:
            scalings = self.info.scalings
            run_expand(self.x, self.weights, out, scalings, self.offsets, 3, *self.batch, kernel)

    def labels(self):
        return [candidate.label for candidate in ng.explain(self.run, self.base).candidates]

    def check(self, labels):
        assert labels
        for label in labels:
            out = placed(self.base[None], self.layout, self.device)
            self.run(out.matrices[0], label)
            self.expected.check(out.matrices[0], poisoned=True, label=label)
            assert not out.stray_writes().any(), label
        return out.matrices[0]


def each_variant(labels):
    """The first label of each tile shape, with and without a split."""
    keys = {(label.partition(",split")[0], "split=1" in label): label for label in labels[::-1]}
    return list(keys.values())


halves = pytest.mark.parametrize("half", ["shrink", "expand"])


@halves
@pytest.mark.parametrize(
    ("name", "form", "dtype"),
    [
        ("decode", "sorted", torch.bfloat16),
        ("decode", "graph_chunks", torch.float16),
        ("prefill", "chunks", torch.bfloat16),
        ("prefill", "requests", torch.float16),
        ("many_slots", "requests", torch.bfloat16),
        ("many_slots", "graph_chunks", torch.float16),
        ("high_rank", "chunks", torch.bfloat16),
    ],
)
def test_every_configuration(device, half, name, form, dtype):
    case = Case(*CASES[name](), dtype, exact=True)
    product = Product(half, case, case.info(form, device), device)
    product.check(product.labels())


@pytest.mark.memcheck
@halves
@pytest.mark.parametrize(
    "layout", ["packed", "odd_pitch", "misaligned", "transposed", "odd_transposed", "strided"]
)
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 328), (torch.float16, 259)])
def test_every_layout(device, half, layout, dtype, size):
    case = Case([*CASES["decode"]()[0], *[3] * 17], RANKS, 40, dtype, exact=True)
    product = Product(half, case, case.info("chunks", device), device, layout, size)
    product.check(each_variant(product.labels()))


@pytest.mark.memcheck
@halves
@pytest.mark.parametrize("wide", [False, True])
def test_indices_out_of_range_are_skipped_or_clamped(device, half, wide):
    # The reference's slot 2 has rank 0, and stands for every token that is skipped.
    case = Case([0, 0, 2, 2, 2, 1, 2, 2, 2, 1], [16, 5, 0], 16, exact=True)
    info, dtype = case.info("chunks", device), torch.int64 if wide else torch.int32
    far = 2**32 if wide else 2**31 - 1
    indices = functools.partial(torch.tensor, dtype=dtype, device=device)
    info.seg_indptr = indices([-far, 2, 3, 4, 5, 8, 9, far, 3])
    info.weight_indices = indices([0, -1, 3, far, 1, 2, 1, 0])
    info.permutation = indices([1, 0, 2, 3, 4, 5, -1, far, 8, 9])
    info.lora_ranks, info.num_segments = indices([far, 5, -far]), 8
    product = Product(half, case, info, device, size=264)
    product.check(each_variant(product.labels()))

    weights, ids = case.pool(16, 9, rank_dim=0), torch.arange(10) % 9
    out = Guarded(1, (10, 16), case.dtype, "padded", device)
    look_up = functools.partial(run_lookup, ids.to(device), weights.to(device), None)
    arguments = (out.matrices[0], 9, False, *product.batch)
    for candidate in ng.explain(look_up, *arguments, None).candidates:
        out.matrices.fill_(1)
        look_up(*arguments, candidate.label)
        assert torch.equal(out.matrices[0].cpu(), case.look_up(ids, weights))
        assert not out.stray_writes().any()


@pytest.mark.memcheck
def test_offsets_out_of_range_are_clamped(device):
    case = Case(*CASES["decode"](), exact=True)
    product = Product("expand", case, case.info("chunks", device), device, size=200)
    product.offsets = torch.tensor([-(2**40), 90, 2**40, 7], device=device)
    operands = (tensor.cpu() for tensor in (product.x, product.weights, product.base))
    product.expected = case.expand(*operands, (0, 90, 200))
    product.check(product.labels())


@halves
def test_a_row_does_not_depend_on_its_batch_in_batch_invariant_mode(device, half):
    ng.configure(batch_invariant=True)
    case = Case([0] * 70 + [3] * 5, RANKS, 40)
    product = Product(half, case, case.info("requests", device), device, size=2120)
    labels = [label for label in product.labels() if "reference" not in label]
    row = product.check(labels[:1])[72]
    product.batch = by_either(Case([3], RANKS, 40).info("requests", device))
    product.x, product.base = product.x[72:73], product.base[72:73]
    for label in [None, *labels]:
        out = product.base.clone()
        product.run(out, label)
        assert torch.equal(bits(out[0]), bits(row)), label


@pytest.mark.gpu
@halves
@pytest.mark.parametrize("limit", [1, 9])
def test_few_blocks_take_many_items_each(half, limit):
    ng.configure(num_sms=limit, dependent_launch=True)
    case = Case(*CASES["prefill"](), exact=True)
    product = Product(half, case, case.info("graph_chunks", "cuda"), "cuda")
    product.check(product.labels())
    assert max(grid_sizes(lambda: product.run(product.base))) <= limit


@pytest.mark.parametrize("form", ["requests", "graph_chunks"])
@pytest.mark.parametrize("limit", [0, 3])
@pytest.mark.parametrize("count", [1, 20, 70, 200])
def test_the_look_up_writes_all_its_output(device, form, limit, count):
    ng.configure(num_sms=limit, dependent_launch=True)
    case = Case(requests(2, 140, count, 2), [(7 * i) % 21 for i in range(140)], 20)
    weights, ids = case.pool(20, 9, rank_dim=0), torch.arange(len(case.slots)) % 9
    *batch, segments = by_either(case.info(form, device))
    for used, expected in ((segments, case.look_up(ids, weights)), (0, 0)):
        out = Guarded(1, (len(ids), 20), case.dtype, "padded", device)
        out.matrices.fill_(1)
        operands = (ids.to(device), weights.to(device), None, out.matrices[0])
        run_lookup(*operands, 9, False, *batch, used, None)
        assert (out.matrices[0].cpu() == expected).all()
        assert not out.stray_writes().any()


@pytest.mark.hopper
@halves
@pytest.mark.parametrize("name", ["seg_indptr", "weight_indices", "lora_ranks", "permutation"])
@pytest.mark.parametrize("first", [0, 150])
def test_indices_that_the_earlier_grid_writes_late_are_the_ones_used(half, name, first):
    case = Case(*CASES["prefill"](), exact=True)
    info = case.info("graph_chunks", "cuda")
    right = getattr(info, name).clone()
    # One block copies the indices into place by a long look-up, and reaches them last.
    source = torch.cat([right.new_zeros(2**15), right, right.new_zeros(-len(right) % 8)])
    target = torch.empty_like(source)
    setattr(info, name, target[2**15 :][: len(right)])
    table, rows = (words.view(case.dtype).view(-1, 16) for words in (source, target))
    ids, one_run = torch.arange(len(rows), device="cuda"), Case([0] * len(rows), [16], 16)
    copy = (ids, table.T[None], None, rows, len(rows), False)
    copy += by_either(one_run.info("requests", "cuda"))
    product = Product(half, case, info, "cuda", size=328)
    ng.configure(dependent_launch=True)
    for label in each_variant(product.labels()):
        out = product.base.clone()
        target.copy_(source)
        getattr(info, name)[first:] = 0
        with ng.configure(num_sms=1):
            run_lookup(*copy, None)
        product.run(out, label)
        product.expected.check(out, poisoned=True, label=label)


@pytest.mark.parametrize("model", ["h100", "a100", "l40s", "rtx5090"])
def test_one_token_splits_k_wherever_there_are_clusters(model):
    case = Case([0], [16], 16)
    product = Product("shrink", case, case.info("chunks", "cpu"), "cpu", size=14336)
    label = ng.explain(product.run, product.base, device=model).label
    assert label.startswith("portable_lora_shrink:rows=8,")
    assert label.endswith("split=8" if model in ("h100", "rtx5090") else "split=1")
