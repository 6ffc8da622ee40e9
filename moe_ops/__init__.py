"""Fused Mixture-of-Experts kernels as PyTorch operators."""

from . import dispatch  # noqa: F401 (registers the operators' kernels)
from .contract import LoRA
from .functional import (
    batched_experts,
    combine,
    explain,
    fused_experts,
    fused_experts_,
    fused_moe,
    grouped_mm,
    linear,
    lora_experts,
    route,
    sort_tokens,
)
from .nn import Experts, Linear, MoE
from .offload import CachedExperts
from .parallel import ExpertParallel, TensorParallel
from .quant import QuantizedWeight, quantize
from .warming import warm_up

__version__ = "0.1.0"
__all__ = [
    "CachedExperts",
    "ExpertParallel",
    "Experts",
    "Linear",
    "LoRA",
    "MoE",
    "QuantizedWeight",
    "TensorParallel",
    "batched_experts",
    "combine",
    "explain",
    "fused_experts",
    "fused_experts_",
    "fused_moe",
    "grouped_mm",
    "linear",
    "lora_experts",
    "quantize",
    "route",
    "sort_tokens",
    "warm_up",
]
