"""The benchmark's harness, suites and reports."""

import contextlib
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import narrowgemm as ng
from narrowgemm import bench
from narrowgemm.bench import Case, Options, Results, Timing, _quantize, _report, _variants
from narrowgemm.bench._block_operands import each_problem
from narrowgemm.bench._expert_layers import Model
from narrowgemm.bench._harness import Contender, Harness, Rotation

CPU = torch.device("cpu")
TURN = Rotation(copies=2, calls=4)


def small(device, **changes):
    # On a GPU, a larger weight needs fewer copies and so a shorter graph.
    shape = (320, 512) if device == "cpu" else (2112, 7168)
    return Options(**{"device": device, "tokens": [5], "shapes": [shape], "rounds": 1, **changes})


def rows_of(results, title):
    (table,) = [table for table in _report.tables(results) if table.title.startswith(title)]
    return [list(row) for row in table.rows]


def filler(name, out, value=1.0, seconds=0.0, label=None):
    def call(_):
        time.sleep(seconds)
        return (out.fill_(value),)

    return Contender(name, call, lambda o: None if (o[0] == 1).all() else "not 1", label=label)


@pytest.mark.parametrize(
    ("n", "k", "m", "copies", "calls"),
    [
        (576, 7168, 1, 66, 66),
        (7168, 2048, 1, 19, 38),
        (7168, 16384, 1, 3, 21),
        (7168, 16384, 4096, 3, 6),
    ],
)
def test_a_graph_makes_whole_turns_over_256_mib(n, k, m, copies, calls):
    harness = Harness(torch.device("cuda"), 1)
    assert harness.rotation(harness.copies(n * k), 2 * m * n * k) == Rotation(copies, calls)


def test_calls_rotate_under_their_setting_and_contenders_take_turns():
    log, out = [], torch.zeros(1)

    def logged(name):
        state = []

        @contextlib.contextmanager
        def setting():
            state.append(name)
            yield
            state.pop()

        return Contender(
            name, lambda i: log.append(f"{state[0]}{i}") or (out,), lambda _: None, setting
        )

    Harness(CPU, 2).race([logged("a"), logged("b")], TURN)
    assert log[-16:] == ["a0", "a1", "a0", "a1", "b0", "b1", "b0", "b1"] * 2


def test_failing_and_wrong_contenders_are_recorded_and_the_rest_run(device):
    harness = Harness(torch.device(device), 1)
    out = torch.zeros(4, device=device)

    def fail_on_second_copy(i):
        if i == 1:
            raise KeyError("no kernel")
        return (out.fill_(1),)

    right = filler("right", out)
    contenders = [
        Contender("broken", fail_on_second_copy, right.check),
        filler("wrong", out, 2.0),
        right,
        Contender("idle", lambda _: (out.mul_(1),), right.check),
    ]
    with harness.running():
        times = harness.race(contenders, TURN)
    assert times["right"].valid_us > 0
    assert (times["broken"].us, times["broken"].error) == (None, "KeyError: 'no kernel'")
    assert (times["wrong"].valid_us, times["wrong"].error) == (None, "not 1")
    assert times["idle"].error == "not 1", "it passed on what another contender wrote"


def test_a_peer_races_at_its_fastest_right_setting():
    out = torch.zeros(1)
    settings = [
        filler("peer", out, seconds=0.03, label="slow"),
        filler("peer", out, seconds=0.002, label="fast"),
        filler("peer", out, value=2.0, label="fastest but wrong"),
    ]
    timing = Harness(CPU, 3).race(settings, TURN)["peer"]
    assert timing.label == "fast"
    assert 2000 <= timing.us < 30000


def test_the_gemm_check_finds_a_wrong_element_and_an_unwritten_one():
    (operands,) = each_problem(Harness(CPU, 1), [(200, 136, 256)])
    (out,) = operands.ours().call(0)
    assert operands.check([out]) is None

    wrong = out.clone()
    wrong[199, 135] += 1
    assert "column 135" in operands.check([wrong])
    unsampled = min(set(range(200)) - set(operands.rows.tolist()))
    out[unsampled, 7] = torch.nan
    assert f"[{unsampled}, 7]" in operands.check([out])


