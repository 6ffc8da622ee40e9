"""A layer across ranks. Both modules are called like `Experts`, by every rank of the group together."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup

from ..contract import check_tokens
from ..functional import batched_experts
from ..nn import Experts
from ..quant.tokens import QUANTIZATIONS, quantize_tokens
from .collectives import same_on_all_ranks, sum_over_ranks
from .protocols import Batches, ExpertsKernel, Placement, Strategy, Support, Tokens
from .shares import Sharded, gather, name_experts
from .strategies import AllToAll, Batched, Local

_ON_INPUT = "apply_router_weight_on_input"
_STANDARD_ONLY = (_ON_INPUT, "global_num_experts", "chunk_size")


class ExpertParallel(Sharded):
    """Each rank holds some of the experts and its own tokens, whose ids are global.

    `placement[r]` lists the global ids of rank r's experts. Without it, each holds what its `expert_map` says, or else
    the next block. Building the layer is a collective call, in which the ranks compare these. `quantize` rounds hidden
    states to 8 bits before they travel, and `chunk_size` bounds the delivered rows that the experts get at a time.
    """

    ranks_have_own_tokens = True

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
        group = _or_default(group)
        if strategy is None:
            strategy = AllToAll() if group is not None and group.size() > 1 else Local()
        weight_on_input = apply_router_weight_on_input or getattr(local_experts, "options", {}).get(_ON_INPUT, False)
        held = _held_ids(local_experts.expert_map) if isinstance(local_experts, Experts) else None
        given = None if placement is None else [[int(id) for id in ids] for ids in placement]
        shared = {"placement": given, "strategy": _describe(strategy), "quantize": quantize, _ON_INPUT: weight_on_input}
        agreed = _agree(_Claim(shared, local_experts.num_experts, held), group)
        tables = Placement(agreed, group, _device_of(local_experts))

        super().__init__(local_experts, name_experts(tables.experts[tables.rank]), group)
        self.placement = tables
        self.strategy = strategy
        self.quantize = quantize
        self.chunk_size = chunk_size
        self.weight_on_input = weight_on_input
        self._check_parts(group)
        self.register_load_state_dict_post_hook(ExpertParallel._follow_experts)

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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        held = _held_ids(state_dict.get(f"{prefix}{self.share_name}.expert_map"))
        own = self.placement.experts[self.placement.rank]
        if held not in (None, own):
            raise ValueError(f"placement gives this rank the experts {own}, but the saved expert_map holds {held}")

    def _follow_experts(self, *_: Any) -> None:
        """The placement's tables are not saved, so a load with `assign=True` would leave them behind on meta."""
        device = _device_of(self.experts)
        if device not in (None, self.placement.owners.device):
            self.placement.build_tables(device)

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


class TensorParallel(Sharded):
    """Each rank holds a `tensor_shard` of every expert, and the same tokens. All get the whole layer's output."""

    ranks_have_own_tokens = False

    def __init__(self, shard: nn.Module, group: ProcessGroup | None = None) -> None:
        if (group := _or_default(group)) is None:
            raise ValueError("TensorParallel needs a process group, but torch.distributed is not initialised")
        super().__init__(shard, f"shard_{group.rank()}_of_{group.size()}", group)
        self.group_name = group.group_name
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


def _device_of(experts: Experts | ExpertsKernel) -> torch.device | None:
    tensors = [*experts.parameters(), *experts.buffers()] if isinstance(experts, nn.Module) else []
    return tensors[0].device if tensors else None


def _held_ids(expert_map: Tensor | None) -> list[int] | None:
    """The global ids that an `expert_map` keeps, in their local order. One on meta is checked when it is loaded."""
    if expert_map is None or expert_map.is_meta:
        return None
    return [id for _, id in sorted((local, id) for id, local in enumerate(expert_map.tolist()) if local >= 0)]


def _describe(strategy: Any) -> str:
    """What decides the sizes of a strategy's messages."""
    inner = _describe(strategy.strategy) if isinstance(strategy, Batched) else getattr(strategy, "capacity", None)
    return f"{type(strategy).__name__}({inner or ''})"


class _Claim(NamedTuple):
    """What a rank tells the others as they build a layer."""

    shared: dict[str, Any]  # the arguments that must be the same on all ranks
    num_experts: int
    held: list[int] | None


def _agree(own: _Claim, group: ProcessGroup | None) -> list[list[int]]:
    """The placement. Every rank checks every claim, so that all refuse together and none waits for another."""
    claims = gather(own, group)
    for rank, claim in enumerate(claims):
        for name, first in claims[0].shared.items():
            if claim.shared[name] != first:
                found = f"{first} on rank 0 and {claim.shared[name]} on rank {rank}"
                raise ValueError(f"{name} must be the same on all ranks, but is {found}")
    placement = own.shared["placement"]
    if placement is None:
        ends = itertools.accumulate(claim.num_experts for claim in claims)
        placement = [c.held or list(range(end - c.num_experts, end)) for c, end in zip(claims, ends, strict=True)]
    if len(placement) != len(claims):
        raise ValueError(f"placement must have a list for each of {len(claims)} ranks, but has {len(placement)}")
    for rank, (ids, claim) in enumerate(zip(placement, claims, strict=True)):
        if len(ids) != claim.num_experts or claim.held not in (None, ids):
            found = claim.held or f"{claim.num_experts} experts"
            raise ValueError(f"placement gives rank {rank} the experts {ids}, but its local_experts holds {found}")
    return placement
