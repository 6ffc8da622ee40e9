"""Packed weights inside DistributedDataParallel.

They are buffers, and DDP broadcasts every buffer before every forward pass. For frozen experts that would be nearly the
whole model on each step, in types that gloo does not have. So we take them off DDP's hands, and broadcast them once.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

Claim = Callable[[DistributedDataParallel, nn.Module], None]
_claims: list[Claim] = []


def is_one_of_ranks() -> bool:
    """Only such a process can come to use DDP, so no other gets the hook."""
    return distributed.is_available() and (distributed.is_initialized() or distributed.is_torchelastic_launched())


@functools.cache
def watch_for_ddp(claim: Claim, goes_first: bool = False) -> None:
    """Let `claim` add tensors to the `parameters_to_ignore` of each DDP that is made from now on.

    DDP asks only the root module what to leave alone, and the root is the user's. It registers that module after
    asking and before its first broadcast, which is the one moment at which a layer inside can speak up.
    """
    if not _claims:
        nn.modules.module.register_module_module_registration_hook(_on_registration)
    _claims.insert(0 if goes_first else len(_claims), claim)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
        for claim in _claims:
            claim(parent, module)


def broadcast_once(ddp: DistributedDataParallel, names: list[str]) -> None:
    """Broadcast these buffers before the first forward pass, by when DDP knows whether the user wants any broadcast."""
    pending = [name for name in names if name not in ddp.parameters_to_ignore]
    if pending:
        ddp.parameters_to_ignore.update(pending)
        ddp.register_forward_pre_hook(functools.partial(_broadcast_pending, pending))


def _broadcast_pending(pending: list[str], ddp: DistributedDataParallel, inputs: Any) -> None:
    if pending and ddp.broadcast_buffers:
        for name in pending:
            broadcast(ddp.module.get_buffer(name), ddp.process_group)
        pending.clear()


def broadcast(tensor: Tensor, group: "distributed.ProcessGroup") -> None:
    """From the group's first rank, in place."""
    copy = tensor.detach().contiguous()
    distributed.broadcast(copy.view(-1).view(torch.uint8), group=group, group_src=0)  # gloo has no FP8 type
    tensor.detach().copy_(copy)
