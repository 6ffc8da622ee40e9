"""Marlin's layout of 4- and 8-bit integers, in both directions.

TGI repacks with Marlin's own helpers, which its other linears need too, so this is the real layout and not ours.
Each 16 inputs by 64 outputs form a tile, whose codes are ordered as the lanes of a warp feed them to a tensor core.
"""

import torch
from torch import Tensor

from ..contract import FLOATS, INDICES, Weight, check_tensor
from ..quant import QuantizedWeight
from .integers import as_module, check_bits, integer_values, integer_weight, pack_fields, unpack_fields

# Codes [K, N] are split into the axes [K / 16, 2, 4, 2, N / 64, 4, 2, 8], and stored with those in this order.
_AXES = {4: (0, 4, 7, 2, 5, 3, 6, 1), 8: (0, 4, 7, 2, 5, 6, 3, 1)}


def from_marlin(
    w: Tensor,
    scale: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    sort_indices: Tensor | None = None,
    num_bits: int = 4,
    name: str = "w",
) -> QuantizedWeight:
    """One projection of `fused_marlin_moe`, in the layout of moe_ops. An empty tensor counts as None, as in TGI."""
    return as_module(read_marlin(name, w, scale, zeros, g_idx, sort_indices, num_bits), w.shape[1] * 16)


