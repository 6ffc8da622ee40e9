"""`MoE`: a whole layer, with its router and shared expert."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules import module as modules

from ..contract import bind_activation, check_router_size, dense_linear, kernel_or_operator, route_shared
from ..functional import MoeOutput, as_list, route, suit_chunks_to_training
from .balancing import RouterOutput, bias_step
from .experts import Experts, as_parameter, held

# The options of `Experts` that `fused_moe` takes for each of its two stacks, and those that it takes once.
_OF_ACTIVATION = {"interleaved", "swiglu_alpha", "swiglu_limit"}
_OF_LAYER = {"chunk_size", "batch_invariant", "backend"}
_OF_ROUTED = _OF_ACTIVATION | _OF_LAYER | {"apply_router_weight_on_input"}


class MoE(nn.Module):
    """A whole layer on [..., hidden]: `experts(x, *route(router(x))) + sigmoid(x @ shared_gate.T) * shared_expert(x)`.

    `router` is a module that gives logits, or its weight [experts, hidden]. `shared_expert` is an `Experts` that holds
    one expert, or any module. `bias` and `routing` are passed to `route`, so a `scale` applies to the routed experts
    only. With `logits_dtype=torch.float32`, a router's weight is applied in that type.

    The layer is one `fused_moe` call where that skips nobody's code: see `docs/ops.md`.
    """

    bias: Tensor | None
    shared_gate: Tensor | None

    def __init__(
        self,
        router: nn.Module | Tensor,
        experts: nn.Module,
        top_k: int,
        shared_expert: nn.Module | None = None,
        *,
        shared_gate: Tensor | None = None,
        bias: Tensor | None = None,
        logits_dtype: torch.dtype | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        inspect.signature(route).bind_partial(**routing)
        if shared_gate is not None and shared_expert is None:
            raise ValueError("shared_gate needs a shared_expert to weight")
        if isinstance(shared_expert, Experts) and shared_expert.num_experts != 1:
            raise ValueError(f"shared_expert must hold one expert, but holds {shared_expert.num_experts}")
        if logits_dtype is not None and not isinstance(router, Tensor):
            raise ValueError("logits_dtype needs the router as a weight: a module chooses its own type")
        self.router = as_parameter(router)
        self.experts = experts
        self.shared_expert = shared_expert
        self.register_parameter("shared_gate", as_parameter(shared_gate))
        self.register_buffer("bias", bias)
        self.top_k = top_k
        self.logits_dtype = logits_dtype
        self.routing = routing

    @classmethod
    def create(
        cls,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        shared_size: int = 0,
        gate_shared: bool = False,
        selection_bias: bool = False,
        **options: Any,
    ) -> "MoE":
        """A new layer, with weights drawn as `nn.Linear` draws them. `shared_size` is a shared expert's width.

        `selection_bias` adds the zeros that `update_bias` moves. `options` are those of `MoE` and of `Experts`.
        """
        if min(hidden_size, intermediate_size) < 1 or shared_size < 0 or not 1 <= top_k <= num_experts:
            raise ValueError(
                f"sizes must be positive and top_k at most num_experts, but hidden_size is {hidden_size}, "
                f"intermediate_size {intermediate_size}, shared_size {shared_size}, and top_k {top_k} of {num_experts}"
            )
        options.setdefault("renormalize", top_k > 1)  # a lone weight would become 1, and the router get no gradient
        if selection_bias:
            options.setdefault("bias", torch.zeros(num_experts, device=device, dtype=torch.float32))
        routed_options = {name: options.pop(name) for name in sorted(_OF_ROUTED.intersection(options))}
        shared_options = {name: value for name, value in routed_options.items() if name in _OF_ACTIVATION | _OF_LAYER}
        w1_parts = 2 if bind_activation(activation).is_gated else 1

        def draw(*shape: int) -> Tensor:
            bound = shape[-1] ** -0.5
            return torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound)

        def stack(count: int, width: int, options: dict[str, Any]) -> Experts:
            w1 = draw(count, w1_parts * width, hidden_size)
            return Experts(w1, draw(count, hidden_size, width), activation, **options)

        experts = stack(num_experts, intermediate_size, routed_options)
        shared = stack(1, shared_size, shared_options) if shared_size else None
        gate = draw(1, hidden_size) if gate_shared else None
        return cls(draw(num_experts, hidden_size), experts, top_k, shared, shared_gate=gate, **options)

    def forward(self, hidden_states: Tensor, *, return_routing: bool = False) -> Any:
        """With `return_routing`, the output and a `RouterOutput`, which gives the experts' loads and the losses."""
        out, logits, _, ids = self._run(hidden_states)
        if not return_routing:
            return out
        if logits is None:
            raise ValueError("return_routing needs the logits, which a layer with its own route does not give")
        return out, RouterOutput(logits, ids, self.routing.get("scoring", "softmax"))

    def run(self, hidden_states: Tensor) -> MoeOutput:
        """The layer's result with its routing. A subclass that has its own `route` gets no logits."""
        return MoeOutput(*self._run(hidden_states))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The router weights and expert ids of tokens [tokens, hidden]."""
        return route(self._logits(x), self.top_k, self.bias, **self.routing)

    @torch.no_grad()
    def update_bias(
        self, tokens_per_expert: Tensor, rate: float = 1e-3, group: "distributed.ProcessGroup | None" = None
    ) -> None:
        """Raise the selection bias of underused experts by `rate` and lower that of the others, as DeepSeek-V3 does.

        The counts are summed over the ranks of `group`, by default all, so that the layer's replicas keep one bias.
        """
        if self.bias is None:
            raise ValueError("the layer has no selection bias: pass bias=, or selection_bias=True to MoE.create")
        if tokens_per_expert.shape != self.bias.shape:
            raise ValueError(
                f"tokens_per_expert must have shape {list(self.bias.shape)}, but has {list(tokens_per_expert.shape)}"
            )
        if self.bias.element_size() < 4:
            raise ValueError(f"bias must be float32, since {self.bias.dtype} would round the steps away")
        self.bias.add_(bias_step(tokens_per_expert, group), alpha=rate)

    def is_fused(self) -> bool:
        """Whether a call is one `fused_moe`, which it is only if that skips no hook and nobody's own code."""
        router, experts, shared = held(self, "router"), held(self, "experts"), held(self, "shared_expert")
        if _has_global_hooks() or self._has_own_route():
            return False
        if not (_is_plain(experts, Experts) and _OF_ROUTED.issuperset(experts.options)):
            return False
        if shared is not None and not (_is_plain(shared, Experts) and _can_share(shared, experts)):
            return False
        if not isinstance(router, Tensor):
            if not _is_plain(router, nn.Linear):
                return False
            router = held(router, "weight")
        return not hasattr(router, "__tensor_flatten__")  # a subclass, such as a quantised tensor, has its own GEMM

    def _run(self, hidden_states: Tensor) -> tuple[Any, ...]:
        if self.is_fused():
            return self._run_fused(hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        if self._has_own_route():
            logits = None
            picks = self.route(x)
        else:
            logits = self._logits(x)
            picks = route(logits, self.top_k, self.bias, **self.routing)
        out = self.experts(x, *picks)
        if self.shared_expert is not None:
            out = out + self._run_shared(x)
        return out.view(hidden_states.shape), logits, *picks

    def _run_fused(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """It passes few keywords, since each one costs half a microsecond twice."""
        router, experts, shared = held(self, "router"), held(self, "experts"), held(self, "shared_expert")
        options = {**self.routing, **experts.call_options()}
        if self.logits_dtype is not None:
            options["logits_dtype"] = self.logits_dtype
        suit_chunks_to_training(hidden_states, options)
        router_bias = None
        if not isinstance(router, Tensor):
            router_bias = held(router, "bias")
            router = held(router, "weight")
        shared_w1, shared_w2 = [], []
        shared_w1_bias = shared_w2_bias = None
        if shared is not None:
            shared_w1 = as_list("shared_w1", held(shared, "w1"), options)
            shared_w2 = as_list("shared_w2", held(shared, "w2"), options)
            shared_w1_bias = held(shared, "w1_bias")
            shared_w2_bias = held(shared, "w2_bias")
            for name, value in shared.call_options().items():
                if name not in _OF_LAYER:
                    options[f"shared_{name}"] = value
        w1 = as_list("w1", held(experts, "w1"), options)
        w2 = as_list("w2", held(experts, "w2"), options)
        optional = (
            held(self, "shared_gate"),
            held(self, "bias"),
            router_bias,
            held(experts, "expert_map"),
            held(experts, "w1_bias"),
            held(experts, "w2_bias"),
            shared_w1_bias,
            shared_w2_bias,
        )
        given = [tensor for tensor in optional if tensor is not None]
        fused_moe = kernel_or_operator("fused_moe", [hidden_states, router, *w1, *w2, *shared_w1, *shared_w2, *given])
        return fused_moe(hidden_states, router, w1, w2, shared_w1, shared_w2, self.top_k, *optional, **options)

    def _logits(self, x: Tensor) -> Tensor:
        if isinstance(self.router, Tensor):
            with torch.autocast(x.device.type, enabled=False) if self.logits_dtype else contextlib.nullcontext():
                logits = dense_linear(x, self.router, None, self.logits_dtype or x.dtype, self._is_invariant())
        else:
            logits = self.router(x)
        if (known := getattr(self.experts, "global_num_experts", None)) is not None:
            check_router_size(logits.shape[-1], known)
        return logits

    def _has_own_route(self) -> bool:
        return type(self).route is not MoE.route or "route" in self.__dict__

    def _run_shared(self, x: Tensor) -> Tensor:
        shared: Any = self.shared_expert
        if isinstance(shared, Experts):
            return shared(x, *route_shared(x, self.shared_gate, self._is_invariant()))
        if self.shared_gate is None:
            return shared(x)
        return torch.sigmoid(nn.functional.linear(x, self.shared_gate)) * shared(x)

    def _is_invariant(self) -> bool:
        return isinstance(self.experts, Experts) and self.experts.options.get("batch_invariant", False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """`bias` moves but keeps its type: rounded to 16 bits, it would select other experts."""
        before = self.bias
        super()._apply(fn, recurse)
        if before is not None and self.bias is not None and self.bias.dtype != before.dtype:
            self.bias = before.to(self.bias.device)
        return self


def _is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run nothing but the `forward` of `kind`."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _has_global_hooks() -> bool:
    forward = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(forward or modules._global_backward_hooks or modules._global_backward_pre_hooks)


def _can_share(shared: Experts, routed: Experts) -> bool:
    """Whether the shared expert asks for nothing that the operator would have to give both."""
    for name, value in shared.options.items():
        if name not in _OF_ACTIVATION and (name not in _OF_LAYER or routed.options.get(name) != value):
            return False
    return held(shared, "expert_map") is None
