"""`_convert_wna16`: one weight in vLLM's W4A16 or W8A16 layout, as the tensors of an integer format.

Only the experts that `topk_ids` names are certain to be written, so a call costs what it uses. The results are
`values` (empty without `codes`), `scale`, and `zp` (empty without one). `moe_ops.compat` checks the arguments.
"""

import torch
from torch import Tensor

from ..registry import define


def new_wna16(
    w: Tensor, scale: Tensor, zp: Tensor | None, topk_ids: Tensor, expert_map: Tensor | None, bits: int, codes: bool
) -> tuple[Tensor, Tensor, Tensor]:
    experts, rows, groups = scale.shape
    if not codes:
        values = w.new_empty(0)
    elif bits == 4:
        values = w.new_empty(experts, rows, w.shape[2] // 16, 4, dtype=torch.int32)
    else:
        values = w.new_empty(w.shape, dtype=torch.int8)
    grid = experts, groups, rows
    new_scale = scale.new_empty(grid, dtype=torch.float32 if groups == 1 else scale.dtype)
    return values, new_scale, w.new_empty(0 if zp is None else grid, dtype=torch.int8)


define(
    """_convert_wna16(Tensor w, Tensor scale, Tensor? zp, Tensor topk_ids, Tensor? expert_map, int bits, bool codes)
    -> (Tensor, Tensor, Tensor)""",
    new_wna16,
)
