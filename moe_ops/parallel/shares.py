"""A rank's share of a layer, as PyTorch's checkpoints and DistributedDataParallel must see it.

Both take tensors of one name to be replicas: a checkpoint keeps one rank's, and DDP copies rank 0's over the others.
So a share is registered under a name that says which share it is, and DDP is told to leave it alone.
"""

import functools
import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..quant.replicas import broadcast, watch_for_ddp

WHOLE = "experts"
_SHARE_NAME = re.compile(r"experts(_\w+)?|shard_\d+_of_\d+")
_gradient_hooks = WeakIdKeyDictionary()  # by parameter, so that wrapping a model again does not average twice


def name_experts(ids: Sequence[int]) -> str:
    if ids and list(ids) == list(range(ids[0], ids[0] + len(ids))):
        return f"experts_{ids[0]}_to_{ids[-1]}"
    return f"experts_{hashlib.sha256(repr(list(ids)).encode()).hexdigest()[:12]}"


def gather(value: Any, group: ProcessGroup | None) -> list[Any]:
    """Every rank's value."""
    values = [value] * (1 if group is None else group.size())
    if len(values) > 1:
        with torch.device("cpu"):  # the layer may be under construction on the meta device
            distributed.all_gather_object(values, value, group)
    return values


class Sharded(nn.Module):
    """Holds `experts`, this rank's share, under `share_name`."""

    ranks_have_own_tokens: bool  # then a share's gradient is a sum over the losses of all ranks

    def __init__(self, share: Any, share_name: str, group: ProcessGroup | None) -> None:
        super().__init__()
        self.ranks = [0] if group is None else distributed.get_process_group_ranks(group)
        self.share_name = share_name if len(self.ranks) > 1 else WHOLE
        self.experts = share
        if len(self.ranks) > 1:
            watch_for_ddp(_take_shares_from, goes_first=True)  # a packed share is no replica

    def __getattr__(self, name: str) -> Any:
        if name == WHOLE and self.share_name != WHOLE:
            return getattr(self, self.share_name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_fsdp_managed_module":  # `fully_shard` sets it on each module whose parameters it has taken
            self._check_meshes()
        super().__setattr__(self.share_name if name == WHOLE else name, value)

    def _check_meshes(self) -> None:
        for name, parameter in self.named_parameters():
            mesh = getattr(parameter, "device_mesh", None)
            if mesh is not None and len(set(mesh.mesh.flatten().tolist()).intersection(self.ranks)) > 1:
                raise ValueError(
                    f"FSDP would gather {name} from ranks that hold other shares of {type(self).__name__}: first call "
                    "fully_shard on its experts with a mesh of ranks that hold the same, or put them in ignored_params"
                )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Another rank's share has the same shapes, so it is refused by name. 0.1.0 called every share `experts`."""
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name, _, rest = key.removeprefix(prefix).partition(".")
            if name == WHOLE:
                state_dict[f"{prefix}{self.share_name}.{rest}"] = state_dict.pop(key)
            elif name != self.share_name and _SHARE_NAME.fullmatch(name):
                raise ValueError(
                    f"{key} was saved by another rank, or under another placement or number of ranks: "
                    f"this rank holds {prefix}{self.share_name}"
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _take_shares_from(ddp: DistributedDataParallel, root: nn.Module) -> None:
    """Do DDP's work for the shares, among the ranks that hold the same one."""
    ranks = distributed.get_process_group_ranks(ddp.process_group)
    groups: dict[tuple[int, ...], ProcessGroup] = {}
    for prefix, layers in _find_shares(root, "", set(ranks), []):
        names = [layer.share_name for layer in layers]
        replicas = tuple(
            rank for rank, held in zip(ranks, gather(names, ddp.process_group), strict=True) if held == names
        )
        if len(replicas) > 1 and replicas not in groups:
            backend = distributed.get_backend(ddp.process_group)
            groups[replicas] = distributed.new_group(list(replicas), backend=backend, use_local_synchronization=True)
        group = groups.get(replicas)
        num_losses = len(replicas) * math.prod(len(layer.ranks) for layer in layers if layer.ranks_have_own_tokens)

        for name, tensor in (*layers[-1].named_parameters(), *layers[-1].named_buffers()):
            if prefix + name in ddp.parameters_to_ignore:  # the user takes care of it
                continue
            ddp.parameters_to_ignore.add(prefix + name)
            if group is not None:
                broadcast(tensor, group)
            if tensor.requires_grad:
                if tensor in _gradient_hooks:
                    _gradient_hooks[tensor].remove()
                _gradient_hooks[tensor] = tensor.register_hook(functools.partial(_average, num_losses, group))
    if all(name in ddp.parameters_to_ignore or not p.requires_grad for name, p in root.named_parameters()):
        raise ValueError("DistributedDataParallel has nothing to do: each trainable parameter is one rank's share")


def _find_shares(
    module: nn.Module, prefix: str, ranks: set[int], outer: list[Sharded]
) -> Iterator[tuple[str, list[Sharded]]]:
    """For each share that differs among `ranks`: the layers that split it, outermost first, and the last's prefix."""
    layers = outer
    if isinstance(module, Sharded) and len(ranks.intersection(module.ranks)) > 1:
        if not ranks.issuperset(module.ranks):
            raise ValueError(
                f"DistributedDataParallel runs on the ranks {sorted(ranks)}, which must include all or just one of "
                f"those of {type(module).__name__}, {module.ranks}"
            )
        layers = [*outer, module]
    inner = [
        found
        for name, child in module.named_children()
        for found in _find_shares(child, f"{prefix}{name}.", ranks, layers)
    ]
    if inner or layers is outer:
        yield from inner
    else:
        yield prefix, layers


def _average(num_losses: int, replicas: ProcessGroup | None, gradient: Tensor) -> Tensor:
    """The gradient of the ranks' mean loss, as DDP gives for every other parameter."""
    mean = (gradient / num_losses).contiguous()
    if replicas is not None:
        distributed.all_reduce(mean, group=replicas)
    return mean
