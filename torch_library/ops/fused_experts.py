"""`fused_experts` and its two mutating forms.

out[t] = sum over j of topk_weights[t, j] * w2[e] @ activation(w1[e] @ x[t]),  where e = topk_ids[t, j]
"""

from typing import Any

import torch
from torch import Tensor

from ..activations import SWIGLU_ALPHA, SWIGLU_LIMIT, bind_activation
from ..backends import check_backend
from ..calls import ExpertsCall
from ..checks import FLOATS, INDICES, check_optional, check_tensor
from ..formats import parse_format
from ..gradients import define_backward, lower_precision
from ..registry import define, operators
from ..weights import Weight, check_weight

CHUNK_SIZE = 8192

# This schema is frozen. Newer operators take each weight as a `Tensor[]`, so that a new format changes no schema.
_ARGUMENTS = f"""Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map=None,
    Tensor? w1_bias=None, Tensor? w2_bias=None, Tensor? w1_scale=None, Tensor? w2_scale=None,
    Tensor? w1_zp=None, Tensor? w2_zp=None, Tensor? w1_global_scale=None, Tensor? w2_global_scale=None,
    Tensor? w1_perm=None, Tensor? w2_perm=None, Tensor? a1_scale=None, Tensor? a2_scale=None,
    Tensor? hidden_states_scale=None, *, str w1_format='dense', str w2_format='dense', str activation='silu',
    bool? interleaved=None, float swiglu_alpha=1.702, float swiglu_limit=7.0,
    bool apply_router_weight_on_input=False, SymInt global_num_experts=-1, ScalarType? out_dtype=None,
    int chunk_size={CHUNK_SIZE}, bool batch_invariant=False, str backend='auto'"""


def bind_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor | None,
    topk_ids: Tensor | None,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    w1_global_scale: Tensor | None = None,
    w2_global_scale: Tensor | None = None,
    w1_perm: Tensor | None = None,
    w2_perm: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    hidden_states_scale: Tensor | None = None,
    *,
    w1_format: str = "dense",
    w2_format: str = "dense",
    activation: str = "silu",
    interleaved: bool | None = None,
    swiglu_alpha: float = SWIGLU_ALPHA,
    swiglu_limit: float = SWIGLU_LIMIT,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    out_dtype: torch.dtype | None = None,
    chunk_size: int = CHUNK_SIZE,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> ExpertsCall:
    """The schema as a Python signature, which restores the defaults that the dispatcher drops."""
    return ExpertsCall(
        hidden_states,
        Weight(w1, parse_format(w1_format, "w1_format"), w1_bias, w1_scale, w1_zp, w1_global_scale, w1_perm, a1_scale),
        Weight(w2, parse_format(w2_format, "w2_format"), w2_bias, w2_scale, w2_zp, w2_global_scale, w2_perm, a2_scale),
        topk_weights,
        topk_ids,
        expert_map,
        hidden_states_scale,
        bind_activation(activation, interleaved, swiglu_alpha, swiglu_limit),
        apply_router_weight_on_input,
        global_num_experts,
        out_dtype or hidden_states.dtype,
        chunk_size,
        batch_invariant,
        backend,
    )


def check_experts(call: ExpertsCall) -> None:
    check_backend(call.backend)
    if call.chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, but is {call.chunk_size}")
    _check_hidden_states(call)
    check_expert_weights(call, "experts")
    if call.batches is None:
        _check_routing(call)


def check_out(call: ExpertsCall, out: Tensor) -> None:
    check_tensor("out", out, call.hidden_states.shape, (call.dtype,), call.hidden_states.device)


