"""GPTQ: matrices are [K, N], codes are packed along K and zero points along N."""

import re
from typing import Any

import torch
from torch import Tensor

from ..contract import Format
from .files import first
from .linear import WORDS, Codes, Linear, Stored, count_groups, read_order


def read(stored: Stored, settings: dict[str, Any]) -> Linear:
    for pattern, overrides in first(settings, "dynamic", default={}).items():
        if any(re.match(re.sub(r"^[+-]:", "", pattern), name) for name in (stored.name, *stored.aliases)):
            settings = settings if pattern.startswith("-:") else {**settings, **overrides}
            break
    layout = first(settings, "checkpoint_format", "format", "version", default="gptq")
    if settings.get("is_marlin_format"):
        raise stored.refusal("is_marlin_format is set, and moe_ops does not read the marlin layout")
    layout = stored.choice("checkpoint_format", layout, ("gptq", "gptq_v2"))
    bits = stored.choice("bits", first(settings, "bits", "w_bit", "wbits", default=4), (4, 8))
    group_size = stored.size("group_size", first(settings, "group_size", "q_group_size", default=128))

    codes = Codes(stored.get("qweight", shape=(None, None), dtypes=WORDS).T, bits)
    rows, columns = len(codes.words), codes.words.shape[1] * codes.per_word
    groups = count_groups(columns, group_size)
    scale = stored.get("scales", shape=(groups, rows)).T
    zeros = stored.get("qzeros", shape=(groups, count_groups(rows, codes.per_word)), dtypes=(codes.words.dtype,))
    if layout == "gptq":
        if "gptqmodel" not in str(settings.get("meta")) and _is_smeared(zeros, bits):
            raise stored.misfit("qzeros", "be packed again: an old packer lost the zero points that follow a 0")
        # Version 1 took 1 from each field by subtracting whole words, so a zero point of 0 borrowed from the next.
        zeros = zeros + int.from_bytes(bytes([0x11 if bits == 4 else 0x01] * zeros.element_size()), "little")
    zp = Codes(zeros.T, bits, 0).read(range(rows), range(groups))
    order = read_order(stored, "g_idx", columns, group_size, bool(settings.get("desc_act") and group_size))
    return Linear(Format(f"int{bits}", group_size), (rows, columns), codes, scale, zp, order=order)


def _is_smeared(zeros: Tensor, bits: int) -> bool:
    """AutoGPTQ took 1 from each field before it packed them, so a 0 became -1 and set all higher bits of its word."""
    shifts = torch.arange(0, zeros.element_size() * 8, bits)
    is_full = (~zeros[..., None].long() >> shifts) % 2**bits == 0
    return len(shifts) > 2 and bool(is_full[..., -2].any()) and is_full.cummax(-1).values.equal(is_full)
