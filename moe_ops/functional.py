"""The operators as Python functions, which also take a `QuantizedWeight` wherever they take a weight."""

from typing import Any

from torch import Tensor

from .backends.choose import Choice, choose
from .contract import bind_experts, check_experts, ops
from .quant import QuantizedWeight

AnyWeight = Tensor | QuantizedWeight

# The operators' argument for each tensor of a QuantizedWeight, by the name of the weight's own argument.
_ARGUMENTS = {
    f"w{n}": [("input_scale", f"a{n}_scale"), *((f, f"w{n}_{f}") for f in ("scale", "zp", "global_scale", "perm"))]
    for n in ("", "1", "2")
}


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
    tensors = hidden_states, unwrap("w1", w1, options), unwrap("w2", w2, options), topk_weights, topk_ids
    if out is None:
        return ops.fused_experts.default(*tensors, activation=activation, **options)
    ops.fused_experts.out(*tensors, activation=activation, **options, out=out)
    return out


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
    """The back end that `fused_experts` would take for these arguments, and why. Nothing is run."""
    tensors = hidden_states, unwrap("w1", w1, options), unwrap("w2", w2, options), topk_weights, topk_ids
    call = bind_experts(*tensors, activation=activation, **options)
    check_experts(call)
    return choose(call)


def sort_tokens(topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in order of expert, each slot's place in that order (-1 if skipped), and the experts' offsets."""
    return ops.sort_tokens.default(topk_ids, num_experts, expert_map)


def grouped_mm(
    x: Tensor, w: AnyWeight, offsets: Tensor, order: Tensor | None = None, top_k: int = 1, bias: Tensor | None = None
) -> Tensor:
    """Multiply each expert's rows by its weights. With `order`, row i is gathered from `x[order[i] // top_k]`."""
    options: dict[str, Any] = {}
    values = unwrap("w", w, options)
    return ops.grouped_mm.default(x, values, offsets, order, bias, top_k=top_k, **options)


def combine(y: Tensor, places: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum of each token's rows of `y`."""
    return ops.combine.default(y, places, topk_weights)


def unwrap(name: str, weight: AnyWeight, options: dict[str, Any]) -> Tensor:
    """Return a weight's values, and add the operator arguments that describe them to `options`."""
    if isinstance(weight, Tensor):
        return weight
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name} must be a Tensor or a QuantizedWeight, but is {type(weight).__name__}")
    options[f"{name}_format"] = weight.format
    tensors: dict[str, Any] = weight._buffers  # a module's attributes cost a microsecond each
    for field, argument in _ARGUMENTS[name]:
        if (tensor := tensors[field]) is not None:
            if options.get(argument) is not None:
                raise ValueError(f"{argument} cannot be given: {name} is a QuantizedWeight, which carries its own")
            options[argument] = tensor
    return tensors["values"]
