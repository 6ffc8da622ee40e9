"""The one import of `torch_library`, so that a kernel-hub build can move that package by rewriting one line."""

from torch_library import (  # noqa: F401 (for the rest of the package)
    ACTIVATIONS,
    FLOATS,
    INDICES,
    Activation,
    BatchCounts,
    ExpertsCall,
    Format,
    Weight,
    bind_experts,
    bind_grouped_mm,
    check_combine,
    check_experts,
    check_optional,
    check_out,
    check_overlap,
    check_route,
    check_sort_tokens,
    check_tensor,
    check_tokens,
    check_weight,
    implement,
    operators,
    parse_format,
    route_batches,
    unbatch,
)

ops = operators  # torch.ops.moe
