"""`moe_align_block_size`, for callers whose own kernels want slots in padded blocks. moe_ops has no use for it."""

import torch
from torch import Tensor

from ..functional import sort_tokens


def moe_align_block_size(
    topk_ids: Tensor,
    block_size: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[Tensor, ...]:
    """The slots by expert, with `topk_ids.numel()` filling up each one's last block; each block's expert; the length.

    Blocks past that length, and those of experts that `expert_map` puts elsewhere, have the expert -1. With
    `ignore_invalid_experts`, the latter are left out. `return_scatter_idx` adds [slots, 1]: each slot's own number, or
    -1 if it is left out.
    """
    if block_size < 1:
        raise ValueError(f"block_size must be positive, but is {block_size}")
    if return_scatter_idx and expert_map is not None and not ignore_invalid_experts:
        raise ValueError("return_scatter_idx needs ignore_invalid_experts when there is an expert_map")
    order, sorted_at, offsets = sort_tokens(topk_ids, num_experts, expert_map if ignore_invalid_experts else None)
    slots, counts = order.shape[0], offsets.diff()
    size = slots + num_experts * (block_size - 1)
    if pad_sorted_ids:
        size += -size % block_size
    if slots < num_experts:  # then there is at most one block for each slot
        size = min(size, slots * block_size)
    padded = (counts + block_size - 1) // block_size * block_size
    ends = padded.cumsum(0, dtype=torch.int32)
    rows = torch.arange(size, device=order.device)
    experts = torch.searchsorted(ends, rows, out_int32=True, right=True).clamp(max=num_experts - 1)
    within = rows - (ends - padded)[experts]
    places = (offsets[experts] + within).where(within < counts[experts], slots)
    sorted_ids = torch.nn.functional.pad(order, (0, 1), value=slots)[places]
    if expert_map is not None and not ignore_invalid_experts:
        experts = expert_map[experts].int()
    aligned = sorted_ids, experts[::block_size].where(rows[::block_size] < ends[-1], -1), ends[-1:]
    if not return_scatter_idx:
        return aligned
    numbers = torch.arange(slots, dtype=torch.int32, device=order.device)
    return *aligned, numbers.where(sorted_at.flatten() >= 0, -1)[:, None]
