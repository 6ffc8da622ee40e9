"""Functional collectives over the first axis, which trace and carry gradients. Groups go by name, as in a graph.

Torch's own wrappers change their names and their gradients between releases, and return a lazy tensor subclass, so
the operators are called here.
"""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops._c10d_functional
_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather", "all_reduce": "keep", "keep": "all_reduce"}


def all_gather(x: Tensor, world_size: int, group_name: str) -> Tensor:
    return _Collective.apply(x, "all_gather", world_size, group_name)


def reduce_scatter(x: Tensor, world_size: int, group_name: str) -> Tensor:
    return _Collective.apply(x, "reduce_scatter", world_size, group_name)


def sum_over_ranks(x: Tensor, group_name: str) -> Tensor:
    """Add up partial results. Every rank goes on with the same sum, so each gets the whole gradient already."""
    return _Collective.apply(x, "all_reduce", 0, group_name)


def same_on_all_ranks(x: Tensor, group_name: str) -> Tensor:
    """Mark an input that every rank holds. Each finds a part of its gradient, and the parts are added up."""
    return _Collective.apply(x, "keep", 0, group_name)


def all_to_all(x: Tensor, received: list[int], sent: list[int], group_name: str) -> Tensor:
    """Send `sent[r]` rows to rank r, and receive `received[r]` from it."""
    return _AllToAll.apply(x, received, sent, group_name)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, world_size: int, group_name: str) -> Tensor:
        ctx.adjoint = _ADJOINTS[name], world_size, group_name
        return _run(x, name, world_size, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _run(gradient, *ctx.adjoint), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, received: list[int], sent: list[int], group_name: str) -> Tensor:
        ctx.way_back = sent, received, group_name
        return _wait_for(_ops.all_to_all_single, x, received, sent, group_name)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _wait_for(_ops.all_to_all_single, gradient, *ctx.way_back), None, None, None


def _run(x: Tensor, name: str, world_size: int, group_name: str) -> Tensor:
    if name == "all_gather":
        return _wait_for(_ops.all_gather_into_tensor, x, world_size, group_name)
    if name == "reduce_scatter":
        return _wait_for(_ops.reduce_scatter_tensor, x, "sum", world_size, group_name)
    return _wait_for(_ops.all_reduce, x, "sum", group_name) if name == "all_reduce" else x.view_as(x)


def _wait_for(collective: Any, x: Tensor, *arguments: Any) -> Tensor:
    if x.dtype == torch.float8_e4m3fn:  # gloo has no FP8 type, and NCCL none before Hopper
        return _wait_for(collective, x.view(torch.uint8), *arguments).view(x.dtype)
    return _ops.wait_tensor(collective(x.contiguous(), *arguments))
