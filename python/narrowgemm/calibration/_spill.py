"""Keeps rounded layers on disk, so that memory holds only the last."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path

import torch

from narrowgemm.calibration._layer import Rounded


class Spill(MutableMapping[str, Rounded]):
    """Layers by name, each in a file of a scratch folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._last: dict[str, Rounded] = {}

    def __setitem__(self, name: str, rounded: Rounded) -> None:
        path = self._files.setdefault(name, self._folder / str(len(self._files)))
        try:
            torch.save((rounded.operands, rounded.input_amaxes), path)
        except RuntimeError as error:  # It is torch's word for a full disk.
            raise OSError(f"{path} could not be written: {error}") from None
        self._last = {}

    def __getitem__(self, name: str) -> Rounded:
        if name not in self._last:
            self._last = {name: Rounded(*torch.load(self._files[name], weights_only=True))}
        return self._last[name]

    def __delitem__(self, name: str) -> None:
        raise TypeError("a layer is kept until its folder is removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
