"""Devices, markers and clean-up for every test."""

import dataclasses
import os

import pytest
import torch

import narrowgemm as ng

MARKERS = {
    "gpu": "needs a CUDA device",
    "hopper": "needs a device of compute capability 9.0; implies gpu",
    "memcheck": "small enough to run under compute-sanitizer",
}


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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _restore_settings():
    deterministic = torch.are_deterministic_algorithms_enabled()
    with ng.configure(**dataclasses.asdict(ng.settings())):
        yield
    if torch.are_deterministic_algorithms_enabled() != deterministic:
        torch.use_deterministic_algorithms(deterministic)


@pytest.fixture(autouse=True)
def _leave_a_lost_context(request):
    """A fault on the GPU fails every later CUDA call of the process, which would bury its cause."""
    yield
    if not (request.node.get_closest_marker("gpu") and torch.cuda.is_initialized()):
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist blames this test and gives the others to a new worker.
        request.session.shouldstop = f"{request.node.nodeid} lost the CUDA context: {error}"
        raise
