"""A batch of B linears of N rows by K inputs: `Stored` is what a reader is given, and `Linear` is what it returns.

A batch is one projection of several experts that are stored alike, so that each step is one kernel for them all.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import FLOATS, Format
from ..quant.layout import pack_codes
from .files import Checkpoint
from .repacking import repack_inputs, repack_rows
from .settings import Settings, first, unknown_setting

Device = torch.device | str
Shape = Sequence[int | None]  # None is any size

WORDS = (torch.int32, torch.int8, torch.int16, torch.int64)


def gather(tensors: Sequence[Tensor], device: Device) -> Tensor:
    """Stack views of mapped files on a device. For a GPU they go through pinned memory, and the host does not wait."""
    head = tensors[0]
    is_upload = head.is_cpu and torch.device(device).type == "cuda"
    staged = torch.empty((len(tensors), *head.shape), dtype=head.dtype, device=head.device, pin_memory=is_upload)
    if head.is_floating_point() and head.element_size() == 1:  # not every such type has a kernel for stack
        torch.stack([tensor.view(torch.uint8) for tensor in tensors], out=staged.view(torch.uint8))
    else:
        torch.stack(list(tensors), out=staged)
    return staged.to(device, non_blocking=is_upload)


def unpack(words: Tensor, bits: int, is_shuffled: bool = False) -> Tensor:
    """The fields of the last axis, from the low bits up: 4 bits as they are, and 8 bits as int8, less 128.

    A shuffled word holds the even ones of eight values, and then the odd ones.
    """
    pairs = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return (pairs ^ 128).view(torch.int8)
    fields = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return fields.unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3) if is_shuffled else fields


class Codes(NamedTuple):
    """Matrices as they lie in their files. Only the part that is asked for is read and unpacked."""

    words: Sequence[Tensor]  # one matrix for each linear of the batch
    bits: int = 0  # of a field, which is unsigned; 0 where each element is one value
    is_transposed: bool = False  # the matrices are [K, N]
    axis: int = 1  # a word's fields are neighbouring inputs, or with 0, neighbouring rows in AWQ's shuffled order

    @property
    def per_word(self) -> int:
        return self.words[0].element_size() * 8 // self.bits if self.bits else 1

    @property
    def shape(self) -> tuple[int, int]:
        """N and K, with any padding of the last word."""
        rows, columns = self.words[0].T.shape if self.is_transposed else self.words[0].shape
        return (rows, columns * self.per_word) if self.axis else (rows * self.per_word, columns)

    def read(self, rows: range, columns: range, device: Device) -> Tensor:
        """One value for each weight, [B, rows, columns]."""
        words, kept = self._read_words(rows, columns, device)
        fields = (unpack(words, self.bits, is_shuffled=self.axis == 0) if self.bits else words)[..., kept]
        return fields if self.axis else fields.mT

    def read_packed(self, rows: range, columns: range, device: Device) -> Tensor:
        """4-bit codes in our layout. Whole runs of 32 inputs get there several times faster, as words."""
        if not self.bits or columns.start % 32 or len(columns) % 32:
            return pack_codes(self.read(rows, columns, device))
        words, kept = self._read_words(rows, columns, device)
        if self.axis == 0:
            return repack_rows(words)[:, kept]
        return repack_inputs(words if words.dtype == torch.int32 else words.contiguous().view(torch.int32))

    def _read_words(self, rows: range, columns: range, device: Device) -> tuple[Tensor, slice]:
        """A copy of the words that hold a window, with the packed axis last, and the window's part of their fields."""
        wanted = columns if self.axis else rows
        first_word, skipped = divmod(wanted.start, self.per_word)
        window = [slice(rows.start, rows.stop), slice(columns.start, columns.stop)]
        window[self.axis] = slice(first_word, count_groups(wanted.stop, self.per_word))
        if (len(rows), len(columns)) == self.shape:
            words = gather(self.words, device)
        else:
            index = tuple(reversed(window) if self.is_transposed else window)
            words = gather([matrix[index] for matrix in self.words], device)
        return words.mT if self.is_transposed == bool(self.axis) else words, slice(skipped, skipped + len(wanted))


class Linear(NamedTuple):
    """Whatever the format, every row has its own scales here, so that rows can be cut and reordered freely."""

    format: Format
    shape: tuple[int, int]
    codes: Codes
    scale: Tensor | None = None  # [B, N, groups]
    zp: Tensor | None = None  # [B, N, groups]
    global_scale: Tensor | None = None  # [B, N]
    order: Tensor | None = None  # [B, K] on the CPU: the inputs, sorted by group, where act-order has shuffled them
    input_scale: Tensor | None = None
    bias: Tensor | None = None  # [B, N]
    name: str = ""  # of the batch's first

    @property
    def batch_size(self) -> int:
        return len(self.codes.words)


class Entry(NamedTuple):
    """One linear in a checkpoint."""

    name: str
    keys: dict[str, str]  # by suffix
    tensors: dict[str, Tensor]  # by suffix: views of the mapped files, and of a stack, one expert's part
    settings: Settings  # with any overrides that are this linear's


