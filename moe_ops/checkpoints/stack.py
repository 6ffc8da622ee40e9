"""Packs experts' linears into one weight, in the form that the fastest kernels take wherever the data allows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Format
from ..functional import AnyWeight
from ..quant import QuantizedWeight
from ..quant.layout import normalize_mxfp4, pack_codes, stack_experts
from ..quant.slicing import regroup
from .linear import Linear

Index = range | Tensor
Device = torch.device | str


class Part(NamedTuple):
    """Some rows of a linear. An expert's weight is its parts, one under another."""

    linear: Linear
    rows: Index


def stack(
    experts: Sequence[Sequence[Part]], columns: range, device: Device, keep_order: bool = True
) -> tuple[AnyWeight, Tensor | None]:
    """The weight and its bias. `columns` counts inputs as they are stored: sorted by group, if they have an order.

    Without `keep_order` the result has no perm, and the caller must feed it inputs in the stored order.
    """
    linears = [part.linear for parts in experts for part in parts]
    format, starts = _fit_groups(common_format(linears), experts, columns)
    tensors = stack_experts((_pack(parts, columns, format, starts, device) for parts in experts), len(experts))
    bias = tensors.pop("bias", None)
    if format.kind == "dense":
        return tensors["values"], bias
    if "zp" in tensors and (tensors["zp"] == _middle(format)).all():
        del tensors["zp"]
    if keep_order and any(linear.order is not None for linear in linears):
        orders = [[_as_tensor(_inputs(part.linear, columns)) for part in parts] for parts in experts]
        perm = torch.stack([torch.stack(of_parts) for of_parts in orders]).int()
        tensors["perm"] = perm[:, :1] if (perm == perm[:, :1]).all() else perm
    if format.activations == "static":
        scales = [linear.input_scale.float() for linear in linears if linear.input_scale is not None]
        tensors["input_scale"] = torch.stack(scales).amax()
    if format.kind in ("int4", "int8") and format.group_size:
        tensors["scale"] = _narrow(tensors["scale"], linears[0])
    return QuantizedWeight(str(format), len(columns), **{name: t.to(device) for name, t in tensors.items()}), bias


def expand(linear: Linear) -> Tensor:
    """A linear's real weights, [N, K]."""
    weight, _ = stack([[Part(linear, range(linear.shape[0]))]], range(linear.shape[1]), "cpu")
    return (weight if isinstance(weight, Tensor) else weight.dequantize())[0]


def common_format(linears: Sequence[Linear]) -> Format:
    """The format that holds all of `linears` exactly: groups of different sizes are cut to a common one."""
    head = linears[0]
    for linear in linears:
        if (linear.format.kind, linear.shape) != (head.format.kind, head.shape):
            raise ValueError(
                f"{linear.name} is {linear.format} {list(linear.shape)}, but {head.name} is {head.format} "
                f"{list(head.shape)}: a projection must have one kind of code and one shape in all experts"
            )
        if (linear.bias is None) != (head.bias is None):
            raise ValueError(f"there is no tensor {(linear if linear.bias is None else head).name}.bias")
    formats = {linear.format for linear in linears}
    if len(formats) == 1:
        return head.format
    group_size = math.gcd(*(format.group_size for format in formats))
    block_rows = math.gcd(*(format.block_rows or 1 for format in formats))
    return Format(head.format.kind, group_size, block_rows if group_size and head.format.kind == "fp8" else 0)


def _fit_groups(format: Format, experts: Sequence[Sequence[Part]], columns: range) -> tuple[Format, Tensor]:
    """Shorten the groups and blocks that a cut, or the seam of gate and up, passes through.

    Also returns a column from each group of the result.
    """
    if format.block_rows:
        # Two linears never share a block, so the second one's rows are numbered from a later block.
        gap = experts[0][0].linear.shape[0] * format.block_rows
        rows = [
            torch.cat([_as_tensor(part.rows) + gap * (part.linear is not parts[0].linear) for part in parts])
            for parts in experts
        ]
        format = format._replace(block_rows=regroup(torch.stack(rows), format.block_rows)[0])
    if not format.group_size:
        return format, torch.tensor([0])
    group_size = regroup(_as_tensor(columns)[None], format.group_size)[0]
    return format._replace(group_size=group_size), _as_tensor(columns[::group_size])


def _pack(parts: Sequence[Part], columns: range, format: Format, starts: Tensor, device: Device) -> dict[str, Tensor]:
    pieces = [_cut(linear, rows, columns, starts, device) for linear, rows in parts]
    tensors = {name: torch.cat([piece[name] for piece in pieces]).to(device) for name in pieces[0]}
    if format.is_packed:
        tensors["values"] = pack_codes(tensors["values"])
    if format.block_rows:
        tensors["scale"] = tensors["scale"][:: format.block_rows]
    else:
        tensors |= {name: tensors[name].T for name in ("scale", "zp") if name in tensors}
    if format.kind == "mxfp4":
        tensors["scale"], tensors["global_scale"] = normalize_mxfp4(tensors["scale"])
    return tensors


def _cut(linear: Linear, rows: Index, columns: range, starts: Tensor, device: Device) -> dict[str, Tensor]:
    inputs = _inputs(linear, columns)
    windows = [
        index if isinstance(index, range) else range(n) for index, n in zip((rows, inputs), linear.shape, strict=True)
    ]
    values = linear.codes.read(windows[0], windows[1], device)
    values = values if isinstance(rows, range) else values[rows]
    tensors = {"values": values if isinstance(inputs, range) else values[:, inputs]}

    kept = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
    groups = starts // (linear.format.group_size or linear.shape[1])
    if linear.scale is not None:
        tensors["scale"] = linear.scale[kept][:, groups]
    if linear.format.kind in ("int4", "int8"):
        tensors["scale"] = tensors["scale"].float()
        zp = (
            torch.full_like(tensors["scale"], _middle(linear.format))
            if linear.zp is None
            else linear.zp[kept][:, groups]
        )
        tensors["zp"] = zp.to(torch.int8)
    by_row = {"global_scale": linear.global_scale, "bias": linear.bias}
    return tensors | {name: tensor[kept] for name, tensor in by_row.items() if tensor is not None}


def _narrow(scale: Tensor, linear: Linear) -> Tensor:
    """Group scales in 16 bits, as the fast kernels want them, if no value changes."""
    is_half = linear.scale is not None and linear.scale.dtype == torch.float16
    dtypes = (torch.float16, torch.bfloat16) if is_half else (torch.bfloat16, torch.float16)
    return next((scale.to(dtype) for dtype in dtypes if (scale.to(dtype) == scale).all()), scale)


def _inputs(linear: Linear, columns: range) -> Index:
    return columns if linear.order is None else linear.order[columns.start : columns.stop]


def _middle(format: Format) -> int:
    return 8 if format.kind == "int4" else 0


def _as_tensor(index: Index) -> Tensor:
    return torch.arange(index.start, index.stop, index.step) if isinstance(index, range) else index
