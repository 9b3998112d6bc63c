"""Checks a checkpoint's wide tensors, and has transformers make the model from them."""

from logging import getLogger
from typing import Any

import torch
import transformers
from torch import Tensor

from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._files import Checkpoint
from narrowgemm.integrations.transformers._config import read_generation_config
from narrowgemm.integrations.transformers._outline import Outline, Place
from narrowgemm.nn import _wide

_SCALE_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale")
_log = getLogger("narrowgemm")


class WideTensors:
    """The state that transformers is given."""

    def __init__(self, checkpoint: Checkpoint, outline: Outline, dtype: torch.dtype) -> None:
        self.checkpoint, self.outline, self.dtype = checkpoint, outline, dtype
        self.unused: list[str] = []
        """Quantised tensors of layers that the model lacks."""
        self._state: dict[str, Tensor] = {}
        self._parameters = dict(outline.model.named_parameters(remove_duplicate=False))
        self._sources: dict[str, tuple[str, Tensor]] = {}
        # A model's own parameter may be named like a scale of the KV cache.
        for key in filter(_stored.is_cache_scale, checkpoint.files):
            if outline.find(key):
                self.add(key, None)

    def add(self, key: str, place: Place | None) -> None:
        """Take a stored tensor, with the place of its layer if that has one."""
        tensor, role = self.checkpoint.tensor(key), key.rpartition(".")[2]
        if place and len(place.modules) > 1 and role in ("weight", "bias"):
            rows, k = self.outline.sizes(place)
            self._require_wide(key, place)
            _require_shape(key, tensor, (sum(rows), k) if role == "weight" else (sum(rows),))
            for module, part in zip(place.modules, tensor.split(rows), strict=True):
                self._put(key, f"{module}.{role}", f"{module}.{role}", part)
            return
        if place and place.expert is not None and role == "weight":
            rows, k = self.outline.sizes(place)
            _require_shape(key, tensor, (sum(rows), k))
            count = len(self.outline.tensors[f"{place.modules[0]}.down_proj"])
            if place.expert >= count:
                raise ValueError(f"{key} is beyond the {count} experts of config.json")
        found = self.outline.find(key)
        if found is None:
            self._state[key] = tensor
            return
        spelling, name, rearranged = found
        wanted = self.outline.tensors[name]
        if name in self._parameters and wanted.is_floating_point():
            self._require_wide(key, place)
        if not rearranged:
            _require_shape(key, tensor, wanted.shape)
        self._put(key, spelling, spelling if rearranged else name, tensor)

    def _put(self, key: str, spelling: str, name: str, tensor: Tensor) -> None:
        other, first = self._sources.setdefault(name, (key, tensor))
        if other != key and not torch.equal(first.to(tensor.dtype), tensor):
            raise ValueError(f"{other} and {key} are the same tensor of the model")
        self._state[spelling] = tensor

    def _require_wide(self, key: str, place: Place | None) -> None:
        """transformers would cast codes to the model's type, and leave out their scales."""
        dtype = self.checkpoint.dtypes[key]
        if dtype not in _stored.WIDE_DTYPES:
            raise ValueError(f"{key} has dtype {dtype}, but only linear layers may be quantised")
        for scale in () if place else (key + suffix for suffix in _SCALE_SUFFIXES):
            if scale in self.checkpoint.files and not self.outline.find(scale):
                raise ValueError(f"{key} has {scale}, but only linear layers may be quantised")

    def stand_in_for(self, module: str) -> None:
        """Give weights that take no memory, so that transformers neither makes nor misses them."""
        zero = torch.zeros((), dtype=self.dtype)
        for name in (f"{module}.{leaf}" for leaf in ("weight", *_wide.STACKS)):
            if name in self._state:
                raise ValueError(f"{module} is stored both fused and apart")
            if name in self.outline.tensors:
                self._state[name] = zero.expand(self.outline.tensors[name].shape)

    def load(self) -> Any:
        """Return the model, on the CPU."""
        folder, logging = self.checkpoint.folder, transformers.utils.logging
        generation = read_generation_config(self.checkpoint)
        # Its bar would cover only the wide tensors, and its report is given below in one line.
        had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        try:
            model, report = type(self.outline.model).from_pretrained(
                None,
                config=self.outline.config,
                state_dict=self._state,
                dtype=self.dtype,
                generation_config=generation
                or self.outline.model.__dict__.get("generation_config"),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
            )
        except MemoryError:
            raise
        except Exception as error:  # Each way of rearranging tensors fails in its own way.
            raise ValueError(f"the tensors of {folder} do not fit its model: {error}") from error
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
        for name in sorted(report["missing_keys"]):
            raise ValueError(f"{folder} has no tensor for {name}")
        for name, given, wanted in sorted(report["mismatched_keys"]):
            raise ValueError(
                f"{folder} makes {name} of shape {list(given)}; "
                f"by config.json it should be {list(wanted)}"
            )
        if unused := sorted([*report["unexpected_keys"], *self.unused]):
            _log.warning(
                "The model ignores %d tensors of %s: %s, ...", len(unused), folder, unused[0]
            )
        model.name_or_path = model.config.name_or_path = str(folder)
        return model


def _require_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{key} has shape {list(tensor.shape)}; by config.json it should be {list(shape)}"
        )
