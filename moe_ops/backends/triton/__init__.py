"""Every operator in Triton, for any GPU, shape and format. With TRITON_INTERPRET=1 it also takes CPU tensors."""

from .activations import activate_back
from .experts import candidate_tiles, declines, declines_gemm, plan_experts, plan_gemm, tuning, tuning_key, unavailable
from .gemm_dgrad import dgrad, sort_with_tiles
from .gemm_wgrad import wgrad
from .reductions import combine, dot_rows, sum_segments
from .routing import route
from .sorting import sort_tokens
from .tiles import Tile, Tiles

__all__ = [
    "Tile",
    "Tiles",
    "activate_back",
    "candidate_tiles",
    "combine",
    "declines",
    "declines_gemm",
    "dgrad",
    "dot_rows",
    "plan_experts",
    "plan_gemm",
    "route",
    "sort_tokens",
    "sort_with_tiles",
    "sum_segments",
    "tuning",
    "tuning_key",
    "unavailable",
    "wgrad",
]
