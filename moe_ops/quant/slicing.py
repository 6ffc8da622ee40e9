"""Slices of a stack of experts' weights: some experts, some rows or some columns.

Codes and scales are copied, never rounded again, so a slice holds exactly the weights that the whole holds.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..contract import parse_format
from .layout import pack_codes, unpack_codes
from .weight import QuantizedWeight

AnyWeight = Tensor | QuantizedWeight

_ALIGNMENT = 64  # keeps a shard's rows aligned, and its groups long enough, for the fast kernels


def even_share(count: int, rank: int, world_size: int) -> range:
    each, extra = divmod(count, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def shard_range(size: int, rank: int, world_size: int, w2_format: str = "dense") -> range:
    """The stored columns of `w2`, out of `size`, that a tensor-parallel rank takes.

    Cuts fall on multiples of 64, or between groups where halving one would leave the fast kernels, so shards can
    differ in width. When there are fewer such pieces than ranks, several ranks divide one piece.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1 ({world_size - 1}), but is {rank}")
    if world_size > size:
        raise ValueError(f"world_size must be at most the intermediate size, {size}, but is {world_size}")
    format = parse_format(w2_format, "w2_format")
    unit = format.group_size if format.block_rows or format.group_size % _ALIGNMENT else _ALIGNMENT
    pieces = [range(start, min(start + unit, size)) for start in range(0, size, unit)]
    if len(pieces) >= world_size:
        own = even_share(len(pieces), rank, world_size)
        return range(pieces[own[0]].start, pieces[own[-1]].stop)
    ranks = dict.fromkeys(pieces, 1)
    for _ in range(world_size - len(pieces)):
        ranks[max(pieces, key=lambda piece: len(piece) / ranks[piece])] += 1
    shares = [(piece, even_share(len(piece), index, count)) for piece, count in ranks.items() for index in range(count)]
    piece, own = shares[rank]
    return piece[own.start : own.stop]


def regroup(indices: Tensor, size: int) -> tuple[int, Tensor]:
    """The longest groups of `indices` [E, n] that each stay inside one old group of `size`, and those old groups."""
    groups = indices // size
    size = math.gcd(size, *(groups.diff().any(0).nonzero()[:, 0] + 1).tolist())
    return size, groups[:, ::size]


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    """Rows [E, n] of a tensor [E, N, ...]: each expert has its own."""
    return tensor[torch.arange(len(rows), device="cpu")[:, None], rows]


def take_rows(weight: AnyWeight, rows: Tensor) -> AnyWeight:
    if isinstance(weight, Tensor):
        return _take(weight, rows)
    format, tensors = parse_format(weight.format), {}
    for name, tensor in weight.named_buffers():
        if name in ("values", "global_scale"):
            tensors[name] = _take(tensor, rows)
        elif name in ("perm", "input_scale"):
            tensors[name] = tensor.clone()
        elif format.block_rows:
            block_rows, blocks = regroup(rows, format.block_rows)
            format, tensors[name] = format._replace(block_rows=block_rows), _take(tensor, blocks)
        else:
            tensors[name] = _take(tensor.mT, rows).mT
    return QuantizedWeight(str(format), weight.columns, **tensors)


def take_columns(weight: AnyWeight, columns: range) -> AnyWeight:
    """Some stored columns. The result has no perm: the caller orders the inputs as they are stored."""
    span = slice(columns.start, columns.stop)
    if isinstance(weight, Tensor):
        return weight[..., span].clone(memory_format=torch.contiguous_format)
    format, groups = parse_format(weight.format), [0]
    if format.group_size:
        group_size, kept = regroup(torch.tensor([columns], device="cpu"), format.group_size)
        format, groups = format._replace(group_size=group_size), kept[0].tolist()
    tensors = {}
    for name, tensor in weight.named_buffers():
        if name == "values" and format.is_packed:
            tensors[name] = torch.stack([pack_codes(unpack_codes(words, span.stop)[:, span]) for words in tensor])
        elif name == "values":
            tensors[name] = tensor[..., span].clone()
        elif name in ("scale", "zp"):
            tensors[name] = tensor[..., groups] if format.block_rows else tensor[:, groups]
        elif name != "perm":
            tensors[name] = tensor.clone()
    return QuantizedWeight(str(format), len(columns), **tensors)


def take_experts(weight: AnyWeight, ids: Sequence[int]) -> AnyWeight:
    if isinstance(weight, Tensor):
        return weight[list(ids)]
    tensors = {name: t.clone() if name == "input_scale" else t[list(ids)] for name, t in weight.named_buffers()}
    return QuantizedWeight(weight.format, weight.columns, **tensors)


def join_experts(batches: Iterable[dict[str, Tensor]], count: int) -> dict[str, Tensor]:
    """Concatenate batches of experts' tensors as they come, so that only one batch is ever held twice."""
    stacks: dict[str, Tensor] = {}
    start = 0
    for tensors in batches:
        stop = start + len(tensors["values"])
        for name, tensor in tensors.items():
            if name not in stacks:
                stacks[name] = tensor.new_empty(count, *tensor.shape[1:])
            elif stacks[name].dtype != tensor.dtype:
                stacks[name] = stacks[name].to(torch.promote_types(stacks[name].dtype, tensor.dtype))
            stacks[name][start:stop] = tensor
        start = stop
    return stacks


def shard_layer(
    w1: AnyWeight,
    w2: AnyWeight,
    w1_bias: Tensor | None,
    w2_bias: Tensor | None,
    rank: int,
    world_size: int,
    interleaved: bool,
) -> tuple[AnyWeight, AnyWeight, Tensor | None, Tensor | None]:
    """One tensor-parallel rank's slice of the intermediate size.

    Rank 0 alone keeps `w2_bias`. An act-order `w2` is cut in its stored order, and the rows of `w1` follow it.
    """
    count, _, size = w2.shape
    is_gated = w1.shape[1] == 2 * size
    columns = shard_range(size, rank, world_size, getattr(w2, "format", "dense"))
    for name, weight, orders in (("w1", w1, 2 if is_gated else 1), ("w2", w2, 1)):
        if isinstance(weight, QuantizedWeight) and weight.perm is not None and weight.perm.shape[1] > orders:
            raise ValueError(f"{name} cannot be sharded: its perm has two orders, but its rows are not gate and up")

    if isinstance(w2, QuantizedWeight) and w2.perm is not None:
        rows = w2.perm[:, 0, columns.start : columns.stop].long().cpu()
    else:
        rows = torch.arange(columns.start, columns.stop, device="cpu").expand(count, -1)
    if is_gated and interleaved:
        rows = torch.stack([2 * rows, 2 * rows + 1], 2).flatten(1)
    elif is_gated:
        rows = torch.cat([rows, rows + size], 1)

    w1_bias = None if w1_bias is None else _take(w1_bias, rows)
    w2_bias = None if w2_bias is None or rank else w2_bias.clone()
    return take_rows(w1, rows), take_columns(w2, columns), w1_bias, w2_bias
