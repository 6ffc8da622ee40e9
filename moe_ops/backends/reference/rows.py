"""Helpers for rows that are sorted by expert."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def busy_experts(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            yield expert, slice(start, end)


def gather(x: Tensor, rows: slice, order: Tensor | None, top_k: int) -> Tensor:
    return (x[rows] if order is None else x[order[rows] // top_k]).to(sum_dtype(x.dtype))


def add_rows(total: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """total[indices[i]] += rows[i], in a fixed order. Each call below has one on its own device only."""
    if total.is_cpu:
        return total.index_add_(0, indices, rows)
    return total.index_put_((indices,), rows, accumulate=True)
