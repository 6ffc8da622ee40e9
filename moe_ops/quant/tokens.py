"""Hidden states in 8 bits, as they travel between ranks: a float32 scale for each token, or each 128 inputs of it."""

import torch
from torch import Tensor

from .layout import by_group
from .rounding import FP8_MAX, covering_scale, in_groups

QUANTIZATIONS = ("fp8-token", "fp8-group", "int8-token")
GROUP_SIZE = 128  # inputs that share a scale in fp8-group


def quantize_tokens(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """The codes of hidden states [T, H], and their scales."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"hidden_states needs a gradient, which rounding to {scheme} would cut: leave quantize unset")
    size = GROUP_SIZE if scheme == "fp8-group" else 0
    is_integer = scheme == "int8-token"
    x = x.float()
    scale = covering_scale(in_groups(x, size), 127.0 if is_integer else FP8_MAX)
    scaled = by_group(torch.div, x, scale, size)
    return scaled.round().to(torch.int8) if is_integer else scaled.to(torch.float8_e4m3fn), scale


def dequantize_tokens(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Without a scale, `x` was never quantised."""
    if scale is None:
        return x
    return by_group(torch.mul, x.float(), scale, GROUP_SIZE if scale.shape[-1] > 1 else 0).to(dtype)
