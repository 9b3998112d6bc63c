"""Compares a server's log-probabilities with those of our own loader.

The two round activations at different points, and FP8 magnifies that. So the unit of error is how
far the loader itself moves between bfloat16 and float32, on the same tokens.
"""

import re
import tempfile
from pathlib import Path

import torch

import narrowgemm as ng
import tiny_models
from servers.serving import DECODED

# Of the prompts' mean error, the decoded tokens' mean error, and the worst token's.
TOLERANCE = torch.tensor([2.0, 2.0, 3.0])


def _swap_scales(name, tensor):
    """Two ranks have each other's scales of the up projections."""
    applies = re.search(r"up_proj\.weight_scale(_inv)?$", name)
    return torch.cat(tensor.chunk(2)[::-1]) if applies else tensor


def _drop_shard(name, tensor):
    """The second rank's part of the down projections is lost."""
    if re.search(r"down_proj\.weight(_packed)?$", name):
        tensor = tensor.clone()
        tensor.view(torch.uint8).chunk(2, 1)[1].zero_()
    return tensor


@torch.no_grad()
def _scores(checkpoint, answers, adapter, dtype=None):
    """The loader's log-probabilities of the answers' candidates."""
    model = ng.from_pretrained(checkpoint, dtype=dtype)
    adapters = ng.Adapters(model, slots=1)
    if adapter:
        adapters.load(0, adapter)
    found = []
    for answer in answers:
        with adapters.use([0 if adapter else None]):
            logits = model(torch.tensor([answer.tokens[:-1]])).logits[0].float()
        places = zip(logits.log_softmax(-1), answer.candidates, strict=True)
        found.append([row[list(candidates)] for row, candidates in places])
    return found


def _errors(actual, expected):
    sequences = [
        torch.stack([(a - e).abs().mean() for a, e in zip(*pair, strict=True)])
        for pair in zip(actual, expected, strict=True)
    ]
    prompted = torch.cat([each[:-DECODED] for each in sequences])
    decoded = torch.cat([each[-DECODED:] for each in sequences])
    return torch.stack([prompted.mean(), decoded.mean(), torch.cat(sequences).max()])


def assert_agrees(answers, checkpoint, adapter=None):
    """The answers are within the tolerance, and would not be under either fault."""
    served = [[torch.tensor([*each.values()]) for each in answer.candidates] for answer in answers]
    expected = _scores(checkpoint, answers, adapter)
    unit = _errors(_scores(checkpoint, answers, adapter, torch.float32), expected)
    error = _errors(served, expected) / unit
    print(f"unit {unit}, the server's error in units {error}")
    assert (error <= TOLERANCE).all()

    tensors, config = tiny_models.read(checkpoint)
    for fault in (_swap_scales, _drop_shard):
        with tempfile.TemporaryDirectory() as folder:
            faulty = {name: fault(name, tensor) for name, tensor in tensors.items()}
            control = _scores(tiny_models.write(Path(folder), faulty, config), answers, adapter)
        error = _errors(control, expected) / unit
        print(f"{fault.__name__}: {error}")
        assert (error[:2] > TOLERANCE[:2]).all(), f"the tolerance would miss it if: {fault.__doc__}"
