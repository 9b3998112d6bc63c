"""Finds `quantization_config`, and in it the scheme of each layer.

The tensors decide which modules are quantised, so skip lists are never read. A configuration only
says what the tensors cannot, and reveals schemes that would be misread.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from narrowgemm.checkpoints import _scheme_modelopt as modelopt
from narrowgemm.checkpoints._files import CONFIG, Checkpoint, read_json
from narrowgemm.checkpoints._patterns import Patterns
from narrowgemm.checkpoints._scheme import ANY_LAYER, Scheme, Settings, one_of
from narrowgemm.checkpoints._scheme_compressed import read_compressed_tensors
from narrowgemm.checkpoints._scheme_fp8 import read_fbgemm, read_fp8, read_mxfp4, read_mxfp8
from narrowgemm.checkpoints._scheme_int4 import read_awq, read_gptq

__all__ = ["KEY", "Scheme", "Schemes", "without_schemes"]

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")
_READERS = {
    "fp8": read_fp8,
    "w8a8_fp8": read_fp8,
    "fbgemm_fp8": read_fbgemm,
    "mxfp8": read_mxfp8,
    "mxfp4": read_mxfp4,
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "compressed_tensors": read_compressed_tensors,
    "sparseml": read_compressed_tensors,
    **dict.fromkeys(modelopt.METHODS, modelopt.read_modelopt),
}
# What releases of transformers and the engines have called a model's decoder.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.")


class Schemes:
    """A checkpoint's schemes, each with the modules that it is for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path, settings = checkpoint.folder / CONFIG, _find(checkpoint.config)
        beside = checkpoint.folder / modelopt.FILE
        if beside.exists() and (settings is None or _defers(settings)):
            path, settings = beside, read_json(beside)
            settings = _find(settings) or {"quant_method": "modelopt", **settings}
        self.declared_in: Path | None = None if settings is None else path
        self._patterns = Patterns()
        try:
            self._targets = {} if settings is None else _read(settings)
            # compressed-tensors tries its patterns in this order, and not in that of the file.
            self._regexes = sorted(x[3:] for x in self._targets if x.startswith("re:"))
            for pattern in self._regexes:
                self._patterns.check(pattern)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"{path}: its {KEY} is malformed ({error!r})") from None
        if any(scheme.packing == "awq" for scheme in self._targets.values()):
            _refuse_scaled_activations(checkpoint)

    def of(
        self,
        *names: str,
        parents: Sequence[str] = (),
        classes: Sequence[str] = (),
        format: str | None = None,
    ) -> Scheme:
        """Return the scheme of a layer: by name, else by pattern, else by class.

        Args:
            names: The layer's name in the checkpoint, and any others that it goes by.
            parents: For an expert's layer, the names of the module that holds all the experts.
            classes: The names of its module's class and of the bases.
            format: That of its tensors, which rules out schemes of another.
        """
        fitting = (None, format) if format else {each.format for each in self._targets.values()}
        for target in self._candidates(names, parents, classes):
            if target in self._targets and self._targets[target].format in fitting:
                return self._targets[target]
        # Targets may be spelt in yet another way, which does not matter if all agree.
        schemes = {scheme for scheme in self._targets.values() if scheme.format in fitting}
        if self._targets and not schemes:
            raise ValueError(f"{names[0]} is {format}, which {self.declared_in} does not declare")
        if len(schemes) > 1:
            raise ValueError(f"{names[0]} is quantised, but is no target in {self.declared_in}")
        return schemes.pop() if schemes else Scheme()

    def _candidates(
        self, names: Sequence[str], parents: Sequence[str], classes: Sequence[str]
    ) -> Iterator[str]:
        yield from names
        yield from self._matching(names)
        others = [*parents, *(other for name in (*names, *parents) for other in _respelt(name))]
        yield from others
        yield from sorted({*classes, ANY_LAYER})
        # These come last, since a pattern that shuts a layer out may take another spelling of it.
        yield from self._matching(others)

    def _matching(self, names: Sequence[str]) -> Iterator[str]:
        for pattern in self._regexes:
            try:
                found = any(self._patterns.match(pattern, name) for name in names)
            except ValueError as error:
                raise ValueError(f"{self.declared_in}: {error}") from None
            if found:
                yield f"re:{pattern}"


def _refuse_scaled_activations(checkpoint: Checkpoint) -> None:
    """Where no norm can take AWQ's factors, it stores them with an activation function."""
    for name in checkpoint.files:
        layer, _, role = name.rpartition(".")
        if role == "scales" and f"{layer}.qweight" not in checkpoint.files:
            raise ValueError(f"{name} has no qweight; AWQ's scaled activations are not supported")


def _respelt(name: str) -> list[str]:
    own = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return [prefix + name.removeprefix(own) for prefix in _PREFIXES if prefix != own] if own else []


def _find(config: Settings) -> Any:
    nested = [x for x in (config.get("text_config"), *config.values()) if isinstance(x, dict)]
    return next((part[key] for part in (config, *nested) for key in _KEYS if part.get(key)), None)


def without_schemes(config: Settings) -> Settings:
    """Return a model's configuration as if it were not quantised."""
    return {
        key: without_schemes(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def _method(settings: Settings) -> Any:
    """Some writers name none, and are known by their keys."""
    if settings.get("quant_method") is not None:
        return settings["quant_method"]
    if settings.keys() & {"quant_algo", "quantization", "quant_library"}:
        return "modelopt"
    if settings.keys() & {"config_groups", "sparsity_config", KEY}:
        return "compressed-tensors"
    return None


def _defers(settings: Any) -> bool:
    return (
        isinstance(settings, dict)
        and str(_method(settings)).lower() in modelopt.METHODS
        and isinstance(settings.get("quantization") or {}, dict)
        and modelopt.is_vague(settings)
    )


def _read(settings: Settings) -> dict[str, Scheme]:
    read = _READERS[one_of("quant_method", _method(settings), _READERS)]
    # AngelSlim adds these under any method.
    transforms = settings.get("transform_config") or {}
    if transforms.get("config_groups", transforms):
        raise ValueError("transform_config holds rotations, which are not supported")
    return read(settings)
