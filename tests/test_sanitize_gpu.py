"""The part of `make sanitize-gpu` that needs no GPU."""

import re

import pytest

import sanitize_gpu

HEAD, CALL = "========= COMPUTE-SANITIZER", ["start a:split=2 for a", "done a"]
NO_ERRORS = "========= ERROR SUMMARY: 0 errors"
NO_HAZARDS = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"


def test_the_plan_reaches_every_kernel_and_its_clusters():
    jobs = sanitize_gpu.plan("h100")
    assert not sanitize_gpu.unreached(jobs, "h100")
    for call in (sanitize_gpu.call_of(job.form, job.tokens) for job in jobs):
        assert call.fault(call.arguments), f"this {call.operator} has nothing to do"
    features = {(job.variant, job.feature) for job in jobs}
    for variant in {job.variant for job in jobs if re.fullmatch(r"sm90_[dts]\w+", job.variant)}:
        assert (variant, "split" if variant.startswith("sm90_s") else "multicast") in features
    grouped = {job.label for job in jobs if job.variant.endswith("in groups")}
    for loop in ("sm90_nvfp4_stream", "sm90_nvfp4_tile"):
        assert any(label.startswith(loop) for label in grouped), loop


@pytest.mark.parametrize("summary", [NO_ERRORS, NO_HAZARDS])
def test_a_clean_output_passes(summary):
    assert not sanitize_gpu.findings(0, [HEAD, *CALL, summary])


@pytest.mark.parametrize(
    ("status", "lines"),
    [
        (0, ["========= ERROR SUMMARY: 10 errors"]),
        (0, ["========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"]),
        (0, ["========= Warning: Detected overflow of tracked barriers", NO_ERRORS]),
        (0, ["wrong out: 1 of 2 are wrong", NO_ERRORS]),
        (0, []),
        (1, [NO_ERRORS]),
        (None, []),
    ],
)
def test_anything_else_is_a_finding(status, lines):
    assert sanitize_gpu.findings(status, [HEAD, *CALL, *lines])
