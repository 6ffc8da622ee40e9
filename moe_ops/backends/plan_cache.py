"""Keeps plans, because checking and choosing cost more than a one-token layer takes.

Calls share a plan if they agree in their options, and in each tensor's shape, strides, dtype, device and alignment.
Reading those in Python takes a microsecond for each tensor. So a short key only narrows the search, and the guards
that PyTorch has for compiled code compare the rest in C++. Neither a guard nor a plan holds a tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .plans import Plan

_MAX_KEYS = 4096
_MAX_LAYOUTS = 64  # of one key, which are tried in turn

_TensorGuards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
_plans: dict[tuple[Any, ...], list[tuple[Any, Plan]]] = {}


def forget_plans() -> None:
    _plans.clear()


def cached_plan(
    make: Callable[..., Plan], call: Any, tensors: Sequence[Any], options: dict[str, Any], form: Any = None
) -> Plan:
    """`make(call)`, or what that gave for a call like this one.

    `tensors` start with the activations and a weight, and may go on with None. `form` is all else that matters.
    """
    alignments = [None if tensor is None else tensor.data_ptr() % 16 for tensor in tensors]
    given = [tensor for tensor in tensors if tensor is not None]
    key = (make, form, tensors[0].shape, tensors[1].shape, *alignments, *options, *options.values())
    for guards, plan in _plans.get(key, ()):
        if guards.check(*given):
            return plan

    plan = make(call)
    if len(_plans) >= _MAX_KEYS:
        forget_plans()
    guards = _TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    _plans[key] = [(guards, plan), *_plans.get(key, [])[: _MAX_LAYOUTS - 1]]
    return plan
