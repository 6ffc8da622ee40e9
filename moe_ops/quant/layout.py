"""The packed layout of 4-bit codes, and the meaning of every format's tensors.

Rows stay in order, and each 32 inputs of a row become four words. Input 8r + 2t + p lies in word t, nibble 4p + r:

    word t, from its low bits:   2t   8+2t   16+2t   24+2t  |  2t+1   9+2t   17+2t   25+2t

One shift and one mask then give two neighbouring inputs in the halves of a register, and word t is what lane t of a
quad feeds to a tensor core. Rows can be sliced or reordered as they are, and a width is padded only to 32.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..contract import Weight

LAYOUT_VERSION = 1
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def pack_codes(codes: Tensor) -> Tensor:
    """Codes from 0 to 15, [..., K], as int32 words [..., ceil(K / 32), 4]."""
    padded = torch.nn.functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 32))
    nibbles = padded.unflatten(-1, (-1, 4, 4, 2)).movedim(-3, -1).flatten(-3)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def unpack_codes(words: Tensor, columns: int) -> Tensor:
    """The inverse of `pack_codes`, as uint8. Each r gives a run of eight codes, which moves as one int64."""
    halves = words.contiguous().view(torch.int16)
    runs = [(halves >> 4 * r & 15).to(torch.uint8).view(torch.int64) for r in range(4)]
    return torch.cat(runs, -1).view(torch.uint8).flatten(-2)[..., :columns]


def by_group(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, grid: Tensor, size: int) -> Tensor:
    """`operation` on each `size` values of x [..., K] and their one value of grid [..., groups]. 0 is the whole row.

    A short last group goes apart: in one expression with the others, Inductor's CPU code leaves it unwritten.
    """
    size = size or x.shape[-1]
    count = x.shape[-1] // size
    end = count * size
    whole = operation(x[..., :end].unflatten(-1, (count, size)), grid[..., :count, None]).flatten(-2)
    return whole if end == x.shape[-1] else torch.cat([whole, operation(x[..., end:], grid[..., -1:])], -1)


def expand_expert(weight: Weight, expert: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """One expert's real weights, [N, K]."""
    format, values = weight.format, weight.values[expert]
    if weight.scale is None:
        return values.to(dtype)

    codes = unpack_codes(values, columns) if format.is_packed else values
    scale = weight.scale[expert].float()
    if weight.global_scale is not None:
        real = torch.tensor(E2M1, device=codes.device).index_select(0, codes.flatten().int()).view(codes.shape)
        scale = (torch.exp2(scale - 127) if format.has_exponent_scales else scale) * weight.global_scale[expert]
    elif weight.zp is not None:
        real = by_group(torch.sub, codes.float(), weight.zp[expert].T.float(), format.group_size)
    else:
        real = codes.float().sub_(format.zero_point) if format.zero_point else codes.float()
    by_row = scale.repeat_interleave(format.block_rows, 0)[: len(values)] if format.block_rows else scale.T
    real = by_group(torch.mul, real, by_row, format.group_size)
    if weight.perm is not None:
        inputs = weight.perm[expert].long().repeat_interleave(len(real) // weight.perm.shape[1], 0)
        real = torch.zeros_like(real).scatter_(1, inputs, real)
    return real.to(dtype)


def normalize_mxfp4(exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Split E8M0 scales [..., groups, N] into scales of at most 1 and a float32 global scale for each row.

    The kernels multiply codes by their group's scale in 16 bits, which is exact and cannot overflow in that range.
    """
    largest = exponents.amax(-2, keepdim=True).int()
    return (exponents - largest + 127).clamp(min=0).to(torch.uint8), torch.exp2(largest.squeeze(-2).float() - 127)


def stack_experts(experts: Iterable[dict[str, Tensor]], count: int) -> dict[str, Tensor]:
    """Stack each expert's tensors as they come, so that only one expert is ever held twice."""
    stacks: dict[str, Tensor] = {}
    for index, tensors in enumerate(experts):
        for name, tensor in tensors.items():
            if name not in stacks:
                stacks[name] = tensor.new_empty(count, *tensor.shape)
            stacks[name][index] = tensor
    return stacks
