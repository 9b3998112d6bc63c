"""What `import deep_gemm` gives under `narrowgemm run`.

A real DeepGEMM stays the module, and we replace its products. So its other names, its submodules
and its headers, which SGLang compiles against, are where they were.
"""

import ctypes
import functools
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn

import torch

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._explain import _plan_first_call
from narrowgemm._library import CDeviceInfo, CPlan
from narrowgemm._registry import describe
from narrowgemm._settings import configure
from narrowgemm.compat import deep_gemm as ours
from narrowgemm.integrations import _bf16_gemm, _environment, _report, _routing
from narrowgemm.integrations._routing import Function

_NAME = "deep_gemm"
_VENDORED = "vllm.third_party.deep_gemm"
_ORIGINALS = "_narrowgemm_originals"  # Marks a module as done, and holds what we replaced in it.

_PRODUCTS: dict[str, Function] = {
    **{
        name: getattr(ours, name)
        for name in ours.__all__
        if name.startswith(("fp8_", "m_grouped_"))
    },
    "bf16_gemm_nt": _bf16_gemm.bf16_gemm_nt,
}

# tokenspeed or transformers cannot be imported without these.
_REQUIRED = (
    "fp8_einsum",
    "fp8_fp4_mega_moe",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
    "get_symm_buffer_for_mega_moe",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "tf32_hc_prenorm_gemm",
    "transform_weights_for_mega_moe",
)
# SGLang has other ways to do these, which it takes only if the name is undefined.
_PROBED_BY_SGLANG = ("fp8_einsum", "fp8_fp4_mqa_logits", "tf32_hc_prenorm_gemm")

_compile_mode = 0


def _get_compile_mode() -> int:
    return _compile_mode


def _set_compile_mode(mode: int) -> None:
    """In mode 1, SGLang's warm-up, products are checked and not run. We have nothing to compile."""
    global _compile_mode
    if mode not in (0, 1):
        raise InvalidArgumentError(f"the compile mode is {mode!r}; it should be 0 or 1")
    _compile_mode = mode


@functools.cache
def _described(device: torch.device) -> CDeviceInfo:
    return describe(device)


def _warm_up(name: str, original: Function | None, *args: Any, **kwargs: Any) -> None:
    """Let the original compile the calls that it will get."""
    device = _routing.device_of(args, kwargs)
    if _routing.takes(name, device, original is not None):
        plan = CPlan(device=ctypes.pointer(_described(device)))  # So it is neither kept nor logged.
        try:
            _plan_first_call(plan, lambda: _PRODUCTS[name](*args, **kwargs))
            return
        except Exception as error:
            if original is None or not _routing.refusal_test(_PRODUCTS[name])(error, args, kwargs):
                raise
    assert original is not None
    original(*args, **kwargs)


