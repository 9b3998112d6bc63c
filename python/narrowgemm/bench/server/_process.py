"""An engine in a process group of its own, which answers one request at a time."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from narrowgemm.bench.server._options import Contender

_WORKER = Path(__file__).with_name("_worker")
_PACKAGE = "server_bench"
_GRACE_S = 5.0
_POLL_S = 0.2
_LONGEST_ERROR = 400
# Where each run-time compiler keeps its work. The last is the driver's, for PTX.
_CACHES = (
    "VLLM_CACHE_ROOT",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TRTLLM_DG_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "HUMMING_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


class EngineError(RuntimeError):
    """An engine raised, ended or did not answer."""


def _environment(contender: Contender, folder: Path) -> dict[str, str]:
    environment = dict(os.environ, PYTHONUNBUFFERED="1", NARROWGEMM_ENGINES="0")
    environment |= {name: str(folder / "caches" / name.lower()) for name in _CACHES}
    environment |= contender.environment
    paths = (str(folder / "path"), environment.get("PYTHONPATH"))
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class Process:
    """Starts at once, with its caches under `folder` and its output in `log`."""

    def __init__(self, contender: Contender, folder: Path, log: Path) -> None:
        self.log = log
        self.had_caches = any(path.is_file() for path in (folder / "caches").rglob("*"))
        link = folder / "path" / _PACKAGE
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(_WORKER)
        for name in _CACHES:
            (folder / "caches" / name.lower()).mkdir(parents=True, exist_ok=True)

        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", _PACKAGE, str(theirs.fileno())]
        if contender.run is not None:
            command = [sys.executable, "-m", "narrowgemm", "run", *contender.run, "--", *command]
        self.started = time.time()
        with theirs, log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                env=_environment(contender, folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.is_stopped = False

    def ask(self, *request: Any, timeout: float) -> Any:
        """Call a method of the worker's `Workloads`. An engine that takes too long is killed."""
        deadline = time.monotonic() + timeout
        try:
            self._connection.send_bytes(json.dumps(request).encode())
            while not self._connection.poll(_POLL_S):
                if self._child.poll() is not None:  # Its children may hold the socket open.
                    raise EOFError
                if time.monotonic() > deadline:
                    self.kill()
                    raise EngineError(f"it ran out of time; see {self.log}")
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.stop()
            status = self._child.returncode
            raise EngineError(f"it ended with status {status}; see {self.log}") from None
        if "error" in reply:
            cause = " ".join(reply["error"].split())[:_LONGEST_ERROR]
            raise EngineError(f"{cause}; see {self.log}")
        return reply["value"]

    def stop(self) -> None:
        """Let the engine end by itself, and then kill what is left of it."""
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_S)
        self.kill()

    def kill(self) -> None:
        """End the engine, its workers and its compilers now."""
        if not self.is_stopped:
            self.is_stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
