"""AWQ's GEMM layout: matrices are [K, N], with eight rows to a word in a shuffled order."""

import torch

from ..contract import Format
from .linear import Linear, Stored, count_groups, unpack

SETTINGS = ("format", "bits", "group_size", "zero_point", "sym", "pack_dtype", "dynamic", "data_type")


def read(stored: Stored) -> Linear:
    settings = stored.settings
    stored.setting("format", ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise stored.refusal("backend is 'llm-awq', whose layout is not gemm")
    stored.setting("bits", (4,))
    stored.setting("data_type", ("int",))
    group_size = stored.size("group_size", settings.get("group_size", 128))

    codes = stored.codes("qweight", (torch.int32,), 4, is_transposed=True)._replace(axis=0)
    rows, columns = codes.shape
    groups = count_groups(columns, group_size)
    scale = stored.get("scales", shape=(groups, rows)).mT
    zp = None
    if settings.get("zero_point", True) or "qzeros" in stored.keys:
        zeros = stored.get("qzeros", shape=(groups, rows // 8), dtypes=(torch.int32,))
        zp = unpack(zeros, 4, is_shuffled=True).mT
    return Linear(Format("int4", group_size), codes.shape, codes, scale, zp)
