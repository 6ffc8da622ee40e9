"""The operators as modules."""

from .balancing import RouterOutput
from .experts import Experts
from .linear import Linear
from .moe import MoE

__all__ = ["Experts", "Linear", "MoE", "RouterOutput"]
