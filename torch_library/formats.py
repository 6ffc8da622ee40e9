"""The table of weight formats. One string, such as `int4-g128`, says all that tensor shapes cannot."""

import functools
import re
from typing import NamedTuple

import torch

from .checks import FLOATS

_FP8 = torch.float8_e4m3fn


class Encoding(NamedTuple):
    """How one kind of format stores a weight."""

    suffixes: str  # what may follow the kind's name: [a|b] is an optional choice, and N a positive number
    bits: int  # of a code; 0 for a dense weight
    dtype: torch.dtype | None  # of the values; a dense weight has that of the activations
    tensors: tuple[str, ...]  # the fields of `Weight` that it can have, in their order, which is that of a `Tensor[]`
    is_integer: bool = False
    zero_point: int = 0  # without a `zp` tensor
    group_size: int = 0  # where the kind fixes it
    group_scale_dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    has_exponent_scales: bool = False  # a group's scale is an E8M0 byte


_INTEGER = ("values", "scale", "zp", "perm")
_FP4 = ("values", "scale", "global_scale")

ENCODINGS = {
    "dense": Encoding("", 0, None, ("values",)),
    "int4": Encoding("[-gN]", 4, torch.int32, _INTEGER, is_integer=True, zero_point=8, group_scale_dtypes=FLOATS[:3]),
    "int8": Encoding("[-gN|-token]", 8, torch.int8, _INTEGER, is_integer=True, group_scale_dtypes=FLOATS[:3]),
    "fp8": Encoding("[-bNxN][-static|-tensor|-token|-group]", 8, _FP8, ("values", "scale", "input_scale")),
    "mxfp4": Encoding(
        "", 4, torch.int32, _FP4, group_size=32, group_scale_dtypes=(torch.uint8,), has_exponent_scales=True
    ),
    "nvfp4": Encoding("", 4, torch.int32, _FP4, group_size=16, group_scale_dtypes=(_FP8,)),
}

_FIELDS = re.compile(r"(\w+)(?:-g(\d+)|-b(\d+)x(\d+))?(?:-(\w+))?")


class Format(NamedTuple):
    kind: str  # a key of ENCODINGS
    group_size: int = 0  # inputs that share a scale; 0 is the whole row
    block_rows: int = 0  # rows that share a scale in block FP8; 0 in every other format
    activations: str = ""  # how inputs may be quantised to 8 bits: static, tensor, token or group; empty for never

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.kind]

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def dtype(self) -> torch.dtype | None:
        return self.encoding.dtype

    @property
    def is_dense(self) -> bool:
        return self.bits == 0

    @property
    def is_packed(self) -> bool:
        return self.bits == 4

    @property
    def is_integer(self) -> bool:
        return self.encoding.is_integer

    @property
    def is_fp8(self) -> bool:
        return self.bits == 8 and not self.is_integer

    @property
    def is_fp4(self) -> bool:
        return self.bits == 4 and not self.is_integer

    @property
    def has_exponent_scales(self) -> bool:
        return self.encoding.has_exponent_scales

    @property
    def zero_point(self) -> int:
        return self.encoding.zero_point

    @property
    def tensors(self) -> tuple[str, ...]:
        """The encoding's tensors, less those that the treatment of activations rules out."""
        unused = ["zp", "perm"] if self.activations else []
        if self.activations != "static":
            unused.append("input_scale")
        return tuple(name for name in self.encoding.tensors if name not in unused)

    def __str__(self) -> str:
        parts = [self.kind]
        if self.block_rows:
            parts.append(f"b{self.block_rows}x{self.group_size}")
        elif self.group_size and not self.encoding.group_size:
            parts.append(f"g{self.group_size}")
        return "-".join([*parts, self.activations] if self.activations else parts)


@functools.cache
def parse_format(text: str, name: str = "format") -> Format:
    fields = _FIELDS.fullmatch(text)
    if not (fields and fields[1] in ENCODINGS and re.fullmatch(_pattern(fields[1]), text)):
        known = ", ".join(kind + encoding.suffixes for kind, encoding in ENCODINGS.items())
        raise ValueError(f"{name} must be one of {known}, but is {text!r}")
    kind, group, rows, columns, activations = fields.groups()
    return Format(kind, int(group or columns or ENCODINGS[kind].group_size), int(rows or 0), activations or "")


def _pattern(kind: str) -> str:
    return kind + ENCODINGS[kind].suffixes.replace("[", "(").replace("]", ")?").replace("N", r"[1-9]\d*")
