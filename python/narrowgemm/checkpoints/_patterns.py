"""Matches the regular expressions that a file holds, in bounded time and memory."""

import re
import reprlib
import sys
import time
import warnings
from typing import Any

import regex  # type: ignore[import-untyped]

if sys.version_info >= (3, 11):
    from re import _parser  # type: ignore[attr-defined]
else:
    import sre_parse as _parser

# Seconds of this thread's CPU time, so that a busy machine refuses nothing. Work draws on the
# budget, and each step puts back several times what an ordinary one takes.
_BUDGET, _PER_MATCH, _PER_PATTERN = 1.0, 20e-6, 1e-3
# Compiling has no timeout, so what goes into it is bounded.
_MAX_SIZE, _MAX_PATTERNS = 20_000, 10_000
# Plain text to `re`, but fuzzy matching and POSIX classes to `regex`. Escapes are passed over.
_EXTENSIONS = re.compile(r"\\N\{|\\.|(\{(?!\d*,?\d*\})|(?<=\[):)", re.DOTALL)
_QUOTE = reprlib.Repr()
_QUOTE.maxstring = 200


class Patterns:
    """The patterns of one file, which mean what they do to `re` and share a budget of time.

    Every method raises ValueError for a pattern that is malformed, too large or too slow.
    """

    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}
        self._left = _BUDGET

    def check(self, pattern: str) -> None:
        """Compile a pattern ahead of its use."""
        if not isinstance(pattern, str):
            raise _refusal(pattern, "is no string")
        if pattern in self._compiled:
            return
        if len(self._compiled) == _MAX_PATTERNS:
            raise _refusal(pattern, f"follows {_MAX_PATTERNS} others, which is too many")
        start = time.thread_time()
        self._compiled[pattern] = _compile(pattern)
        self._charge(pattern, start, _PER_PATTERN)

    def match(self, pattern: str, text: str) -> bool:
        """Whether the pattern matches the start of `text`."""
        return self._run("match", pattern, text)

    def fullmatch(self, pattern: str, text: str) -> bool:
        """Whether the pattern matches all of `text`."""
        return self._run("fullmatch", pattern, text)

    def _run(self, method: str, pattern: str, text: str) -> bool:
        self.check(pattern)
        start = time.thread_time()
        try:
            found = getattr(self._compiled[pattern], method)(text, timeout=_BUDGET)
        except (TimeoutError, MemoryError):
            raise _refusal(pattern, f"takes too long to match {_QUOTE.repr(text)}") from None
        self._charge(pattern, start, _PER_MATCH)
        return found is not None

    def _charge(self, pattern: str, start: float, allowance: float) -> None:
        self._left = min(_BUDGET, self._left + allowance) - (time.thread_time() - start)
        if self._left < 0:
            raise _refusal(pattern, "takes too long, together with the file's other patterns")


def _compile(pattern: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of what a later Python may read differently.
            fits = len(pattern) <= _MAX_SIZE and _size(_parser.parse(pattern)) <= _MAX_SIZE
        if fits:
            plain = _EXTENSIONS.sub(lambda found: "\\" * bool(found[1]) + found[0], pattern)
            return regex.compile(plain, regex.VERSION0, cache_pattern=False)
    except (re.error, regex.error, OverflowError, ValueError) as error:
        raise _refusal(pattern, f"is malformed: {error}") from None
    except RecursionError:
        raise _refusal(pattern, "is nested too deeply") from None
    raise _refusal(pattern, "is too large")


def _size(node: Any) -> int:
    """A parsed pattern's elements, once `regex` has written out each repeat's least count."""
    if not isinstance(node, (_parser.SubPattern, list, tuple)):
        return 0
    if not isinstance(node, _parser.SubPattern):
        return sum(map(_size, node))
    size = 0
    for operator, operands in node.data:
        copies = operands[0] + 1 if str(operator).endswith("_REPEAT") else 1
        size += len(operands) if str(operator) == "IN" else 1 + copies * _size(operands)
    return size


def _refusal(pattern: object, fault: str) -> ValueError:
    return ValueError(f"the pattern {_QUOTE.repr(pattern)} {fault}")