def read_marlin(
    name: str,
    w: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    sort_indices: Tensor | None,
    num_bits: int,
    used: Tensor | slice = slice(None),
) -> Weight:
    """Converts the experts that `used` indexes."""
    check_bits(num_bits)
    check_tensor(name, w, ("experts", "inputs / 16", "outputs * bits / 2"), (torch.int32,), w.device)
    experts, columns, rows = w.shape[0], w.shape[1] * 16, w.shape[2] * 2 // num_bits
    check_tensor(f"{name}_scale", scale, (experts, "groups", rows), FLOATS[:3], w.device)
    groups = scale.shape[1]
    zeros, g_idx, perm = (None if t is None or t.numel() == 0 else t for t in (zeros, g_idx, sort_indices))
    if (g_idx is None) != (perm is None):
        raise ValueError(f"g_idx{name[1:]} and sort_indices{name[1:]} must be given together")
    if g_idx is not None:
        check_tensor(f"g_idx{name[1:]}", g_idx, (experts, columns), INDICES, w.device)
        check_tensor(f"sort_indices{name[1:]}", perm, (experts, columns), INDICES, w.device)
        _check_groups(f"g_idx{name[1:]}", g_idx, groups)
    if rows % 64 or not groups or columns % groups:
        raise ValueError(f"{name} must have whole tiles and groups, but is {rows} by {columns} with {groups} groups")
    if zeros is not None:
        check_tensor(f"{name}_zeros", zeros, (experts, groups, rows * num_bits // 32), (torch.int32,), w.device)
        zeros = _swap(_unpack_awq(zeros[used], num_bits), 8, 8)

    axes = _AXES[num_bits]
    stored = [_split(columns, rows)[axis] for axis in axes]

    def codes_of(words: Tensor) -> Tensor:
        fields = unpack_fields(words, num_bits).view(-1, *stored)
        return fields.permute(0, *(1 + axes.index(axis) for axis in (4, 5, 6, 7, 0, 1, 2, 3))).reshape(
            -1, rows, columns
        )

    moves_bytes = num_bits == 4 and columns % 32 == 0
    values = _move_bytes(w[used]) if moves_bytes else integer_values(num_bits, w[used], codes_of)
    scale = permute_scales(scale[used], groups > 1)
    return integer_weight(num_bits, columns, values, scale, zeros, None if perm is None else perm[used])


def gptq_marlin_moe_repack(b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """GPTQ's codes [E, K * bits / 32, N] in Marlin's layout. `perm` [E, K] sorts act-order inputs, or is empty."""
    _check_sizes(size_k, size_n, num_bits)
    shape, device = ("experts", size_k * num_bits // 32, size_n), b_q_weight.device
    check_tensor("b_q_weight", b_q_weight, shape, (torch.int32,), device)
    codes = (unpack_fields(words.T, num_bits).T for words in b_q_weight)
    if perm is not None and perm.numel():
        check_tensor("perm", perm, (len(b_q_weight), size_k), INDICES, device)
        codes = (of_expert[order] for of_expert, order in zip(codes, perm, strict=True))
    return torch.stack([_tile(of_expert, num_bits) for of_expert in codes])


def awq_marlin_moe_repack(b_q_weight: Tensor, perm: Tensor | None, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """AWQ's codes [E, K, N * bits / 32] in Marlin's layout."""
    _check_sizes(size_k, size_n, num_bits)
    shape = ("experts", size_k, size_n * num_bits // 32)
    check_tensor("b_q_weight", b_q_weight, shape, (torch.int32,), b_q_weight.device)
    if perm is not None and perm.numel():
        raise ValueError("perm must be empty, because AWQ has no act-order")
    return torch.stack([_tile(_unpack_awq(words, num_bits), num_bits) for words in b_q_weight])


def marlin_moe_permute_scales(s: Tensor, size_k: int, size_n: int, group_size: int) -> Tensor:
    check_tensor("s", s, ("experts", "groups", size_n), FLOATS, s.device)
    return permute_scales(s, 0 < group_size < size_k)


def moe_awq_to_marlin_zero_points(q_zp_packed: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
    """`size_k` counts groups."""
    check_bits(num_bits)
    shape = ("experts", size_k, size_n * num_bits // 32)
    check_tensor("q_zp_packed", q_zp_packed, shape, (torch.int32,), q_zp_packed.device)
    return pack_fields(_swap(_swap(_unpack_awq(q_zp_packed, num_bits), 8, 8), 16 // num_bits, 2), num_bits)


def permute_scales(values: Tensor, has_groups: bool = False) -> Tensor:
    """Marlin's order of scales and biases along the last axis. The reordering is its own inverse."""
    return _swap(values, 8, 8) if has_groups else _swap(values, 4, 4, 2)


def _move_bytes(w: Tensor) -> Tensor:
    """4-bit codes in the layout of moe_ops. In both, a byte holds two inputs of a row that are 8 apart."""
    experts, tiles, width = w.shape
    runs, rows = tiles // 2, width // 2
    # The axes: expert, 32 inputs, 16 inputs, 64 rows, row, lane of a quad, 16 rows, input, 8 rows.
    stored = w.contiguous().view(torch.uint8).view(experts, runs, 2, rows // 64, 8, 4, 4, 2, 2)
    return stored.permute(0, 3, 6, 8, 4, 1, 5, 7, 2).reshape(experts, rows, runs, 16).view(torch.int32)


def _swap(values: Tensor, rows: int, columns: int, width: int = 1) -> Tensor:
    """Transpose each run of the last axis, seen as a matrix whose elements hold `width` values."""
    return values.unflatten(-1, (-1, rows, columns, width)).transpose(-3, -2).flatten(-4)


def _unpack_awq(words: Tensor, bits: int) -> Tensor:
    """A word holds its even columns, and then its odd ones."""
    return _swap(unpack_fields(words, bits), 2, 16 // bits)


def _split(columns: int, rows: int) -> tuple[int, ...]:
    return columns // 16, 2, 4, 2, rows // 64, 4, 2, 8


def _tile(codes: Tensor, bits: int) -> Tensor:
    return pack_fields(codes.reshape(_split(*codes.shape)).permute(_AXES[bits]).flatten(1), bits)


def _check_groups(name: str, g_idx: Tensor, groups: int) -> None:
    columns = g_idx.shape[1]
    are_whole = (g_idx == torch.arange(columns, device=g_idx.device) * groups // columns).all()
    problem = (
        f"{name} must be sorted and give each of the {groups} groups as many inputs. A shard of an act-order layer "
        "does not: convert the whole layer, and cut it with moe_ops.parallel.tensor_shard"
    )
    if torch.compiler.is_compiling() or (g_idx.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(are_whole, problem)  # a graph cannot ask the host
    elif not are_whole:
        raise ValueError(problem)


def _check_sizes(size_k: int, size_n: int, num_bits: int) -> None:
    check_bits(num_bits)
    if size_k % 16 or size_n % 64:
        raise ValueError(f"size_k and size_n must be multiples of 16 and 64, but are {size_k} and {size_n}")
