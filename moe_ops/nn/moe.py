"""`MoE`: a whole layer, with its router and shared expert."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..functional import route
from .experts import as_parameter


class MoE(nn.Module):
    """A whole layer on [..., hidden]: `experts(x, *route(router(x))) + shared_expert(x)`.

    `router` is a module that gives logits, or its weight [experts, hidden]. `bias` and `routing` are passed to
    `route`, so a `scale` applies to the routed experts only.
    """

    bias: Tensor | None

    def __init__(
        self,
        router: nn.Module | Tensor,
        experts: nn.Module,
        top_k: int,
        shared_expert: nn.Module | None = None,
        *,
        bias: Tensor | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        inspect.signature(route).bind_partial(**routing)
        self.router, self.experts, self.shared_expert = as_parameter(router), experts, shared_expert
        self.top_k, self.routing = top_k, routing
        self.register_buffer("bias", bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        out = self.experts(x, *self.route(x))
        if self.shared_expert is not None:
            out = out + self.shared_expert(x)
        return out.view(hidden_states.shape)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The router weights and expert ids of tokens [tokens, hidden]."""
        logits = nn.functional.linear(x, self.router) if isinstance(self.router, Tensor) else self.router(x)
        known = getattr(self.experts, "global_num_experts", None)
        if known is not None and logits.shape[-1] != known:  # the operator would skip the ids that it does not know
            raise ValueError(f"router scores {logits.shape[-1]} experts, but experts takes the ids of {known}")
        return route(logits, self.top_k, self.bias, **self.routing)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """`bias` moves but keeps its type: rounded to 16 bits, it would select other experts."""
        before = self.bias
        super()._apply(fn, recurse)
        if before is not None and self.bias is not None and self.bias.dtype != before.dtype:
            self.bias = before.to(self.bias.device)
        return self
