"""SGLang's twelve LoRA functions."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch

from graphs import capture
from lora_cases import CHUNK_FORMS, TRITON_FORMS, Case, requests
from narrowgemm import configure
from narrowgemm.compat import sglang

RANKS = [0, 8, 64, 5, 33, 1]
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
all_forms = pytest.mark.parametrize("form", TRITON_FORMS + CHUNK_FORMS)


def mixed_case(dtype=torch.bfloat16, seed=0, longest=24):
    slots = [*range(len(RANKS)), *requests(seed, len(RANKS), 7, longest)]
    return Case(slots, RANKS, 64, dtype, seed=seed)


def shrink(form, x, weights, info, slices):
    if form in CHUNK_FORMS:
        return sglang.chunked_sgmv_lora_shrink_forward(x, weights, info, num_slices=slices)
    return sglang.sgemm_lora_a_fwd(x, weights, info, stack_num=slices)


def expand(form, x, weights, info, offsets, base):
    slices, n = len(offsets) - 1, weights.shape[1]
    if form in CHUNK_FORMS:
        return sglang.chunked_sgmv_lora_expand_forward(x, weights, info, offsets, n, base)
    if slices == 1:
        return sglang.sgemm_lora_b_fwd(x, weights, info, base_output=base)
    if slices == 2:
        return sglang.gate_up_lora_b_fwd(x, weights, info, output_dim=n // 2, base_output=base)
    return sglang.qkv_lora_b_fwd(x, weights, info, offsets, n, base_output=base, n_slices=slices)


@all_forms
@dtypes
@pytest.mark.parametrize("edges", [(0, 136), (0, 100, 200), (0, 256, 320, 384), (0, 3, 3, 70, 81)])
def test_a_layer_of_mixed_ranks(device, form, dtype, edges):
    case, slices = mixed_case(dtype, seed=len(edges)), len(edges) - 1
    info = SimpleNamespace(**vars(case.info(form, device)))
    x, a = case.rows(264), case.pool(slices * 64, 264, rank_dim=0, slices=slices)
    shrunk = shrink(form, x.to(device), a.to(device), info, slices)
    assert shrunk.dtype == dtype
    case.shrink(x, a, slices).check(shrunk)

    b, base = case.pool(edges[-1], 64, rank_dim=1), case.rows(edges[-1] + 8)
    offsets, out = torch.tensor(edges, dtype=torch.int32, device=device), base.to(device, copy=True)
    assert expand(form, shrunk, b.to(device), info, offsets, out) is out
    case.expand(shrunk.cpu(), b, base, edges).check(out)
    fresh = expand(form, shrunk, b.to(device), info, offsets, None)
    case.expand(shrunk.cpu(), b, torch.zeros_like(base[:, :-8]), edges).check(fresh)


@pytest.mark.parametrize("form", ["sorted", "chunks"])
def test_a_small_example_worked_by_hand(device, form):
    def values(rows):
        return torch.tensor(rows, dtype=torch.bfloat16, device=device)

    def indices(entries):
        return torch.tensor(entries, dtype=torch.int32, device=device)

    nan = [math.nan] * 2
    a = values([[[1, 0], [1, 1], nan, nan], [[1, 0], [0, 1], [1, 1], [1, -1]], [nan] * 4])
    b = values([[[3, math.nan], [-1, math.nan]], [[1, 2], [2, 1]], [nan] * 2])
    edges, slots, ranks = indices([0, 1, 2, 3]), indices([0, 1, 2]), indices([1, 2, 0])
    scalings, lengths, order = values([2, 0.5, 0]).float(), indices([1] * 3), indices([2, 0, 1])
    info = sglang.LoRABatchInfo(False, 3, 3, edges, slots, ranks, scalings, 16, lengths, order)
    shrunk = shrink(form, values([[3, 1], [2, 2], [1, 2]]), a, info, 2)
    assert (shrunk[0].tolist(), shrunk[2, :2].tolist()) == ([3, 1, 4, 2], [1, 3])
    out = expand(form, shrunk, b, info, indices([0, 1, 2]), values([[10, 10]] * 3))
    assert out.tolist() == [[12.5, 15], [10, 10], [16, 4]]


@pytest.mark.parametrize("form", ["requests", "chunks"])
@pytest.mark.parametrize("tokens", [129, 474])
def test_a_long_segment_is_right_in_every_row(device, form, tokens):
    case = Case([0] * tokens, [64], 64)
    x, b, base = case.shrunk(), case.pool(256, 64, rank_dim=1), case.rows(256)
    offsets, info = torch.tensor([0, 256], device=device), case.info(form, device)
    out = expand(form, x.to(device), b.to(device), info, offsets, base.to(device, copy=True))
    case.expand(x, b, base).check(out)


@all_forms
@pytest.mark.parametrize(
    ("dtype", "heads", "keys", "values", "latent"),
    [(torch.bfloat16, 5, 128, 64, 512), (torch.float16, 3, 20, 13, 37)],
)
def test_the_mla_steps(device, form, dtype, heads, keys, values, latent):
    case = mixed_case(dtype, longest=6)
    info, full = case.info(form, device), keys + values
    a, b = case.pool(64, latent, rank_dim=0), case.pool(heads * full, 64, rank_dim=1)
    by_head, a_buf, b_buf = b.unflatten(1, (heads, full)), a.to(device), b.to(device)

    def heads_first(rows):
        return rows.to(device, copy=True).transpose(0, 1).contiguous().transpose(0, 1)

    q, attended, shrunk = case.rows(heads, keys), case.rows(heads, latent), case.shrunk(heads)
    out = sglang.step_a_q_fwd(heads_first(q), b_buf, info, full_K_per_head=full)
    case.shrink(q, by_head[:, :, :keys].mT).check(out)
    case.shrink(attended, a).check(sglang.step_a_v_fwd(heads_first(attended), a_buf, info))
    out = sglang.step_b_q_fwd(shrunk.to(device), a_buf, info, heads_first(attended))
    case.expand(shrunk, a.mT, attended).check(out)
    base = case.rows(heads, values)
    out = base.to(device, copy=True)
    sglang.step_b_v_fwd(shrunk.to(device), b_buf, info, out, keys, values)
    case.expand(shrunk, by_head[:, :, keys:], base).check(out)


@pytest.mark.memcheck
@dtypes
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_the_look_ups(device, dtype, id_type):
    case = mixed_case(dtype)
    weights, extra = case.pool(64, 50, rank_dim=0), case.pool(4, 70, rank_dim=1)
    ids = torch.randint(-2, 54, (len(case.slots),), dtype=id_type, generator=case.random)
    ids[1:5] = torch.tensor([-1, 47, 48, torch.iinfo(id_type).max])
    arguments, info = (ids.to(device), weights.to(device)), case.info("requests", device)
    info.permutation = torch.zeros_like(arguments[0])

    out = sglang.embedding_lora_a_fwd(*arguments, info, vocab_size=48)
    assert torch.equal(out.cpu(), case.look_up(ids.clamp(max=47), weights))
    out = sglang.embedding_lora_a_fwd(*arguments, info, 48, extra_embeddings=extra.to(device))
    whole = torch.cat([weights[..., :48], extra[..., :64].mT], 2)
    assert torch.equal(out.cpu(), case.look_up(ids, whole))
    for form in CHUNK_FORMS:
        out = sglang.chunked_embedding_lora_a_forward(*arguments, case.info(form, device), 48)
        assert torch.equal(out.cpu(), case.look_up(ids, weights))


@pytest.mark.parametrize("dependent_launch", [False, True])
def test_a_graph_follows_metadata_that_changes_in_place(device, dependent_launch):
    configure(dependent_launch=dependent_launch)
    first = Case([1] * 8, [16] * 4, 16, exact=True)
    x, base = first.rows(2048), first.rows(192)
    a, b = first.pool(32, 2048, rank_dim=0, slices=2), first.pool(192, 16, rank_dim=1)
    info, offsets = first.info("graph_chunks", device), torch.tensor([0, 64, 192], device=device)
    on_device, out = [tensor.to(device) for tensor in (x, a, b)], base.to(device, copy=True)

    def work():
        shrunk = shrink("chunks", *on_device[:2], info, 2)
        expand("chunks", shrunk, on_device[2], info, offsets, out)

    replay = capture(work, device)
    for slots, ranks in [([3, 0, 1, 2] * 2, [16, 3, 8, 11]), ([2, 0] * 4, [0, 0, 7, 0])]:
        case = Case(slots, ranks, 16, exact=True)
        case.scalings.reverse()
        for name, value in vars(case.info("graph_chunks", device)).items():
            if isinstance(value, torch.Tensor):
                getattr(info, name).copy_(value)
        out.copy_(base)
        replay()
        case.expand(case.shrink(x, a, 2).value.cpu(), b, base, (0, 64, 192)).check(out)


def test_empty_batches_and_pools(device):
    case = mixed_case()
    info, a = case.info("chunks", device), case.pool(64, 32, rank_dim=0).to(device)
    x, base = case.rows(32).to(device), case.rows(8).to(device)
    assert shrink("chunks", x[:0], a, info, 1).shape == (0, 64)
    case.shrink(x[:, :0].cpu(), a[..., :0].cpu()).check(
        shrink("chunks", x[:, :0], a[..., :0], info, 1)
    )
    out = sglang.sgemm_lora_b_fwd(x[:, :0], a[:, :8, :0], info, base.clone())
    assert torch.equal(out, base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": lambda x: x.float()}, "x has dtype float32; it should be float16 or bfloat16"),
        ({"x": lambda x: x[:, 1:]}, r"x has shape \[\d+, 127\]; it should be \[\d+, 128\]"),
        ({"x": lambda x: x[0]}, "x has 1 dimension; it should have 2"),
        ({"weights": lambda w: w.half()}, "weights has dtype float16; it should be bfloat16"),
        ({"out": lambda out: out[:, 1:]}, "out has 39 columns; it should have at least 40"),
        ({"out": lambda out: out[1:]}, "out has shape"),
        ({"out": lambda out: out[:1].expand_as(out)}, "out overlaps itself"),
        ({"offsets": lambda o: o[:1]}, "slices is 0; it should be from 1 to 64"),
        ({"offsets": lambda o: o.float()}, "offsets has dtype float32"),
        ({"scalings": lambda s: s[1:]}, "scalings has 5 entries; it should have at least 6"),
        ({"scalings": lambda s: s.half()}, "scalings has dtype float16"),
        ({"lora_ranks": lambda r: r[1:]}, "ranks has 5 entries"),
        ({"seg_indptr": lambda s: s[1:]}, "starts has .* and then the end"),
        ({"weight_indices": lambda s: s[1:]}, "slots has .* one for each segment"),
        ({"permutation": lambda p: p[3:]}, "permutation has .* one for each token"),
        ({"num_segments": lambda n: -1}, "segments is -1"),
        ({"num_segments": lambda n: None}, "num_segments is None"),
    ],
)
def test_a_bad_expand_is_named_and_writes_nothing(change, message):
    case = mixed_case()
    base, info = case.rows(40), case.info("chunks", "cpu")
    out = base.clone()
    given = {"x": case.shrunk(slices=2), "weights": case.pool(40, 64, rank_dim=1), "out": out}
    given |= {"offsets": torch.tensor([0, 8, 40]), **vars(info)}
    given |= {name: alter(given[name]) for name, alter in change.items()}
    info = dataclasses.replace(info, **{name: given[name] for name in vars(info)})
    with pytest.raises(RuntimeError, match=message):
        expand("chunks", given["x"], given["weights"], info, given["offsets"], given["out"])
    assert torch.equal(out, base)


def test_other_bad_arguments_are_named():
    case = mixed_case()
    info, x, a = case.info("requests", "cpu"), case.rows(32), case.pool(64, 32, rank_dim=0)
    ids = torch.zeros(len(x), dtype=torch.int64)
    for message, function, *arguments in [
        ("with the K of weights", sglang.sgemm_lora_a_fwd, x[:, 1:], a, info),
        ("a multiple of the 3 slices", sglang.sgemm_lora_a_fwd, x, a, info, 3),
        ("output_dim is 33", sglang.gate_up_lora_b_fwd, x, a, info, 33),
        (r"offsets has shape \[2\]", sglang.qkv_lora_b_fwd, x, a, info, ids[:2], 8),
        ("ids has dtype float32", sglang.embedding_lora_a_fwd, ids.float(), a, info, 32),
        ("extra has 32 columns", sglang.embedding_lora_a_fwd, ids, a, info, 32, a),
        ("q_nope has shape", sglang.step_a_q_fwd, x, a, info, 16),
        ("B_buf has 64 rows", sglang.step_a_q_fwd, x.unflatten(1, (4, 8)), a, info, 32),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*arguments)
