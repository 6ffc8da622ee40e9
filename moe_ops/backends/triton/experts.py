"""The layer as four launches: sort, first projection with its activation, second projection, and combine."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...contract import ExpertsCall, Weight
from ...tuning import saved_tiles
from .. import reference
from . import tiles
from .launch import describe_device
from .products import project
from .sorting import list_tiles, sort_slots
from .sums import combine
from .tiles import Layer, Projection, Tiles

# Tiles that replace the default or the saved ones, by `tuning_key`. Plans keep theirs until `dispatch.forget_plans()`.
tuning: dict[str, Tiles] = {}


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    """Returns `run(call, out, saved=None)`, which also writes each slot's pre-activations if given `saved`."""
    if call.dtype == torch.float64:
        return reference.plan_experts(call)
    device = describe_device(call.hidden_states.device)
    tuned = saved_tiles(call.hidden_states.device, tuning_key(call), lambda: candidate_tiles(call)) | tuning
    return functools.partial(_run, tiles.choose_tiles(_describe(call), device, {} if call.batch_invariant else tuned))


def tuning_key(call: ExpertsCall) -> str:
    """Calls that share a key share their tiles."""
    return tiles.layer_key(_describe(call), describe_device(call.hidden_states.device))


def candidate_tiles(call: ExpertsCall) -> list[Tiles]:
    """The values that `tuning[tuning_key(call)]` may take. The first is the default."""
    return tiles.list_tiles(_describe(call), describe_device(call.hidden_states.device))


def grouped_mm(x: Tensor, weight: Weight, offsets: Tensor, order: Tensor | None, top_k: int) -> Tensor:
    if x.dtype == torch.float64:
        return reference.grouped_mm(x, weight, offsets, order, top_k)
    rows, (experts, outputs) = x.shape[0] * top_k, weight.values.shape[:2]
    projection = Projection(weight.format, outputs, x.shape[1], x.element_size())
    device = describe_device(x.device)
    tile = tiles.choose_tile(projection, tiles.forward_height(rows, experts, projection, device), device)
    out = x.new_zeros(rows, outputs)
    project(x, weight, out, list_tiles(offsets, rows, tile.block_m), tile, order, 0 if order is None else top_k)
    return out


def _describe(call: ExpertsCall) -> Layer:
    first = Projection(call.w1.format, call.w1.values.shape[1], call.hidden_size, call.dtype.itemsize)
    second = Projection(call.w2.format, call.hidden_size, call.intermediate_size, call.dtype.itemsize)
    device = describe_device(call.hidden_states.device)
    height = tiles.forward_height(call.topk_ids.numel(), max(call.known_experts, 1), second, device)
    return Layer(first, second, tiles.INVARIANT_HEIGHT if call.batch_invariant else height)


def _run(chosen: Tiles, call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
    x, slots, top_k = call.hidden_states, call.topk_ids.numel(), call.topk_ids.shape[1]
    order, places, _, table = sort_slots(call.topk_ids, call.num_experts, call.expert_map, chosen.first.block_m)
    # The router's weight is applied before a slot's result is rounded: unweighted, it might overflow float16.
    before, after = (call.topk_weights, None) if call.weight_on_input else (None, call.topk_weights)
    h = x.new_empty(slots, call.intermediate_size)
    project(x, call.w1, h, table, chosen.first, order, top_k, call.activation, before, saved)
    y = x.new_empty(slots, call.hidden_size)
    project(h, call.w2, y, table, chosen.second, order, slot_weights=after)
    combine(y, places, None, out)
