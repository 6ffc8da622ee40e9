"""Defines operators. `torch.library.Library` is used directly because `custom_op` costs 20 us more a call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "moe"

Kernel = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "DEF")
_kernels: dict[str, Kernel] = {}
operators = getattr(torch.ops, NAMESPACE)

_Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_AUTOCAST = _KeySet(_Key.AutocastCPU) | _KeySet(_Key.AutocastCUDA)
_DEVICES = (_Key.CPU, _Key.CUDA)


def define(schema: str, fake: Kernel, differentiable: Kernel | None = None, cast: Kernel | None = None) -> None:
    """Declare an operator with its fake, which checks the arguments and gives the results' shapes.

    `differentiable` serves the calls in which an argument needs a gradient. Under autocast,
    `cast(dtype, *arguments, **options)` gives the arguments to use, and autocast is off inside the operator.
    """
    name = schema.partition("(")[0]
    _library.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(operators, packet), overload or "default")
    if differentiable is not None:
        _library.impl(name, _autograd_kernel(name, operator, differentiable), "Autograd", with_keyset=True)
    for key, device_type in (("AutocastCPU", "cpu"), ("AutocastCUDA", "cuda")):
        _library.impl(name, _autocast_kernel(operator, device_type, cast), key)


def implement(name: str, kernel: Kernel) -> None:
    """Register the function that computes an operator on every device."""
    _kernels[name] = kernel
    _library.impl(name, kernel, "CompositeExplicitAutograd")


def _autograd_kernel(name: str, operator: Any, differentiable: Kernel) -> Kernel:
    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments, **options):
            return differentiable(*arguments, **options)
        if _is_device_next(keys.raw_repr()):  # nothing is tracing, so skip a second dispatch
            return _kernels[name](*arguments, **options)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **options)

    return kernel


@functools.cache
def _is_device_next(keys: int) -> bool:
    return (_KeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICES


def _autocast_kernel(operator: Any, device_type: str, cast: Kernel | None) -> Kernel:
    def kernel(*arguments: Any, **options: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            if cast is not None:
                arguments = cast(torch.get_autocast_dtype(device_type), *arguments, **options)
            return operator(*arguments, **options)

    return kernel
