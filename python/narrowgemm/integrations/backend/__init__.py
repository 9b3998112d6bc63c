"""What the engines' adapters share. An adapter describes a layer, and this package does the rest.

A description names the module's tensors and holds none. So a layer follows whatever the engine
later does to them: reloading, offloading, or sleeping and waking.
"""

from narrowgemm.integrations.backend._hooks import first_fault, hooks_are_in_place, stand_aside
from narrowgemm.integrations.backend._layers import (
    Activations,
    Experts,
    ExpertsCall,
    Linear,
    LinearCall,
    first_reason,
    untimed,
)
from narrowgemm.integrations.backend._summary import Summary
from narrowgemm.integrations.backend._weights import Weights

__all__ = [
    "Activations",
    "Experts",
    "ExpertsCall",
    "Linear",
    "LinearCall",
    "Summary",
    "Weights",
    "first_fault",
    "first_reason",
    "hooks_are_in_place",
    "stand_aside",
    "untimed",
]
