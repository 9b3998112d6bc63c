"""What a quantised checkpoint says about its original, and whether another checkpoint is that."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from narrowgemm.checkpoints import _stored
from narrowgemm.checkpoints._files import CONFIG, Checkpoint, open_tensors
from narrowgemm.checkpoints._schemes import Scheme, Schemes
from narrowgemm.checkpoints._stored import Stored

KEY = "_name_or_path"
_FINGERPRINT = "original_sha256"

# transformers adds and drops these when it saves a model again.
_PREFIXES = re.compile(r"^((model|transformer|language_model)\.)+")
_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|gate_up|down)_proj")
# For the codes of each dtype: a byte that means 1, the bits of mantissa and the least normal value.
_GRIDS = {torch.float8_e4m3fn: (0x38, 3, 2.0**-6), torch.uint8: (0x22, 1, 1.0)}
# Writers may round a scale and a quotient to BF16, and the scale of a tiny block may underflow.
_SLACK_OF_VALUE = 2.0**-7
_SLACK_OF_LARGEST = 2.0**-16


def record(checkpoint: Checkpoint, source: str) -> dict[str, Any]:
    """Return entries for a quantised copy's configuration. They name a repository, never a path."""
    is_local = checkpoint.folder == Path(source).expanduser()
    return {KEY: "" if is_local else source}


def fingerprint(wide: Checkpoint) -> dict[str, str]:
    """Return metadata for a quantised copy's files, whatever the original's names and shards."""
    digests = []
    for key in (key for key, shape in wide.shapes.items() if len(shape) > 1):
        digests.append(hashlib.sha256(wide.tensor(key).view(torch.uint8).numpy().data).digest())
        wide.release()
    return {_FINGERPRINT: hashlib.sha256(b"".join(sorted(digests))).hexdigest()}


def _recorded(quantized: Checkpoint) -> set[str | None]:
    notes = (open_tensors(path).metadata() or {} for path in set(quantized.files.values()))
    return {note.get(_FINGERPRINT) for note in notes}


def _has_fingerprint(quantized: Checkpoint, wide: Checkpoint) -> bool:
    recorded = _recorded(quantized)
    return None not in recorded and recorded == {*fingerprint(wide).values()}


def may_be_adjusted(quantized: Checkpoint, name: str) -> bool:
    """Whether a differing tensor is a quantised layer, and no fingerprint says whose it is.

    Calibration and the scale search give other values than the nearest, as a fine-tune does.
    """
    roles = _stored.group_by_layer(quantized.files).get(name)
    return bool(roles and _stored.is_quantized(quantized, roles) and None in _recorded(quantized))


def candidates(checkpoint: Checkpoint) -> Iterator[tuple[str, Checkpoint]]:
    """Give the checkpoints on this machine that may be the original, with their names.

    Those are the one that it names, and those of its model type in the folders beside it.
    """
    named, folder = checkpoint.config.get(KEY), checkpoint.folder.resolve()
    beside = sorted(
        str(path.parent) for path in folder.parent.glob(f"*/{CONFIG}") if path.is_file()
    )
    for name in dict.fromkeys([named, *beside] if named and isinstance(named, str) else beside):
        try:
            found = Checkpoint(name, download=False)
        except (ValueError, OSError):
            continue
        if found.config.get("model_type") == checkpoint.config.get("model_type"):
            yield name, found