def _has_small_blocks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a recipe has a scale for each 32 of K, which only our general kernel takes."""
    recipes = (*args[4:], *(kwargs.get(name) for name in ("recipe", "recipe_a", "recipe_b")))
    return any(isinstance(recipe, (tuple, list)) and 32 in recipe for recipe in recipes)


def _product(name: str, module: Any) -> Function:
    original = getattr(module, name, None)
    suits = _bf16_gemm.suits if name == "bf16_gemm_nt" else None
    around = _routing.hook(name, _PRODUCTS[name], suits)
    # Engines set the alignment through several modules, so we ask the real one for it.
    alignment = None
    if original is not None and "contiguous" in name:
        alignment = getattr(module, "get_mk_alignment_for_contiguous_layout", None)

    @functools.wraps(original or _PRODUCTS[name])
    def product(*args: Any, **kwargs: Any) -> Any:
        if original is not None and _has_small_blocks(args, kwargs):
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                # A build that lacks the recipe refuses it on the host.
                if "Assertion error" not in str(error):
                    raise
        if _compile_mode and (original is None or suits is None or suits(*args, **kwargs)):
            return _warm_up(name, original, *args, **kwargs)
        if alignment is not None and isinstance(rows := alignment(), int):
            ours.utils.layout.set_mk_alignment_for_contiguous_layout(rows)
        return around(original, *args, **kwargs)

    return product


def _mirrored(original: Function, follow: Function) -> Function:
    """The original goes first, so that a value which it refuses changes nothing."""

    @functools.wraps(original)
    def setter(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        follow(*args, *kwargs.values())

    return setter


def _follow_determinism(flag: bool = True) -> None:
    if flag:
        _routing.become_batch_invariant("deep_gemm.use_deterministic_algorithms")


_SETTERS: dict[str, Function] = {
    "set_compile_mode": _set_compile_mode,
    "set_num_sms": lambda count: configure(num_sms=int(count)),
    "set_pdl": lambda flag: configure(dependent_launch=bool(flag)),
    "use_deterministic_algorithms": _follow_determinism,
}


def attach(real: ModuleType) -> None:
    """Take the products of a real DeepGEMM, and follow its settings."""
    if hasattr(real, _ORIGINALS):
        return
    log = _report.logger()
    products = {name: _product(name, real) for name in _PRODUCTS if hasattr(real, name)}
    setters = {
        name: _mirrored(getattr(real, name), follow)
        for name, follow in _SETTERS.items()
        if hasattr(real, name)
    }
    originals = {name: getattr(real, name) for name in (*products, *setters)}
    if "set_compile_mode" not in setters:
        setters.update(get_compile_mode=_get_compile_mode, set_compile_mode=_set_compile_mode)
    vars(real).update(products, **setters, **{_ORIGINALS: originals})
    log.info(
        "deep_gemm: took over %d of its GEMMs; the rest stays with %s", len(products), real.__file__
    )


def _unavailable(name: str) -> Function:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"deep_gemm.{name} is outside narrowgemm's scope; install DeepGEMM beside narrowgemm, "
            "and `narrowgemm run` will leave this function to it"
        )

    return refuse


def _stand_alone() -> ModuleType:
    module = module_from_spec(ModuleSpec(_NAME, None, is_package=True))
    in_sglang = "sglang" in sys.modules and "tokenspeed_kernel" not in sys.modules
    absent = _PROBED_BY_SGLANG if in_sglang else ()
    names: dict[str, object] = {
        **{name: getattr(ours, name) for name in ours.__all__},
        **{name: _product(name, module) for name in _PRODUCTS},
        **{name: _unavailable(name) for name in _REQUIRED if name not in absent},
        "SymmBuffer": type("SymmBuffer", (), {"__init__": _unavailable("SymmBuffer")}),
        "bf16_gemm_nn": functools.partial(
            _routing.hook("bf16_gemm_nn", _bf16_gemm.bf16_gemm_nn), None
        ),
        "get_compile_mode": _get_compile_mode,
        "set_compile_mode": _set_compile_mode,
        _ORIGINALS: {},
    }
    vars(module).update(names, __doc__=ours.__doc__)
    _report.logger().info("deep_gemm: provided %d GEMMs; there is no other", len(_PRODUCTS))
    return module


def _vendored() -> ModuleType | None:
    """The copy inside vLLM, which vLLM would have used had `deep_gemm` not imported."""
    if "vllm" not in sys.modules:
        return None
    try:
        module = importlib.import_module(_VENDORED)
    except Exception as error:
        _report.logger().info("%s does not import: %s", _VENDORED, error)
        return None
    return module if hasattr(module, "fp8_gemm_nt") else None  # A bare folder imports too.


def _would_slow_an_engine() -> bool:
    """Whether an engine would leave its own kernels for our portable ones, on seeing `deep_gemm`.

    Each is asked in the way that it asks itself, because vLLM must not initialise CUDA yet.
    """
    capability = None
    if "vllm" in sys.modules:
        capability = importlib.import_module(
            "vllm.platforms"
        ).current_platform.get_device_capability()
    elif "sglang" in sys.modules and torch.cuda.is_available():
        capability = torch.cuda.get_device_capability()
    return capability is not None and not _routing.is_tuned(10 * capability[0] + capability[1])


def _would_round_sglang_weights() -> bool:
    """From Blackwell on, SGLang requantises to UE8M0 scales once `deep_gemm` imports."""
    if "sglang" not in sys.modules or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability()[0] >= 10


def _keep_vllm_weights() -> None:
    """For when vLLM calls DeepGEMM only because of us. It would then requantise to UE8M0 scales."""
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")


def _submodules(package: str) -> dict[str, ModuleType]:
    """The loaded ones, by the rest of their names."""
    loaded = list(sys.modules.items())
    return {name[len(package) :]: each for name, each in loaded if name.startswith(f"{package}.")}


def _forget() -> None:
    for suffix in ("", *_submodules(_NAME)):
        sys.modules.pop(_NAME + suffix, None)


def replace(failure: Exception | None) -> bool:
    """Provide `deep_gemm`, which is absent or raised `failure`. Return whether that was done."""
    if _environment.has_stood_aside():
        return False
    if failure is not None:
        _report.logger().warning("the installed deep_gemm does not import: %s", failure)
    module = _vendored()
    if module is not None:
        attach(module)
    elif not _environment.is_forced() and _would_slow_an_engine():
        _report.handed_back(_NAME, "this card", "it has no tuned kernels, and --force is not given")
        return False
    elif _would_round_sglang_weights():
        _report.handed_back(_NAME, "this card", "SGLang would requantise the weights to UE8M0")
        return False
    elif "vllm" in sys.modules:
        _keep_vllm_weights()
    source = ours if module is None else module
    module = module or _stand_alone()
    _forget()
    sys.modules[_NAME] = module
    sys.modules.update({_NAME + rest: each for rest, each in _submodules(source.__name__).items()})
    return True


def give_back() -> None:
    """Leave every later product to the real DeepGEMM, if there is one."""
    _routing.give_back(*_PRODUCTS)


def reconsider() -> None:
    """Make the next import choose again, if the last one found no real DeepGEMM."""
    if getattr(sys.modules.get(_NAME), _ORIGINALS, None) == {}:
        _forget()
