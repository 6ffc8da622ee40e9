"""The operators as Python functions, which also take a `QuantizedWeight` wherever they take a weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends.choose import Choice
from .backends.plans import choose_experts
from .contract import LoRA, bind_experts, cast_experts, check_experts, ops
from .quant.weight import TENSORS, QuantizedWeight

AnyWeight = Tensor | QuantizedWeight

# The operators' argument for each tensor of a QuantizedWeight, by the name of the weight's own argument.
_ARGUMENTS = {
    f"w{n}": [("input_scale", f"a{n}_scale"), *((f, f"w{n}_{f}") for f in ("scale", "zp", "global_scale", "perm"))]
    for n in ("", "1", "2")
}

_TRAINING_CHUNK_SIZE = 32768

_fused_experts = ops.fused_experts.default


class MoeOutput(NamedTuple):
    out: Tensor  # in the shape of the hidden states
    logits: Tensor  # [tokens, experts]
    topk_weights: Tensor  # [tokens, top_k], float32
    topk_ids: Tensor  # [tokens, top_k], int32


def route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` router weights (float32) and expert ids (int32), best first.

    `bias` moves the selection, not the weights. With groups, only the best `top_groups` are eligible: a group
    counts as its best score, or with a bias as the sum of its best two.
    """
    return ops.route.default(
        logits,
        top_k,
        bias,
        scoring=scoring,
        renormalize=renormalize,
        num_groups=num_groups,
        top_groups=top_groups,
        scale=scale,
    )


