"""The functions of the kernel hub's `moe` kernel, as TGI calls them. `compat.vllm` has vLLM's where they differ."""

from . import vllm
from .marlin import awq_marlin_moe_repack, from_marlin, gptq_marlin_moe_repack
from .routing import moe_align_block_size
from .tgi import fused_experts, fused_marlin_moe, fused_moe, fused_topk, grouped_topk
from .wna16 import from_wna16

__all__ = [
    "awq_marlin_moe_repack",
    "from_marlin",
    "from_wna16",
    "fused_experts",
    "fused_marlin_moe",
    "fused_moe",
    "fused_topk",
    "gptq_marlin_moe_repack",
    "grouped_topk",
    "moe_align_block_size",
    "vllm",
]
