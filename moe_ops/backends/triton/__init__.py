"""Every operator in Triton, for any GPU, shape and format. With TRITON_INTERPRET=1 it also takes CPU tensors."""

from .experts import candidate_tiles, grouped_mm, plan_experts, tuning, tuning_key, warm_up_token_counts
from .routing import route
from .sorting import sort_tokens
from .sums import combine
from .tiles import Tile, Tiles

__all__ = [
    "Tile",
    "Tiles",
    "candidate_tiles",
    "combine",
    "grouped_mm",
    "plan_experts",
    "route",
    "sort_tokens",
    "tuning",
    "tuning_key",
    "warm_up_token_counts",
]
