"""The device, versions and method that a run's figures belong to."""

import dataclasses
import datetime
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm.bench import _harness


def pick_device(name: str | None) -> torch.device:
    """Return the named device, or the best one present."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise ValueError(f"device is {name!r}; this machine has {', '.join(known)}")
    return (
        torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)
    )


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def _processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"(?m)^model name\s*: (.+)", listing.read_text())
    return named[1] if named else platform.machine()


def describe(harness: _harness.Harness) -> dict[str, Any]:
    """Return what a reader needs to repeat the run."""
    versions = {
        "narrowgemm": ng.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    method: dict[str, Any] = {"timer": "loop", "rounds": harness.rounds, "statistic": "median"}
    if harness.on_gpu:
        versions |= {"cuda": str(torch.version.cuda), "driver": _driver_version()}
        method |= {
            "timer": "CUDA graph",
            "least_calls": _harness.MIN_CALLS,
            "least_calls_of_largest": _harness.MIN_CALLS_OF_LARGEST,
            "rotated_mib": _harness.ROTATED_BYTES >> 20,
            "pause_ms": _harness.PAUSE_S * 1e3,
        }
    return {
        "date": datetime.date.today().isoformat(),
        "device": dataclasses.asdict(ng.device_info(harness.device)),
        "host": {"processor": _processor_name(), "threads": torch.get_num_threads()},
        "versions": versions,
        "settings": dataclasses.asdict(ng.settings()),
        "method": method,
    }
