"""What the operators' gradients share.

The backward of NAME is one more operator, so that it traces as the forward does:

    _NAME_backward(grad, [saved,] NAME's own arguments, needs="w1 w2") -> [the gradients that `needs` names]
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .checks import FLOATS
from .registry import Kernel, define, operators


def define_backward(name: str, arguments: str, trainable: Collection[str], saves: bool = False) -> Kernel:
    """Declare the backward of `name`, and return the kernel that serves `name` when gradients are needed.

    With `saves`, that kernel calls `_NAME_forward`, which returns the result and one more tensor for the backward.
    """

    def fake(*tensors: Any, needs: str, **options: Any) -> list[Tensor]:
        given = dict(zip(names, tensors[1 + saves :], strict=False))
        return [given[need].new_empty(given[need].shape) for need in needs.split()]

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: dict[str, Any], *tensors: Any) -> tuple[Tensor, ...]:
            return tuple(backward(*tensors, **options))

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            raise RuntimeError(f"{name} has no double backward: its gradients cannot be differentiated again")

    class Forward(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: dict[str, Any], *tensors: Any) -> Tensor:
            if saves:
                out, *saved = getattr(operators, f"_{name}_forward").default(*tensors, **options)
            else:
                out, saved = getattr(operators, name).default(*tensors, **options), []
            ctx.options = options
            ctx.save_for_backward(*saved, *tensors)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            tensors = ctx.saved_tensors
            given = dict(zip(names, tensors[saves:], strict=False))
            needs = [argument for argument, is_needed in zip(given, ctx.needs_input_grad[1:], strict=True) if is_needed]
            for need in needs:
                if need not in trainable or given[need].dtype not in FLOATS:
                    raise RuntimeError(f"{name} has no gradient for {need}, since quantised data is frozen: detach it")
            found = dict(zip(needs, backward(grad, *tensors, **ctx.options, needs=" ".join(needs)), strict=True))
            return None, *map(found.get, given)

    needs = "str needs" if "*" in arguments else "*, str needs"
    schema = f"_{name}_backward(Tensor grad, {'Tensor saved,' * saves} {arguments}, {needs}) -> Tensor[]"
    define(schema, fake, lambda *tensors, **options: list(Backward.apply(options, *tensors)))
    backward = getattr(operators, f"_{name}_backward").default
    names = [argument.name for argument in backward._schema.arguments[1 + saves :]]
    return lambda *tensors, **options: Forward.apply(options, *tensors)


def lower_precision(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
    """A product's operands under autocast, which leaves float64 and quantised ones as they are."""
    return tuple(tensor.to(dtype) if tensor.dtype in FLOATS[:3] else tensor for tensor in tensors)
