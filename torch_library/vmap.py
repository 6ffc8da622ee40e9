"""The operators under `torch.vmap`. A batch of tokens becomes one longer call, and any other batch a loop."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def batching_rule(operator: Any, per_token: Collection[str], takes_vectors: bool) -> Callable[..., Any]:
    names = [argument.name for argument in operator._schema.arguments]

    def rule(info: Any, dims: Sequence[Any], *arguments: Any, **options: Any) -> Any:
        named = list(zip(names, arguments, dims, strict=False))
        batched = [name for name, _, dim in named if any(leaf is not None for leaf in tree_leaves(dim))]
        # One token as a vector is a batch's row only to an operator that takes any leading dimensions.
        has_tokens = arguments[0].dim() - (dims[0] is not None) >= 2 or takes_vectors
        if info.batch_size and has_tokens and all(name in per_token for name in batched):
            stacked = {name: _stack(a, dim, info.batch_size) for name, a, dim in named if name in per_token}
            result = _as_tokens(operator, [stacked.get(name, a) for name, a, _ in named], list(stacked), options)
        else:
            result = _as_loop(operator, info.batch_size, dims, arguments, options)
        return result, tree_map(lambda _: 0, result)

    return rule


def _stack(tensor: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_tokens(operator: Any, arguments: list[Any], stacked: Collection[str], options: dict[str, Any]) -> Any:
    """The first argument holds the tokens. Where it is a single vector, so is the first result."""
    size, is_vector = arguments[0].shape[0], arguments[0].dim() == 2
    for index, argument in enumerate(operator._schema.arguments[: len(arguments)]):
        if argument.name in stacked and arguments[index] is not None and not is_vector:
            arguments[index] = arguments[index].flatten(0, 1)
    result = operator(*arguments, **options)
    outputs = tree_leaves(result)
    for index in range(is_vector, len(outputs)):
        outputs[index] = outputs[index].unflatten(0, (size, outputs[index].shape[0] // size))
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)


def _as_loop(operator: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    def pick(argument: Any, dim: Any, index: int) -> Any:
        if isinstance(argument, list):
            return [pick(*pair, index) for pair in zip(argument, dim, strict=True)]
        if dim is None:
            return argument
        if size == 0:  # one call on zeros gives the shapes
            return argument.new_zeros(argument.movedim(dim, 0).shape[1:])
        return argument.select(dim, index)

    results = []
    for index in range(max(size, 1)):
        results.append(operator(*(pick(*pair, index) for pair in zip(arguments, dims, strict=True)), **options))
    return tree_map(lambda *parts: torch.stack(parts)[:size], *results)
