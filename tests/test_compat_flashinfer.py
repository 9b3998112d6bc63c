"""FlashInfer's NVFP4 functions."""

import pytest
import torch

import narrowgemm as ng
import nvfp4_reference as reference
from narrowgemm.compat import flashinfer
from narrowgemm.compat.flashinfer import SfLayout
from nvfp4_cases import build
from nvfp4_reference import tile

pytestmark = pytest.mark.filterwarnings("ignore::narrowgemm.PerformanceWarning")

TACTICS = range(-1, flashinfer.fp4_gemm_tactic_num())


def arguments(problem, workspace=None, tactic=-1):
    x, x_scale, w, w_scale = problem.operands
    out = problem.outputs(1).matrices[0].unflatten(0, x.shape[:-1])
    workspace = torch.empty(0) if workspace is None else workspace
    return [x, w, x_scale, w_scale, problem.alpha, out, workspace, tactic]


@pytest.mark.parametrize(
    "case",
    [
        {"m": 3, "n": 136, "k": 1056},
        {"m": 150, "n": 72, "k": 160, "out_dtype": torch.float16},
        {"m": 9, "n": 40, "k": 96, "batch": (3,)},
        {"m": 9, "n": 40, "k": 96, "batch": (3,), "shared": True},
        {"m": 9, "n": 41, "k": 48, "strides": "strided", "out_layout": "transposed"},
    ],
    ids=["few", "many", "batch", "shared", "strided"],
)
def test_every_tactic_is_right(device, case):
    problem = build(device, "w4a4", **case)
    for tactic in (*TACTICS, *TACTICS):
        given = arguments(problem, tactic=tactic)
        assert flashinfer.fp4_gemm(*given) is given[5]
        problem.assert_right(given[5].flatten(0, -2))


@pytest.mark.parametrize("card", [None, "h100", "a100", "rtx5090"])
def test_tactics_are_the_planners_candidates(card):
    problem = build("cpu", "w4a4", 16, 512, 1024)
    ranked = [each.label for each in problem.explain(card).candidates]
    for tactic in TACTICS:
        plan = ng.explain(flashinfer.fp4_gemm, *arguments(problem, tactic=tactic), device=card)
        assert plan.label == ranked[max(tactic, 0) % len(ranked)]


@pytest.mark.gpu
def test_the_workspace_is_used_only_if_it_is_large_enough():
    problem = build("cuda", "w4a4", 300, 136, 1024)
    plans = {t: ng.explain(flashinfer.fp4_gemm, *arguments(problem, tactic=t)) for t in TACTICS}
    tactic = max(plans, key=lambda t: plans[t].scratch_bytes)
    needed = plans[tactic].scratch_bytes
    if not needed:
        pytest.skip("no tactic takes scratch on this GPU")
    for start, size, used in ((0, needed, True), (1, needed + 15, True), (0, needed - 1, False)):
        memory = torch.full((needed + 512,), 0xA5, dtype=torch.uint8, device="cuda")
        out = flashinfer.fp4_gemm(*arguments(problem, memory[start : start + size], tactic))
        problem.assert_right(out)
        assert bool((memory != 0xA5).any()) == used
        assert (memory[start + size :] == 0xA5).all()


