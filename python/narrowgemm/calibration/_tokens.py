"""Reads the tokens of a text file."""

import array
import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TextIO

import torch
from torch import Tensor

# A tokenizer takes some 200 bytes for each character that it is given at once.
_PIECE_CHARACTERS = 2**14
_OVERLAP_CHARACTERS = 2**11
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

BETWEEN_TEXTS = "\n\n"


class Text(Protocol):
    """What is needed of a file."""

    def read(self, size: int, /) -> str:
        """Return so many more characters, or those that are left."""


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[Text]:
    """Open plain text or JSON Lines in UTF-8, 16 or 32, with any line ends."""
    with path.expanduser().open("rb") as file:
        try:
            # A byte-order mark or zero bytes reveal UTF-16 and 32, as they do for JSON.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))
            yield _Records(text, path) if path.suffix.lower() in _JSON_SUFFIXES else text
        except UnicodeError as error:
            raise ValueError(f"{path} is not Unicode text; save it as UTF-8 ({error})") from None


def text_of(record: object) -> str | None:
    """Return the text in a row of a data set, if it is one."""
    text = record.get("text") if isinstance(record, Mapping) else None
    return text if isinstance(text, str) else None


class _Records:
    """The texts of JSON Lines as one. Their quotes and escapes would pass for the language."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._lines = ((number, x) for number, x in enumerate(file, start=1) if x.strip())
        self._path, self._between, self._rest = path, "", ""

    def read(self, size: int, /) -> str:
        while len(self._rest) < size and (line := next(self._lines, None)):
            self._rest += self._between + self._text(*line)
            self._between = BETWEEN_TEXTS
        piece, self._rest = self._rest[:size], self._rest[size:]
        return piece

    def _text(self, number: int, line: str) -> str:
        with contextlib.suppress(json.JSONDecodeError):
            if (text := text_of(json.loads(line))) is not None:
                return text
        raise ValueError(
            f'line {number} of {self._path} is no JSON object with a string "text"; give each '
            "line that, or name the file .txt to have it read as it is"
        )


def read_tokens(tokenizer: Any, file: Text, limit: int | None) -> Tensor:
    """Return the tokens of a whole text, or its first `limit`, reading little more than those."""
    tokens = array.array("q")
    for some in _settled_tokens(tokenizer, file):
        tokens.extend(some)
        if limit is not None and len(tokens) >= limit:
            break
    return torch.tensor(tokens[:limit], dtype=torch.int64)


def _settled_tokens(tokenizer: Any, file: Text) -> Iterator[list[int]]:
    """Tokenise overlapping pieces, and join each to the next where both give the same tokens.

    No place is safe to cut for every tokenizer, but a cut changes only the tokens near it.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, verbose=False).input_ids)

    def shared(first: list[int], second: list[int]) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))

    piece = file.read(size := _PIECE_CHARACTERS)
    tokens, given = encode(piece), 0
    while more := file.read(size):
        overlap = piece[-_OVERLAP_CHARACTERS:]
        alone, following = encode(overlap), encode(overlap + more)
        join = shared(alone, following)
        agreed = join + shared(alone[::-1], tokens[::-1]) - len(alone)
        if agreed > len(alone) // 2:
            yield tokens[given : len(tokens) - len(alone) + join]
            piece, tokens, given, size = overlap + more, following, join, _PIECE_CHARACTERS
        else:
            # Within a long run, as of digits, tokens depend on where it began. The piece grows.
            piece += more
            longer = encode(piece)
            settled = max(given, shared(tokens, longer) // 2)
            yield tokens[given:settled]
            tokens, given, size = longer, settled, len(piece)
    yield tokens[given:]


def start_of(tokenizer: Any, tokens: Tensor) -> Tensor:
    """Return the BOS token if the text starts with it, or else no token.

    Some models predict nothing well unless each sequence starts so.
    """
    return tokens[: tokens[:1].tolist() == [tokenizer.bos_token_id]]


def longest_context(model: Any, wanted: int) -> int:
    """Return `wanted`, or the model's limit on positions if that is lower."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit) if isinstance(limit, int) and limit > 0 else wanted
