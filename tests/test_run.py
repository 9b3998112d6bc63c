"""`narrowgemm run`, with small programs in place of an engine."""

import fcntl
import os
import signal
import subprocess
import sys
import termios
import textwrap

import pytest

from front_support import python_environment, run_python
from narrowgemm.cli import main

NO_CALL = "narrowgemm: this run made no call of ours"

PRODUCT = """
import deep_gemm, torch
from front_support import assert_product, product
x, x_scale, w, w_scale = product("cpu")
d = torch.empty(5, 192, dtype=torch.bfloat16)
result = deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), d)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Run Python code, given files that hide installed ones. Return its status, output and log."""
    paths = (str(tmp_path), python_environment()["PYTHONPATH"])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))

    def run(code, *options, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        status = main(["run", *options, "--", sys.executable, "-c", textwrap.dedent(code)])
        return status, *capfd.readouterr()

    return run


def test_a_grandchild_runs_our_kernels(run):
    child = f"""{PRODUCT}
assert_product(d, x, x_scale, w, w_scale)
import deep_gemm.utils.layout, narrowgemm
from deep_gemm.testing import calc_diff
print(narrowgemm.settings().batch_invariant, flush=True)
import os; os._exit(0)
"""
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    broken = {"deep_gemm/__init__.py": "raise RuntimeError('no toolkit')"}
    status, out, log = run(code, "--batch-invariant", "--log-level", "debug", files=broken)
    assert (status, out) == (0, "True\n"), log
    assert "the installed deep_gemm does not import: no toolkit" in log
    assert "fp8_block_gemm with M = 5, N = 192, K = 384 runs cpu_" in log
    assert log.endswith("narrowgemm: this run used fp8_gemm_nt\n")


def test_a_real_deep_gemm_keeps_its_files_and_untuned_devices(run, tmp_path):
    real = {
        "deep_gemm/__init__.py": "fp8_gemm_nt = lambda *args: 'real'",
        "deep_gemm/mega.py": "SymmBuffer = 1",
    }
    code = f"""
import importlib.util
print(importlib.util.find_spec("deep_gemm").origin)
{PRODUCT}
from deep_gemm.mega import SymmBuffer
print(result)
"""
    status, out, log = run(code, files=real)
    assert (status, out.split()) == (0, [str(tmp_path / "deep_gemm/__init__.py"), "real"]), log
    assert "deep_gemm: took over 1 of its GEMMs; the rest stays with" in log
    assert "fp8_gemm_nt leaves to the original all calls on cpu" in log
    assert NO_CALL in log


def test_another_program_is_left_alone(run):
    code = "import sys, sitecustomize as s; print(s.mine, 'torch' in sys.modules); sys.exit(7)"
    status, out, log = run(code, files={"sitecustomize.py": "mine = 3"})
    assert (status, out) == (7, "3 False\n")
    assert log.startswith(NO_CALL)


def test_a_python_that_cannot_load_us_keeps_its_deep_gemm(run):
    files = {"torch.py": "__version__ = '2.4.0'", "deep_gemm.py": "fp8_gemm_nt = 'real'"}
    status, out, log = run("import deep_gemm; print(deep_gemm.fp8_gemm_nt)", files=files)
    assert (status, out) == (0, "real\n")
    assert "narrowgemm: deep_gemm stays as it is" in log


def test_installing_changes_nothing():
    code = """
import sys
from narrowgemm.integrations import _sglang, _tokenspeed
before = set(sys.modules)
_sglang.register(), _tokenspeed.register()
print(set(sys.modules) - before, "deep_gemm" in before)
"""
    assert run_python(code, NARROWGEMM_ENGINES="") == "set() False"


def test_options_after_the_command_are_its_own(capfd):
    assert main(["run", "echo", "--force", "--help"]) == 0
    assert capfd.readouterr().out == "--force --help\n"


def test_errors(capfd, monkeypatch):
    assert main(["run"]) == 2
    assert main(["run", "--", "no-such-program"]) == 1
    assert "cannot run 'no-such-program': No such file" in capfd.readouterr().err
    monkeypatch.setenv("NARROWGEMM_LOG_LEVEL", "loud")
    assert main(["run", "--", "true"]) == 1
    assert "NARROWGEMM_LOG_LEVEL is 'loud'; it should be one of" in capfd.readouterr().err


def test_signals_reach_the_command():
    assert main(["run", "--", "sh", "-c", "kill -KILL $$"]) == 128 + signal.SIGKILL

    script = "trap 'echo term' TERM; echo ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "narrowgemm", "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, env=python_environment(), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            process.terminate()
            assert process.stdout.readline() == b"term\n"
        finally:
            process.kill()
        # The pipe closes only when the shell has gone too.
        assert process.communicate(timeout=10)[0] == b""


# It reports each signal with its sender, so one that was passed on shows even beside the original.
LISTENER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while True:
    info = signal.sigwaitinfo(signal.valid_signals())
    print(info.si_signo, "forwarded" if info.si_pid == os.getppid() else "direct", flush=True)
    if info.si_signo == signal.SIGHUP and info.si_pid == os.getppid():
        raise SystemExit(3)
"""


@pytest.mark.timeout(120)
def test_each_signal_arrives_once_in_a_terminals_foreground():
    keyboard, terminal = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "narrowgemm", "run", "--", sys.executable, "-S", "-c", LISTENER],
        env=python_environment(),
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:

        def expect(number, how):
            assert process.stdout.readline() == f"{int(number)} {how}\n"
            # A second copy would come before this.
            process.send_signal(signal.SIGRTMIN)
            assert process.stdout.readline() == f"{int(signal.SIGRTMIN)} forwarded\n"

        try:
            assert process.stdout.readline() == "ready\n"
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1):
                process.send_signal(number)
                expect(number, "forwarded")
                os.killpg(process.pid, number)
                expect(number, "direct")
            for key, number in ((b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT)):
                os.write(keyboard, key)
                expect(number, "direct")
                process.send_signal(number)
                expect(number, "forwarded")
            # A terminal that goes away tells only its session's leader.
            os.close(keyboard)
            assert process.wait() == 3
        finally:
            process.kill()
            os.close(terminal)
