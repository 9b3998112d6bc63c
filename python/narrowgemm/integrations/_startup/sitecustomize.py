"""Runs at the start of every Python under `narrowgemm run`, which puts this folder on its path.

It only watches imports. Neither torch nor narrowgemm loads before an engine's module does, so
helper processes stay light, and an engine can still set variables that torch reads once.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).resolve().parent
_DEEP_GEMM = "deep_gemm"

# Once the module on the left has run, it goes to `attach` in the integration on the right.
_WATCHED = {
    _DEEP_GEMM: "_deep_gemm",
    "sglang.srt.plugins.hook_registry": "_sglang",
    "tokenspeed_kernel.ops.gemm": "_tokenspeed",
    "vllm.plugins": "vllm",
}


def _integration(name: str) -> Any:
    return importlib.import_module(f"narrowgemm.integrations.{_WATCHED[name]}")


def _complain(name: str, error: Exception) -> None:
    print(f"narrowgemm: {name} stays as it is: {type(error).__name__}: {error}", file=sys.stderr)


class _Loader:
    """Runs a module with its own loader, if it has one, and then attaches to it."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._own and self._own.create_module(spec)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        if self._own is None:
            return _replace_deep_gemm(None)
        module.__loader__ = module.__spec__.loader = self._own
        try:
            self._own.exec_module(module)
        except Exception as error:
            if name != _DEEP_GEMM:
                raise
            return _replace_deep_gemm(error)
        try:
            _integration(name).attach(module)
        except Exception as error:  # The program worked without us, and still should.
            _complain(name, error)
        return None


def _replace_deep_gemm(failure: Exception | None) -> None:
    """Stand in for a DeepGEMM that is absent or broken, or fail as the import would have."""
    try:
        if _integration(_DEEP_GEMM).replace(failure):
            return
    except Exception as error:
        _complain(_DEEP_GEMM, error)
    raise failure or ModuleNotFoundError(f"No module named {_DEEP_GEMM!r}", name=_DEEP_GEMM)


class _Finder:
    """Leaves the finding to the other finders, so that a module keeps its origin and its files."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "narrowgemm":  # The command may belong to another environment.
            return PathFinder.find_spec(name, [str(_HERE.parents[2])])
        if name not in _WATCHED:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:  # A bare folder of that name is no package.
            if name != _DEEP_GEMM:
                return None
            spec = ModuleSpec(name, None, is_package=True)
        spec.loader = _Loader(spec.loader)
        found: ModuleSpec = spec
        return found


def _run_hidden_sitecustomize() -> None:
    """Python loads only the first module of this name, and a system or a user may have another."""
    path = [entry for entry in sys.path if not entry.endswith("narrowgemm/integrations/_startup")]
    spec = PathFinder.find_spec(__name__, path)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
