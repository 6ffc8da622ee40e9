"""Converts the experts that a call uses from vLLM's W4A16 or W8A16 layout.

    codes    uint8 [E, N, K * bits / 8], inputs in order    ->  the words of `quant/layout.py`, or signed bytes
    scale    [E, N, G]                                      ->  [E, G, N]
    zp       uint8 [E, N * bits / 8, G]                     ->  int8 [E, G, N]

With fewer token-expert pairs than experts, each pair has its programs, and the first to name an expert converts it.
Otherwise every expert is converted. Some of an expert's programs take rows of scales, and the others runs of codes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract import new_wna16
from ..alignment import dense
from .launch import launch

_WORDS = 4096  # of codes, for one program
_SCALES = 4096


def convert_wna16(
    w: Tensor, scale: Tensor, zp: Tensor | None, topk_ids: Tensor, expert_map: Tensor | None, bits: int, codes: bool
) -> tuple[Tensor, Tensor, Tensor]:
    values, new_scale, new_zp = new_wna16(w, scale, zp, topk_ids, expert_map, bits, codes)
    experts, rows, groups = scale.shape
    words = rows * w.shape[2] // 4 if codes else 0
    block_groups = min(triton.next_power_of_2(groups), 32)
    block_rows = min(triton.next_power_of_2(rows), _SCALES // block_groups)
    scale_blocks = triton.cdiv(rows, block_rows) * triton.cdiv(groups, block_groups)
    blocks = scale_blocks + triton.cdiv(words, _WORDS)
    launch(
        _convert,
        min(topk_ids.numel(), experts) * blocks,
        dense(scale),
        new_scale,
        dense(zp),
        new_zp,
        dense(w).view(torch.int32) if codes else None,
        values.view(torch.int32) if codes else None,
        dense(topk_ids) if topk_ids.numel() < experts else None,
        dense(expert_map),
        EXPERTS=experts,
        KNOWN_EXPERTS=experts if expert_map is None else len(expert_map),
        ROWS=rows,
        GROUPS=groups,
        WORDS=words,
        BITS=bits,
        BLOCKS=blocks,
        SCALE_BLOCKS=scale_blocks,
        BLOCK_PAIRS=triton.next_power_of_2(experts),
        BLOCK_ROWS=block_rows,
        BLOCK_GROUPS=block_groups,
        BLOCK_WORDS=_WORDS,
    )
    return values, new_scale, new_zp


@triton.jit
def _convert(
    scale: tl.tensor,
    new_scale: tl.tensor,
    zp: tl.tensor,
    new_zp: tl.tensor,
    words: tl.tensor,
    new_words: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    EXPERTS: tl.constexpr,
    KNOWN_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    expert = (tl.program_id(0) // BLOCKS).to(tl.int64)
    block = tl.program_id(0) % BLOCKS
    if ids is not None:
        pairs = tl.arange(0, BLOCK_PAIRS)
        earlier = tl.load(ids + pairs, pairs < expert, -1)
        expert = tl.load(ids + expert).to(tl.int64)
        if (expert < 0) | (expert >= KNOWN_EXPERTS) | (tl.max((earlier == expert).to(tl.int32)) > 0):
            return
        if expert_map is not None:
            expert = tl.load(expert_map + expert).to(tl.int64)
            if (expert < 0) | (expert >= EXPERTS):
                return

    if block < SCALE_BLOCKS:
        group_blocks: tl.constexpr = (GROUPS + BLOCK_GROUPS - 1) // BLOCK_GROUPS
        rows = (block // group_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        groups = (block % group_blocks * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS))[None, :]
        mask = (rows < ROWS) & (groups < GROUPS)
        first = expert * (ROWS * GROUPS)
        scales = tl.load(scale + first + (rows * GROUPS + groups), mask)
        if zp is not None:
            per_byte: tl.constexpr = 8 // BITS
            fields = tl.load(zp + first // per_byte + (rows // per_byte * GROUPS + groups), mask).to(tl.int32)
            zeros = (fields >> (rows % 2 * 4)) & 15 if BITS == 4 else fields - 128
            tl.store(new_zp + first + (groups * ROWS + rows), zeros.to(tl.int8), mask)
        tl.store(new_scale + first + (groups * ROWS + rows), scales, mask)
    elif words is not None:
        offsets = (block - SCALE_BLOCKS) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
        old = tl.load(words + expert * WORDS + offsets, offsets < WORDS)
        new = _interleave(old) if BITS == 4 else old ^ -0x7F7F7F80  # flips the top bit of each byte
        tl.store(new_words + expert * WORDS + offsets, new, offsets < WORDS)


@triton.jit
def _interleave(words: tl.tensor) -> tl.tensor:
    """Among each four words, byte t of word r goes to nibbles r and 4 + r of word t."""
    fours = words.reshape(words.shape[0] // 4, 2, 2)
    even, odd = fours.split()
    word0, word2 = even.split()
    word1, word3 = odd.split()
    shifts = 8 * tl.arange(0, 4)[None, :]
    result = _spread(word0, shifts) | _spread(word1, shifts) << 4
    result |= _spread(word2, shifts) << 8 | _spread(word3, shifts) << 12
    return result.reshape(words.shape[0])


@triton.jit
def _spread(words: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """A byte's low nibble at bit 0, and its high nibble at bit 16."""
    return ((words[:, None] >> shifts) & 0xFF) * 0x1001 & 0x000F000F
