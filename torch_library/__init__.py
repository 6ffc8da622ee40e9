"""The contract of the MoE operators: schemas, argument checks, fakes and gradients. It imports only torch."""

from .checks import FLOATS, INDICES, check_optional, check_tensor, check_tokens
from .formats import Format, parse_format
from .ops.batched_experts import route_batches, unbatch
from .ops.combine import check_combine
from .ops.fused_experts import (
    ACTIVATIONS,
    Activation,
    BatchCounts,
    ExpertsCall,
    bind_experts,
    check_experts,
    check_out,
    check_overlap,
)
from .ops.grouped_mm import bind_grouped_mm
from .ops.route import check_route
from .ops.sort_tokens import check_sort_tokens
from .registry import implement, operators
from .weights import Weight, check_weight

__all__ = [
    "ACTIVATIONS",
    "FLOATS",
    "INDICES",
    "Activation",
    "BatchCounts",
    "ExpertsCall",
    "Format",
    "Weight",
    "bind_experts",
    "bind_grouped_mm",
    "check_combine",
    "check_experts",
    "check_optional",
    "check_out",
    "check_overlap",
    "check_route",
    "check_sort_tokens",
    "check_tensor",
    "check_tokens",
    "check_weight",
    "implement",
    "operators",
    "parse_format",
    "route_batches",
    "unbatch",
]
