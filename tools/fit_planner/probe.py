"""Builds `probe.cpp` with the planners' own sources, and asks it for estimates."""

import ctypes
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from narrowgemm._registry import describe
from tools.fit_planner.problems import Problem
from tools.fit_planner.tables import ROOT, Table

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]

SOURCE = Path(__file__).with_suffix(".cpp")
COMPILER = (
    *os.environ.get("CXX", "c++").split(),
    *("-std=c++20", "-O2", "-fPIC", "-ffp-contract=off", "-fno-semantic-interposition"),
    # GCC warns of each table, that it is both `extern "C"` and initialised.
    *("-DNG_FITTING", "-w", f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}"),
)


def build(folder: Path) -> Path:
    """Compile the shared library in `folder`, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    src = ROOT / "src"
    sources = [SOURCE, src / "core/status.cpp", src / "registry/label.cpp"]
    sources += sorted((src / "cuda/sm90").rglob("*.cpp"))
    objects = [folder / f"{source.parent.name}_{source.stem}.o" for source in sources]
    commands = [[*COMPILER, "-c", s, "-o", o] for s, o in zip(sources, objects, strict=True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))
    library = folder / "probe.so"
    subprocess.check_call([*COMPILER, "-shared", *objects, "-o", library])
    return library


class Probe:
    """The cost models, for one model of card and under constants that can be changed."""

    def __init__(self, library: Path, tables: Sequence[Table], card: str) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.add_problem.restype = ctypes.c_char_p
        self._library.set_device(ctypes.byref(describe(card)))
        self._count = 0
        self.constants: dict[str, Floats] = {
            table.variable: np.ctypeslib.as_array(
                (ctypes.c_double * len(table.values)).in_dll(self._library, table.variable)
            )
            for table in tables
        }
        """The tables themselves, by their variables' names."""

    def add(self, problem: Problem) -> dict[str, int]:
        """Return the number of each candidate by its label, in the planner's order for ties."""
        labels = self._library.add_problem(problem.kind.encode(), *problem[1:]).decode().split()
        first, self._count = self._count, self._count + len(labels)
        return {label: first + index for index, label in enumerate(labels)}

    def estimate(self, numbers: Numbers) -> Floats:
        """Return the µs of those candidates."""
        numbers, us = np.ascontiguousarray(numbers, np.int64), np.empty(len(numbers))
        self._library.estimate(numbers.ctypes, ctypes.c_size_t(len(numbers)), us.ctypes)
        return us
