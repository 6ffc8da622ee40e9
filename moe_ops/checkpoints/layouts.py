"""How checkpoints name and arrange experts' linears, whatever format their tensors are in.

A key is `PREFIX.3.gate_proj.SUFFIX` or `PREFIX.gate_proj.3.SUFFIX` for one expert, and `PREFIX.gate_proj.SUFFIX` or
`PREFIX.gate_proj_SUFFIX` for a stack of all. A new naming is one more line in `LAYOUTS` or `PARENTS`.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple


class Layout(NamedTuple):
    linears: tuple[str, ...]  # those of w1, then that of w2
    is_gated: bool = True
    is_interleaved: bool = False  # gate and up rows alternate
    is_transposed: bool | None = False  # stacks are [E, K, N]; None where writers differ, and the shapes must tell
    model_type: str = ""  # how it must start, where other models give these names another meaning

    @property
    def is_fused(self) -> bool:
        """Whether one linear holds gate and up."""
        return self.is_gated and len(self.linears) == 2


LAYOUTS = (
    Layout(("up_proj", "down_proj"), is_gated=False, is_transposed=True, model_type="ergo"),
    Layout(("up_proj", "down_proj"), is_gated=False, is_transposed=None),  # Nemotron-H
    Layout(("gate_up_proj", "down_proj"), is_interleaved=True, is_transposed=None, model_type="gpt_oss"),
    Layout(("gate_up_proj", "down_proj"), is_transposed=None),  # transformers' own, Qwen3-VL, Llama 4, Gemma 4
    Layout(("gate_proj", "up_proj", "down_proj")),  # Qwen, DeepSeek, Step and most others
    Layout(("w1", "w3", "w2")),  # Mixtral
    Layout(("input_linear", "output_linear")),  # Granite
    Layout(("fc1", "fc2"), is_transposed=True, model_type="aria"),
    Layout(("fc1", "fc3", "fc2"), model_type="dots3"),
    Layout(("w13", "w2"), is_interleaved=True, model_type="inkling"),
    Layout(("gate_and_up_projs", "down_projs"), is_gated=False, is_transposed=True, model_type="nemo"),
)

# The last part of a prefix. Only the first always holds experts: the others also name plain feed-forward networks.
PARENTS = ("experts", "block_sparse_moe", "moe", "feed_forward")

# A stack is itself the weight, so its `weight_scale` may be spelt `gate_up_proj_scale`.
_OF_THE_WEIGHT = ("packed", "shape", "scale", "scale_inv", "scale_2", "global_scale", "zero_point", "g_idx")
_NAMES = "|".join(sorted({name for layout in LAYOUTS for name in layout.linears}))
_KEY = re.compile(rf"(.+?)\.(?:(\d+)\.)?({_NAMES})(?:\.(\d+))?(?:([._])(.+))?")

# For each expert (None for a stack) and linear, the keys by suffix.
Linears = dict[tuple[int | None, str], dict[str, str]]


def index_linears(keys: Iterable[str]) -> dict[str, Linears]:
    """The linears under each prefix."""
    found: dict[str, Linears] = {}
    for match in filter(None, map(_KEY.fullmatch, keys)):
        prefix, before, name, after, separator, suffix = match.groups()
        if separator == "_" and suffix in _OF_THE_WEIGHT:
            suffix = f"weight_{suffix}"
        number = before or after
        by_suffix = found.setdefault(prefix, {}).setdefault((None if number is None else int(number), name), {})
        suffix = suffix or "weight"
        by_suffix[match.string if suffix in by_suffix else suffix] = match.string  # no reader takes a second spelling
    return found


def choose_layout(names: Collection[str], model_types: Collection[str], is_gated: bool | None) -> Layout | None:
    """The layout that has most of `names`, and lacks the fewest."""
    allowed = [
        layout
        for layout in LAYOUTS
        if is_gated in (None, layout.is_gated)
        and any(name in names for name in layout.linears)
        and any(model_type.startswith(layout.model_type) for model_type in ("", *model_types))
    ]

    def rank(layout: Layout) -> tuple[int, int]:
        present = sum(name in names for name in layout.linears)
        return present, -len(layout.linears)

    return max(allowed, key=rank, default=None)
