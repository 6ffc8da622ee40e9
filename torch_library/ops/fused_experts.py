"""`fused_experts` and its two mutating forms.

out[t] = sum over j of topk_weights[t, j] * w2[e] @ activation(w1[e] @ x[t]),  where e = topk_ids[t, j]
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FLOATS, INDICES, check_choice, check_optional, check_tensor
from ..formats import parse_format
from ..gradients import define_backward, lower_precision
from ..registry import define
from ..weights import Weight, check_weight

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai", "relu2")
BACKENDS = ("auto", "torch", "triton", "streaming", "hopper")
CHUNK_SIZE = 8192

# A released schema only grows at its end.
ARGUMENTS = f"""Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map=None,
    Tensor? w1_bias=None, Tensor? w2_bias=None, Tensor? w1_scale=None, Tensor? w2_scale=None,
    Tensor? w1_zp=None, Tensor? w2_zp=None, Tensor? w1_global_scale=None, Tensor? w2_global_scale=None,
    Tensor? w1_perm=None, Tensor? w2_perm=None, Tensor? a1_scale=None, Tensor? a2_scale=None,
    Tensor? hidden_states_scale=None, *, str w1_format='dense', str w2_format='dense', str activation='silu',
    bool? interleaved=None, float swiglu_alpha=1.702, float swiglu_limit=7.0,
    bool apply_router_weight_on_input=False, SymInt global_num_experts=-1, ScalarType? out_dtype=None,
    int chunk_size={CHUNK_SIZE}, bool batch_invariant=False, str backend='auto'"""


class Activation(NamedTuple):
    name: str = "silu"
    interleaved: bool = False  # w1's rows alternate gate and up, where otherwise all gate rows come first
    alpha: float = 1.702  # alpha and limit belong to swigluoai
    limit: float = 7.0

    @property
    def is_gated(self) -> bool:
        return self.name != "relu2"


class BatchCounts(NamedTuple):
    """Marks a call of `batched_experts`. Its routing tensors have their shapes, but nothing in them."""

    counts: Tensor
    capacity: int
    zero_padding: bool


class ExpertsCall(NamedTuple):
    """The arguments of `fused_experts`, grouped by what they describe."""

    hidden_states: Tensor
    w1: Weight
    w2: Weight
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None
    hidden_states_scale: Tensor | None
    activation: Activation
    weight_on_input: bool
    global_num_experts: int
    dtype: torch.dtype  # of the result, and of the activations between the projections
    chunk_size: int
    batch_invariant: bool
    backend: str
    batches: BatchCounts | None = None

    @property
    def num_experts(self) -> int:
        return self.w1.values.shape[0]

    @property
    def known_experts(self) -> int:
        """How many experts the ids can name."""
        return self.num_experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.hidden_states.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.w1.values.shape[1] // (2 if self.activation.is_gated else 1)


def bind_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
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
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    out_dtype: torch.dtype | None = None,
    chunk_size: int = CHUNK_SIZE,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> ExpertsCall:
    """The schema as a Python signature, which restores the defaults that the dispatcher drops."""
    if interleaved is None:
        interleaved = activation == "swigluoai"
    return ExpertsCall(
        hidden_states,
        Weight(w1, parse_format(w1_format, "w1_format"), w1_bias, w1_scale, w1_zp, w1_global_scale, w1_perm, a1_scale),
        Weight(w2, parse_format(w2_format, "w2_format"), w2_bias, w2_scale, w2_zp, w2_global_scale, w2_perm, a2_scale),
        topk_weights,
        topk_ids,
        expert_map,
        hidden_states_scale,
        Activation(activation, interleaved, swiglu_alpha, swiglu_limit),
        apply_router_weight_on_input,
        global_num_experts,
        out_dtype or hidden_states.dtype,
        chunk_size,
        batch_invariant,
        backend,
    )


def check_experts(call: ExpertsCall) -> None:
    check_choice("activation", call.activation.name, ACTIVATIONS)
    check_choice("backend", call.backend, BACKENDS)
    if call.chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, but is {call.chunk_size}")
    _check_hidden_states(call)
    _check_weights(call)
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
    start, end = _extent(out)
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and tensor.data_ptr() < end and start < _extent(tensor)[1]:
            raise ValueError(f"out overlaps {name}: it must be separate memory, or exactly hidden_states")


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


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


def _check_weights(call: ExpertsCall) -> None:
    for name, weight in (("w1", call.w1), ("w2", call.w2)):
        if weight.values.device != call.hidden_states.device:
            raise ValueError(f"{name} is on {weight.values.device}, but hidden_states on {call.hidden_states.device}")
        if call.batch_invariant and weight.format.activations == "tensor":
            raise ValueError(f"batch_invariant cannot hold with {name}_format '{weight.format}': tokens share a scale")
    check_weight("w1", call.w1, ("experts", "rows", call.hidden_size), call.dtype)
    if call.activation.is_gated and call.w1.values.shape[1] % 2:
        raise ValueError(f"w1 must have as many gate rows as up rows, but has {call.w1.values.shape[1]} in all")
    if call.activation.interleaved and not call.activation.is_gated:
        raise ValueError(f"interleaved needs a gated activation, which {call.activation.name} is not")
    if call.activation.interleaved and call.w1.perm is not None and call.w1.perm.shape[1] != 1:
        raise ValueError("w1_perm must have one order for all rows when they are interleaved")
    check_weight("w2", call.w2, (call.num_experts, call.hidden_size, call.intermediate_size), call.dtype)


def _check_routing(call: ExpertsCall) -> None:
    x = call.hidden_states
    check_tensor("topk_ids", call.topk_ids, (x.shape[0], "top_k"), INDICES, x.device)
    check_tensor("topk_weights", call.topk_weights, call.topk_ids.shape, FLOATS, x.device)
    check_optional("expert_map", call.expert_map, ("global experts",), INDICES, x.device)
    known = call.known_experts
    if call.global_num_experts != -1 and call.global_num_experts != known:
        source = "w1, with no expert_map," if call.expert_map is None else "expert_map"
        raise ValueError(f"global_num_experts is {call.global_num_experts}, but {source} has {known} experts")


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


def _refuse_gradients(*tensors: Any, **options: Any) -> None:
    raise RuntimeError(
        "fused_experts_ and fused_experts(out=...) have no gradients, but an argument requires one: "
        "call fused_experts without out, or under torch.no_grad()"
    )


_ALL = f"Tensor hidden_states, {ARGUMENTS}"
_TRAINABLE = ("hidden_states", "w1", "w2", "topk_weights", "w1_bias", "w2_bias")

define(
    f"fused_experts({_ALL}) -> Tensor",
    _fake,
    define_backward("fused_experts", _ALL, _TRAINABLE, saves=True),
    cast_experts,
)
define(f"fused_experts.out({_ALL}, Tensor(a!) out) -> ()", _fake_out, _refuse_gradients)
define(f"fused_experts_(Tensor(a!) hidden_states, {ARGUMENTS}) -> ()", _fake_in_place, _refuse_gradients)

# Also returns each slot's pre-activations, w1[e] @ x[t] + w1_bias[e]. The rows of skipped slots hold anything.
define(f"_fused_experts_forward({_ALL}) -> (Tensor out, Tensor saved)", _fake_forward)
