"""Defines operators. `torch.library.Library` is used directly because `custom_op` costs 20 us more a call."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import register_flop_formula

from .vmap import batching_rule

NAMESPACE = "moe"

Kernel = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "DEF")
_kernels: dict[str, Kernel] = {}
operators = getattr(torch.ops, NAMESPACE)

_Key, _KeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
_AUTOCAST = _KeySet(_Key.AutocastCPU) | _KeySet(_Key.AutocastCUDA)
_DEVICES = (_Key.CPU, _Key.CUDA)
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
# The keys that a thread adds to every call, inside and outside inference mode.
_IDLE_KEYS = {
    (_KeySet(_Key.BackendSelect) | _KeySet(key)).raw_repr() for key in (_Key.BackendSelect, _Key.ADInplaceOrView)
}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def define(
    schema: str,
    fake: Kernel,
    differentiable: Kernel | None = None,
    *,
    cast: Kernel | None = None,
    flops: Kernel | None = None,
    per_token: Collection[str] = (),
    takes_vectors: bool = False,
) -> None:
    """Declare an operator with its fake, which checks the arguments and gives the results' shapes.

    - `differentiable` serves the calls in which an argument needs a gradient.
    - Under autocast, `cast(dtype, *arguments, **options)` gives the arguments to use. Autocast is off inside.
    - `flops(*arguments, **options)` is the count for `FlopCounterMode`.
    - `per_token` names the arguments that have a row for each token, so that `vmap` over them is one call.
      With `takes_vectors`, the first of them may have any leading dimensions, or none.
    """
    name = schema.partition("(")[0]
    _library.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    operator = find(name)
    if differentiable is not None:
        _library.impl(name, _autograd_kernel(name, differentiable), "Autograd", with_keyset=True)
    for key, device_type in (("AutocastCPU", "cpu"), ("AutocastCUDA", "cuda")):
        _library.impl(name, _autocast_kernel(operator, device_type, cast), key)
    if not operator._schema.is_mutable:
        torch.library.register_vmap(operator, batching_rule(operator, per_token, takes_vectors), lib=_library)
    if flops is not None:

        @register_flop_formula(operator.overloadpacket, get_raw=True)
        def count(*arguments: Any, out_val: Any = None, out: Any = None, **options: Any) -> int:
            return flops(*arguments, **options)


def find(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(operators, packet), overload or "default")


def implement(name: str, kernel: Kernel) -> None:
    """Register the function that computes an operator on every device that has no kernel of its own."""
    _kernels[name] = kernel
    _library.impl(name, kernel, "CompositeExplicitAutograd")


def kernel_or_operator(name: str, tensors: Sequence[Tensor]) -> Kernel:
    """The operator's kernel if the dispatcher would do nothing but pass these tensors on to it, and else the operator.

    With dozens of arguments, passing them on takes as long as a one-token layer. The kernel does not check their types.
    """
    if torch.compiler.is_compiling() or not _are_plain(tensors) or _is_intercepted():
        return find(name)
    device = _next_device(torch._C._dispatch_keys(tensors[0]).raw_repr())
    if device is None or _has_kernel(f"{NAMESPACE}::{name}", device):
        return find(name)
    return _kernels[name]


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or any(map(Tensor.is_neg, tensors)):
        return False
    return not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _is_intercepted() -> bool:
    """Whether a mode, a transform, a tracer, autocast, forward AD or the profiler is to see the operator."""
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr() not in _IDLE_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch.autograd._profiler_enabled()
    )


def _autograd_kernel(name: str, differentiable: Kernel) -> Kernel:
    operator = find(name)
    qualified_name = f"{NAMESPACE}::{name}"

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, (arguments, options))
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments, **options):
            return differentiable(*arguments, **options)
        device = _next_device(keys.raw_repr())
        if device is not None and not _has_kernel(qualified_name, device):  # a second dispatch would end here too
            return _kernels[name](*arguments, **options)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **options)

    return kernel


def _refuse_tangents(name: str, arguments: Any) -> None:
    """PyTorch would take a result without a tangent for a constant."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(
                f"{name} has no forward-mode derivative (jvp, jacfwd, forward AD): use grad, vjp or jacrev"
            )


@functools.cache
def _next_device(keys: int) -> Any:
    """The device's dispatch key, unless a mode, a subclass or a transform comes before it."""
    key = (_KeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset).highestPriorityTypeId()
    return key if key in _DEVICES else None


def _autocast_kernel(operator: Any, device_type: str, cast: Kernel | None) -> Kernel:
    def kernel(*arguments: Any, **options: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            if cast is not None:
                arguments = cast(torch.get_autocast_dtype(device_type), *arguments, **options)
            return operator(*arguments, **options)

    return kernel
