"""A layer across ranks. Both modules are called like `Experts`, by every rank of the group together."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup

from ..contract import check_tokens
from ..functional import batched_experts
from ..nn import Experts
from ..quant.tokens import QUANTIZATIONS, quantize_tokens
from .collectives import same_on_all_ranks, sum_over_ranks
from .protocols import Batches, ExpertsKernel, Placement, Strategy, Support, Tokens
from .strategies import AllToAll, Local

_ON_INPUT = "apply_router_weight_on_input"
_STANDARD_ONLY = (_ON_INPUT, "global_num_experts", "chunk_size")


class ExpertParallel(nn.Module):
    """Each rank holds some of the experts and its own tokens, whose ids are global.

    `placement[r]` lists the global ids of rank r's experts. Without it the ranks compare notes as they build the
    layer: each holds what its `expert_map` says, or else the next block. `quantize` rounds hidden states to 8 bits
    before they travel, and `chunk_size` bounds the delivered rows that the experts get at a time.
    """

    def __init__(
        self,
        local_experts: Experts | ExpertsKernel,
        group: ProcessGroup | None = None,
        strategy: Strategy | None = None,
        *,
        placement: Sequence[Sequence[int]] | None = None,
        quantize: str | None = None,
        chunk_size: int | None = None,
        apply_router_weight_on_input: bool = False,
    ) -> None:
        super().__init__()
        group = _or_default(group)
        world_size = 1 if group is None else group.size()
        if strategy is None:
            strategy = AllToAll() if world_size > 1 else Local()
        self.experts, self.strategy, self.quantize, self.chunk_size = local_experts, strategy, quantize, chunk_size
        own_options = getattr(local_experts, "options", {})
        self.weight_on_input = apply_router_weight_on_input or own_options.get(_ON_INPUT, False)
        self._check_parts(group)

        held = _held_ids(local_experts)
        if placement is None:
            placement = _gather_placement(held or local_experts.num_experts, group)
        tensors = [*self.parameters(), *self.buffers()]
        self.placement = Placement(placement, group, tensors[0].device if tensors else None)
        own = self.placement.experts[self.placement.rank]
        if len(own) != local_experts.num_experts or held not in (None, own):
            found = held or f"{local_experts.num_experts} experts"
            raise ValueError(f"placement gives this rank the experts {own}, but local_experts holds {found}")

    @property
    def global_num_experts(self) -> int:
        return self.placement.num_experts

    def forward(self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        check_tokens(hidden_states, topk_weights, topk_ids)
        # Every rank must send the same types, and an id must not wrap around as it is narrowed.
        weights = topk_weights.to(torch.promote_types(hidden_states.dtype, torch.float32))
        ids = topk_ids.where((topk_ids >= 0) & (topk_ids < self.placement.num_experts), -1).int()
        x, scale = (hidden_states, None) if self.quantize is None else quantize_tokens(hidden_states, self.quantize)
        tokens = Tokens(x, scale, weights, ids, hidden_states.dtype, self.weight_on_input)
        work, state = self.strategy.prepare(tokens, self.placement)
        return self.strategy.finalize(self._compute(work), state, self.placement)

    def extra_repr(self) -> str:
        return f"strategy={self.strategy}, quantize={self.quantize}"

    def _kernel(self) -> ExpertsKernel:
        return _FusedKernel(self.experts) if isinstance(self.experts, Experts) else self.experts

    def _compute(self, work: Tokens | Batches) -> Tensor:
        kernel, rows, size = self._kernel(), work.hidden_states.shape[-2], self.chunk_size
        if size is None or rows <= size:
            return kernel.compute(work)
        return torch.cat([kernel.compute(work.chunk(start, start + size)) for start in range(0, rows, size)], -2)

    def _check_parts(self, group: ProcessGroup | None) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise ValueError(f"quantize must be None or one of {', '.join(QUANTIZATIONS)}, but is {self.quantize!r}")
        if self.chunk_size is not None and self.chunk_size < 1:
            raise ValueError(f"chunk_size must be positive, but is {self.chunk_size}")
        if isinstance(self.strategy, type) or not hasattr(self.strategy, "supports"):
            raise TypeError(f"strategy must be an object such as parallel.AllToAll(), but is {self.strategy!r}")
        strategy, experts = type(self.strategy).__name__, type(self.experts).__name__
        delivers, takes = self.strategy.supports, self._kernel().supports
        (format,) = delivers.formats
        if format not in takes.formats:
            raise ValueError(f"{strategy} delivers the {format} format, but {experts} takes {takes.formats[0]} only")
        if delivers.expert_map and not takes.expert_map:
            raise ValueError(f"{strategy} delivers global ids, but {experts} cannot apply an expert_map")
        if group is None and delivers.across_ranks:
            raise ValueError(f"{strategy} needs a process group, but torch.distributed is not initialised")
        if format == "batched":  # the strategy applies the router weights
            takes = takes._replace(weight_on_input=True)
        for part, supports in ((strategy, delivers), (experts, takes)):
            for feature, is_wanted, is_supported in (
                (f"quantize={self.quantize!r}", self.quantize, self.quantize in supports.quantization),
                ("chunk_size", self.chunk_size, supports.chunking),
                (_ON_INPUT, self.weight_on_input, supports.weight_on_input),
                ("a group of several ranks", group is not None and group.size() > 1, supports.across_ranks),
            ):
                if is_wanted and not is_supported:
                    raise ValueError(f"{part} does not support {feature}")


class TensorParallel(nn.Module):
    """Each rank holds a `tensor_shard` of every expert, and the same tokens. All get the whole layer's output."""

    def __init__(self, shard: nn.Module, group: ProcessGroup | None = None) -> None:
        super().__init__()
        if (group := _or_default(group)) is None:
            raise ValueError("TensorParallel needs a process group, but torch.distributed is not initialised")
        self.experts, self.group_name = shard, group.group_name
        self.global_num_experts = getattr(shard, "global_num_experts", None)

    def forward(self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        x, weights = (same_on_all_ranks(tensor, self.group_name) for tensor in (hidden_states, topk_weights))
        return sum_over_ranks(self.experts(x, weights, topk_ids), self.group_name)


class _FusedKernel:
    """`Experts` as an `ExpertsKernel`."""

    supports = Support(("standard", "batched"), QUANTIZATIONS, expert_map=True, chunking=True, weight_on_input=True)

    def __init__(self, experts: Experts) -> None:
        self.experts, self.num_experts = experts, experts.num_experts

    def compute(self, work: Tokens | Batches) -> Tensor:
        experts, x = self.experts, work.hidden_states
        options: dict[str, Any] = (
            {} if work.scale is None else {"hidden_states_scale": work.scale, "out_dtype": work.dtype}
        )
        if isinstance(work, Tokens):
            options.update({"expert_map": work.expert_map, _ON_INPUT: work.weight_on_input})
            return experts(x, work.topk_weights, work.topk_ids, **options)
        options.update({key: value for key, value in experts.options.items() if key not in _STANDARD_ONLY})
        options.update(w1_bias=experts.w1_bias, w2_bias=experts.w2_bias, expected_tokens=work.expected)
        options["zero_padding"] = False
        return batched_experts(x, experts.w1, experts.w2, work.counts, experts.activation, **options)


def _or_default(group: ProcessGroup | None) -> ProcessGroup | None:
    if not isinstance(group, ProcessGroup | None):
        raise TypeError(f"group must be a ProcessGroup or None, but is {group!r}")
    return distributed.group.WORLD if group is None else group


def _held_ids(experts: Experts | ExpertsKernel) -> list[int] | None:
    """The global ids of some experts, if they have an `expert_map` that tells."""
    if not isinstance(experts, Experts) or experts.expert_map is None:
        return None
    return [id for _, id in sorted((local, id) for id, local in enumerate(experts.expert_map.tolist()) if local >= 0)]


def _gather_placement(own: list[int] | int, group: ProcessGroup | None) -> list[Sequence[int]]:
    """Every rank's ids, from each one's own ids or its number of experts."""
    shares: list[Any] = [own] * (1 if group is None else group.size())
    if len(shares) > 1:
        distributed.all_gather_object(shares, own, group)
    ends = itertools.accumulate(share if isinstance(share, int) else len(share) for share in shares)
    return [range(end - n, end) if isinstance(n, int) else n for n, end in zip(shares, ends, strict=True)]