@pytest.mark.parametrize(("granularity", "block"), [("block", (128, 128)), ("group", (1, 128))])
def test_the_quantiser_check_finds_wrong_scales_and_codes(granularity, block):
    x = torch.randn(500, 200, generator=torch.Generator().manual_seed(0))
    codes, scale = ng.quantize_fp8(x, granularity)
    assert _quantize._check(x, block, (codes, scale)) is None
    assert "scale" in _quantize._check(x, block, (codes, scale * 1.01))
    codes.view(torch.uint8)[0, 0] = 127
    assert "unwritten" in _quantize._check(x, block, (codes, scale))
    codes.view(torch.uint8)[-1, -1] ^= 2
    assert "half an ulp" in _quantize._check(x, block, (codes, scale))


@pytest.mark.parametrize(
    ("suite", "name", "contenders"),
    [
        (
            "dense",
            "dense",
            ["narrowgemm", "batch-invariant", "constant weights, PDL", "narrowgemm, PDL"],
        ),
        ("model", "model", ["narrowgemm", "narrowgemm, PDL"]),
        ("quantize", "quantize", ["narrowgemm", "copy"]),
        ("quantize", "fused quantize", ["narrowgemm", "unfused", "copy"]),
        ("mlp", "mlp", ["narrowgemm", "residual first", "unfused"]),
        ("shapes", "shapes", ["narrowgemm"]),
        ("host", "module", ["narrowgemm", "torch BF16"]),
        ("nvfp4", "nvfp4", ["W4A4", "W4A16", "torch BF16"]),
        ("formats", "formats", ["MXFP4", "MXFP4 W4A8", "INT4", "MXFP8", "torch BF16"]),
        ("nvfp4", "nvfp4 quantize", ["narrowgemm", "copy"]),
        ("host", "host", ["narrowgemm", "compat.deep_gemm"]),
        ("host", "first call", ["narrowgemm"]),
        ("planner", "variants", ["chosen"]),
    ],
)
def test_a_suite_times_its_contenders(device, tmp_path, suite, name, contenders):
    before = ng.settings()
    results = bench.run([suite], small(device, limit=3), path=tmp_path / "run.json")
    assert results.stopped is None
    cases = [case for case in results.cases if case.suite == name]
    assert cases
    for case in cases:
        assert all(case.us(contender) for contender in contenders), case
        if device == "cpu":
            assert all(timing.valid_us for timing in case.times.values()), case
    assert ng.settings() == before
    saved = Results.load(tmp_path / "run.json")
    assert (saved.cases, saved.stopped) == (results.cases, None)
    assert saved.environment["versions"]["torch"] == torch.__version__
    assert "| --- |" in _report.markdown(saved)


@pytest.mark.parametrize("suite", ["dense", "model", "linear", "experts"])
def test_a_brief_run_has_only_our_defaults(suite):
    results = bench.run([suite], small("cpu", brief=True))
    assert results.stopped is None
    assert {name for case in results.cases for name in case.times} - {"torch BF16"} == {
        "narrowgemm"
    }


def test_skewed_routing_favours_few_experts_and_repeats_none():
    model = Model("any", 64, 4, 128, 128)
    even, skewed = (model.route(2000, skewed) for skewed in (False, True))
    assert (skewed.sort().values.diff() > 0).all()
    assert even.flatten().bincount().max() < 200 < 1000 < skewed.flatten().bincount().max()


def test_variants_record_every_candidate_with_its_estimate():
    (case,) = bench.run(["dense"], small("cpu", variants=True, limit=0)).cases
    (operands,) = each_problem(Harness(CPU, 1), [(5, 320, 512)])
    explanation = operands.explain()
    assert [v.label for v in case.variants] == [c.label for c in explanation.candidates]
    for variant, candidate in zip(case.variants, explanation.candidates, strict=True):
        assert variant.valid_us > 0
        assert variant.estimated_us == pytest.approx(candidate.estimated_us, abs=1e-3)
    assert case.times["chosen"].label == explanation.label


def test_a_script_names_its_own_problems_and_labels():
    def labels(m, n, k):
        return ["no_such_kernel", "cpu_reference"] if (m, n, k) == (3, 64, 128) else []

    results = bench.time_variants([(3, 64, 128), (9, 72, 256)], labels, small("cpu"))
    first, second = ({v.label: v for v in case.variants} for case in results.cases)
    assert "no_such_kernel" in first["no_such_kernel"].error
    assert first["cpu_reference"].valid_us > 0
    assert list(second) == [results.cases[1].times["chosen"].label]
    assert rows_of(results, "Contenders that failed")[0][:3] == [
        "no_such_kernel",
        "1",
        "3 x 64 x 128",
    ]


