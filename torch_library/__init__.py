"""The contract of the MoE operators: schemas, argument checks, fakes and gradients. It imports only torch."""

from .batched import route_batches, unbatch
from .checks import FLOATS, INDICES, check_optional, check_tensor, check_tokens
from .experts import (
    ACTIVATIONS,
    Activation,
    BatchCounts,
    ExpertsCall,
    bind_experts,
    check_experts,
    check_out,
    check_overlap,
)
from .formats import Format, parse_format
from .products import bind_grouped_mm, check_combine
from .registry import implement, ops
from .routing import check_route, check_sort_tokens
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
    "ops",
    "parse_format",
    "route_batches",
    "unbatch",
]
