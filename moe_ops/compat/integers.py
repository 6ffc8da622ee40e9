"""What the integer layouts of other kernels have in common: unsigned fields, and a scale for each group of inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..quant import QuantizedWeight
from ..quant.layout import pack_codes, stack_experts


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """The fields of each word along the last axis, from the low bits up, as uint8."""
    pairs = words.contiguous().view(torch.uint8)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_fields`, as int32."""
    return (fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4).contiguous().view(torch.int32)


def integer_weight(
    bits: int,
    columns: int,
    codes_of: Callable[[int], Tensor],
    scale: Tensor,
    zp: Tensor | None,
    perm: Tensor | None = None,
) -> QuantizedWeight:
    """A weight with memory of its own. `codes_of(expert)` is [N, K], and `scale` and `zp` are [E, groups, N]."""

    def signed(fields: Tensor) -> Tensor:
        return (fields ^ 128).view(torch.int8) if bits == 8 else fields.to(torch.int8)

    encode = pack_codes if bits == 4 else signed
    experts, groups, _ = scale.shape
    values = stack_experts(({"values": encode(codes_of(expert))} for expert in range(experts)), experts)["values"]
    return QuantizedWeight(
        f"int{bits}" if groups == 1 else f"int{bits}-g{columns // groups}",
        columns,
        values,
        scale.to(torch.float32 if groups == 1 else scale.dtype, copy=True),
        None if zp is None else signed(zp),
        perm=None if perm is None else perm[:, None].to(torch.int32, copy=True),
    )
