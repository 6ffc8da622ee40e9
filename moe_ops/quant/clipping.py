"""The search for each group's clipping range.

A scale that covers a group's largest weight spends codes on a tail that few weights reach. A smaller one clips those
few and rounds the others more finely. The search tries a handful of scales, and keeps the least squared error.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Elements of one pass. On the CPU its temporaries stay in the L2 cache, and on a GPU they hide the cost of a launch.
_CPU_CHUNK = 2**17
_GPU_CHUNK = 2**25


def choose_scale(groups: Tensor, scales: Tensor, zeros: Tensor | None, snap: Callable[[Tensor], Tensor]) -> Tensor:
    """The index of the best of C candidates for each of the groups [N, G, size], as [1, N, G].

    `scales` and `zeros` are [C, N, G], and no scale is 0. `snap` returns the nearest codes of weights that have been
    scaled and shifted. The first candidate wins a tie, so the result is never worse than it.
    """
    num_candidates = len(scales)
    if num_candidates == 1 or groups.is_meta:
        return torch.zeros_like(scales[:1], dtype=torch.int64)
    chunk = _CPU_CHUNK if groups.is_cpu else _GPU_CHUNK
    chunk_rows = max(chunk // (groups[0].numel() * num_candidates), 1)
    errors = torch.empty_like(scales)
    for start in range(0, len(groups), chunk_rows):
        rows = slice(start, start + chunk_rows)
        scaled = groups[rows] / scales[:, rows, :, None]
        if zeros is not None:
            scaled += zeros[:, rows, :, None]
        errors[:, rows] = torch.linalg.vector_norm(snap(scaled).sub_(scaled), dim=-1)
    # In units of the first scale, the errors of huge and tiny weights neither overflow nor vanish.
    errors *= (scales / scales[:1]).abs()
    return errors.min(0, keepdim=True).indices
