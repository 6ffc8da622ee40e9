"""GPTQ: matrices are [K, N], codes are packed along K and zero points along N."""

import torch
from torch import Tensor

from ..contract import Format
from .linear import WORDS, Linear, Stored, count_groups, read_order, unpack

SETTINGS = (
    *("format", "is_marlin_format", "bits", "group_size", "sym", "zero_point", "desc_act"),
    *("pack_dtype", "dynamic", "data_type"),
)


def read(stored: Stored) -> Linear:
    settings = stored.settings
    if settings.get("is_marlin_format"):
        raise stored.refusal("is_marlin_format is set, and moe_ops does not read the marlin layout")
    is_version_1 = stored.setting("format", ("gptq", "gptq_v2")) == "gptq"
    stored.setting("data_type", ("int", "int_sym", "int_asym"))
    bits = stored.setting("bits", (4, 8))
    group_size = stored.size("group_size", settings.get("group_size", 128))

    codes = stored.codes("qweight", WORDS, bits, is_transposed=True)
    rows, columns = codes.shape
    groups = count_groups(columns, group_size)
    scale = stored.get("scales", shape=(groups, rows)).mT
    zeros = stored.get("qzeros", shape=(groups, count_groups(rows, codes.per_word)), dtypes=(codes.words[0].dtype,))
    zp = None
    if settings.get("sym", settings.get("zero_point") is False) is True:
        _check_symmetric(stored, unpack(zeros, bits)[..., :rows], bits)
    else:
        zp = unpack(_from_version_1(stored, zeros, bits) if is_version_1 else zeros, bits)[..., :rows].mT
    order = read_order(stored, "g_idx", columns, group_size, bool(settings.get("desc_act") and group_size))
    return Linear(Format(f"int{bits}", group_size), codes.shape, codes, scale, zp, order=order)


def _check_symmetric(stored: Stored, fields: Tensor, bits: int) -> None:
    """Every zero point is the middle code, less 1 in version 1. The data counts, since files are often mislabelled."""
    middle = 8 if bits == 4 else 0
    fields = fields.flatten(1)
    is_symmetric = (fields == middle).all(1) | (fields == middle - 1).all(1)
    stored.require("qzeros", is_symmetric, "hold the middle code as every zero point, since sym is true")


def _from_version_1(stored: Stored, zeros: Tensor, bits: int) -> Tensor:
    """Version 1 took 1 from each field by subtracting whole words, so a zero point of 0 borrowed from the next."""
    if "gptqmodel" not in str(stored.settings.get("meta")):
        complaint = "be packed again: an old packer lost the zero points that follow a 0"
        stored.require("qzeros", ~_is_smeared(zeros, bits), complaint)
    ones = bytes([0x11 if bits == 4 else 0x01] * zeros.element_size())
    return zeros + int.from_bytes(ones, "little")


def _is_smeared(zeros: Tensor, bits: int) -> Tensor:
    """AutoGPTQ took 1 from each field before it packed them, so a 0 became -1 and set all higher bits of its word."""
    is_full = unpack(zeros, bits).unflatten(-1, (zeros.shape[-1], -1)) == (15 if bits == 4 else 127)
    if is_full.shape[-1] <= 2:
        return torch.zeros(len(zeros), dtype=torch.bool)
    stays_full = (is_full[..., 1:] >= is_full[..., :-1]).flatten(1).all(1)
    return is_full[..., -2].flatten(1).any(1) & stays_full