def test_a_batch_of_one_takes_either_rank(device):
    problem = build(device, "w4a4", 5, 16, 64)
    for ranks in range(8):
        given = arguments(problem, torch.empty(3, 5, device=device))
        for bit, at in enumerate((0, 1, 5)):
            given[at] = given[at][None] if ranks >> bit & 1 else given[at]
        problem.assert_right(flashinfer.fp4_gemm(*given).view(5, 16))


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (1, torch.zeros(2, 16, 32, dtype=torch.uint8), r"mat2 has shape \[2, 16, 32\]"),
        (2, torch.zeros(3, 5, 4, dtype=torch.uint8), "mat1Scale has 60 bytes.* 3 x 128 x 4"),
        (3, torch.zeros(512, dtype=torch.uint8), "mat2Scale has 512 bytes"),
        (4, torch.ones(3), "globalScale has 3 elements"),
        (4, torch.ones(1).half(), "globalScale has dtype float16"),
        (5, torch.ones(15, 16).half(), "out has 2 dimensions"),
        (6, torch.ones(8, device="meta"), "workspace_buffer is on meta"),
        (7, flashinfer.fp4_gemm_tactic_num(), "tactic is 8"),
    ],
)
def test_fp4_gemm_names_a_bad_argument(at, value, message):
    given = arguments(build("cpu", "w4a4", 5, 16, 64, batch=(3,)))
    given[at] = value
    with pytest.raises(RuntimeError, match=message):
        flashinfer.fp4_gemm(*given)


@pytest.mark.parametrize("layout", ["128x4", "8x4"])
def test_mm_fp4(device, layout):
    problem = build(device, "w4a4", 9, 40, 96, layouts=(layout, "128x4"))
    a, w = (codes.view(torch.float4_e2m1fn_x2) for codes in (problem.x, problem.w))
    operands = a, w.T, problem.x_scale, problem.w_scale.view(torch.float8_e4m3fn).T
    options = {"use_8x4_sf_layout": layout == "8x4"}
    before = ng.settings()
    problem.assert_right(flashinfer.mm_fp4(*operands, problem.alpha, **options))
    out = torch.empty(9, 40, dtype=torch.float16, device=device)
    assert flashinfer.mm_fp4(*operands, problem.alpha, out=out, **options) is out
    problem.assert_right(out)
    unscaled = flashinfer.mm_fp4(*operands, torch.ones(1, device=device), **options)
    assert torch.equal(flashinfer.mm_fp4(*operands, **options), unscaled)
    assert ng.settings() == before


def test_batch_invariance_is_the_calls_own(device):
    a, w = (
        torch.randn(rows, 4096, device=device) * torch.rand(4096, device=device)
        for rows in (300, 40)
    )
    weights = [part.T for part in flashinfer.nvfp4_quantize(w, 64.0)]

    def multiply(rows, run=lambda function, *args, **kwargs: function(*args, **kwargs), **options):
        codes, scale = flashinfer.fp4_quantize(rows, batch_invariant=True)
        given = codes, weights[0], scale, weights[1], None, torch.float32
        return run(flashinfer.mm_fp4, *given, **options)

    whole = multiply(a, batch_invariant=True)
    for rows in (slice(7, 8), slice(100, 116), slice(30, 130)):
        assert torch.equal(multiply(a[rows], batch_invariant=True), whole[rows])
    for card, m in ((None, 300), ("h100", 1), ("a100", 1)):
        plan = multiply(a[:m], ng.explain, device=card, batch_invariant=True)
        with ng.configure(batch_invariant=True):
            assert plan == multiply(a[:m], ng.explain, device=card)
        assert plan.candidates != multiply(a[:m], ng.explain, device=card).candidates


