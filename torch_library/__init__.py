"""The contract of the MoE operators: tables, schemas, argument checks, fakes and gradients. It imports only torch."""

from .activations import ACTIVATIONS, Activation, Formula, bind_activation
from .backends import BACKENDS, Backend
from .calls import BatchCounts, CachedCall, ExpertsCall, GemmCall, MoeCall, Routing
from .checks import FLOATS, INDICES, as_rows, check_optional, check_tensor, check_tokens
from .formats import ENCODINGS, Format, parse_format
from .ops.batched_experts import bind_batched, route_batches
from .ops.cached_experts import bind_cached, cached_tensors, check_cached, with_tensors
from .ops.combine import check_combine
from .ops.convert_wna16 import new_wna16
from .ops.fused_experts import bind_experts, cast_experts, check_experts, check_out, check_overlap, span_in_bytes
from .ops.fused_moe import bind_moe, check_moe, check_router_size, route_shared
from .ops.grouped_mm import bind_grouped_mm, check_grouped_mm
from .ops.linear import bind_linear, check_linear, dense_linear
from .ops.lora_experts import LoRA, LoraCall, bind_lora, check_lora
from .ops.route import bind_route, new_picks
from .ops.sort_tokens import check_sort_tokens
from .registry import implement, kernel_or_operator, operators
from .weights import Weight, bind_weight, check_weight

__all__ = [
    "ACTIVATIONS",
    "BACKENDS",
    "ENCODINGS",
    "FLOATS",
    "INDICES",
    "Activation",
    "Backend",
    "BatchCounts",
    "CachedCall",
    "ExpertsCall",
    "Format",
    "Formula",
    "GemmCall",
    "LoRA",
    "LoraCall",
    "MoeCall",
    "Routing",
    "Weight",
    "as_rows",
    "bind_activation",
    "bind_batched",
    "bind_cached",
    "bind_experts",
    "bind_grouped_mm",
    "bind_linear",
    "bind_lora",
    "bind_moe",
    "bind_route",
    "bind_weight",
    "cached_tensors",
    "cast_experts",
    "check_cached",
    "check_combine",
    "check_experts",
    "check_grouped_mm",
    "check_linear",
    "check_lora",
    "check_moe",
    "check_optional",
    "check_out",
    "check_overlap",
    "check_router_size",
    "check_sort_tokens",
    "check_tensor",
    "check_tokens",
    "check_weight",
    "dense_linear",
    "implement",
    "kernel_or_operator",
    "new_picks",
    "new_wna16",
    "operators",
    "parse_format",
    "route_batches",
    "route_shared",
    "span_in_bytes",
    "with_tensors",
]
