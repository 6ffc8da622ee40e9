"""One rank's share of a layer: some of the experts, or a slice of every expert's intermediate size.

Codes and scales are copied, never rounded again, so a share holds exactly the weights that the whole layer holds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..contract import bind_activation
from ..functional import AnyWeight
from ..nn import Experts
from ..quant.slicing import even_share, shard_layer, take_experts


def block_placement(num_experts: int, world_size: int) -> list[range]:
    """Each rank's experts, in consecutive blocks. The first ranks take one more when they do not divide evenly."""
    if not 1 <= world_size <= num_experts:
        raise ValueError(f"world_size must be from 1 to the {num_experts} experts, but is {world_size}")
    return [even_share(num_experts, rank, world_size) for rank in range(world_size)]


@torch.no_grad()
def expert_subset(experts: Experts, ids: Sequence[int]) -> Experts:
    """A copy of the experts numbered `ids`, which become experts 0, 1, ... of the result."""
    if experts.expert_map is not None:
        raise ValueError("experts has an expert_map, so it is already a subset: take the subset from the whole layer")
    if len(ids) == 0 or not all(0 <= index < experts.num_experts for index in ids):
        raise ValueError(f"ids must name at least one of the {experts.num_experts} experts, but is {list(ids)}")
    weights = (experts.w1, experts.w2, experts.w1_bias, experts.w2_bias)
    return _like(experts, *(None if weight is None else take_experts(weight, ids) for weight in weights))


@torch.no_grad()
def tensor_shard(experts: Experts, rank: int, world_size: int) -> Experts:
    """A copy of one rank's slice of the intermediate size. The ranks' outputs add up to the whole layer's.

    Rank 0 alone keeps `w2_bias`. An act-order `w2` is cut in its stored order, and the rows of `w1` follow it.
    """
    interleaved = bind_activation(experts.activation, experts.options.get("interleaved")).interleaved
    weights = (experts.w1, experts.w2, experts.w1_bias, experts.w2_bias)
    return _like(experts, *shard_layer(*weights, rank, world_size, interleaved))


def _like(experts: Experts, *weights: AnyWeight | None) -> Experts:
    """`experts` with new w1, w2, w1_bias and w2_bias, each frozen if the old one was."""
    held: dict[str, Any] = {
        name: nn.Parameter(weight, getattr(experts, name).requires_grad) if isinstance(weight, Tensor) else weight
        for name, weight in zip(("w1", "w2", "w1_bias", "w2_bias"), weights, strict=True)
    }
    return Experts(activation=experts.activation, expert_map=experts.expert_map, **held, **experts.options)