@dataclass
class Stored:
    """Linears with the same settings, suffixes, shapes and dtypes. Every refusal names its cause."""

    checkpoint: Checkpoint
    entries: Sequence[Entry]
    device: Device = "cpu"
    is_stacked: bool = False  # the keys hold all experts
    is_swapped: bool = False  # every matrix is the transpose of what its format says
    has_halves: bool = False  # gate rows, then up rows
    used: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.name, self.keys, self.tensors, self.settings = self.entries[0]

    def views(
        self, *suffixes: str, shape: Shape | None = None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> list[Tensor]:
        """Each linear's tensor under the first suffix that exists, unread and never swapped."""
        suffix = next((suffix for suffix in suffixes if suffix in self.keys), None)
        if suffix is None:
            separator = "_" if self.name + "_" in "".join(self.keys.values()) else "."
            names = " or ".join(self.name + separator + suffix for suffix in suffixes)
            raise ValueError(f"{self.checkpoint.source} has no tensor {names}")
        self.used.add(suffix)
        head = self.tensors[suffix]
        if head.dtype not in dtypes:
            raise self.misfit(suffix, f"be {' or '.join(map(str, dtypes))}, but is {head.dtype}")
        if shape is not None:
            shape = shape[::-1] if self.is_swapped and len(shape) == 2 else shape
            if head.dim() != len(shape) or any(a not in (None, b) for a, b in zip(shape, head.shape, strict=True)):
                wanted = ", ".join("any" if size is None else str(size) for size in shape)
                raise self.misfit(suffix, f"have shape [{wanted}], but has {list(head.shape)}")
        if head.numel() == 0:
            raise self.misfit(suffix, "not be empty")
        return [entry.tensors[suffix] for entry in self.entries]

    def get(
        self,
        *suffixes: str,
        shape: Shape | None = None,
        dtypes: Collection[torch.dtype] = FLOATS,
        device: Device | None = None,
    ) -> Tensor:
        """A small tensor, read for the whole batch: [B, *shape]."""
        batch = gather(self.views(*suffixes, shape=shape, dtypes=dtypes), device or self.device)
        return batch.mT if self.is_swapped and batch.dim() == 3 else batch

    def codes(
        self,
        suffix: str,
        dtypes: Collection[torch.dtype],
        bits: int = 0,
        shape: Shape = (None, None),
        is_transposed: bool = False,
    ) -> Codes:
        return Codes(self.views(suffix, shape=shape, dtypes=dtypes), bits, is_transposed != self.is_swapped)

    def per_row(self, *suffixes: str, rows: int, dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        """A scale that is stored for the whole matrix, for gate and up apart, or for each row, as [B, N]."""
        scale = as_factor(self.get(*suffixes, dtypes=dtypes)).reshape(len(self.entries), -1)
        count = scale.shape[1]
        if count not in (1, rows, 2 if self.has_halves else 1):
            raise self.misfit(suffixes, f"have 1 or {rows} values, but has {count}")
        return scale.repeat_interleave(rows // count, 1)

    def require(self, suffixes: str | Sequence[str], holds: Tensor, complaint: str) -> None:
        """Refuse the first linear in which `holds`, [B, ...], is not true everywhere."""
        by_linear = holds.reshape(len(holds), -1).all(1).tolist()
        if not all(by_linear):
            raise self.misfit(suffixes, complaint, by_linear.index(False))

    def misfit(self, suffixes: str | Sequence[str], complaint: str, index: int = 0) -> ValueError:
        key = first(self.entries[index].keys, *([suffixes] if isinstance(suffixes, str) else suffixes))
        return ValueError(f"going by {self.checkpoint.settings_file}, {key} must {complaint}")

    def choice(self, setting: str, value: Any, choices: Collection[Any]) -> Any:
        """Require one of `choices`, in any letter case, and return it in theirs."""
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise self.refusal(f"{setting} is {value!r}, and moe_ops reads {', '.join(map(str, choices))}")

    def setting(self, name: str, choices: Sequence[Any], section: Settings | None = None) -> Any:
        """A setting with a few known values, of which the first is its default."""
        return self.choice(
            name, first(self.settings if section is None else section, name, default=choices[0]), choices
        )

    def size(self, setting: str, value: Any) -> int:
        """A group or block size, where 0 is the whole row."""
        if value is not None and (type(value) is not int or value < -1):
            raise self.refusal(f"{setting} must be a size or -1, but is {value!r}")
        return max(value or 0, 0)

    def check_known(self, section: Settings, known: Collection[str]) -> None:
        key = unknown_setting(section, known)
        if key is not None:
            raise self.refusal(
                f"{key} is {section[key]!r:.80}. moe_ops does not know that setting, which may change what the tensors "
                "mean: if it does not, delete it"
            )

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot read {self.name}: in {self.checkpoint.settings_file}, {reason}")


def count_groups(size: int, group_size: int) -> int:
    return (size + group_size - 1) // group_size if group_size else 1


def as_factor(scale: Tensor) -> Tensor:
    """A scale as float32. A byte is an exponent, biased by 127."""
    return torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


def read_order(stored: Stored, suffix: str, columns: int, group_size: int, is_needed: bool) -> Tensor | None:
    """The inputs sorted by their group, or None if they are in that order already."""
    if not is_needed and suffix not in stored.keys:
        return None
    groups = stored.get(suffix, shape=(columns,), dtypes=WORDS, device="cpu").long()
    in_order = torch.arange(columns, device="cpu") // (group_size or columns)
    if not is_needed:
        groups = torch.where((groups == -1).all(1, keepdim=True), in_order, groups)  # -1 is "not set"
    if (groups == in_order).all():
        return None
    ranked, order = groups.sort(stable=True)
    stored.require(suffix, ranked == in_order, f"put {group_size or columns} inputs in each group")
    return order