def check_overlap(call: ExpertsCall, out: Tensor) -> None:
    """`out` may be `hidden_states` itself. Any other overlap would let one token's result change another's input."""
    if out.numel() == 0:
        return
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out must not be an expanded tensor, whose elements share memory")
    inputs = {**call._asdict(), "w1": call.w1.values, "w2": call.w2.values}
    for name, weight in (("w1", call.w1), ("w2", call.w2)):
        inputs.update({f"{name}_{field}": getattr(weight, field) for field in weight._fields[2:]})
    if (out.data_ptr(), out.stride()) == (call.hidden_states.data_ptr(), call.hidden_states.stride()):
        del inputs["hidden_states"]
    start = out.data_ptr()
    end = start + span_in_bytes(out)
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and start - span_in_bytes(tensor) < tensor.data_ptr() < end:
            raise ValueError(f"out overlaps {name}: it must be separate memory, or exactly hidden_states")


def span_in_bytes(tensor: Tensor) -> int:
    """From a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _check_hidden_states(call: ExpertsCall) -> None:
    x, scale = call.hidden_states, call.hidden_states_scale
    if scale is None:
        check_tensor("hidden_states", x, ("tokens", "hidden"), FLOATS, x.device)
        if call.dtype != x.dtype:
            raise ValueError("out_dtype can differ from the dtype of hidden_states only with hidden_states_scale")
        return
    check_tensor("hidden_states", x, ("tokens", "hidden"), (torch.float8_e4m3fn, torch.int8), x.device)
    check_tensor("hidden_states_scale", scale, (x.shape[0], "groups"), (torch.float32,), x.device)
    if scale.shape[1] != 1 and scale.shape[1] != (x.shape[1] + 127) // 128:
        raise ValueError("hidden_states_scale must have one value for each token, or for each 128 inputs of it")
    if call.dtype not in FLOATS:
        raise ValueError(f"out_dtype must name a 16- or 32-bit float when hidden_states is {x.dtype}")


def check_expert_weights(call: ExpertsCall, experts: int | str, prefix: str = "") -> None:
    """`experts` is their number, or a word if that is free. The weights' arguments start with `prefix`."""
    w1, w2, device = call.w1, call.w2, call.hidden_states.device
    for name, weight in (("w1", w1), ("w2", w2)):
        if weight.values.device != device:
            raise ValueError(f"{prefix}{name} is on {weight.values.device}, but hidden_states on {device}")
    check_weight(f"{prefix}w1", w1, (experts, "rows", call.hidden_size), call.dtype)
    if call.activation.is_gated and w1.values.shape[1] % 2:
        raise ValueError(f"{prefix}w1 must have as many gate rows as up rows, but has {w1.values.shape[1]} in all")
    if call.activation.interleaved and w1.perm is not None and w1.perm.shape[1] != 1:
        raise ValueError(f"{prefix}w1_perm must have one order for all rows when they are interleaved")
    check_weight(f"{prefix}w2", w2, (call.num_experts, call.hidden_size, call.intermediate_size), call.dtype)


def _check_routing(call: ExpertsCall) -> None:
    x = call.hidden_states
    check_tensor("topk_ids", call.topk_ids, (x.shape[0], "top_k"), INDICES, x.device)
    check_tensor("topk_weights", call.topk_weights, call.topk_ids.shape, FLOATS, x.device)
    check_optional("expert_map", call.expert_map, ("global experts",), INDICES, x.device)
    known = call.known_experts
    if call.global_num_experts != -1 and call.global_num_experts != known:
        source = "w1, with no expert_map," if call.expert_map is None else "expert_map"
        raise ValueError(f"global_num_experts is {call.global_num_experts}, but {source} has {known} experts")


def call_fused_experts(call: ExpertsCall) -> Tensor:
    """The operator on a record, for the operators whose gradients are made from this one's."""
    w1, w2 = call.w1, call.w2
    of_weights = [getattr(weight, field) for field in Weight._fields[2:] for weight in (w1, w2)]
    return operators.fused_experts.default(
        *(call.hidden_states, w1.values, w2.values, call.topk_weights, call.topk_ids, call.expert_map),
        *(*of_weights, call.hidden_states_scale),
        w1_format=str(w1.format),
        w2_format=str(w2.format),
        activation=call.activation.name,
        interleaved=call.activation.interleaved,
        swiglu_alpha=call.activation.alpha,
        swiglu_limit=call.activation.limit,
        apply_router_weight_on_input=call.weight_on_input,
        out_dtype=call.dtype,
        chunk_size=call.chunk_size,
        batch_invariant=call.batch_invariant,
        backend=call.backend,
    )


