"""`combine`: the weighted sum of each token's rows."""

import torch
from torch import Tensor

from ..checks import FLOATS, check_tensor
from ..gradients import define_backward
from ..registry import define


def check_combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> None:
    check_tensor("y", y, ("rows", "hidden"), FLOATS, y.device)
    check_tensor("places", places, ("tokens", "top_k"), (torch.int32,), y.device)
    check_tensor("topk_weights", topk_weights, places.shape, FLOATS, y.device)


def _fake_combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    check_combine(y, places, topk_weights)
    return y.new_empty(places.shape[0], y.shape[1])


# out[t] = sum over j of topk_weights[t, j] * y[places[t, j]], in the order of j. A place outside y is skipped.
_COMBINE = "Tensor y, Tensor places, Tensor topk_weights"
define(f"combine({_COMBINE}) -> Tensor", _fake_combine, define_backward("combine", _COMBINE, ("y", "topk_weights")))
