"""Every operator in plain PyTorch: a GEMM for each expert that has tokens, with one expert dequantised at a time.

It reads the routing on the host, so on a GPU it waits for the device. Activations are never quantised here.
"""

from ...contract import ExpertsCall, GemmCall
from .activations import activate
from .backward import activate_back, dgrad, dot_rows, sort_with_tiles, sum_segments, wgrad
from .experts import plan_experts
from .gemm import plan_gemm
from .routing import combine, route, sort_tokens

__all__ = [
    "activate",
    "activate_back",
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
    "unavailable",
    "wgrad",
]


def unavailable() -> None:
    """It runs wherever PyTorch does."""


def declines(call: ExpertsCall | GemmCall) -> None:
    """It serves every call."""


declines_gemm = declines
