"""AWQ's GEMM layout: matrices are [K, N], with eight rows to a word in a shuffled order."""

from typing import Any

import torch

from ..contract import Format
from .files import first
from .linear import Codes, Linear, Stored, count_groups

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read(stored: Stored, settings: dict[str, Any]) -> Linear:
    for key in ("version", "format", "checkpoint_format"):
        stored.choice(key, first(settings, key, default="gemm"), ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise stored.refusal("backend is 'llm-awq', whose layout is not gemm")
    stored.choice("bits", first(settings, "bits", "w_bit", default=4), (4,))
    group_size = stored.size("group_size", first(settings, "group_size", "q_group_size", default=128))

    words = stored.get("qweight", shape=(None, None), dtypes=(torch.int32,))
    columns, rows = len(words), words.shape[1] * 8
    groups = count_groups(columns, group_size)
    scale, zp = stored.get("scales", shape=(groups, rows)).T, None
    if settings.get("zero_point", True) or "qzeros" in stored.keys:
        zeros = stored.get("qzeros", shape=(groups, rows // 8), dtypes=(torch.int32,))
        zp = Codes(zeros.T, 4, 0, _PLACES).read(range(rows), range(groups))
    return Linear(Format("int4", group_size), (rows, columns), Codes(words.T, 4, 0, _PLACES), scale, zp)
