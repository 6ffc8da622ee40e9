"""One linear of N rows by K inputs: `Stored` is what a reader is given, and `Linear` is what it returns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import FLOATS, Format
from .files import Checkpoint, first

WORDS = (torch.int32, torch.int8, torch.int16, torch.int64)


class Codes(NamedTuple):
    """A matrix as it lies in the file. Only the part that is asked for is read and unpacked."""

    words: Tensor
    bits: int = 0  # of a field, which is unsigned; 0 where each element is one value
    axis: int = 1  # along which fields are packed, from the low bits up
    places: tuple[int, ...] = ()  # the field of each value in a word, where they are not in order

    @property
    def per_word(self) -> int:
        return self.words.element_size() * 8 // self.bits if self.bits else 1

    def read(self, rows: range, columns: range, device: torch.device | str = "cpu") -> Tensor:
        """Fields of 4 bits come as they are, and fields of 8 bits as int8, less 128."""
        words, kept, wanted = (self.words, rows, columns) if self.axis else (self.words.T, columns, rows)
        start, skipped = divmod(wanted.start, self.per_word)
        fields = words[kept.start : kept.stop, start : -(-wanted.stop // self.per_word)].to(device)
        if self.bits:
            pairs = fields.flatten().contiguous().view(torch.uint8).view(len(kept), -1)
            fields = (pairs ^ 128).view(torch.int8) if self.bits == 8 else torch.stack([pairs & 15, pairs >> 4], 2)
        if self.places:
            fields = fields.view(len(kept), -1, len(self.places))[..., list(self.places)]
        fields = fields.flatten(1)[:, skipped : skipped + len(wanted)]
        return fields if self.axis else fields.T


class Linear(NamedTuple):
    """Whatever the format, every row has its own scales here, so that rows can be cut and reordered freely."""

    format: Format
    shape: tuple[int, int]
    codes: Codes
    scale: Tensor | None = None  # [N, groups]
    zp: Tensor | None = None  # [N, groups]
    global_scale: Tensor | None = None  # [N]
    order: Tensor | None = None  # [K]: the inputs, sorted by group, where act-order has shuffled them
    input_scale: Tensor | None = None
    bias: Tensor | None = None
    name: str = ""


@dataclass
class Stored:
    """One linear's tensors by suffix, and the checkpoint's settings. Every refusal names its cause."""

    checkpoint: Checkpoint
    name: str
    keys: dict[str, str]
    aliases: tuple[str, ...] = ()  # other names by which the settings may know this linear
    expert: int = 0
    stack_size: int = 0  # 0 unless the tensors hold all experts
    is_swapped: bool = False  # matrices are stored as [K, N]
    has_halves: bool = False  # gate rows, then up rows
    used: set[str] = field(default_factory=set)

    def get(
        self, *suffixes: str, shape: Sequence[int | None] | None = None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> Tensor:
        """The tensor under the first suffix that exists. None in `shape` is any size."""
        suffix = next((suffix for suffix in suffixes if suffix in self.keys), None)
        if suffix is None:
            separator = "_" if self.name + "_" in "".join(self.keys.values()) else "."
            names = " or ".join(self.name + separator + suffix for suffix in suffixes)
            raise ValueError(f"{self.checkpoint.source} has no tensor {names}")
        self.used.add(suffix)
        key = self.keys[suffix]
        tensor = self.checkpoint.tensor(key)
        if self.stack_size and tensor.numel() > 1 and (suffix, tensor.dim()) != ("weight_shape", 1):
            if len(tensor) != self.stack_size:
                raise ValueError(f"{key} must hold {self.stack_size} experts, but has shape {list(tensor.shape)}")
            tensor = tensor[self.expert]
        tensor = tensor.T if self.is_swapped and tensor.dim() == 2 else tensor
        if tensor.dtype not in dtypes:
            raise self.misfit(suffix, f"be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        if shape is not None and (
            tensor.dim() != len(shape) or any(a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.misfit(suffix, f"have shape [{wanted}], but has {list(tensor.shape)}")
        return tensor

    def per_row(self, *suffixes: str, rows: int, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        """A scale that is stored for the whole matrix, for gate and up apart, or for each row, as [N]."""
        scale = as_factor(self.get(*suffixes, dtypes=dtypes)).flatten()
        if len(scale) not in (1, rows, 2 if self.has_halves else 1):
            raise self.misfit(suffixes, f"have 1 or {rows} values, but has {len(scale)}")
        return scale.repeat_interleave(rows // len(scale))

    def misfit(self, suffixes: str | Sequence[str], complaint: str) -> ValueError:
        key = first(self.keys, *([suffixes] if isinstance(suffixes, str) else suffixes))
        return ValueError(f"going by {self.checkpoint.settings_file}, {key} must {complaint}")

    def choice(self, setting: str, value: Any, choices: Collection[Any]) -> Any:
        """Require one of `choices`, in any letter case, and return it in theirs."""
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise self.refusal(f"{setting} is {value!r}, and moe_ops reads {', '.join(map(str, choices))}")

    def size(self, setting: str, value: Any) -> int:
        """A group or block size, where 0 is the whole row."""
        if value is not None and (not isinstance(value, int) or value < -1):
            raise self.refusal(f"{setting} must be a size or -1, but is {value!r}")
        return max(value or 0, 0)

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot read {self.name}: in {self.checkpoint.settings_file}, {reason}")


def count_groups(size: int, group_size: int) -> int:
    return -(-size // group_size) if group_size else 1


def as_factor(scale: Tensor) -> Tensor:
    """A scale as float32. A byte is an exponent, biased by 127."""
    return torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


def read_order(stored: Stored, suffix: str, columns: int, group_size: int, is_needed: bool) -> Tensor | None:
    """The inputs sorted by their group, or None if they are in that order already."""
    if not is_needed and suffix not in stored.keys:
        return None
    groups = stored.get(suffix, shape=(columns,), dtypes=WORDS).long()
    in_order = torch.arange(columns) // (group_size or columns)
    if groups.equal(in_order) or (not is_needed and (groups == -1).all()):
        return None
    ranked, order = groups.sort(stable=True)
    if not ranked.equal(in_order):
        raise stored.misfit(suffix, f"put {group_size or columns} inputs in each group")
    return order
