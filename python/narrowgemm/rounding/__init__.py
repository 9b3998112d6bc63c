"""Chooses the codes and the scales of weights."""

from narrowgemm.rounding._feedback import round_with_feedback
from narrowgemm.rounding._moments import Moments
from narrowgemm.rounding._search import round_weight

__all__ = ["Moments", "round_weight", "round_with_feedback"]
