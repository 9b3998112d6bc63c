"""The options of one call."""

import dataclasses
from typing import ClassVar, Literal

from torch.compiler import is_compiling

from narrowgemm._errors import InvalidArgumentError

DependentLaunch = bool | Literal["auto"]

_MAX_SMS = 2**31 - 1
# An operator takes its options as one integer, which src/torch/execute.cpp unpacks.
_SWITCHES = {None: 0, True: 1, "auto": 2, False: 3}
_CONSTANT_WEIGHTS, _FOLLOWED, _NUM_SMS, _BATCH_INVARIANT = 4, 16, 32, 1 << 36


def check_num_sms(num_sms: object) -> None:
    """Refuse what is neither None nor a count of SMs."""
    if num_sms is not None and not (isinstance(num_sms, int) and 0 <= num_sms <= _MAX_SMS):
        raise InvalidArgumentError(
            f"num_sms is {num_sms!r}; it should be a count of SMs, or 0 for all"
        )


def check_switch(name: str, value: object, *words: str) -> None:
    """Refuse what is not None, a truth value or one of `words`."""
    if value not in (None, False, True, *words):
        wanted = " or ".join(["True", "False", *map(repr, words)])
        raise InvalidArgumentError(f"{name} is {value!r}; it should be {wanted}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one call, which any operation takes as `options=`.

    `configure` describes them, and gives the value of each that is None. `batch_invariant` can only
    turn that mode on.
    """

    dependent_launch: DependentLaunch | None = None
    constant_weights: bool | None = None
    num_sms: int | None = None
    batch_invariant: bool = False
    _packed: ClassVar[int]  # Each instance has its own, but it is no field.

    def __post_init__(self) -> None:
        check_switch("dependent_launch", self.dependent_launch, "auto")
        check_switch("constant_weights", self.constant_weights)
        check_num_sms(self.num_sms)
        check_switch("batch_invariant", self.batch_invariant)
        sms = 0 if self.num_sms is None else self.num_sms or _MAX_SMS
        switches = (
            _SWITCHES[self.dependent_launch] + _SWITCHES[self.constant_weights] * _CONSTANT_WEIGHTS
        )
        switches += _BATCH_INVARIANT if self.batch_invariant else 0
        object.__setattr__(self, "_packed", switches + sms * _NUM_SMS)


def pack(options: Options | None) -> int:
    """Return the integer that an operator takes."""
    if options is None:
        return 0
    if not isinstance(options, Options):
        raise InvalidArgumentError(f"options is {options!r}; it should be a narrowgemm.Options")
    return options._packed


def _with_promise(options: Options) -> Options:
    copy = dataclasses.replace(options)
    object.__setattr__(copy, "_packed", copy._packed + _FOLLOWED)
    return copy


_FOLLOWED_DEFAULTS = _with_promise(Options())


def followed(options: Options | None) -> Options | None:
    """Add the promise that the stream's next kernel is ours, so that PDL may overlap the two.

    A compiler may put its own kernels between the two, so it is promised nothing.
    """
    if is_compiling():
        return options
    if options is None:
        return _FOLLOWED_DEFAULTS
    return _with_promise(options) if isinstance(options, Options) else options
