"""The KL divergence between two models that are never in memory together."""

import io
import random
import tempfile

import torch
from torch import Tensor

_MOST_TOKENS = 4096


class Divergence:
    """Keeps the first model's logits in a file, and compares each later model's with them.

    A whole text's logits could fill a disk, so a long text is sampled. The sample is random, since
    even steps could fall on the same place in each window.
    """

    def __init__(self, file: io.BufferedIOBase, predictions: int) -> None:
        self.tokens = min(predictions, _MOST_TOKENS)
        self._sampled = torch.zeros(predictions, dtype=torch.bool)
        self._sampled[random.Random(0).sample(range(predictions), self.tokens)] = True
        self._file, self._vocabulary, self._dtype = file, 0, torch.float32
        self._is_first, self._seen = True, 0
        self._total: float | None = None

    def add(self, logits: Tensor) -> None:
        """Take the present model's next `[tokens, vocabulary]` logits."""
        start, self._seen = self._seen, self._seen + len(logits)
        logits = logits[self._sampled[start : self._seen].to(logits.device)]
        if self._is_first:
            self._keep(logits)
        elif logits.shape[1] == self._vocabulary:
            kept = torch.empty(logits.shape, dtype=self._dtype, device="cpu")
            self._file.readinto(kept.view(torch.uint8).numpy().data)
            p, q = (each.to(logits.device).float().log_softmax(1) for each in (kept, logits))
            terms = torch.where(p == -torch.inf, 0, p.exp() * (p - q))
            self._total = (self._total or 0) + float(terms.sum())

    def finish(self) -> float | None:
        """End a model, and return its mean. The first has none, nor has another vocabulary."""
        total, self._total, self._is_first, self._seen = self._total, None, False, 0
        self._file.seek(0)
        return None if total is None else max(total, 0) / self.tokens

    def _keep(self, logits: Tensor) -> None:
        self._vocabulary, self._dtype = logits.shape[1], logits.dtype
        try:
            self._file.write(logits.cpu().contiguous().view(torch.uint8).numpy().data)
        except OSError as error:
            raise OSError(
                f"the baseline's logits could not be kept in {tempfile.gettempdir()}; "
                f"set TMPDIR to a folder with more room ({error})"
            ) from None
