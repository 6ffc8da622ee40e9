"""Packed weights as the tensors and config groups of compressed-tensors. Codes and scales move, and none is rounded."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import Format, Weight
from ..quant import QuantizedWeight
from ..quant.layout import unpack_codes
from ..quant.tokens import GROUP_SIZE


class Scheme(NamedTuple):
    """What one of the config's groups says of its linears."""

    format: Format
    has_zero_points: bool = False
    per_tensor: bool = False  # one scale for a linear, and not one for each row

    @property
    def layout(self) -> str:
        if self.format.is_fp4:
            return f"{self.format.kind}-pack-quantized"
        if self.format.is_fp8:
            return "float-quantized"
        return "int-quantized" if self.format.activations else "pack-quantized"

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        format = self.format
        codes = {"num_bits": format.bits, "type": "int" if format.is_integer else "float"}
        weights: dict[str, Any] = {**codes, "symmetric": not self.has_zero_points, "dynamic": False}
        if format.block_rows:
            weights |= {"strategy": "block", "block_structure": [format.block_rows, format.group_size]}
        elif format.group_size:
            weights |= {"strategy": "group", "group_size": format.group_size}
        else:
            weights["strategy"] = "tensor" if self.per_tensor else "channel"
        if format.has_exponent_scales:
            weights["scale_dtype"] = "torch.uint8"
        elif format.is_fp4:
            weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}

        inputs = None
        if format.activations:
            is_static = format.activations == "static"
            strategy = "tensor" if is_static else format.activations
            inputs = {**codes, "symmetric": True, "dynamic": not is_static, "strategy": strategy}
            if strategy == "group":
                inputs["group_size"] = GROUP_SIZE
        return {"targets": targets, "format": self.layout, "weights": weights, "input_activations": inputs}


class Projection(NamedTuple):
    """A packed weight, and the rows of it that make each linear: gate and up are stored apart."""

    name: str
    weight: QuantizedWeight
    linears: Sequence[slice]


def choose_schemes(projections: Sequence[Projection]) -> list[Scheme]:
    """A scheme for each projection of a layer. Engines want them to be the same, so they are wherever that is exact."""
    schemes = [_own_scheme(projection) for projection in projections]
    formats = [scheme.format for scheme in schemes]
    if len({(format.kind, format.activations, bool(format.group_size)) for format in formats}) > 1:
        return schemes
    format = formats[0]._replace(
        group_size=math.gcd(*(format.group_size for format in formats)),
        block_rows=math.gcd(*(format.block_rows for format in formats)),
    )
    has_zero_points = any(scheme.has_zero_points for scheme in schemes)
    return [Scheme(format, has_zero_points, all(scheme.per_tensor for scheme in schemes))] * len(schemes)


