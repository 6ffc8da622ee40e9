"""What the operators' gradients share.

The backward of NAME is one more operator, so that it traces as the forward does:

    _NAME_backward(grad, [saved,] NAME's own arguments, needs="w1 w2") -> [the gradients that `needs` names]

Of a weight that comes as a `Tensor[]`, only the first tensor, its values, can have a gradient.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from .checks import FLOATS
from .registry import Kernel, define, find


def with_gradient(name: str, save: Callable[..., None], differentiate: Callable[..., Sequence[Any]]) -> Kernel:
    """The kernel that serves an operator when gradients are needed.

    `save(ctx, result, *arguments, **options)` follows the forward. `differentiate(ctx, needed, *grads)` gives a
    gradient for each argument, with lists flattened, of which `needed` says whether it is wanted.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, structure: Any, options: dict[str, Any], *leaves: Any) -> Any:
            arguments = _unflatten(leaves, structure)
            # A transform of torch.func has further levels below this one, which must see the call with autograd on.
            is_transformed = torch._C._are_functorch_transforms_active()
            with (
                torch.set_grad_enabled(is_transformed),
                forward_ad._set_fwd_grad_enabled(is_transformed),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                result = find(name)(*arguments, **options)
            ctx.set_materialize_grads(False)
            save(ctx, result, *arguments, **options)
            return tuple(result) if isinstance(result, list) else result

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            if all(grad is None for grad in grads):
                return (None,) * len(ctx.needs_input_grad)
            return None, None, *differentiate(ctx, ctx.needs_input_grad[2:], *grads)

    def kernel(*arguments: Any, **options: Any) -> Any:
        leaves, structure = _flatten(arguments)
        # The dispatcher has already entered one level of any transform, which `Function.apply` would do again.
        with enable_single_level_autograd_function():
            return super(torch.autograd.Function, Function).apply(structure, options, *leaves)  # type: ignore[misc]

    return kernel


def define_backward(
    name: str, arguments: str, trainable: Collection[str], saves: int = 0, flops: Kernel | None = None
) -> Kernel:
    """Declare the backward of `name`, and return the kernel that serves `name` when gradients are needed.

    With `saves`, that kernel is for `_NAME_forward`, which returns the result and that many tensors for the backward.
    """

    def fake(*tensors: Any, needs: str, **options: Any) -> list[Tensor]:
        given = dict(zip(names, tensors[1 + saves :], strict=False))
        primals = [given[need][0] if isinstance(given[need], list) else given[need] for need in needs.split()]
        return [primal.new_empty(primal.shape) for primal in primals]

    def save(ctx: Any, result: Any, *tensors: Any, **options: Any) -> None:
        saved = result[1:] if saves else ()
        leaves, ctx.structure = _flatten(tensors)
        ctx.options = options
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*saved, *leaves)

    def differentiate(ctx: Any, needed: Sequence[bool], grad: Tensor, *_: Any) -> list[Tensor | None]:
        held = ctx.saved_tensors
        saved, leaves = held[:saves], held[saves:]
        tensors = _unflatten(leaves, ctx.structure)
        labels = _label_leaves(names, tensors)
        needs = []
        for label, leaf, is_needed in zip(labels, leaves, needed, strict=True):
            if is_needed and (label not in trainable or leaf.dtype not in FLOATS):
                raise RuntimeError(f"{name} has no gradient for {label}, since quantised data is frozen: detach it")
            if is_needed:
                needs.append(label)
        grads = backward(grad, *saved, *tensors, **ctx.options, needs=" ".join(needs))
        found = dict(zip(needs, grads, strict=True))
        return [found.get(label) for label in labels]

    def refuse(*_: Any) -> Any:
        raise RuntimeError(f"{name} has no double backward: its gradients cannot be differentiated again")

    backward_name = f"_{name}_backward"
    last = "str needs" if "*" in arguments else "*, str needs"
    once = with_gradient(backward_name, lambda *_, **__: None, refuse)
    saved_arguments = "".join(f"Tensor saved{index or ''}, " for index in range(saves))
    define(
        f"{backward_name}(Tensor grad, {saved_arguments}{arguments}, {last}) -> Tensor[]",
        fake,
        lambda *tensors, **options: list(once(*tensors, **options)),
        flops=flops,
    )
    backward = find(backward_name)
    names = [argument.name for argument in backward._schema.arguments[1 + saves :]]
    return with_gradient(f"_{name}_forward" if saves else name, save, differentiate)


def _flatten(arguments: Sequence[Any]) -> tuple[list[Any], list[int | slice]]:
    """The leaves, and where each argument lies among them. Lists do not nest, and pytree is far slower."""
    leaves: list[Any] = []
    structure: list[int | slice] = []
    for argument in arguments:
        is_list = isinstance(argument, list)
        structure.append(slice(len(leaves), len(leaves) + len(argument)) if is_list else len(leaves))
        leaves += argument if is_list else [argument]
    return leaves, structure


def _unflatten(leaves: Sequence[Any], structure: list[int | slice]) -> list[Any]:
    return [list(leaves[place]) if isinstance(place, slice) else leaves[place] for place in structure]


def _label_leaves(names: Sequence[str], arguments: Sequence[Any]) -> list[str]:
    labels = []
    for name, argument in zip(names, arguments, strict=False):
        count = len(argument) if isinstance(argument, list) else 1
        labels += [f"{name}[{index}]" if index else name for index in range(count)]
    return labels


def lower_precision(dtype: torch.dtype, *operands: Any) -> tuple[Any, ...]:
    """A GEMM's operands under autocast, which leaves float64 and quantised ones, and a weight's scales, as they are."""
    return tuple(_lower(dtype, operand) for operand in operands)


def _lower(dtype: torch.dtype, operand: Any) -> Any:
    if isinstance(operand, list):
        return [*lower_precision(dtype, *operand[:1]), *operand[1:]]
    return operand.to(dtype) if operand is not None and operand.dtype in FLOATS[:3] else operand
