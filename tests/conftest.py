"""Devices, markers and clean-up for every test."""

import collections
import dataclasses
import gc
import os

import pytest
import torch

import narrowgemm as ng
from sweep import Family, families

MARKERS = {
    "gpu": "needs a CUDA device",
    "hopper": "needs a device of compute capability 9.0; implies gpu",
    "memcheck": "small enough to run under compute-sanitizer",
    "soak": "keeps the GPU busy for seconds, and is quickest with the GPU to itself",
    "huge": "takes up to 16 GB of GPU memory",
}

collect_ignore = ["servers"]  # They take minutes, so they run only when named.

# Replacing a worker takes seconds, and by then the fault has been described.
MAX_LOST_CONTEXTS = 3


def pytest_addoption(parser):
    parser.addoption("--random-calls", type=int, default=600, help="how many, on each device")
    parser.addoption("--first-seed", type=int, default=0, help="of the random calls")
    parser.addoption("--all-families", action="store_true", help="of transformers, not a sample")


def pytest_terminal_summary(terminalreporter):
    """Add up what the tests have counted with `record_property("tally", {what: count})`."""
    total = collections.Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            total.update(dict(report.user_properties).get("tally", {}))
    for what, count in sorted(total.items()):
        terminalreporter.write_line(f"{what}: {count}")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # Workers that each start a thread per core spend their time waiting for one another.
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish():
    gc.freeze()  # `quantize_` searches the collector's objects, most of which are from imports.


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=families())
def family(request, lost_contexts):
    return Family(request.param, stepwise=lost_contexts > 0)


@pytest.fixture(autouse=True)
def _restore_settings():
    deterministic = torch.are_deterministic_algorithms_enabled()
    with ng.configure(**dataclasses.asdict(ng.settings())):
        yield
    if torch.are_deterministic_algorithms_enabled() != deterministic:
        torch.use_deterministic_algorithms(deterministic)


@pytest.fixture(autouse=True)
def lost_contexts(request, tmp_path_factory):
    """How often the GPU has faulted in this run under this test's kernel family, or its function.

    A fault fails every later CUDA call of the process, which would bury its cause. So an xdist
    worker makes way for a new one, and a plain run stops.
    """
    if not request.node.get_closest_marker("gpu"):
        yield 0
        return
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    suspect = parameters.get("family", request.node.originalname)
    tally = tmp_path_factory.getbasetemp().parent / f"lost-contexts-{suspect}"
    in_worker = "PYTEST_XDIST_WORKER" in os.environ
    count = tally.stat().st_size if in_worker and tally.exists() else 0
    if count >= MAX_LOST_CONTEXTS:
        pytest.skip(f"the GPU has faulted {count} times under {suspect}")
    yield count
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if not in_worker:
            request.session.shouldstop = f"the GPU faulted in {request.node.nodeid}"
            raise
        with tally.open("a") as file:
            file.write("x")
        os._exit(1)
    # Workers share the GPU, so none may hoard what a large test has freed.
    if torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()