def _fake(*tensors: Any, **options: Any) -> Tensor:
    call = bind_experts(*tensors, **options)
    check_experts(call)
    return call.hidden_states.new_empty(call.hidden_states.shape, dtype=call.dtype)


def _fake_out(*tensors: Any, out: Tensor, **options: Any) -> None:
    call = bind_experts(*tensors, **options)
    check_experts(call)
    check_out(call, out)


def _fake_in_place(*tensors: Any, **options: Any) -> None:
    _fake_out(*tensors, out=tensors[0], **options)


def _fake_forward(*tensors: Any, **options: Any) -> tuple[Tensor, Tensor]:
    out, call = _fake(*tensors, **options), bind_experts(*tensors, **options)
    return out, out.new_empty(call.topk_ids.numel(), call.w1.values.shape[1])


def cast_experts(dtype: torch.dtype, *tensors: Any, out_dtype: torch.dtype | None = None, **_: Any) -> tuple[Any, ...]:
    return *lower_precision(out_dtype or dtype, *tensors[:3]), *tensors[3:]


def count_flops(call: ExpertsCall, w1_gemms: int = 1, w2_gemms: int = 1) -> int:
    """Skipped slots count too, since only the device knows which they are."""
    rows = w1_gemms * call.w1.values.shape[1] + w2_gemms * call.intermediate_size
    return 2 * call.num_slots * call.hidden_size * rows


def _flops(*tensors: Any, **options: Any) -> int:
    return count_flops(bind_experts(*tensors, **options))


def _backward_flops(grad: Tensor, saved: Tensor, *tensors: Any, needs: str, **options: Any) -> int:
    call, wanted = bind_experts(*tensors, **options), needs.split()
    has_w1_dgrad = "hidden_states" in wanted or ("topk_weights" in wanted and call.weight_on_input)
    return count_flops(call, has_w1_dgrad + ("w1" in wanted), 1 + ("w2" in wanted))


def _differentiable(*tensors: Any, **options: Any) -> Tensor:
    return operators._fused_experts_forward.default(*tensors, **options)[0]


def _refuse_gradients(*tensors: Any, **options: Any) -> None:
    raise RuntimeError(
        "fused_experts_ and fused_experts(out=...) have no gradients, but an argument requires one: "
        "call fused_experts without out, or under torch.no_grad()"
    )


_ALL = f"Tensor hidden_states, {_ARGUMENTS}"
_TRAINABLE = ("hidden_states", "w1", "w2", "topk_weights", "w1_bias", "w2_bias")
_PER_TOKEN = ("hidden_states", "topk_weights", "topk_ids", "hidden_states_scale")

define(f"fused_experts({_ALL}) -> Tensor", _fake, _differentiable, cast=cast_experts, per_token=_PER_TOKEN)
# Overloads share one FLOP count, which goes with the last: a new overload changes the key that it is filed under.
define(f"fused_experts.out({_ALL}, Tensor(a!) out) -> ()", _fake_out, _refuse_gradients, flops=_flops)
define(f"fused_experts_(Tensor(a!) hidden_states, {_ARGUMENTS}) -> ()", _fake_in_place, _refuse_gradients, flops=_flops)

# Also returns each slot's pre-activations, w1[e] @ x[t] + w1_bias[e]. The rows of skipped slots hold anything.
define(
    f"_fused_experts_forward({_ALL}) -> (Tensor out, Tensor saved)",
    _fake_forward,
    define_backward("fused_experts", _ALL, _TRAINABLE, saves=1, flops=_backward_flops),
    flops=_flops,
    per_token=_PER_TOKEN,
)
