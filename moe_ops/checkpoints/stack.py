"""Packs experts' linears into one weight, in the form that the fastest kernels take wherever the data allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Format
from ..quant import QuantizedWeight
from ..quant.layout import normalize_mxfp4, pack_codes
from ..quant.slicing import AnyWeight, join_experts, regroup
from .linear import Codes, Device, Linear

Index = range | Tensor  # a tensor is [B, n] on the CPU, since each linear of a batch may have its own order


class Part(NamedTuple):
    """Some rows of a batch of linears. An expert's weight is its parts, one under another."""

    linear: Linear
    rows: Index


def stack(
    batches: Sequence[Sequence[Part]], columns: range, device: Device, keep_order: bool = True
) -> tuple[AnyWeight, Tensor | None]:
    """The weight and its bias. `columns` counts inputs as they are stored: sorted by group, if they have an order.

    Without `keep_order` the result has no perm, and the caller must feed it inputs in the stored order.
    """
    linears = [part.linear for parts in batches for part in parts]
    format, starts = _fit_groups(common_format(linears), batches, columns)
    count = sum(parts[0].linear.batch_size for parts in batches)
    tensors = join_experts((_pack(parts, columns, format, starts, device) for parts in batches), count)
    bias = tensors.pop("bias", None)
    if format.is_dense:
        return tensors["values"], bias
    if "zp" in tensors and (tensors["zp"] == format.zero_point).all():
        del tensors["zp"]
    if keep_order and any(linear.order is not None for linear in linears):
        orders = [[_as_tensor(_inputs(p.linear, columns), p.linear.batch_size) for p in parts] for parts in batches]
        perm = torch.cat([torch.stack(of_parts, 1) for of_parts in orders]).int()
        tensors["perm"] = perm[:, :1] if (perm == perm[:, :1]).all() else perm
    if format.activations == "static":
        scales = [linear.input_scale.float() for linear in linears if linear.input_scale is not None]
        tensors["input_scale"] = torch.stack(scales).amax()
    if format.is_integer and format.group_size:
        tensors["scale"] = _narrow(tensors["scale"], linears[0])
    return QuantizedWeight(str(format), len(columns), **{name: t.to(device) for name, t in tensors.items()}), bias


def pack(linear: Linear, device: Device) -> AnyWeight:
    """Whole linears, without their bias."""
    return stack([[Part(linear, range(linear.shape[0]))]], range(linear.shape[1]), device)[0]


def share_a_format(linears: Sequence[Linear], device: Device) -> list[Linear]:
    """A projection's linears, dequantised if no one format holds them all."""
    if len({linear.format.kind for linear in linears}) == 1 or all(linear.format.is_integer for linear in linears):
        return list(linears)
    dense = []
    for linear in linears:
        weight = pack(linear, device)
        real = weight if isinstance(weight, Tensor) else weight.dequantize()
        dense.append(Linear(Format("dense"), linear.shape, Codes(list(real)), bias=linear.bias, name=linear.name))
    return dense


def common_format(linears: Sequence[Linear]) -> Format:
    """The format that holds all of `linears` exactly: groups are cut to a common size, and int4 joins int8."""
    head = linears[0]
    for linear in linears:
        if linear.shape != head.shape:
            raise ValueError(
                f"{linear.name} is {linear.format} {list(linear.shape)}, but {head.name} is {head.format} "
                f"{list(head.shape)}: a projection must have one shape in all experts"
            )
        if (linear.bias is None) != (head.bias is None):
            raise ValueError(f"there is no tensor {(linear if linear.bias is None else head).name}.bias")
    formats = {linear.format for linear in linears}
    if len(formats) == 1:
        return head.format
    widest = max(formats, key=lambda format: format.bits)
    group_size = math.gcd(*(format.group_size for format in formats))
    block_rows = math.gcd(*(format.block_rows or 1 for format in formats))
    return Format(widest.kind, group_size, block_rows if group_size and widest.is_fp8 else 0)


