"""One layer's experts in a checkpoint: their names, and which rows and columns of them make `w1` and `w2`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..functional import AnyWeight
from ..quant import QuantizedWeight
from ..quant.slicing import shard_layer, shard_range, take_experts
from .config import EXPERT_COUNTS
from .files import Checkpoint, first
from .linear import Linear, Stored
from .readers import check_method, read_linear
from .stack import Device, Index, Part, common_format, stack

# The linears of w1, then that of w2. Each is stored for every expert apart, or as one stack.
_GATED = (
    ("gate_up_proj", "down_proj"),
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("input_linear", "output_linear"),
)
_UNGATED = ("up_proj", "down_proj")
_KEY = re.compile(
    r"(.+\.experts)\.(?:\d+\.)?(?:gate_up_proj|down_proj|w1|w2)(?:[._]|$)|(.+\.block_sparse_moe)\.(?:in|out)put_linear\."
)


class Weights(NamedTuple):
    w1: AnyWeight
    w2: AnyWeight
    w1_bias: Tensor | None
    w2_bias: Tensor | None


def find_layers(checkpoint: Checkpoint) -> list[str]:
    """The prefix of each layer's experts."""
    return sorted({match[1] or match[2] for match in map(_KEY.match, checkpoint.keys) if match})


class Layer:
    """`prefix` may have or lack its last part, `.experts`. Without `is_gated`, the tensors' names decide."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, is_gated: bool | None = None) -> None:
        check_method(checkpoint)
        prefix = prefix.rstrip(".")
        for candidate in (prefix, f"{prefix}.experts", prefix.removesuffix(".experts")):
            self._found = _find_linears(checkpoint, candidate)
            if self._found:
                break
        else:
            known = find_layers(checkpoint)
            hint = f"it has some under {known[0]}" if known else "nor under any other prefix"
            raise ValueError(f"{checkpoint.source} has no experts under {prefix}: {hint}")
        self.checkpoint, self.prefix = checkpoint, candidate
        self._ids = {expert for expert, _ in self._found if expert is not None}  # empty if they are stacked
        present = {name for _, name in self._found}
        if is_gated is False and not present <= {*_UNGATED}:
            raise ValueError(f"the experts under {self.prefix} have gate weights, but their activation takes none")
        is_gated = present != {*_UNGATED} if is_gated is None else is_gated
        self.names = max(_GATED, key=lambda names: len(present & {*names})) if is_gated else _UNGATED
        self.is_fused = is_gated and len(self.names) == 2
        self.num_experts = self._count_experts()

    @property
    def keys(self) -> set[str]:
        return {key for keys in self._found.values() for key in keys.values()}

    @property
    def is_packed_already(self) -> bool:
        """Whether `save_pretrained` wrote it from a model whose experts were `QuantizedWeight`s."""
        return any("_extra_state" in keys for keys in self._found.values())

    def check_names(self) -> None:
        """Require the weight of every linear, in a layer that is not quantised."""
        for expert in range(self.num_experts if self._ids else 1):
            for name in self.names:
                self._stored(expert, name).get("weight")

    def read(
        self,
        ids: Sequence[int] | None = None,
        tensor_parallel: tuple[int, int] = (0, 1),
        *,
        interleaved: bool = False,
        needs_bias: bool = False,
        device: Device = "cpu",
    ) -> Weights:
        """The experts numbered `ids`, cut as `parallel.tensor_shard` would cut them."""
        ids = range(self.num_experts) if ids is None else ids
        if len(ids) == 0 or not all(0 <= expert < self.num_experts for expert in ids):
            raise ValueError(f"experts must name at least one of the {self.num_experts} experts, but is {list(ids)}")
        if self.is_packed_already:
            (w1, w1_bias), (w2, w2_bias) = (self._read_packed(name, device) for name in self.names)
            held = [None if w is None else take_experts(w, ids) for w in (w1, w2, w1_bias, w2_bias)]
            return Weights(*(held if tensor_parallel == (0, 1) else shard_layer(*held, *tensor_parallel, interleaved)))
        is_swapped = self._is_swapped()
        linears = [
            [read_linear(self._stored(int(e), name, is_swapped, interleaved), needs_bias) for name in self.names]
            for e in ids
        ]
        w2_format = common_format([expert[-1] for expert in linears])
        up, down = linears[0][-2:]
        hidden, size = down.shape
        if up.shape != (size * (2 if self.is_fused else 1), hidden):
            raise ValueError(f"{up.name}, {list(up.shape)}, does not fit {down.name}, {list(down.shape)}")
        share = shard_range(size, *tensor_parallel, str(w2_format))
        w1, w1_bias = stack([self._w1_parts(expert, share, interleaved) for expert in linears], range(hidden), device)
        w2, w2_bias = stack([[Part(expert[-1], range(hidden))] for expert in linears], share, device, keep_order=False)
        self.checkpoint.release()
        return Weights(w1, w2, w1_bias, None if tensor_parallel[0] else w2_bias)

    def _w1_parts(self, expert: list[Linear], share: range, interleaved: bool) -> list[Part]:
        """Rows follow the order in which w2 stores its inputs, so w2's act-order costs nothing when it runs."""
        *linears, down = expert
        rows: Index = share if down.order is None else down.order[share.start : share.stop]
        if not self.is_fused:
            return [Part(linear, rows) for linear in linears]
        size = down.shape[1]
        if isinstance(rows, range):
            pairs = range(2 * rows.start, 2 * rows.stop)
            blocks: list[Index] = [pairs] if interleaved else [rows, range(rows.start + size, rows.stop + size)]
        else:
            blocks = [torch.stack([2 * rows, 2 * rows + 1], 1).flatten()] if interleaved else [rows, rows + size]
        return [Part(linears[0], block) for block in blocks]

    def _read_packed(self, name: str, device: Device) -> tuple[AnyWeight, Tensor | None]:
        keys = self._found.get((None, name), {})
        path = f"{self.prefix}.{name}."
        state = {path + suffix: self.checkpoint.tensor(key).to(device, copy=True) for suffix, key in keys.items()}
        self.checkpoint.release()
        return QuantizedWeight.from_state_dict(state, path), state.get(path + "bias")

    def _count_experts(self) -> int:
        if self._ids:
            count = max(self._ids) + 1
        else:
            shapes = [self.checkpoint.slice(key).get_shape() for key in sorted(self.keys)]
            if max(map(len, shapes)) < 3:
                raise ValueError(f"{self.prefix} holds one feed-forward network, not a stack of experts")
            count = max(shapes, key=len)[0]
        declared = first(self.checkpoint.text_config, *EXPERT_COUNTS)
        if isinstance(declared, int) and count > declared:
            raise ValueError(f"{self.prefix} has {count} experts, but config.json gives {declared}")
        return declared if isinstance(declared, int) else count

    def _is_swapped(self) -> bool:
        """Whether stacks are [E, K, N]. With a gate the shapes tell, since only w1 has a side of twice the other's."""
        keys = [self._found.get((None, name), {}).get("weight") for name in self.names[-2:]]
        if not (keys[0] and keys[1]):
            return False
        up, down = (self.checkpoint.slice(key).get_shape()[1:] for key in (keys[0], keys[1]))
        if self.is_fused:
            return len(up) == len(down) == 2 and up == [down[1], 2 * down[0]]
        if len(set(up)) == 1:
            raise ValueError(f"{keys[0]} is square, so nothing tells its rows from its columns")
        return up[0] == self.checkpoint.text_config.get("hidden_size")

    def _stored(self, expert: int, name: str, is_swapped: bool = False, interleaved: bool = False) -> Stored:
        has_halves = self.is_fused and name == self.names[0] and not interleaved
        aliases = (f"{self.prefix}.{expert}.{name.replace('gate_up', 'gate')}", self.prefix)
        if not self._ids:
            keys, path, stack_size = self._found.get((None, name), {}), f"{self.prefix}.{name}", self.num_experts
        else:
            keys, path, stack_size = self._found.get((expert, name), {}), f"{self.prefix}.{expert}.{name}", 0
        return Stored(self.checkpoint, path, keys, aliases, expert, stack_size, is_swapped, has_halves)


def _find_linears(checkpoint: Checkpoint, prefix: str) -> dict[tuple[int | None, str], dict[str, str]]:
    """The keys of each linear, by suffix. A stack has None for its expert."""
    names = "|".join({name for names in _GATED for name in names})
    pattern = re.compile(rf"{re.escape(prefix)}\.(?:(\d+)\.)?({names})(?:[._](.+))?")
    found: dict[tuple[int | None, str], dict[str, str]] = {}
    for key in checkpoint.keys:
        if key.startswith(prefix) and (match := pattern.fullmatch(key)):
            expert, name, suffix = match.groups()
            found.setdefault((None if expert is None else int(expert), name), {})[suffix or "weight"] = key
    return found
