"""Keeps the paths of the machine that made a checkpoint out of it."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Any

from narrowgemm.checkpoints._files import HUB_NAME, NAMED_WEIGHTS

_ROOT = r"(?:file://|~[\w.-]*(?=/)|\.\.?(?=[/\\])|[A-Za-z]:|\\(?=\\))?[/\\]"
_PATH = re.compile(rf"{_ROOT}\.?\w[^\n]*")
_PATH_IN_TEXT = re.compile(rf"""(?<![\w/\\:.<*-]){_ROOT}[\w.-]+[/\\][^\s"',;()\[\]]+""")
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]\w+[/\\]?$")

_ORIGIN_KEY = re.compile(r"_?name_or_path")
# What a model reads or writes may look like a path, as the token "/think" does.
_TEXT_KEY = re.compile(
    r"(^|_)(token|template|prompt|instruction|message|content|prefix|suffix|string|word"
    r"|stop|pattern|regex|delimiter|separator|char)s?$|2label$|^label2|labels?$"
)
_PLACE_KEY = re.compile(r"(path|file|dir|directory|folder|root|name|model|checkpoint)s?$")


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings, at any depth, without this machine's paths or a key to the Hub.

    A path that only records where something was read from is dropped, and so is the name of the
    input's file of weights. Any other path is cut to its last part. Names on the Hub stay.
    """
    return {
        key: _scrub(key, value) for key, value in settings.items() if not _is_record(key, value)
    }


def _is_record(key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if _ORIGIN_KEY.fullmatch(key):
        return not HUB_NAME.fullmatch(value)
    if key.endswith("_file"):
        return bool(re.match(_ROOT, value))
    return key == NAMED_WEIGHTS or bool(re.fullmatch(r"hf_[A-Za-z0-9]{30,}", value))


def _scrub(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return value if _TEXT_KEY.search(key) else without_paths(value)
    if isinstance(value, list):
        return [_scrub(key, item) for item in value]
    if not isinstance(value, str) or _TEXT_KEY.search(key):
        return value
    if _PATH.fullmatch(value) and (_PLACE_KEY.search(key) or _PATH_IN_TEXT.match(value)):
        return _public_name(value)
    return _PATH_IN_TEXT.sub(lambda match: _public_name(match[0]), value)


def _public_name(path: str) -> str:
    cached = _IN_HUB_CACHE.search(path)
    return cached[1].replace("--", "/") if cached else PureWindowsPath(path).name


def origins(settings: dict[str, Any]) -> set[str]:
    """Return the paths that a configuration and its parts were read from."""
    found: set[str] = set()
    for key, value in settings.items():
        if isinstance(value, dict):
            found |= origins(value)
        elif _ORIGIN_KEY.fullmatch(key) and isinstance(value, str) and _PATH.fullmatch(value):
            found.add(value)
    return found


def card_without_paths(card: str, paths: Iterable[str]) -> str:
    """Cut `paths` to their last parts in a model card, and those that a trainer wrote there.

    Other paths in it are its author's examples.
    """
    written = re.findall(r"(?m)^(?:base_model|model_name|- name):\s+(?:- )?(\S[^\r\n]*)", card)
    for path in sorted({*paths, *filter(_PATH.fullmatch, written)}, key=len, reverse=True):
        parts = re.split(rf"(?<![\w.-]){re.escape(path)}(?![\w-])", card)
        card = _public_name(path).join(parts)
    return card
