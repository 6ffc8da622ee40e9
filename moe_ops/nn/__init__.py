"""The operators as modules."""

from .experts import Experts
from .moe import MoE

__all__ = ["Experts", "MoE"]
