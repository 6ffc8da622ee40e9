"""What the parts of a parallel layer hand each other.

Tokens --Strategy.prepare--> Tokens or Batches --ExpertsKernel.compute--> rows --Strategy.finalize--> [T, H]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, distributed, nn

from ..quant.tokens import dequantize_tokens


class Support(NamedTuple):
    """What a part can do. `ExpertParallel` compares its parts' declarations when it is built."""

    formats: tuple[str, ...] = ("standard",)  # standard or batched: those that experts take, or a strategy's one
    quantization: tuple[str, ...] = ()  # those schemes of `quant.tokens` that the part can carry or read
    expert_map: bool = False  # a strategy delivers global ids with a map; experts can apply one
    chunking: bool = False  # the experts may be run on some of the delivered rows at a time
    weight_on_input: bool = False  # the part honours Tokens.weight_on_input
    across_ranks: bool = True  # the part works in a group of more than one rank


class Tokens(NamedTuple):
    """The standard format. Experts answer it with each token's weighted sum over their own slots, [T, H]."""

    hidden_states: Tensor  # [T, H]
    scale: Tensor | None  # float32 [T, 1] or [T, ceil(H / 128)] when hidden_states has 8 bits
    topk_weights: Tensor  # [T, k]
    topk_ids: Tensor  # int32 [T, k], with -1 in a slot to skip
    dtype: torch.dtype  # of the result
    weight_on_input: bool = False  # a router weight multiplies an expert's input, and not its output
    expert_map: Tensor | None = None  # a global id's local expert, or -1

    def dequantize(self) -> Tensor:
        return dequantize_tokens(self.hidden_states, self.scale, self.dtype)

    def local_ids(self) -> Tensor:
        return self.topk_ids if self.expert_map is None else look_up(self.expert_map, self.topk_ids)

    def chunk(self, start: int, stop: int) -> "Tokens":
        x, weights, ids = self.hidden_states[start:stop], self.topk_weights[start:stop], self.topk_ids[start:stop]
        scale = None if self.scale is None else self.scale[start:stop]
        return Tokens(x, scale, weights, ids, self.dtype, self.weight_on_input, self.expert_map)


class Batches(NamedTuple):
    """The batched format. Experts answer it row for row, [E, capacity, H], with no router weight."""

    hidden_states: Tensor  # [E, capacity, H]
    scale: Tensor | None  # [E, capacity, 1 or ceil(H / 128)]
    counts: Tensor  # int32 [E], on the device: rows past a count mean nothing, in the input and in the answer
    dtype: torch.dtype
    expected: int = 0  # an expert's usual count, as a hint for speed; 0 if unknown

    def dequantize(self) -> Tensor:
        return dequantize_tokens(self.hidden_states, self.scale, self.dtype)

    def chunk(self, start: int, stop: int) -> "Batches":
        scale = None if self.scale is None else self.scale[:, start:stop]
        counts = self.counts.clamp(start, stop) - start
        return Batches(self.hidden_states[:, start:stop], scale, counts, self.dtype, self.expected)


class Placement(nn.Module):
    """Where the experts are: `experts[r]` lists the global ids of rank r's experts, in their local order."""

    owners: Tensor  # int32 [global experts]: each one's rank
    expert_map: Tensor  # int32 [global experts]: each one's index on this rank, or -1

    def __init__(
        self, experts: Sequence[Sequence[int]], group: distributed.ProcessGroup | None, device: torch.device | None
    ) -> None:
        super().__init__()
        self.experts = [[int(index) for index in ids] for ids in experts]
        self.rank, self.world_size = (0, 1) if group is None else (group.rank(), group.size())
        self.group_name = "" if group is None else group.group_name
        if len(experts) != self.world_size:
            raise ValueError(f"placement must have a list for each of {self.world_size} ranks, but has {len(experts)}")
        self.num_experts = sum(map(len, self.experts))
        self.num_local_experts = len(self.experts[self.rank])
        if sorted(id for ids in self.experts for id in ids) != list(range(self.num_experts)):
            last = self.num_experts - 1
            raise ValueError(f"placement must name each expert from 0 to {last} once, but is {self.experts}")
        self.build_tables(device)

    def build_tables(self, device: torch.device | None) -> None:
        homes = sorted((id, rank, local) for rank, ids in enumerate(self.experts) for local, id in enumerate(ids))
        _, owners, indices = torch.tensor(homes, dtype=torch.int32, device=device).T.contiguous()
        self.register_buffer("owners", owners, persistent=False)
        self.register_buffer("expert_map", indices.where(owners == self.rank, -1), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Placement":
        """The tables are built again wherever they would move, since `to_empty` keeps no values."""
        moved = fn(self.owners)
        if moved is not self.owners:
            self.build_tables(moved.device)
        return self

    def extra_repr(self) -> str:
        return f"rank {self.rank} of {self.world_size} holds {self.num_local_experts} of {self.num_experts} experts"


class Strategy(Protocol):
    """Prepare and finalize: how tokens reach their experts, and how the results come back."""

    supports: Support

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Tokens | Batches, Any]:
        """Send this rank's tokens, whose ids are global. Returns its experts' work, and a state for `finalize`."""

    def finalize(self, answer: Tensor, state: Any, placement: Placement) -> Tensor:
        """Turn the experts' answer into the layer's output for the tokens that `prepare` was given."""


class ExpertsKernel(Protocol):
    """The computation of one rank's experts."""

    supports: Support
    num_experts: int

    def compute(self, work: Any) -> Tensor:
        """Answer `Tokens` or `Batches`, whichever `supports.formats` names."""


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`, with -1 kept."""
    return table[ids].where(ids >= 0, -1)
