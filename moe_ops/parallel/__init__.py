"""A layer across ranks, on torch.distributed."""

from ..quant.slicing import shard_range
from .layers import ExpertParallel, TensorParallel
from .protocols import Batches, ExpertsKernel, Placement, Strategy, Support, Tokens
from .sharding import block_placement, expert_subset, tensor_shard
from .strategies import AllGather, AllToAll, Batched, FixedAllToAll, Local

__all__ = [
    "AllGather",
    "AllToAll",
    "Batched",
    "Batches",
    "ExpertParallel",
    "ExpertsKernel",
    "FixedAllToAll",
    "Local",
    "Placement",
    "Strategy",
    "Support",
    "TensorParallel",
    "Tokens",
    "block_placement",
    "expert_subset",
    "shard_range",
    "tensor_shard",
]
