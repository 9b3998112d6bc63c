"""Reads the kernels of a library or an object file, and compares two builds of one."""

import difflib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

IDENTICAL, SAME_LOOP, CHANGED = "identical", "same main loop", "changed"

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", re.MULTILINE)
# Bank 0 holds the parameters, and bank 4 the addresses of global variables.
_OFFSET = re.compile(r"c\[0x[04]\]\[[^]]*\]")
_BRANCH = re.compile(r"\bBRA\b.* 0x([0-9a-f]+)$")
# ptxas spells these either way, to balance two pipes, and an edit elsewhere can tip its choice.
_SYNONYMS = {
    "IMAD.MOV": "MOV",
    "IMAD.MOV.U32": "MOV",
    "IMAD.IADD": "IADD3",
    "VIADD": "IADD3",
    "IMAD.X": "IADD3.X",
    "IMAD.SHL.U32": "SHF.L.U32",
}


def cache() -> Path:
    """Return the folder that keeps disassembly and builds. Deleting it loses only time."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "narrowgemm-tools"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _search_path() -> str:
    """A CUDA installation may have the compiler without the disassembler."""
    if shutil.which("cuobjdump") and shutil.which("nvdisasm"):
        return os.environ["PATH"]
    programs = cache() / "disassembler/nvidia/cu13/bin"
    if not programs.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        packages = ["nvidia-cuda-cuobjdump==13.*", "nvidia-cuda-nvdisasm==13.*"]
        subprocess.run([*install, "--target", cache() / "disassembler", *packages], check=True)
    return f"{programs}{os.pathsep}{os.environ['PATH']}"


def _output(*command: str | Path, cwd: Path | None = None) -> str:
    environment = os.environ | {"PATH": _search_path()}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


class Instruction(NamedTuple):
    """One line of SASS."""

    address: int
    text: str

    @property
    def opcode(self) -> str:
        """With its modifiers, and without its predicate."""
        spelled = self.text.split()[self.text.startswith("@")]
        return _SYNONYMS.get(spelled, spelled)


@functools.lru_cache(maxsize=4)
def _disassemble(cubin: Path) -> dict[str, str]:
    """Return each function's listing. The cache goes by content, so a file may move."""
    kept = cache() / f"{hashlib.sha256(cubin.read_bytes()).hexdigest()}.sass"
    if not kept.exists():
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_text(re.sub(r" */\* 0x\w+ \*/", "", _output("cuobjdump", "-sass", cubin)))
        partial.replace(kept)
    parts = re.split(r"Function : (\S+)", kept.read_text())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@dataclass(frozen=True)
class Kernel:
    """A kernel for one architecture. `name` is qualified, and has no parameters."""

    name: str
    architecture: str
    registers: int
    symbol: str
    cubin: Path

    def code(self) -> list[Instruction]:
        """Return the instructions, less the padding at the end."""
        lines = _INSTRUCTION.findall(_disassemble(self.cubin)[self.symbol])
        while lines[-1][1] == "NOP":
            lines.pop()
        return [Instruction(int(address, 16), text) for address, text in lines]


def _plain_name(demangled: str) -> str:
    name = demangled.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.sub(r"\([\w:]+\)(?=\d)|(?<=\d)u?l*(?=[,>])", "", name)
    return name.partition("(")[0].removeprefix("ng::")


def read_kernels(binary: Path, work: Path) -> list[Kernel]:
    """List the kernels of `binary`, whose cubins are unpacked under `work`."""
    folder = Path(tempfile.mkdtemp(dir=work))
    if b".nv_fatbin" in binary.read_bytes():
        _output("cuobjdump", "-xelf", "all", binary.resolve(), cwd=folder)
    kernels = []
    for cubin in sorted(folder.iterdir()):
        architecture = cubin.name.split(".")[-2]
        usage = re.findall(
            r"Function (\S+):\s+REG:(\d+)", _output("cuobjdump", "-res-usage", cubin)
        )
        if not usage:
            continue
        names = _output("c++filt", *(symbol for symbol, _ in usage)).splitlines()
        for name, (symbol, registers) in zip(names, usage, strict=True):
            kernels.append(Kernel(_plain_name(name), architecture, int(registers), symbol, cubin))
    return kernels


