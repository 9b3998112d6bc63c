"""`narrowgemm selftest`."""

import dataclasses
import re

import pytest
import torch

import narrowgemm as ng
from narrowgemm import _selftest
from narrowgemm._selftest import _lora, _products
from narrowgemm.cli import main

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cases():
    return list(_selftest.cases(CPU))


@pytest.fixture
def _few_tokens(monkeypatch):
    monkeypatch.setattr(_products, "_TOKENS", (2,))


def test_it_passes_and_reports_every_operation(device, capsys):
    # Settings that rule kernels out must not hide them, and must survive.
    ng.configure(batch_invariant=True, kernel="cpu_reference")
    before = ng.settings()
    status = main(["selftest", "--device", device])
    output = capsys.readouterr().out
    assert status == 0, output
    assert ng.settings() == before
    assert all(text in output for text in (ng.__version__, torch.__version__, "Passed"))
    for operation in {name for kernel in ng.kernels() for name in kernel.operations}:
        assert re.search(rf"(?m)^{operation} +[1-9]\d* +[1-9]\d* +0\s*$", output), operation


def lacks_code(kernel, model):
    """Whether the build's architectures keep a kernel off a card, as 80 does FP8 instructions."""
    capability, built = ng.device_info(model).capability, ng.cuda_architectures()
    if kernel.name == "sm120_nvfp4":
        return f"{capability}a" not in built and not {"120a", "121a"}.isdisjoint(built)
    serving = [int(each) for each in built if each.isdigit() and int(each) <= capability]
    serving += [capability] * (f"{capability}a" in built)
    return kernel.name == "portable_sm89" and max(serving, default=89) < 89


@pytest.mark.parametrize("model", ["h100", "h20", "a100", "l40s", "rtx5090", "b200"])
def test_the_cases_reach_every_kernel_of_a_card(cases, model):
    unreached = [
        (kernel.name, operation)
        for kernel in _selftest.supported(model)
        if not lacks_code(kernel, model)
        for operation in kernel.operations
        if not any(
            _selftest.labels_of(case, kernel.name, model)
            for case in cases
            if case.operation == operation
        )
    ]
    assert not unreached


def test_every_check_sees_one_wrong_element(cases):
    for case in cases:
        outputs = list(case.run(None))
        assert case.check(outputs) is None, case.name
        for index, output in enumerate(outputs):
            spoilt = output.clone(memory_format=torch.contiguous_format)
            if output.itemsize == 1:
                spoilt.view(torch.uint8).view(-1)[-1] ^= 4
            else:
                spoilt.view(-1)[-1] += output.abs().max()
            assert case.check([*outputs[:index], spoilt, *outputs[index + 1 :]]), case.name


@pytest.mark.usefixtures("_few_tokens")
@pytest.mark.parametrize("fault", ["elements are wrong", "out of luck"])
def test_a_bad_configuration_is_named_and_the_rest_still_run(monkeypatch, capsys, fault):
    right = ng.gemm

    def gemm(x, w, kernel):
        if kernel == "cpu_threaded:level=0,loop=2":
            if fault == "out of luck":
                raise RuntimeError(fault)
            x = -x
        return right(x, w, kernel=kernel)

    monkeypatch.setattr(ng, "gemm", gemm)
    assert main(["selftest", "--device", "cpu"]) == 1
    output, error = capsys.readouterr()
    (line,) = re.findall(r"(?m)^FAILED.*", output)
    assert "gemm: cpu_threaded:level=0,loop=2, M = 2" in line and fault in line
    assert "Passed" not in output and "failed in 1 of" in error


@pytest.mark.usefixtures("_few_tokens")
def test_a_kernel_without_a_case_is_a_failure(monkeypatch, capsys):
    known = ng.kernels()
    reference = next(kernel for kernel in known if kernel.name == "cpu_reference")
    new = dataclasses.replace(reference, name="cpu_new", operations=("new_operation",))
    monkeypatch.setattr(ng, "kernels", lambda: [*known, new])
    monkeypatch.setattr(_lora, "cases", lambda device: [])
    assert main(["selftest", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "FAILED new_operation: cpu_new: no case" in output
    assert "FAILED lora_shrink: cpu_lora_shrink_threaded: no case" in output
