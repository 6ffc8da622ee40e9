"""Ways for tokens to reach their experts. Each delivers the standard format, and `Batched` turns any into the other.

Rows are sent by scattering them to their `places`, and come back through `combine`, so that both directions and
their gradients add in a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..functional import combine, sort_tokens
from ..quant.tokens import QUANTIZATIONS
from .collectives import all_gather, all_to_all, reduce_scatter
from .protocols import Batches, Placement, Strategy, Support, Tokens, look_up

_STANDARD = Support(quantization=QUANTIZATIONS, expert_map=True, chunking=True, weight_on_input=True)


@dataclass
class Local:
    """Nothing travels: one rank holds every expert."""

    supports = _STANDARD._replace(expert_map=False, across_ranks=False)

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Tokens, None]:
        return tokens._replace(topk_ids=look_up(placement.expert_map, tokens.topk_ids)), None

    def finalize(self, answer: Tensor, state: None, placement: Placement) -> Tensor:
        return answer


@dataclass
class AllGather:
    """Every rank gets every token, and a reduce-scatter adds up the results.

    Batches are padded to `capacity` tokens. Without one, the ranks agree on the longest, which syncs with the host.
    """

    capacity: int | None = None
    supports = _STANDARD

    def __post_init__(self) -> None:
        if self.capacity is not None and self.capacity < 1:
            raise ValueError(f"capacity must be positive, but is {self.capacity}")

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Tokens, int]:
        count, peers = tokens.topk_ids.shape[0], (placement.world_size, placement.group_name)
        if self.capacity is None:
            capacity = max(1, *all_gather(tokens.topk_ids.new_full((1,), count), *peers).tolist())
        else:
            capacity = self.capacity
            _check_fits(count, capacity)

        def send(rows: Tensor, fill: int) -> Tensor:
            return all_gather(torch.cat([rows, rows.new_full((capacity - count, rows.shape[1]), fill)]), *peers)

        return _deliver(tokens, send, placement), count

    def finalize(self, answer: Tensor, count: int, placement: Placement) -> Tensor:
        return reduce_scatter(answer, placement.world_size, placement.group_name)[:count]


@dataclass
class AllToAll:
    """A token goes once to each rank that needs it. The sizes are exchanged first, which syncs with the host."""

    supports = _STANDARD

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Tokens, Any]:
        _, places, offsets = sort_tokens(_destinations(tokens, placement), placement.world_size)
        counts, ones = offsets.diff(), [1] * placement.world_size
        sent, received = torch.stack([counts, all_to_all(counts, ones, ones, placement.group_name)]).tolist()

        def send(rows: Tensor, fill: int) -> Tensor:
            return all_to_all(_scatter(rows[:, None], places, sum(sent), fill), received, sent, placement.group_name)

        return _deliver(tokens, send, placement), (places, sent, received)

    def finalize(self, answer: Tensor, state: Any, placement: Placement) -> Tensor:
        places, sent, received = state
        return _add_up(all_to_all(answer, sent, received, placement.group_name), places)


@dataclass
class FixedAllToAll:
    """`capacity` rows go to each rank whatever the routing, so nothing syncs with the host.

    A batch of more than `capacity` tokens might not fit, and is refused. With `overflow="nan"` it is taken, and a
    token that finds one of its ranks full comes back as NaN.
    """

    capacity: int
    overflow: str = "refuse"
    supports = _STANDARD

    def __post_init__(self) -> None:
        if self.capacity < 1:
            raise ValueError(f"capacity must be positive, but is {self.capacity}")
        if self.overflow not in ("refuse", "nan"):
            raise ValueError(f"overflow must be refuse or nan, but is {self.overflow!r}")

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Tokens, Any]:
        if self.overflow == "refuse":
            _check_fits(tokens.topk_ids.shape[0], self.capacity)
        ranks, sizes = _destinations(tokens, placement), [self.capacity] * placement.world_size
        places, _ = _fill_bins(ranks, placement.world_size, self.capacity)

        def send(rows: Tensor, fill: int) -> Tensor:
            return all_to_all(_scatter(rows[:, None], places, sum(sizes), fill), sizes, sizes, placement.group_name)

        return _deliver(tokens, send, placement), (places, ranks, sizes)

    def finalize(self, answer: Tensor, state: Any, placement: Placement) -> Tensor:
        places, ranks, sizes = state
        out = _add_up(all_to_all(answer, sizes, sizes, placement.group_name), places)
        if self.overflow == "refuse":
            return out
        return out.masked_fill(((ranks >= 0) & (places < 0)).any(1, keepdim=True), torch.nan)


class Batched:
    """Another strategy, with what it delivers regrouped by expert. Each expert has room for every delivered token."""

    def __init__(self, strategy: Strategy | None = None) -> None:
        self.strategy = Local() if strategy is None else strategy
        if self.strategy.supports.formats != ("standard",):
            raise ValueError(f"strategy must deliver the standard format, but {strategy} is batched already")
        self.supports = self.strategy.supports._replace(formats=("batched",), expert_map=False)

    def __repr__(self) -> str:
        return f"Batched({self.strategy})"

    def prepare(self, tokens: Tokens, placement: Placement) -> tuple[Batches, Any]:
        work, state = self.strategy.prepare(tokens, placement)
        assert isinstance(work, Tokens)
        ids, weights, experts = work.local_ids(), work.topk_weights, placement.num_local_experts
        x, scale = work.hidden_states[:, None], None if work.scale is None else work.scale[:, None]
        if work.weight_on_input:  # each slot has an input of its own, so an expert named twice needs two rows
            capacity = ids.numel()
            if scale is None:
                x = (x * weights[..., None]).to(x.dtype)
            else:
                scale = (scale * weights[..., None]).float()
            weights = torch.ones_like(weights)
        else:
            capacity = ids.shape[0]
            weights = weights[:, None].where(ids[..., None] == ids[:, None], 0).sum(2)
            ids = _without_repeats(ids)
        places, counts = _fill_bins(ids, experts, capacity)

        def regroup(rows: Tensor) -> Tensor:
            return _scatter(rows, places, experts * capacity, 0).view(experts, capacity, rows.shape[2])

        expected = 1 + tokens.topk_ids.numel() * placement.world_size // placement.num_experts
        batches = Batches(regroup(x), None if scale is None else regroup(scale), counts, work.dtype, expected)
        return batches, (places, weights, state)

    def finalize(self, answer: Tensor, state: Any, placement: Placement) -> Tensor:
        places, weights, inner_state = state
        return self.strategy.finalize(combine(answer.flatten(0, 1), places, weights), inner_state, placement)


def _check_fits(count: int, capacity: int) -> None:
    if count > capacity:
        raise ValueError(f"hidden_states has {count} tokens, but the strategy's capacity is {capacity}")


def _deliver(tokens: Tokens, send: Callable[[Tensor, int], Tensor], placement: Placement) -> Tokens:
    """Pass each tensor that has a row for every token through `send`, with the value that pads it."""
    x, scale = send(tokens.hidden_states, 0), None if tokens.scale is None else send(tokens.scale, 0)
    weights, ids = send(tokens.topk_weights, 0), send(tokens.topk_ids, -1)
    return Tokens(x, scale, weights, ids, tokens.dtype, tokens.weight_on_input, placement.expert_map)


def _destinations(tokens: Tokens, placement: Placement) -> Tensor:
    return _without_repeats(look_up(placement.owners, tokens.topk_ids))


def _without_repeats(bins: Tensor) -> Tensor:
    """[T, k], with -1 where an earlier slot of the token has the same value."""
    return bins.masked_fill((bins[..., None] == bins[:, None]).tril(-1).any(2), -1)


def _fill_bins(bins: Tensor, count: int, capacity: int) -> tuple[Tensor, Tensor]:
    """Each slot's row in a buffer [count * capacity], or -1 if it has no bin or finds it full, and the bins' sizes."""
    _, places, offsets = sort_tokens(bins, count)
    positions = places - offsets[bins]
    return (bins * capacity + positions).where((places >= 0) & (positions < capacity), -1), offsets.diff()


def _scatter(rows: Tensor, places: Tensor, size: int, fill: int) -> Tensor:
    """Put rows [T, 1 or k, width] at places [T, k] of a new buffer. A spare last row takes those at -1."""
    if rows.dtype == torch.float8_e4m3fn:
        return _scatter(rows.view(torch.uint8), places, size, fill).view(rows.dtype)
    return rows.new_full((size + 1, rows.shape[2]), fill).index_put_((places,), rows)[:size]


def _add_up(rows: Tensor, places: Tensor) -> Tensor:
    return combine(rows, places, torch.ones_like(places, dtype=torch.float32))
