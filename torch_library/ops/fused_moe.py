"""`fused_moe`: a whole layer.

logits = x @ router.T + router_bias
out    = fused_experts(x, w1, w2, *route(logits)) + sigmoid(x @ shared_gate.T) * shared_expert(x)

Its gradients are those of the operators that it is made of.
"""

from typing import Any

import torch
from torch import Tensor

from ..activations import SWIGLU_ALPHA, SWIGLU_LIMIT, bind_activation
from ..calls import ExpertsCall, MoeCall, Routing
from ..checks import FLOATS, as_rows, check_optional, check_tensor
from ..gradients import lower_precision
from ..registry import define, operators
from ..weights import bind_weight
from .fused_experts import CHUNK_SIZE, call_fused_experts, check_expert_weights, check_experts, count_flops
from .linear import dense_linear
from .route import check_routing, new_picks

# No option is keyword-only: the dispatcher would hand those over under new strings, which Python matches slowly.
_SCHEMA = f"""fused_moe(Tensor hidden_states, Tensor router, Tensor[] w1, Tensor[] w2,
    Tensor[] shared_w1, Tensor[] shared_w2, int top_k, Tensor? shared_gate=None, Tensor? selection_bias=None,
    Tensor? router_bias=None, Tensor? expert_map=None, Tensor? w1_bias=None, Tensor? w2_bias=None,
    Tensor? shared_w1_bias=None, Tensor? shared_w2_bias=None,
    str scoring='softmax', bool renormalize=True, int num_groups=1, int top_groups=1, float scale=1.0,
    ScalarType? logits_dtype=None, str w1_format='dense', str w2_format='dense', str activation='silu',
    bool? interleaved=None, float swiglu_alpha={SWIGLU_ALPHA}, float swiglu_limit={SWIGLU_LIMIT},
    bool apply_router_weight_on_input=False, str shared_w1_format='dense', str shared_w2_format='dense',
    str shared_activation='silu', bool? shared_interleaved=None, float shared_swiglu_alpha={SWIGLU_ALPHA},
    float shared_swiglu_limit={SWIGLU_LIMIT}, int chunk_size={CHUNK_SIZE}, bool batch_invariant=False,
    str backend='auto') -> (Tensor out, Tensor logits, Tensor topk_weights, Tensor topk_ids)"""


