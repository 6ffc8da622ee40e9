"""Every operator in Triton, for any GPU, shape and format. With TRITON_INTERPRET=1 it also takes CPU tensors."""

from .activations import activate_back
from .backward import project_back, sort_with_tiles
from .experts import candidate_tiles, grouped_mm, plan_experts, tuning, tuning_key
from .outer import sum_outer_products
from .routing import route
from .sorting import sort_tokens
from .sums import combine, dot_rows, sum_segments
from .tiles import Tile, Tiles

__all__ = [
    "Tile",
    "Tiles",
    "activate_back",
    "candidate_tiles",
    "combine",
    "dot_rows",
    "grouped_mm",
    "plan_experts",
    "project_back",
    "route",
    "sort_tokens",
    "sort_with_tiles",
    "sum_outer_products",
    "sum_segments",
    "tuning",
    "tuning_key",
]