def _unqualified(name: str) -> str:
    function, bracket, arguments = name.partition("<")
    return function.rpartition("::")[2] + bracket + arguments


def _numbers(name: str) -> str:
    return " ".join(re.findall(r"\b(?:\d+|true|false)\b", name))


def pair(old: Sequence[Kernel], new: Sequence[Kernel]) -> dict[Kernel, Kernel]:
    """Find each new kernel's old self.

    That is the one of its name; or else of its name in another namespace; or else the one with
    the nearest name among those with the same numbers as template arguments.
    """
    pairs: dict[Kernel, Kernel] = {}
    free = list(old)
    stages: list[tuple[Callable[[str], str], float]] = [
        (str, 0),
        (_unqualified, 0),
        (_numbers, 0.7),
    ]
    for key, least_likeness in stages:
        for kernel in (each for each in new if each not in pairs):
            alike = {
                other.name: other
                for other in free
                if other.architecture == kernel.architecture and key(other.name) == key(kernel.name)
            }
            if nearest := difflib.get_close_matches(kernel.name, alike, 1, least_likeness):
                pairs[kernel] = alike[nearest[0]]
                free.remove(pairs[kernel])
    return pairs


def _without_offsets(code: Sequence[Instruction]) -> list[str]:
    """Number the offsets by first use, so that reading another parameter is still a change."""
    seen: dict[str, str] = {}
    return [
        _OFFSET.sub(lambda found: seen.setdefault(found[0], f"c{len(seen)}"), each.text)
        for each in code
    ]


def _loops(code: Sequence[Instruction]) -> Iterator[range]:
    """Yield the indices of each loop's instructions."""
    index = {each.address: i for i, each in enumerate(code)}
    last_back = -2
    for i, each in enumerate(code):
        branch = _BRANCH.search(each.text)
        if not branch or (start := index[int(branch[1], 16)]) >= i:
            continue
        # ptxas moves a barrier's retries to the end, and the jump back from there is no loop.
        if each.text.startswith("@") or last_back != i - 1:
            yield range(start, i + 1)
        last_back = i


def main_loop(code: Sequence[Instruction]) -> Counter[str]:
    """Count the opcodes of the innermost loops that hold an MMA, or of all if none does."""
    loops = list(_loops(code))
    products = [i for i, each in enumerate(code) if "MMA." in each.opcode[:8]]
    loops = [loop for loop in loops if any(i in loop for i in products)] or loops
    inner = [a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops)]
    return Counter(code[i].opcode for i in set().union(*inner))


def _spills(code: Sequence[Instruction]) -> int:
    return sum(each.opcode.startswith("STL") for each in code)


def compare(old: Kernel, new: Kernel) -> tuple[str, str]:
    """Return the verdict, and the figures behind it."""
    before, after = old.code(), new.code()
    old_loop, new_loop = main_loop(before), main_loop(after)
    figures = {
        "registers": (old.registers, new.registers),
        "spills": (_spills(before), _spills(after)),
        "instructions": (len(before), len(after)),
        "main loop": (old_loop.total(), new_loop.total()),
    }
    text = ", ".join(
        f"{what} {a}" + (f" -> {b}" if a != b else "") for what, (a, b) in figures.items()
    )
    if old.registers == new.registers and _without_offsets(before) == _without_offsets(after):
        return IDENTICAL, text
    no_larger = new.registers <= old.registers and _spills(after) <= _spills(before)
    if old_loop and old_loop == new_loop and no_larger:
        return SAME_LOOP, text
    new_loop.subtract(old_loop)
    largest = sorted(new_loop.items(), key=lambda item: (-abs(item[1]), item[0]))[:6]
    changes = ", ".join(f"{count:+} {opcode}" for opcode, count in largest if count)
    return CHANGED, text + (f" ({changes})" if changes else "")
