"""`lora_experts`: `fused_experts` in which each expert's weights are w[e] + scale * b[e] @ a[e].

That product is never formed, so `w` may be in any format.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..activations import SWIGLU_ALPHA, SWIGLU_LIMIT, bind_activation
from ..calls import ExpertsCall
from ..checks import check_tensor
from ..gradients import define_backward, lower_precision
from ..registry import define, operators
from ..weights import bind_weight
from .fused_experts import CHUNK_SIZE, check_experts, count_flops


class LoRA(NamedTuple):
    """A low-rank update of a stack of weights [experts, outputs, inputs]."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float = 1.0


class LoraCall(NamedTuple):
    """The arguments of `lora_experts`."""

    experts: ExpertsCall
    w1_lora: LoRA | None
    w2_lora: LoRA | None

    @property
    def saved_widths(self) -> tuple[int, ...]:
        """What the backward needs of each slot: w1[e] @ x, and each update's input times its `a`."""
        ranks = [0 if lora is None else lora.a.shape[1] for lora in (self.w1_lora, self.w2_lora)]
        return self.experts.w1.values.shape[1], *ranks


def bind_lora(
    hidden_states: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_lora_a: Tensor | None = None,
    w1_lora_b: Tensor | None = None,
    w2_lora_a: Tensor | None = None,
    w2_lora_b: Tensor | None = None,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    *,
    w1_lora_scale: float = 1.0,
    w2_lora_scale: float = 1.0,
    w1_format: str = "dense",
    w2_format: str = "dense",
    activation: str = "silu",
    interleaved: bool | None = None,
    swiglu_alpha: float = SWIGLU_ALPHA,
    swiglu_limit: float = SWIGLU_LIMIT,
    apply_router_weight_on_input: bool = False,
    chunk_size: int = CHUNK_SIZE,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> LoraCall:
    experts = ExpertsCall(
        hidden_states=hidden_states,
        w1=bind_weight("w1", w1, w1_format, w1_bias),
        w2=bind_weight("w2", w2, w2_format, w2_bias),
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        expert_map=expert_map,
        hidden_states_scale=None,
        activation=bind_activation(activation, interleaved, swiglu_alpha, swiglu_limit),
        weight_on_input=apply_router_weight_on_input,
        global_num_experts=-1,
        dtype=hidden_states.dtype,
        chunk_size=chunk_size,
        batch_invariant=batch_invariant,
        backend=backend,
    )
    w1_lora = _bind_update("w1_lora", w1_lora_a, w1_lora_b, w1_lora_scale)
    w2_lora = _bind_update("w2_lora", w2_lora_a, w2_lora_b, w2_lora_scale)
    return LoraCall(experts, w1_lora, w2_lora)


def _bind_update(name: str, a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
    if a is not None and b is not None:
        return LoRA(a, b, scale)
    if a is not None or b is not None:
        raise ValueError(f"{name}_a and {name}_b must be given together")
    return None


def check_lora(call: LoraCall) -> None:
    experts = call.experts
    check_experts(experts)
    device = experts.hidden_states.device
    for name, lora, outputs, inputs in (
        ("w1_lora", call.w1_lora, experts.w1.values.shape[1], experts.hidden_size),
        ("w2_lora", call.w2_lora, experts.hidden_size, experts.intermediate_size),
    ):
        if lora is not None:
            check_tensor(f"{name}_a", lora.a, (experts.num_experts, "rank", inputs), (experts.dtype,), device)
            rank = lora.a.shape[1]
            check_tensor(f"{name}_b", lora.b, (experts.num_experts, outputs, rank), (experts.dtype,), device)
            if rank == 0:
                raise ValueError(f"{name}_a must have a rank of at least 1")


def _fake(*arguments: Any, **options: Any) -> Tensor:
    check_lora(call := bind_lora(*arguments, **options))
    x = call.experts.hidden_states
    return x.new_empty(x.shape)


def _fake_forward(*arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    out = _fake(*arguments, **options)
    call = bind_lora(*arguments, **options)
    return out, *(out.new_empty(call.experts.num_slots, width) for width in call.saved_widths)


def _cast(dtype: Any, *arguments: Any, **_: Any) -> tuple[Any, ...]:
    operands, routing, updates, others = arguments[:3], arguments[3:5], arguments[5:9], arguments[9:]
    return *lower_precision(dtype, *operands), *routing, *lower_precision(dtype, *updates), *others


def _update_flops(call: LoraCall) -> int:
    updates = [lora for lora in (call.w1_lora, call.w2_lora) if lora is not None]
    return 2 * call.experts.num_slots * sum(lora.a[0].numel() + lora.b[0].numel() for lora in updates)


def _flops(*arguments: Any, **options: Any) -> int:
    call = bind_lora(*arguments, **options)
    return count_flops(call.experts) + _update_flops(call)


def _backward_flops(grad: Tensor, *arguments: Any, needs: str, **options: Any) -> int:
    call = bind_lora(*arguments[_NUM_SAVED:], **options)
    wanted = needs.split()
    w1_gemms = ("hidden_states" in wanted) + ("w1" in wanted)
    return count_flops(call.experts, w1_gemms, 1 + ("w2" in wanted)) + 2 * _update_flops(call)


def _differentiable(*arguments: Any, **options: Any) -> Tensor:
    return operators._lora_experts_forward.default(*arguments, **options)[0]


_ARGUMENTS = f"""Tensor hidden_states, Tensor[] w1, Tensor[] w2, Tensor topk_weights, Tensor topk_ids,
    Tensor? w1_lora_a=None, Tensor? w1_lora_b=None, Tensor? w2_lora_a=None, Tensor? w2_lora_b=None,
    Tensor? expert_map=None, Tensor? w1_bias=None, Tensor? w2_bias=None, *,
    float w1_lora_scale=1.0, float w2_lora_scale=1.0, str w1_format='dense', str w2_format='dense',
    str activation='silu', bool? interleaved=None, float swiglu_alpha={SWIGLU_ALPHA}, float swiglu_limit={SWIGLU_LIMIT},
    bool apply_router_weight_on_input=False, int chunk_size={CHUNK_SIZE}, bool batch_invariant=False,
    str backend='auto'"""
_TRAINABLE = (
    *("hidden_states", "w1", "w2", "topk_weights", "w1_bias", "w2_bias"),
    *("w1_lora_a", "w1_lora_b", "w2_lora_a", "w2_lora_b"),
)
_NUM_SAVED = 3

define(
    f"lora_experts({_ARGUMENTS}) -> Tensor",
    _fake,
    _differentiable,
    cast=_cast,
    flops=_flops,
    per_token=("hidden_states", "topk_weights", "topk_ids"),
)
# Also returns what `LoraCall.saved_widths` lists, with rows in the order of `sort_tokens`.
define(
    f"_lora_experts_forward({_ARGUMENTS}) -> (Tensor out, Tensor base, Tensor w1_low, Tensor w2_low)",
    _fake_forward,
    define_backward("lora_experts", _ARGUMENTS, _TRAINABLE, saves=_NUM_SAVED, flops=_backward_flops),
    flops=_flops,
)
