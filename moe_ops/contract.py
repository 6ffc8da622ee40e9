"""The one import of `torch_library`, so that a kernel-hub build can move that package by rewriting one line."""

from torch_library import (
    Activation,
    ExpertsCall,
    Format,
    Weight,
    bind_experts,
    bind_grouped_mm,
    check_combine,
    check_experts,
    check_out,
    check_overlap,
    check_route,
    check_sort_tokens,
    check_weight,
    implement,
    ops,
    parse_format,
)

__all__ = [
    "Activation",
    "ExpertsCall",
    "Format",
    "Weight",
    "bind_experts",
    "bind_grouped_mm",
    "check_combine",
    "check_experts",
    "check_out",
    "check_overlap",
    "check_route",
    "check_sort_tokens",
    "check_weight",
    "implement",
    "ops",
    "parse_format",
]
