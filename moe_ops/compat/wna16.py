"""vLLM's W4A16 and W8A16 layout: unsigned codes in the order of their inputs, and scales of [E, N, groups].

Read as int32, 4-bit codes are the layout of moe_ops for another order of each 32 inputs. So a call permutes the hidden
states, and reads `w1` where it is. The inputs of `w2` exist only inside the operator, so its codes are repacked on
every call, with both weights' scales, for the experts that the call uses.
"""

from typing import Any

import torch
from torch import Tensor

from ..contract import FLOATS, INDICES, Weight, check_optional, check_tensor, implement, ops
from ..quant import QuantizedWeight
from .integers import as_module, check_bits, integer_format, integer_values, integer_weight, unpack_fields

_RUN = 32  # inputs that share four words


def from_wna16(
    w: Tensor, scale: Tensor, zp: Tensor | None = None, num_bits: int = 4, name: str = "w"
) -> QuantizedWeight:
    """One projection in vLLM's W4A16 or W8A16 layout, in that of moe_ops. Zero points are packed along N."""
    columns = check_wna16(name, w, scale, zp, num_bits)
    return as_module(_convert(w, scale, zp, num_bits), columns)


def check_wna16(name: str, w: Tensor, scale: Tensor, zp: Tensor | None, bits: int) -> int:
    """Returns the number of inputs."""
    check_bits(bits)
    check_tensor(name, w, ("experts", "outputs", "inputs * bits / 8"), (torch.uint8,), w.device)
    experts, rows = w.shape[:2]
    columns = w.shape[2] * 8 // bits
    check_tensor(f"{name}_scale", scale, (experts, rows, "groups"), FLOATS[:3], w.device)
    groups = scale.shape[2]
    if not groups or columns % groups:
        raise ValueError(f"{name}_scale has {groups} groups, which do not divide the {columns} inputs of {name}")
    check_optional(f"{name}_zp", zp, (experts, rows * bits // 8, groups), (torch.uint8,), w.device)
    if zp is not None and rows * bits % 8:
        raise ValueError(f"{name}_zp cannot hold the zero points of {rows} rows in whole bytes")
    return columns


def read_wna16(
    w: Tensor, scale: Tensor, zp: Tensor | None, bits: int, topk_ids: Tensor, expert_map: Tensor | None, in_place: bool
) -> Weight:
    """A checked weight, for one call. With `in_place`, it takes inputs that went through `permute_inputs`."""
    if not has_kernel(w, bits):
        return _convert(w, scale, zp, bits, in_place)
    check_tensor("topk_ids", topk_ids, ("tokens", "top_k"), INDICES, w.device)
    check_optional("expert_map", expert_map, ("global experts",), INDICES, w.device)
    converted = ops._convert_wna16.default(w, scale.detach(), zp, topk_ids, expert_map, bits, not in_place)
    values, new_scale, new_zp = converted
    format = integer_format(bits, w.shape[2] * 8 // bits, scale.shape[2])
    return Weight(_as_words(w) if in_place else values, format, scale=new_scale, zp=None if zp is None else new_zp)


def _run_kernel(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    from ..backends.triton.wna16 import convert_wna16  # Triton is needed only on a GPU

    return convert_wna16(*arguments)


implement("_convert_wna16", _run_kernel)


def has_kernel(w: Tensor, bits: int) -> bool:
    return w.is_cuda and w.shape[2] * 8 // bits % _RUN == 0


def can_read_in_place(w: Tensor, scale: Tensor, bits: int) -> bool:
    """Permuting must leave each input in its group."""
    return bits == 4 and w.is_contiguous() and w.shape[2] * 2 // scale.shape[2] % _RUN == 0


def permute_inputs(x: Tensor) -> Tensor:
    """Nibble 4p + r of word t is input 8t + 4p + r to vLLM, and input 8r + 2t + p to moe_ops."""
    return x.unflatten(-1, (-1, 4, 2, 4)).movedim(-1, -3).flatten(-4)


def _as_words(w: Tensor) -> Tensor:
    return w.view(torch.int32).unflatten(-1, (-1, 4))


def _convert(w: Tensor, scale: Tensor, zp: Tensor | None, bits: int, in_place: bool = False) -> Weight:
    zeros = None if zp is None else unpack_fields(zp.mT, bits)
    columns = w.shape[2] * 8 // bits
    values = _as_words(w) if in_place else integer_values(bits, w, lambda part: unpack_fields(part, bits))
    return integer_weight(bits, columns, values, scale.mT, zeros)
