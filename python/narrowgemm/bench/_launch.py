"""PDL races under a name of its own, since its gain depends on the kernels on either side."""

import dataclasses
import functools

import narrowgemm as ng
from narrowgemm.bench._harness import Contender
from narrowgemm.bench._tables import PDL

dependent = functools.partial(ng.configure, dependent_launch=True)


def both_ways(contender: Contender) -> list[Contender]:
    """Return one of ours that has no setting, and its twin with dependent launch on."""
    return [contender, dataclasses.replace(contender, name=contender.name + PDL, setting=dependent)]