def fused_experts(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    *,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """The weighted sum of each token's experts, [tokens, hidden].

    `w1` is [experts, 2 * intermediate, hidden] and `w2` is [experts, hidden, intermediate]. `out` may be
    `hidden_states`. `options` are the operator's other arguments, which `docs/ops.md` lists.
    """
    if activation != "silu":  # the default spares the dispatcher a string
        options["activation"] = activation
    if out is not None:
        options["out"] = out
    return run_experts(hidden_states, w1, w2, topk_weights, topk_ids, options)


def run_experts(
    x: Tensor, w1: AnyWeight, w2: AnyWeight, topk_weights: Tensor, topk_ids: Tensor, options: dict[str, Any]
) -> Tensor:
    """`fused_experts` with its keywords in a dictionary, which it uses up."""
    out = options.pop("out", None)
    suit_chunks_to_training(x, options)
    first = unwrap("w1", w1, options)
    second = unwrap("w2", w2, options)
    if out is None:
        return _fused_experts(x, first, second, topk_weights, topk_ids, **options)
    ops.fused_experts.out(x, first, second, topk_weights, topk_ids, **options, out=out)
    return out


def suit_chunks_to_training(x: Tensor, options: dict[str, Any]) -> None:
    """Each chunk reads the weights again, and the gradient of `x` will need scratch for all tokens at once anyway.

    The operators cannot do this themselves, since they cannot tell their default from a caller's choice.
    """
    if x.requires_grad and x.is_cuda and torch.is_grad_enabled():
        options.setdefault("chunk_size", _TRAINING_CHUNK_SIZE)


def fused_experts_(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    """`fused_experts` that overwrites `hidden_states`, and returns it."""
    tensors = hidden_states, unwrap("w1", w1, options), unwrap("w2", w2, options), topk_weights, topk_ids
    ops.fused_experts_.default(*tensors, activation=activation, **options)
    return hidden_states


def fused_moe(
    hidden_states: Tensor,
    router: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    top_k: int,
    activation: str = "silu",
    *,
    shared_w1: AnyWeight | None = None,
    shared_w2: AnyWeight | None = None,
    **options: Any,
) -> MoeOutput:
    """A whole layer on [..., hidden]: the router's GEMM, `route`, the routed experts and a shared expert.

    `router` is [experts, hidden], and the shared weights hold one expert. `options` are the operator's other
    arguments, which `docs/ops.md` lists.
    """
    if activation != "silu":
        options["activation"] = activation
    suit_chunks_to_training(hidden_states, options)
    results = ops.fused_moe.default(
        hidden_states,
        router,
        as_list("w1", w1, options),
        as_list("w2", w2, options),
        [] if shared_w1 is None else as_list("shared_w1", shared_w1, options),
        [] if shared_w2 is None else as_list("shared_w2", shared_w2, options),
        top_k,
        **options,
    )
    return MoeOutput(*results)


def lora_experts(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w1_lora: LoRA | None = None,
    w2_lora: LoRA | None = None,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    """`fused_experts` with `scale * b[e] @ a[e]` added to each expert's weights, which may be in any format.

    The factors may have any float dtype and strides. They are used in the dtype of the activations.
    """
    tensors = hidden_states, as_list("w1", w1, options), as_list("w2", w2, options), topk_weights, topk_ids
    device_type = hidden_states.device.type
    dtype = hidden_states.dtype
    if dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    for name, lora in (("w1_lora", w1_lora), ("w2_lora", w2_lora)):
        if lora is not None:
            a, b, options[f"{name}_scale"] = LoRA(*lora)
            for key, factor in ((f"{name}_a", a), (f"{name}_b", b)):
                options[key] = factor.to(dtype, memory_format=torch.contiguous_format).contiguous()
    return ops.lora_experts.default(*tensors, activation=activation, **options)


def linear(x: Tensor, weight: AnyWeight, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`x @ weight.T + bias` on [..., inputs], for a weight [1, outputs, inputs] in any format.

    A dense weight may also be a matrix. `options` are `batch_invariant` and `backend`.
    """
    if isinstance(weight, Tensor) and weight.dim() == 2:
        weight = weight.unsqueeze(0)
    return ops.linear.default(x, as_list("weight", weight, options), bias, **options)


def batched_experts(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    expert_num_tokens: Tensor,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    """Each expert's MLP on its own rows of [experts, capacity, hidden]. Rows past an expert's count give zeros.

    `expected_tokens`, an expert's usual count, lets the kernels suit it where they would otherwise suit the capacity.
    `zero_padding=False` spares the kernels those zeros: the rows then hold anything.
    """
    tensors = hidden_states, unwrap("w1", w1, options), unwrap("w2", w2, options), expert_num_tokens
    return ops.batched_experts.default(*tensors, activation=activation, **options)


def explain(
    hidden_states: Tensor,
    w1: AnyWeight,
    w2: AnyWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str = "silu",
    **options: Any,
) -> Choice:
    """The back end that `fused_experts` would take for these arguments, here and now, and why. Nothing is run."""
    tensors = hidden_states, unwrap("w1", w1, options), unwrap("w2", w2, options), topk_weights, topk_ids
    device_type = hidden_states.device.type
    is_written = options.pop("out", None) is not None
    if not is_written and torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        tensors = cast_experts(torch.get_autocast_dtype(device_type), *tensors, **options)
    call = bind_experts(*tensors, activation=activation, **options)
    check_experts(call)
    saves = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors, **options)
    return choose_experts(call, saves)


def sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in order of expert, each slot's place in that order (-1 if skipped), and the experts' offsets."""
    return ops.sort_tokens.default(topk_ids, num_experts, expert_map)


def grouped_mm(
    x: Tensor,
    w: AnyWeight,
    offsets: Tensor,
    order: Tensor | None = None,
    top_k: int = 1,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Multiply each expert's rows by its weights. With `order`, row i is gathered from `x[order[i] // top_k]`."""
    values = unwrap("w", w, options)
    return ops.grouped_mm.default(x, values, offsets, order, bias, top_k=top_k, **options)


def combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows of `y`."""
    return ops.combine.default(y, places, topk_weights)


def unwrap(name: str, weight: AnyWeight, options: dict[str, Any]) -> Tensor:
    """Return a weight's values, and add the operator arguments that describe them to `options`."""
    if isinstance(weight, Tensor):
        return weight
    tensors = _packed_tensors(name, weight, options)
    for field, argument in _ARGUMENTS[name]:
        if (tensor := tensors[field]) is not None:
            if options.get(argument) is not None:
                raise ValueError(f"{argument} cannot be given: {name} is a QuantizedWeight, which carries its own")
            options[argument] = tensor
    return tensors["values"]


def as_list(name: str, weight: AnyWeight, options: dict[str, Any]) -> list[Tensor]:
    """Return a weight as an operator's `Tensor[]`, and add its format to `options`."""
    if isinstance(weight, Tensor):
        return [weight]
    tensors = _packed_tensors(name, weight, options)
    return [tensors[field] for field in TENSORS if tensors[field] is not None]


def _packed_tensors(name: str, weight: Any, options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name} must be a Tensor or a QuantizedWeight, but is {type(weight).__name__}")
    options[f"{name}_format"] = weight.format
    return weight.forward()
