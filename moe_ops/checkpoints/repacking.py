"""From checkpoints' words of 4-bit codes to ours, without unpacking them. `quant/layout.py` describes ours.

Input 8r + 2t + p of each 32 belongs in word t, nibble 4p + r. So repacking only permutes the bits of a code's address,
and each step exchanges one bit of the word's index with one bit of the nibble's.
"""

from torch import Tensor

_LOWER_FIELDS = {4: 0x0F0F0F0F, 8: 0x00FF00FF, 16: 0x0000FFFF}


def repack_inputs(words: Tensor) -> Tensor:
    """From int32 [B, N, K / 8], where input 8r + 2t + p is nibble 2t + p of word r. This may overwrite `words`."""
    # [r's high bit, r's low bit, B, N, K / 32]: with r outermost, each step runs over contiguous memory.
    planes = words.unflatten(2, (-1, 2, 2)).permute(3, 4, 0, 1, 2).contiguous()
    _exchange(planes, 1, 4)  # r's low bit for p
    _exchange(planes, 1, 16)  # p for t's high bit
    _exchange(planes, 0, 8)  # r's high bit for t's low bit
    return planes.permute(2, 3, 4, 1, 0).flatten(3)


def repack_rows(words: Tensor) -> Tensor:
    """From AWQ's int32 [B, K, N / 8], where row 2a + b of eight is nibble 4b + a. This overwrites `words`."""
    planes = words.unflatten(1, (-1, 2, 2, 4, 2))  # [B, K / 32, r's high bit, r's low bit, t, p, N / 8]
    _exchange(planes, 5, 16)  # p for b
    _exchange(planes, 2, 8)  # r for a
    _exchange(planes, 3, 4)
    return planes.permute(0, 6, 2, 3, 5, 1, 4).flatten(1, 4)


def _exchange(words: Tensor, axis: int, width: int) -> None:
    """`axis` pairs the words. In each pair, the first's upper fields of `width` bits trade with the second's lower."""
    first, second = words.unbind(axis)
    difference = (first >> width).bitwise_xor_(second).bitwise_and_(_LOWER_FIELDS[width])
    second ^= difference
    first ^= difference.bitwise_left_shift_(width)
