"""Weight formats. One string, such as `int4-g128` or `fp8-b128x128-group`, says all that tensor shapes cannot."""

import functools
import re
from typing import NamedTuple

_GRAMMAR = re.compile(
    r"""dense | mxfp4 | nvfp4
      | int4 (-g[1-9]\d*)?
      | int8 (-g[1-9]\d* | -token)?
      | fp8 (-b[1-9]\d*x[1-9]\d*)? (-static | -tensor | -token | -group)?""",
    re.VERBOSE,
)
_FIELDS = re.compile(r"(\w+)(?:-g(\d+)|-b(\d+)x(\d+))?(?:-(\w+))?")
_FIXED_GROUPS = {"mxfp4": 32, "nvfp4": 16}


class Format(NamedTuple):
    kind: str  # dense, int4, int8, fp8, mxfp4 or nvfp4
    group_size: int = 0  # inputs that share a scale; 0 is the whole row
    block_rows: int = 0  # rows that share a scale in block FP8; 0 in every other format
    activations: str = ""  # how inputs may be rounded to 8 bits: static, tensor, token or group; empty for never

    @property
    def is_packed(self) -> bool:
        return self.kind in ("int4", "mxfp4", "nvfp4")

    def __str__(self) -> str:
        parts = [self.kind]
        if self.block_rows:
            parts.append(f"b{self.block_rows}x{self.group_size}")
        elif self.group_size and self.kind not in _FIXED_GROUPS:
            parts.append(f"g{self.group_size}")
        return "-".join([*parts, self.activations] if self.activations else parts)


@functools.cache
def parse_format(text: str, name: str = "format") -> Format:
    fields = _FIELDS.fullmatch(text)
    if not (fields and _GRAMMAR.fullmatch(text)):
        raise ValueError(
            f"{name} must be dense, int4[-gN], int8[-gN|-token], fp8[-bNxN][-static|-tensor|-token|-group], "
            f"mxfp4 or nvfp4, but is {text!r}"
        )
    kind, group, rows, columns, activations = fields.groups()
    return Format(kind, int(group or columns or _FIXED_GROUPS.get(kind, 0)), int(rows or 0), activations or "")
