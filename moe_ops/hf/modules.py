"""What a module's behaviour depends on, and ways to vary a module that leave its tensors and their names alone."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes

SCALARS = (bool, int, float, str, type(None))


def stand_in(module: nn.Module) -> Any:
    """A copy of the module tree that shares every tensor. Changing its attributes does not affect `module`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).pop("_compiled_call_impl", None)  # what `module.compile()` leaves is bound to the original
    vars(copy).update(
        _parameters=dict(module._parameters),
        _buffers=dict(module._buffers),
        _modules={name: None if child is None else stand_in(child) for name, child in module._modules.items()},
    )
    return copy


def detached(module: nn.Module) -> Any:
    """A stand-in in evaluation mode that calls none of the user's hooks."""
    copy = stand_in(module)
    for part in copy.modules():
        vars(part).pop("forward", None)
        vars(part).update({name: OrderedDict() for name in vars(part) if name.endswith("_hooks")}, training=False)
    return copy


def settings(module: nn.Module) -> dict[str, Any]:
    """The plain values among a module's own attributes."""
    items = vars(module).items()
    return {
        name: value for name, value in items if isinstance(value, SCALARS) and name[0] != "_" and name != "training"
    }


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Real tensors on the CPU, whatever tracer, default device or autocast the caller is under."""
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        yield


def is_recorder(hook: Any) -> bool:
    """transformers collects `output_router_logits` and its kin through hooks, which stay on after their first use."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_observed(module: nn.Module) -> bool:
    """Whether somebody's code runs around the module's forward, so that a call of it may not be skipped."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if "forward" in module.__dict__:  # how accelerate attaches its hooks
        return True
    return bool(module._forward_hooks) and not all(is_recorder(hook) for hook in module._forward_hooks.values())


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


class Mixin(nn.Module):
    """Behaviour that `mix_into` adds to a module of any class. It survives copying and pickling."""

    _mixed_from: tuple[type, type]

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        if not isinstance(module, cls):
            module.__class__ = _mixed_class(cls, type(module))  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_mixed, self._mixed_from, self.__getstate__()


def own_class(module: nn.Module) -> Any:
    return module._mixed_from[1] if isinstance(module, Mixin) else type(module)


@functools.cache
def _mixed_class(mixin: type, base: type) -> type:
    """It keeps the name of `base`, by which transformers, accelerate and FSDP pick modules."""
    return type(base.__name__, (mixin, base), {"_mixed_from": (mixin, base), "__module__": base.__module__})


def _new_mixed(mixin: type, base: type) -> Any:
    return object.__new__(_mixed_class(mixin, base))
