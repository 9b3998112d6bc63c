"""Process-wide settings."""

import ctypes
import dataclasses
from contextlib import AbstractContextManager

from narrowgemm._library import check, core
from narrowgemm._options import DependentLaunch, check_num_sms, check_switch

# The values of `ng_option`.
NUM_SMS, DEPENDENT_LAUNCH, CONSTANT_WEIGHTS, BATCH_INVARIANT, ALLOW_FAST_ACCUMULATION = range(5)
# Those of dependent launch.
_MODES: tuple[DependentLaunch, ...] = (False, True, "auto")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings at one moment. `configure` describes them."""

    num_sms: int
    dependent_launch: DependentLaunch
    constant_weights: bool
    batch_invariant: bool
    allow_fast_accumulation: bool
    kernel: str


def get_option(option: int) -> int:
    """Read one `ng_option`."""
    value = ctypes.c_int64()
    check(core.ng_get_option(option, value))
    return value.value


def set_option(option: int, value: int) -> None:
    """Change one `ng_option`."""
    check(core.ng_set_option(option, value))


def settings() -> Settings:
    """Return the settings in force."""
    return Settings(
        num_sms=get_option(NUM_SMS),
        dependent_launch=_MODES[get_option(DEPENDENT_LAUNCH)],
        constant_weights=bool(get_option(CONSTANT_WEIGHTS)),
        batch_invariant=bool(get_option(BATCH_INVARIANT)),
        allow_fast_accumulation=bool(get_option(ALLOW_FAST_ACCUMULATION)),
        kernel=core.ng_get_forced_kernels().decode(),
    )


class _Change(AbstractContextManager[None]):
    """Remembers what a call of `configure` replaced."""

    def __init__(self) -> None:
        self._options: dict[int, int] = {}
        self._kernel: bytes | None = None

    def set_option(self, option: int, value: int) -> None:
        old = get_option(option)
        set_option(option, value)
        self._options[option] = old

    def force(self, kernel: str) -> None:
        old = core.ng_get_forced_kernels()
        check(core.ng_set_forced_kernels(kernel.encode()))
        self._kernel = old

    def __exit__(self, *exception: object) -> None:
        for option, value in self._options.items():
            set_option(option, value)
        if self._kernel is not None:
            check(core.ng_set_forced_kernels(self._kernel))


def configure(
    *,
    num_sms: int | None = None,
    dependent_launch: DependentLaunch | None = None,
    constant_weights: bool | None = None,
    batch_invariant: bool | None = None,
    allow_fast_accumulation: bool | None = None,
    kernel: str | None = None,
) -> AbstractContextManager[None]:
    """Change the given settings at once, for every thread.

    Used in a `with` statement, it restores those settings at the end. If one value is refused,
    none changes. A CUDA graph keeps the settings that it was captured with. `Options`
    replaces the first three for one call.

    Args:
        num_sms: The most SMs that a kernel may occupy; 0 is all of them.
        dependent_launch: PDL: let a kernel start while its predecessor in the stream ends. It waits
            before it reads an input or writes anything. "auto", the default, does so between two
            of our own kernels: within a call or a module, and in a CUDA graph. Only True lets
            another library's kernel start early.
        constant_weights: A promise that no running kernel writes a GEMM's weights or their NVFP4
            scales, which may then load before that wait. Our quantisers count among those kernels.
        batch_invariant: Make a row's bits independent of the rest of its batch. This is also on
            under `torch.use_deterministic_algorithms`.
        allow_fast_accumulation: Give fast accumulation to the FP8 products that pass
            `fast_accumulation=True`. False makes them sum accurately, as all others do.
        kernel: Names or labels of kernels, with spaces between, to force on the calls of their
            operations and kind of device; "" forces none.
    """
    check_num_sms(num_sms)
    check_switch("dependent_launch", dependent_launch, "auto")
    change = _Change()
    # Of what is left, only this can be refused, so it goes first.
    if kernel is not None:
        change.force(kernel)
    if num_sms is not None:
        change.set_option(NUM_SMS, num_sms)
    if dependent_launch is not None:
        change.set_option(DEPENDENT_LAUNCH, _MODES.index(dependent_launch))
    for option, flag in (
        (CONSTANT_WEIGHTS, constant_weights),
        (BATCH_INVARIANT, batch_invariant),
        (ALLOW_FAST_ACCUMULATION, allow_fast_accumulation),
    ):
        if flag is not None:
            change.set_option(option, bool(flag))
    return change