def bind_moe(
    hidden_states: Tensor,
    router: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    shared_w1: list[Tensor],
    shared_w2: list[Tensor],
    top_k: int,
    shared_gate: Tensor | None = None,
    selection_bias: Tensor | None = None,
    router_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    shared_w1_bias: Tensor | None = None,
    shared_w2_bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    logits_dtype: torch.dtype | None = None,
    w1_format: str = "dense",
    w2_format: str = "dense",
    activation: str = "silu",
    interleaved: bool | None = None,
    swiglu_alpha: float = SWIGLU_ALPHA,
    swiglu_limit: float = SWIGLU_LIMIT,
    apply_router_weight_on_input: bool = False,
    shared_w1_format: str = "dense",
    shared_w2_format: str = "dense",
    shared_activation: str = "silu",
    shared_interleaved: bool | None = None,
    shared_swiglu_alpha: float = SWIGLU_ALPHA,
    shared_swiglu_limit: float = SWIGLU_LIMIT,
    chunk_size: int = CHUNK_SIZE,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> MoeCall:
    """The schema as a Python signature. It also allocates the router weights and ids, which are results."""
    x = as_rows("hidden_states", hidden_states)
    dtype = x.dtype
    logits_dtype = logits_dtype or dtype
    if top_k < 1:
        raise ValueError(f"top_k must be positive, but is {top_k}")
    topk_weights, topk_ids = new_picks(x, top_k, logits_dtype)
    experts = ExpertsCall(
        x,
        bind_weight("w1", w1, w1_format, w1_bias),
        bind_weight("w2", w2, w2_format, w2_bias),
        topk_weights,
        topk_ids,
        expert_map,
        None,
        bind_activation(activation, interleaved, swiglu_alpha, swiglu_limit),
        apply_router_weight_on_input,
        -1,
        dtype,
        chunk_size,
        batch_invariant,
        backend,
    )
    first = second = None
    if shared_w1 or shared_w2:
        first = bind_weight("shared_w1", shared_w1, shared_w1_format, shared_w1_bias)
        second = bind_weight("shared_w2", shared_w2, shared_w2_format, shared_w2_bias)
    elif shared_gate is not None or shared_w1_bias is not None or shared_w2_bias is not None:
        raise ValueError("shared_gate and the shared biases need a shared expert, but shared_w1 is not given")
    return MoeCall(
        experts,
        router,
        router_bias,
        selection_bias,
        Routing(top_k, scoring, renormalize, num_groups, top_groups, scale),
        logits_dtype,
        first,
        second,
        bind_activation(shared_activation, shared_interleaved, shared_swiglu_alpha, shared_swiglu_limit, "shared_"),
        shared_gate,
    )


def check_moe(call: MoeCall) -> None:
    experts = call.experts
    dtype, device, known = experts.dtype, experts.hidden_states.device, experts.known_experts
    check_experts(experts)
    if call.logits_dtype not in (dtype, torch.float32):
        raise ValueError(f"logits_dtype must be float32 or that of hidden_states, but is {call.logits_dtype}")
    router_dtypes = FLOATS if call.logits_dtype == torch.float32 else (dtype,)
    check_tensor("router", call.router, ("experts", experts.hidden_size), router_dtypes, device)
    check_router_size(call.router.shape[0], known)
    check_optional("router_bias", call.router_bias, (known,), FLOATS, device)
    check_optional("selection_bias", call.selection_bias, (known,), FLOATS, device)
    check_routing("router", known, call.routing)
    if call.shared_w1 is not None:
        check_expert_weights(call.shared_call(None, None), 1, "shared_")
    check_optional("shared_gate", call.shared_gate, (1, experts.hidden_size), (dtype,), device)


def check_router_size(scored: int, known: int) -> None:
    """The experts would skip the ids that they do not know."""
    if scored != known:
        raise ValueError(f"router scores {scored} experts, but experts takes the ids of {known}")


def route_shared(x: Tensor, gate: Tensor | None, batch_invariant: bool) -> tuple[Tensor, Tensor]:
    """The weights and ids that send every token to a shared expert. A gate is a sigmoid router of one expert."""
    if gate is None:
        weights, ids = new_picks(x, 1, x.dtype)
        return weights.fill_(1), ids.zero_()
    logits = dense_linear(x, gate, None, x.dtype, batch_invariant)
    return operators.route.default(logits, 1, scoring="sigmoid", renormalize=False)


def _fake(hidden_states: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    check_moe(call := bind_moe(hidden_states, *arguments))
    experts = call.experts
    logits = hidden_states.new_empty(experts.num_tokens, experts.known_experts, dtype=call.logits_dtype)
    return hidden_states.new_empty(hidden_states.shape), logits, experts.topk_weights, experts.topk_ids


def _differentiable(hidden_states: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    check_moe(call := bind_moe(hidden_states, *arguments))
    x, is_invariant = call.experts.hidden_states, call.experts.batch_invariant
    logits = dense_linear(x, call.router, call.router_bias, call.logits_dtype, is_invariant)
    weights, ids = operators.route.default(logits, bias=call.selection_bias, **call.routing._asdict())
    out = call_fused_experts(call.experts._replace(topk_weights=weights, topk_ids=ids))
    if call.shared_w1 is not None:
        out = out + call_fused_experts(call.shared_call(*route_shared(x, call.shared_gate, is_invariant)))
    return out.view(hidden_states.shape), logits, weights, ids


def _cast(dtype: torch.dtype, *arguments: Any) -> tuple[Any, ...]:
    names = (argument.name for argument in operators.fused_moe.default._schema.arguments)
    given = dict(zip(names, arguments, strict=False))
    operands = ["hidden_states", "w1", "w2", "shared_w1", "shared_w2", "shared_gate"]
    if given.get("logits_dtype") != torch.float32:
        operands.append("router")
    return tuple(lower_precision(dtype, value)[0] if name in operands else value for name, value in given.items())


def _flops(*arguments: Any) -> int:
    call = bind_moe(*arguments)
    experts = call.experts
    scored = experts.known_experts + (call.shared_gate is not None)
    total = 2 * experts.num_tokens * experts.hidden_size * scored + count_flops(experts)
    if call.shared_w1 is not None:
        total += count_flops(call.shared_call(None, experts.topk_ids[:, :1]))
    return total


define(_SCHEMA, _fake, _differentiable, cast=_cast, flops=_flops, per_token=("hidden_states",), takes_vectors=True)