def test_the_shortlist_adds_each_near_kernels_best():
    estimates = {"a:s=1": 10, "a:s=2": 11, "a:s=3": 12, "b:s=1": 13, "b:s=2": 14, "c": 99}
    explanation = SimpleNamespace(
        candidates=[
            SimpleNamespace(label=label, kernel=label[0], estimated_us=us)
            for label, us in estimates.items()
        ]
    )
    assert _variants.shortlist(explanation, 2) == ["a:s=1", "a:s=2", "b:s=1"]
    assert _variants.shortlist(explanation, 0) == list(estimates)


def test_an_interrupted_run_keeps_its_cases(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    bench.run(["dense"], small("cpu", tokens=[1, 2]), path=tmp_path / "run.json", on_case=interrupt)
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["stopped"] == "interrupted"
    assert [case["problem"] for case in saved["cases"]] == [{"m": 1, "n": 320, "k": 512}]


def test_the_summary_gives_geometric_means_and_leaves_out_wrong_results():
    def case(m, n, ours, peer):
        return Case(
            "dense", {"m": m, "n": n, "k": 8}, {"narrowgemm": ours, "DeepGEMM": Timing(peer)}
        )

    cases = [
        case(1, 1, Timing(1.0), 8.0),
        case(16, 2, Timing(2.0), 1.0),
        case(16, 3, Timing(0.01, error="wrong"), 1.0),
        case(4096, 4, Timing(4.0), 1.0),
    ]
    rows = rows_of(Results({}, cases), "Dense block FP8: peer")
    assert [row[1:] for row in rows if row[0] == "DeepGEMM / narrowgemm"] == [
        ["M ≤ 16", "2 of 3", "2.00", "0.50", "16 x 2 x 8"],
        ["M > 1024", "1 of 1", "0.25", "0.25", "4096 x 4 x 8"],
        ["all", "3 of 4", "1.00", "0.25", "4096 x 4 x 8"],
    ]


def test_the_fastest_peer_is_chosen_case_by_case_among_the_right_ones():
    def case(m, **peers):
        times = {"narrowgemm": Timing(2.0), "narrowgemm, PDL": Timing(1.0), **peers}
        return Case("dense", {"m": m, "n": 8, "k": 8}, times)

    cases = [
        case(1, DeepGEMM=Timing(9.0), FlashInfer=Timing(8.0)),
        case(16, DeepGEMM=Timing(2.0), FlashInfer=Timing(3.0), cuBLASLt=Timing(0.1, error="wrong")),
    ]
    rows = rows_of(Results({}, cases), "Dense block FP8: peer")
    assert {row[0]: row[3:5] for row in rows if row[0].startswith("fastest")} == {
        "fastest peer / narrowgemm": ["2.00", "1.00"],
        "fastest peer / narrowgemm, PDL": ["4.00", "2.00"],
    }


@pytest.mark.parametrize(
    "suite",
    ["dense", "model", "scaled", "skinny", "grouped", "experts", "nvfp4", "lora", "quantize"],
)
def test_pdl_is_on_only_for_contenders_that_say_so(monkeypatch, suite):
    seen = {}

    def race(self, contenders, rotation, brisk=False):
        for contender in contenders:
            with contender.setting():
                seen[contender.name] = ng.settings().dependent_launch
        return {}

    monkeypatch.setattr(Harness, "race", race)
    with ng.configure(dependent_launch=True):
        assert bench.run([suite], small("cpu", shapes=[(128, 256)])).stopped is None
    assert seen.keys() >= {"narrowgemm", "narrowgemm, PDL"}
    assert seen == {name: name.endswith(", PDL") or "auto" for name in seen}


RECORDED = sorted((Path(__file__).parents[1] / "docs" / "results").glob("*.json"))


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_every_recorded_contender_is_printed(path):
    results = Results.load(path)
    tables = _report.tables(results)
    cells = {cell for table in tables for row in (table.header, *table.rows) for cell in row}
    untabled = ("floor", "variants")  # These name no contender in a column of its own.
    assert tables
    assert {name for c in results.cases if c.suite not in untabled for name in c.times} <= cells


def test_the_planners_share_counts_choices_within_7_percent():
    cases = [
        Case(
            "variants", {"m": m, "n": 8, "k": 8}, {"chosen": Timing(us, "a"), "b": Timing(100, "b")}
        )
        for m, us in enumerate([90, 100, 106.9, 107.5], start=1)
    ]
    assert rows_of(Results({}, cases), "The planner's choices") == [
        ["M ≤ 16", "4", "75.0%", "1.07", "4 x 8 x 8"]
    ]
