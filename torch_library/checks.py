"""Argument checks that name the argument. They work on symbolic sizes and read no tensor data."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str, tensor: Tensor | None, shape: Sequence[int | str], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    """Require a tensor. A string in `shape` names a size that is free."""
    if tensor is None or tensor.dim() != len(shape) or not all(map(_fits, shape, tensor.shape)):
        found = "missing" if tensor is None else list(tensor.shape)
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], but is {found}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, but is on {tensor.device}")


def check_optional(
    name: str, tensor: Tensor | None, shape: Sequence[int | str], dtypes: Collection[torch.dtype], device: torch.device
) -> None:
    if tensor is not None:
        check_tensor(name, tensor, shape, dtypes, device)


def check_tokens(hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
    check_tensor("hidden_states", hidden_states, ("tokens", "hidden"), FLOATS, hidden_states.device)
    check_tensor("topk_ids", topk_ids, (hidden_states.shape[0], "top_k"), INDICES, hidden_states.device)
    check_tensor("topk_weights", topk_weights, topk_ids.shape, FLOATS, hidden_states.device)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}")


def _fits(wanted: int | str, size: int) -> bool:
    return isinstance(wanted, str) or bool(size == wanted)


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """A tensor [..., features] as a matrix."""
    dims = tensor.dim()
    if dims == 0:
        raise ValueError(f"{name} must have shape [..., features], but is a scalar")
    if dims == 1:
        return tensor.unsqueeze(0)
    return tensor if dims == 2 else tensor.flatten(0, -2)
