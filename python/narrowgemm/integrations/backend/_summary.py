"""The few lines in which a server says which layers run on our kernels."""

import logging
from collections import Counter

from narrowgemm.integrations import _report


def counted(count: int, thing: str) -> str:
    """Such as "2 norms"."""
    return f"{count} {thing}{'s' * (count != 1)}"


def fused(counts: Counter[str]) -> str:
    """The words for counts of "norm" and "activation"."""
    return "fused " + " and ".join(counted(counts[each], each) for each in ("norm", "activation"))


def say(line: str, *, is_first_rank: bool) -> None:
    """Other ranks' lines show only at `debug`."""
    _report.logger().log(logging.INFO if is_first_rank else logging.DEBUG, "%s", line)


class Summary:
    """Counts one model's quantised layers by kind, and by why the engine keeps them."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._counts: Counter[tuple[str, str | None]] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def note(self, kind: str, refusal: str | None) -> None:
        """Count a layer, which is ours if there is no `refusal`."""
        self._counts[kind, refusal] += 1

    def lines(self) -> list[str]:
        """One for all that we took, and one for each reason to leave the rest."""
        by_reason: dict[str | None, list[str]] = {None: []}
        for (kind, refusal), count in self._counts.items():
            by_reason.setdefault(refusal, []).append(counted(count, f"{kind} layer"))
        none = "no layer" if self._counts else "no layer, as the model has no quantised one"
        took = f"{self._engine}: took {', '.join(by_reason.pop(None)) or none}"
        return [
            took,
            *(
                f"{self._engine}: left {', '.join(layers)}: {reason}"
                for reason, layers in by_reason.items()
            ),
        ]

    def publish(self, *, is_first_rank: bool = True) -> None:
        """Log the lines, and start counting afresh."""
        for line in self.lines():
            say(line, is_first_rank=is_first_rank)
        for kind, refusal in self._counts:
            if refusal is None:
                _report.record(f"{kind} layers")
        self._counts.clear()