def differing_tensor(quantized: Checkpoint, wide: Checkpoint) -> str | None:
    """Name a tensor that is neither `wide`'s own nor a rounding of it, if there is one."""
    schemes, keys = Schemes(quantized), {_PREFIXES.sub("", key): key for key in wide.files}

    def counterpart(*names: str) -> Tensor | None:
        found = (
            name if name in wide.files else keys.get(_PREFIXES.sub("", name)) for name in names
        )
        key = next(filter(None, found), None)
        return None if key is None else wide.tensor(key)

    def counterparts(layer: str) -> list[Tensor]:
        weight = counterpart(f"{layer}.weight", layer)
        return _cut_from_stack(layer, counterpart) if weight is None else [weight]

    layers = _stored.group_by_layer(quantized.files)
    narrow = {x: roles for x, roles in layers.items() if _stored.is_quantized(quantized, roles)}
    try:
        for layer, roles in layers.items():
            for key in (
                key for role, key in roles.items() if layer not in narrow or role == "bias"
            ):
                ours = quantized.tensor(key)
                # Some writers store a tied head, which the original leaves out.
                tied = ("embed_tokens.weight", "wte.weight") if key == "lm_head.weight" else ()
                theirs = counterpart(key, *tied)
                options = counterparts(layer) if theirs is None else [theirs]
                if not any(torch.equal(ours, option.to(ours.dtype)) for option in options):
                    return key
        if _has_fingerprint(quantized, wide):
            return None
        for layer, roles in narrow.items():
            weights = counterparts(layer)
            try:
                stored, scheme = Stored.read(quantized, layer, roles), schemes.of(layer)
                if not any(_is_rounding(stored, scheme, weight) for weight in weights):
                    return layer
            except ValueError:
                return layer  # Only its model says how to decode it, or it is damaged.
    finally:
        quantized.release()
        wide.release()
    return None


def _cut_from_stack(layer: str, find: Callable[[str], Tensor | None]) -> list[Tensor]:
    """Return each way in which one expert's weight may lie in a stack of all."""
    if not (match := _ONE_EXPERT.fullmatch(layer)):
        return []
    expert, part = int(match[2]), match[3]
    stack = find(f"{match[1]}.{'down' if part == 'down' else 'gate_up'}_proj")
    if stack is None and part == "up":
        stack, part = find(f"{match[1]}.up_proj"), "up, without a gate"
    if stack is None or stack.ndim != 3 or expert >= len(stack):
        return []
    weights = [stack[expert], stack[expert].T]
    if part not in ("gate", "up"):
        return weights
    half = int(part == "up")
    return [rows for w in weights for rows in (w.tensor_split(2)[half], w[half::2])]


def _is_rounding(stored: Stored, scheme: Scheme, weight: Tensor) -> bool:
    if weight.ndim == stored.codes.ndim == 3 and len(weight) == len(stored.codes):
        count = len(weight)
        return all(_is_rounding(stored.expert(i, count), scheme, weight[i]) for i in range(count))
    if weight.ndim != 2 or stored.codes.ndim != 2 or stored.codes.dtype not in _GRIDS:
        return False
    try:
        values, error = _decode(stored, scheme)
    except ValueError:
        values, error = _decode(stored.transposed(), scheme)
    return any(
        each.shape == values.shape and bool(((each.float() - values).abs_() <= error).all())
        for each in (weight, weight.T)
    )


def _decode(stored: Stored, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Return a weight's values, and how far rounding can have moved each."""
    codes = stored.codes
    n, k = len(codes), codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)

    def values_of(each: Stored) -> Tensor:
        return each.to_layer(n, k, scheme, None, codes.device).dequantize().float()

    values = values_of(stored)
    one, mantissa, least = _GRIDS[codes.dtype]
    ones = torch.full(codes.shape, one, dtype=torch.uint8).view(codes.dtype)
    role = "weight" if "weight" in stored.tensors else "weight_packed"
    scales = values_of(replace(stored, tensors=stored.tensors | {role: ones}))
    sizes = values.abs()
    # The factor keeps a code that is a power of two from falling into the binade below.
    binades = (sizes / scales).nan_to_num_().clamp_min_(least).mul_(1.01).log2_().floor_().exp2_()
    error = binades.mul_(scales).mul_(2.0 ** -(mantissa + 1))
    return values, error.add_(sizes, alpha=_SLACK_OF_VALUE).add_(sizes.max() * _SLACK_OF_LARGEST)