def _own_scheme(projection: Projection) -> Scheme:
    """Where a group or a block cannot be written whole, its scale is repeated for smaller ones."""
    name, weight, linears = projection
    record = weight.record()
    format = record.format
    if record.perm is not None:
        raise ValueError(f"{name} has GPTQ's act-order, which compressed-tensors cannot express")
    if format.is_fp4 and weight.columns % format.group_size:
        raise ValueError(
            f"{name} has {weight.columns} inputs, and compressed-tensors needs a multiple of {format.group_size} "
            f"for {format}"
        )
    if format.block_rows:
        for rows in linears:
            start, _, stride = rows.indices(weight.shape[1])
            if stride > 1:  # a block of interleaved rows holds half as many of each linear's
                block_rows = record.format.block_rows
                format = format._replace(block_rows=block_rows // stride if block_rows % stride == 0 else 1)
            else:
                format = format._replace(block_rows=math.gcd(format.block_rows, start))
    elif format.group_size:
        format = format._replace(group_size=math.gcd(format.group_size, weight.columns))

    per_tensor = False
    if format.activations in ("static", "tensor") and not format.group_size:
        per_tensor = all(_is_uniform(weight.scale[:, 0, rows]) for rows in linears)
    return Scheme(format, record.zp is not None, per_tensor)


def compress(name: str, weight: QuantizedWeight, expert: int, rows: slice, scheme: Scheme) -> dict[str, Tensor]:
    """The tensors of the linear `name`, which is some rows of one expert."""
    record = weight.record()
    format = scheme.format
    values = record.values[expert, rows]
    codes = unpack_codes(values, weight.columns) if format.is_packed else values
    scale = _regrid(weight.scale[expert], weight, rows, format)
    if format.is_fp4:
        tensors = _compress_fp4(name, record, expert, rows, codes, scale)
    elif scheme.layout == "pack-quantized":
        tensors = {"weight_packed": _words(codes, format), "weight_scale": scale}
        tensors["weight_shape"] = torch.tensor(codes.shape, device="cpu")
    else:
        tensors = {"weight": codes, "weight_scale": scale[0] if scheme.per_tensor else scale}
    if scheme.has_zero_points:
        zeros = torch.full_like(scale, format.zero_point, dtype=torch.int8)
        if record.zp is not None:
            zeros = _regrid(record.zp[expert], weight, rows, format)
        if format.is_packed and ((zeros < 0) | (zeros > 15)).any():
            raise ValueError(f"{name} has zero points outside 0 to 15, which compressed-tensors cannot express")
        tensors["weight_zero_point"] = _words(zeros.T, format).T
    if record.input_scale is not None:
        tensors["input_scale"] = record.input_scale.reshape(1)
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def _regrid(grid: Tensor, weight: QuantizedWeight, rows: slice, format: Format) -> Tensor:
    """One expert's scales or zero points, for some rows, as [rows or row blocks, groups] of `format`."""
    own = weight.record().format
    by_row = grid.repeat_interleave(own.block_rows, 0)[: weight.shape[1]] if own.block_rows else grid.T
    by_row = by_row[rows][:: format.block_rows or 1]
    if format.group_size == own.group_size:
        return by_row
    group_starts = torch.arange(0, weight.columns, format.group_size, device=grid.device)
    return by_row[:, group_starts // own.group_size]


def _compress_fp4(
    name: str, record: Weight, expert: int, rows: slice, codes: Tensor, scale: Tensor
) -> dict[str, Tensor]:
    assert record.global_scale is not None
    global_scale = record.global_scale[expert, rows]
    tensors = {"weight_packed": _pairs(codes)}
    if record.format.has_exponent_scales:
        mantissa, exponent = global_scale.frexp()
        exponents = scale.int() + (exponent[:, None] - 1)
        is_used = (codes & 7).unflatten(1, (scale.shape[1], -1)).any(2).bool()
        if (mantissa != 0.5).any() or (is_used & ((exponents < 0) | (exponents > 254))).any():
            raise ValueError(f"{name} has a global scale that the exponents of compressed-tensors' MXFP4 cannot hold")
        return {**tensors, "weight_scale": exponents.clamp(0, 254).to(torch.uint8)}
    if not _is_uniform(global_scale):
        raise ValueError(
            f"{name} has rows with global scales of their own, and compressed-tensors' NVFP4 has one for a linear: "
            "quantise it with per_tensor=True"
        )
    divisor = global_scale[:1].reciprocal()
    if not divisor.isfinite().all():
        raise ValueError(f"{name} has a global scale too small for compressed-tensors, which stores its reciprocal")
    return {**tensors, "weight_scale": scale, "weight_global_scale": divisor}


def _words(codes: Tensor, format: Format) -> Tensor:
    """Our codes [..., K] as unsigned fields of int32 words, from the low bits up."""
    fields = codes.view(torch.uint8) if format.is_packed else codes.view(torch.uint8) ^ 128
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // format.bits)))
    octets = _pairs(fields) if format.is_packed else fields
    return octets.flatten().view(torch.int32).view(len(codes), -1)


def _pairs(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _is_uniform(by_row: Tensor) -> bool:
    return bool((by_row == by_row[..., :1]).all())
