"""`sort_tokens`, which orders the tokens' picks by expert."""

import torch
from torch import Tensor

from ..checks import INDICES, check_optional, check_tensor
from ..registry import define


def check_sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> None:
    check_tensor("topk_ids", topk_ids, ("tokens", "top_k"), INDICES, topk_ids.device)
    check_optional("expert_map", expert_map, ("global experts",), INDICES, topk_ids.device)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, but is {num_experts}")


def _fake_sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, ...]:
    check_sort_tokens(topk_ids, num_experts, expert_map)
    shapes = (topk_ids.numel(),), topk_ids.shape, (num_experts + 1,)
    return tuple(topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


# A slot is one token's pick, numbered token * top_k + j. `order` lists the slots by expert, then by number, with
# skipped ones last. `places` is its inverse, with -1 for skipped slots. Expert e has offsets[e] to offsets[e + 1].
define(
    """sort_tokens(Tensor topk_ids, SymInt num_experts, Tensor? expert_map=None)
    -> (Tensor order, Tensor places, Tensor offsets)""",
    _fake_sort_tokens,
)