def test_the_quantisers(device):
    x, g = torch.randn(2, 5, 96).bfloat16().to(device), torch.tensor([512.0], device=device)
    codes, linear = reference.quantize(x, g)

    def assert_gives(pair, layout, transposed=False):
        expected = codes.flatten(0, 1), tile(linear.flatten(0, 1), layout)
        for got, wanted in zip(pair, expected, strict=True):
            assert torch.equal(got.cpu(), wanted.T if transposed else wanted)

    assert_gives(flashinfer.fp4_quantize(x, g), "128x4")
    for quantize in (flashinfer.fp4_quantize, flashinfer.nvfp4_quantize):
        assert_gives(
            quantize(x, g, backend="auto", nvfp4_4over6=None, batch_invariant=True), "128x4"
        )
    assert_gives(flashinfer.nvfp4_quantize(x, 512.0, backend="cute-dsl"), "128x4")
    assert_gives(flashinfer.fp4_quantize(x, g.expand(2, 5), is_sf_8x4_layout=True), "8x4")
    assert_gives(flashinfer.fp4_quantize(x, g, is_sf_swizzled_layout=False), "linear")
    assert_gives(flashinfer.fp4_quantize(x, 1 / g, is_global_scale_inversed=True), "128x4")
    assert_gives(flashinfer.fp4_quantize(x.flatten(0, 1).T, g), "128x4", transposed=True)
    for member, layout in zip(SfLayout, reference.LAYOUTS, strict=True):
        assert_gives(flashinfer.nvfp4_quantize(x, g, member), layout)
    batched = flashinfer.nvfp4_batched_quantize(x, g)
    assert torch.equal(batched[0].cpu(), codes)
    assert torch.equal(batched[1].cpu(), tile(linear, "128x4").flatten(1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("shape", [(130, 6), (2, 7, 5)], ids=str)
def test_block_scale_interleave(device, dtype, shape):
    linear = (torch.rand(shape) * 200 + 1).to(dtype)
    out = flashinfer.nvfp4_block_scale_interleave(linear.to(device).mT.contiguous().mT)
    assert out.dtype == dtype
    assert torch.equal(out.cpu(), tile(linear, "128x4").flatten())
    given = torch.ones_like(out)
    assert flashinfer.block_scale_interleave(linear.to(device), out=given) is given
    assert torch.equal(given, out)
    with pytest.raises(RuntimeError, match="out is"):
        flashinfer.block_scale_interleave(linear.to(device), out=given.expand(2, -1))


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        ("mm_fp4", "block_size", 32),
        ("mm_fp4", "use_nvfp4", False),
        ("mm_fp4", "backend", "trtllm"),
        ("fp4_quantize", "sf_vec_size", 32),
        ("fp4_quantize", "sf_use_ue8m0", True),
        ("fp4_quantize", "backend", "other"),
        ("nvfp4_quantize", "do_shuffle", True),
        ("nvfp4_quantize", "sfLayout", 3),
        ("nvfp4_quantize", "per_token_activation", True),
        ("nvfp4_quantize", "expanded_idx_to_permuted_idx", torch.arange(4)),
        ("nvfp4_quantize", "out_scale", torch.ones(1)),
        ("nvfp4_quantize", "nvfp4_4over6", "mse"),
        ("fp4_quantize", "nvfp4_4over6", "mse"),
        ("nvfp4_batched_quantize", "nvfp4_4over6", "mse"),
        ("nvfp4_batched_quantize", "sf_vec_size", 32),
    ],
)
def test_what_is_not_implemented_is_refused(function, option, value):
    x, g = torch.ones(1, 4, 32).half(), torch.ones(1)
    codes, scale = flashinfer.fp4_quantize(x, g)
    operands = (codes, codes.T, scale, scale.T) if function == "mm_fp4" else (x, g)
    with pytest.raises(RuntimeError, match=f"^{option} is"):
        getattr(flashinfer, function)(*operands, **{option: value})


def test_a_layer_compiles_whole(device):
    def layer(x, g, w, w_scale, workspace):
        a, a_scale = flashinfer.fp4_quantize(x, g)
        out = x.new_empty(len(x), len(w))
        flashinfer.fp4_gemm(a, w, a_scale, w_scale, 1 / g, out, workspace, 1)
        weight_only = ng.nvfp4_gemm(x, None, w, w_scale)
        invariant = flashinfer.mm_fp4(a, w.T, a_scale, w_scale.T, 1 / g, batch_invariant=True)
        return out, invariant, weight_only

    g = torch.tensor(512.0, device=device)
    weight = ng.quantize_nvfp4(torch.randn(24, 64, device=device), g)
    given = torch.randn(5, 64, device=device).bfloat16(), g, *weight, torch.ones(64, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for got, wanted in zip(compiled(*given), layer(*given), strict=True):
        assert torch.equal(got, wanted)
