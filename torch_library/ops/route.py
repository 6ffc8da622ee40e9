"""`route`, which picks each token's experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Routing
from ..checks import FLOATS, check_choice, check_optional, check_tensor
from ..gradients import with_gradient
from ..registry import define

MAX_ROUTED_EXPERTS = 4096  # one block holds a token's scores


def bind_route(
    logits: Tensor, top_k: int, bias: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor | None, Routing]:
    """Checks the arguments, and restores their defaults."""
    routing = Routing(top_k, **options)
    check_tensor("logits", logits, ("tokens", "experts"), FLOATS, logits.device)
    check_optional("bias", bias, logits.shape[1:], FLOATS, logits.device)
    check_routing("logits", logits.shape[1], routing)
    return logits, bias, routing


def check_routing(name: str, experts: int, routing: Routing) -> None:
    """`name` is the argument that gives the number of experts."""
    top_k, scoring, _, num_groups, top_groups, _ = routing
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    if experts > MAX_ROUTED_EXPERTS:
        raise ValueError(f"{name} has {experts} experts, but route takes at most {MAX_ROUTED_EXPERTS}")
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"num_groups must divide the {experts} experts, but is {num_groups}")
    if not 1 <= top_groups <= num_groups:
        raise ValueError(f"top_groups must be from 1 to num_groups ({num_groups}), but is {top_groups}")
    eligible = experts // num_groups * top_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k must be from 1 to the {eligible} experts that a token can pick, but is {top_k}")


def new_picks(like: Tensor, top_k: int, logits_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Room for the weights and ids of the tokens that `like` has a row for."""
    tokens = like.shape[0]
    dtype = torch.float64 if logits_dtype == torch.float64 else torch.float32
    return like.new_empty(tokens, top_k, dtype=dtype), like.new_empty(tokens, top_k, dtype=torch.int32)


def _fake(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    logits, _, routing = bind_route(*arguments, **options)
    return new_picks(logits, routing.top_k, logits.dtype)


def _save(ctx: Any, picks: tuple[Tensor, Tensor], logits: Tensor, top_k: int, *bias: Any, **options: Any) -> None:
    ctx.routing = Routing(top_k, **options)
    ctx.save_for_backward(logits, *picks)


def _differentiate(ctx: Any, needed: Sequence[bool], grad: Tensor, _: Any) -> list[Tensor | None]:
    """Gradients reach the logits through the weights. The selection, and so the bias, has none."""
    logits, weights, ids = ctx.saved_tensors
    routing = ctx.routing
    ids = ids.long()
    values = logits.to(weights.dtype).nan_to_num(nan=-1e30).clamp(-1e30, 1e30)
    picked = grad * weights  # the gradient of each weight's logarithm
    total = picked.sum(1, keepdim=True)
    if routing.renormalize and routing.scale:
        picked = picked - total * weights / routing.scale
    if routing.scoring == "sigmoid":
        picked = picked * torch.sigmoid(-values.gather(1, ids))
    result = torch.zeros_like(values).scatter(1, ids, picked)
    if routing.scoring == "softmax" and not routing.renormalize:
        result = result - total * values.softmax(1)
    return [result.to(logits.dtype), *(None for _ in needed[1:])]


define(
    """route(Tensor logits, int top_k, Tensor? bias=None, *, str scoring='softmax', bool renormalize=True,
    int num_groups=1, int top_groups=1, float scale=1.0) -> (Tensor weights, Tensor ids)""",
    _fake,
    with_gradient("route", _save, _differentiate),
    per_token=("logits",),
)