def _fit_groups(format: Format, batches: Sequence[Sequence[Part]], columns: range) -> tuple[Format, Tensor]:
    """Shorten the groups and blocks that a cut, or the seam of gate and up, passes through.

    Also returns a column from each group of the result.
    """
    if format.block_rows:
        # Two linears never share a block, so the second one's rows are numbered from a later block.
        gap = batches[0][0].linear.shape[0] * format.block_rows
        rows = []
        for parts in batches:
            head = parts[0].linear
            rows.append(
                torch.cat([_as_tensor(p.rows, head.batch_size) + gap * (p.linear is not head) for p in parts], 1)
            )
        format = format._replace(block_rows=regroup(torch.cat(rows), format.block_rows)[0])
    if not format.group_size:
        return format, torch.zeros(1, dtype=torch.int64, device="cpu")
    group_size = regroup(_as_tensor(columns), format.group_size)[0]
    return format._replace(group_size=group_size), _as_tensor(columns[::group_size])[0]


def _pack(parts: Sequence[Part], columns: range, format: Format, starts: Tensor, device: Device) -> dict[str, Tensor]:
    pieces = [_cut(part, columns, format, starts, device) for part in parts]
    tensors = pieces[0] if len(pieces) == 1 else {name: torch.cat([p[name] for p in pieces], 1) for name in pieces[0]}
    if format.block_rows:
        tensors["scale"] = tensors["scale"][:, :: format.block_rows]
    else:
        tensors |= {name: tensors[name].mT for name in ("scale", "zp") if name in tensors}
    if format.has_exponent_scales:
        tensors["scale"], tensors["global_scale"] = normalize_mxfp4(tensors["scale"])
    return tensors


def _cut(part: Part, columns: range, format: Format, starts: Tensor, device: Device) -> dict[str, Tensor]:
    """A part's tensors in `format`, each with rows as its second axis."""
    linear, rows = part
    inputs = _inputs(linear, columns)
    row_window = rows if isinstance(rows, range) else range(linear.shape[0])
    column_window = inputs if isinstance(inputs, range) else range(linear.shape[1])
    stays_packed = format.is_packed and isinstance(inputs, range)
    values = (linear.codes.read_packed if stays_packed else linear.codes.read)(row_window, column_window, device)
    if isinstance(rows, Tensor):
        values = _take(values, rows)
    if isinstance(inputs, Tensor):
        values = _take(values.mT, inputs).mT

    by_row = {"scale": linear.scale, "zp": linear.zp, "global_scale": linear.global_scale, "bias": linear.bias}
    tensors = {name: _take(tensor, rows) for name, tensor in by_row.items() if tensor is not None}
    if linear.scale is not None:
        groups = (starts // (linear.format.group_size or linear.shape[1])).tolist()
        if groups != list(range(linear.scale.shape[2])):
            tensors |= {name: tensors[name][..., groups] for name in ("scale", "zp") if name in tensors}
    if format.is_integer:
        tensors["scale"] = tensors["scale"].float()
        zp = tensors["zp"] if "zp" in tensors else torch.full_like(tensors["scale"], linear.format.zero_point)
        tensors["zp"] = zp.to(torch.int8)
        if linear.format.bits < format.bits:
            values = values.to(torch.int8) - linear.format.zero_point
            tensors["zp"] = tensors["zp"] - linear.format.zero_point
    return tensors | {"values": pack_codes(values) if format.is_packed and not stays_packed else values}


def _take(tensor: Tensor, rows: Index) -> Tensor:
    if isinstance(rows, range):
        return tensor[:, rows.start : rows.stop]
    return tensor[torch.arange(len(tensor), device="cpu")[:, None], rows]


def _narrow(scale: Tensor, linear: Linear) -> Tensor:
    """Group scales in 16 bits, as the fast kernels want them, if no value changes."""
    is_half = linear.scale is not None and linear.scale.dtype == torch.float16
    dtypes = (torch.float16, torch.bfloat16) if is_half else (torch.bfloat16, torch.float16)
    return next((scale.to(dtype) for dtype in dtypes if (scale.to(dtype) == scale).all()), scale)


def _inputs(linear: Linear, columns: range) -> Index:
    return columns if linear.order is None else linear.order[:, columns.start : columns.stop]


def _as_tensor(index: Index, batch_size: int = 1) -> Tensor:
    if isinstance(index, range):
        index = torch.arange(index.start, index.stop, index.step, device="cpu")
    return index.expand(batch_size, -1)
