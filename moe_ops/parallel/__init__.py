"""A layer across ranks, on torch.distributed."""

from .sharding import block_placement, expert_subset, shard_range, tensor_shard

__all__ = ["block_placement", "expert_subset", "shard_range", "tensor_shard"]
