"""What the integer layouts of other kernels have in common: unsigned fields, and a scale for each group of inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..contract import INDICES, Format, Weight, check_optional, check_tensor
from ..quant import QuantizedWeight
from ..quant.layout import pack_codes

_CODES_AT_A_TIME = 2**27  # unpacked codes take a byte each, in several temporaries


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """The fields of each word along the last axis, from the low bits up, as uint8."""
    pairs = words.contiguous().view(torch.uint8)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack_fields`, as int32."""
    return (fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4).contiguous().view(torch.int32)


def check_bits(num_bits: int) -> None:
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, but is {num_bits}")


def integer_format(bits: int, columns: int, groups: int) -> Format:
    return Format(f"int{bits}", 0 if groups == 1 else columns // groups)


def integer_values(bits: int, w: Tensor, codes_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The values of an integer format. `codes_of` turns some experts of `w` into unsigned codes [experts, N, K]."""
    codes_per_expert = w.shape[1] * w.shape[2] * w.element_size() * 8 // bits
    step = max(1, _CODES_AT_A_TIME // max(1, codes_per_expert))

    def convert(start: int) -> Tensor:
        codes = codes_of(w[start : start + step])
        return pack_codes(codes) if bits == 4 else _signed(codes, bits)

    first = convert(0)
    if w.shape[0] <= step:
        return first
    values = first.new_empty(w.shape[0], *first.shape[1:])
    for start in range(0, w.shape[0], step):
        values[start : start + step] = convert(start) if start else first
    return values


def integer_weight(
    bits: int, columns: int, values: Tensor, scale: Tensor, zp: Tensor | None, perm: Tensor | None = None
) -> Weight:
    """`scale` and the unsigned `zp` are [E, groups, N]. They and `perm` are copied."""

    def copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().to(dtype).clone(memory_format=torch.contiguous_format)

    groups = scale.shape[1]
    return Weight(
        values,
        integer_format(bits, columns, groups),
        scale=copy(scale, torch.float32 if groups == 1 else scale.dtype),
        zp=None if zp is None else _signed(zp, bits),
        perm=None if perm is None else copy(perm[:, None], torch.int32),
    )


def _signed(fields: Tensor, bits: int) -> Tensor:
    return ((fields ^ 128).view(torch.int8) if bits == 8 else fields.to(torch.int8)).contiguous()


def as_module(weight: Weight, columns: int) -> QuantizedWeight:
    assert weight.scale is not None
    return QuantizedWeight(str(weight.format), columns, weight.values, weight.scale, weight.zp, perm=weight.perm)


def describe(name: str, weight: Weight) -> dict[str, Any]:
    """The operators' options for an integer weight. Building a module would cost host time, and break a graph."""
    options = {"format": str(weight.format), "scale": weight.scale, "zp": weight.zp, "perm": weight.perm}
    return {f"{name}_{key}": value for key, value in options.items()}


def narrow_to_used(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> tuple[Any, Tensor, Tensor | None]:
    """An index of the experts worth converting, and the ids and map that go with it, found without a host sync.

    With fewer token-expert pairs than experts, each pair gets a copy of its expert.
    """
    check_tensor("topk_ids", topk_ids, ("tokens", "top_k"), INDICES, topk_ids.device)
    check_optional("expert_map", expert_map, ("global experts",), INDICES, topk_ids.device)
    if not 0 < topk_ids.numel() < experts:
        return slice(None), topk_ids, expert_map
    local = topk_ids
    if expert_map is not None:
        known = expert_map.shape[0]
        padded = torch.nn.functional.pad(expert_map, (0, 1), value=-1)
        local = padded[topk_ids.where((topk_ids >= 0) & (topk_ids < known), known)]
    is_used = (local >= 0) & (local < experts)
    pairs = torch.arange(topk_ids.numel(), device=topk_ids.device).view(topk_ids.shape)
    return local.where(is_used, 0).flatten(), pairs.where(is_used, -1), None
