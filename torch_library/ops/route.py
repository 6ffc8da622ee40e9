"""`route`, which picks each token's experts."""

from typing import Any

import torch
from torch import Tensor

from ..checks import FLOATS, check_choice, check_optional, check_tensor
from ..registry import define, operators

MAX_ROUTED_EXPERTS = 4096  # one block holds a token's scores


def check_route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, int, Tensor | None, str, bool, int, int, float]:
    """Returns the arguments in order, with their defaults restored."""
    check_tensor("logits", logits, ("tokens", "experts"), FLOATS, logits.device)
    experts = logits.shape[1]
    check_optional("bias", bias, (experts,), FLOATS, logits.device)
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    if experts > MAX_ROUTED_EXPERTS:
        raise ValueError(f"logits has {experts} experts, but route takes at most {MAX_ROUTED_EXPERTS}")
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"num_groups must divide the {experts} experts, but is {num_groups}")
    if not 1 <= top_groups <= num_groups:
        raise ValueError(f"top_groups must be from 1 to num_groups ({num_groups}), but is {top_groups}")
    eligible = experts // num_groups * top_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k must be from 1 to the {eligible} experts that a token can pick, but is {top_k}")
    return logits, top_k, bias, scoring, renormalize, num_groups, top_groups, scale


def _fake_route(logits: Tensor, top_k: int, *bias: Any, **options: Any) -> tuple[Tensor, Tensor]:
    check_route(logits, top_k, *bias, **options)
    shape, dtype = (logits.shape[0], top_k), torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int32)


class _Route(torch.autograd.Function):
    """Gradients reach the logits through the weights. The selection, and so the bias, has none."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        weights, ids = operators.route.default(logits, *arguments, **options)
        _, _, _, ctx.scoring, ctx.renormalize, _, _, ctx.scale = check_route(logits, *arguments, **options)
        ctx.save_for_backward(logits, weights, ids)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        logits, weights, ids = ctx.saved_tensors
        ids, values = ids.long(), logits.to(weights.dtype).nan_to_num(nan=-1e30).clamp(-1e30, 1e30)
        picked = grad * weights  # the gradient of each weight's logarithm
        total = picked.sum(1, keepdim=True)
        if ctx.renormalize and ctx.scale:
            picked = picked - total * weights / ctx.scale
        if ctx.scoring == "sigmoid":
            picked = picked * torch.sigmoid(-values.gather(1, ids))
        result = torch.zeros_like(values).scatter(1, ids, picked)
        if ctx.scoring == "softmax" and not ctx.renormalize:
            result = result - total * values.softmax(1)
        return None, result.to(logits.dtype), *(None for _ in ctx.needs_input_grad[2:])


define(
    """route(Tensor logits, int top_k, Tensor? bias=None, *, str scoring='softmax', bool renormalize=True,
    int num_groups=1, int top_groups=1, float scale=1.0) -> (Tensor weights, Tensor ids)""",
    _fake_route,
    lambda *arguments, **options: _Route.apply(options, *arguments),
)
