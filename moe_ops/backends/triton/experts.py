"""The layer as four launches: sort, gate-up GEMM with its activation, down GEMM, and combine."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...contract import ExpertsCall, GemmCall
from ...tuning import saved_tiles
from . import tiles
from .gemm import grouped_gemm
from .launch import describe_device
from .reductions import combine
from .sorting import list_tiles, sort_slots
from .tiles import Gemm, Layer, Tiles

# Tiles that replace the default or the saved ones, by `tuning_key`. Plans keep theirs until `dispatch.forget_plans()`.
tuning: dict[str, Tiles] = {}


def unavailable() -> str | None:
    return None if torch.cuda.is_available() else "there is no GPU"


def declines(call: ExpertsCall | GemmCall) -> str | None:
    """It takes every shape, stride and format."""
    return None


declines_gemm = declines


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    """Returns `run(call, out, saved=None)`, which also writes each slot's pre-activations if given `saved`."""
    device = describe_device(call.hidden_states.device)
    tuned = saved_tiles(call.hidden_states.device, tuning_key(call), lambda: candidate_tiles(call)) | tuning
    return functools.partial(_run, tiles.choose_tiles(_describe(call), device, {} if call.batch_invariant else tuned))


def tuning_key(call: ExpertsCall) -> str:
    """Calls that share a key share their tiles."""
    return tiles.layer_key(_describe(call), describe_device(call.hidden_states.device))


def candidate_tiles(call: ExpertsCall) -> list[Tiles]:
    """The values that `tuning[tuning_key(call)]` may take. The first is the default."""
    return tiles.list_tiles(_describe(call), describe_device(call.hidden_states.device))


def plan_gemm(call: GemmCall) -> Callable[[GemmCall, Tensor], None]:
    gemm = Gemm(call.weight.format, call.out_features, call.in_features, call.x.element_size())
    device = describe_device(call.x.device)
    height = tiles.choose_forward_block_m(call.num_rows, call.num_experts, gemm, device)
    tile = tiles.choose_tile(gemm, tiles.INVARIANT_BLOCK_M if call.batch_invariant else height, device)

    def run(call: GemmCall, out: Tensor) -> None:
        if call.offsets is not None:
            out.zero_()
        table = list_tiles(call.group_offsets(), call.num_rows, tile.block_m)
        grouped_gemm(call.x, call.weight, out, table, tile, call.order, 0 if call.order is None else call.top_k)

    return run


def _describe(call: ExpertsCall) -> Layer:
    first = Gemm(call.w1.format, call.w1.values.shape[1], call.hidden_size, call.dtype.itemsize)
    second = Gemm(call.w2.format, call.hidden_size, call.intermediate_size, call.dtype.itemsize)
    device = describe_device(call.hidden_states.device)
    height = tiles.choose_forward_block_m(call.expected_slots, max(call.known_experts, 1), second, device)
    return Layer(first, second, tiles.INVARIANT_BLOCK_M if call.batch_invariant else height)


def _run(chosen: Tiles, call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
    x = call.hidden_states
    order, places, _, table = sort_slots(call.topk_ids, call.num_experts, call.expert_map, chosen.first.block_m)
    # The router's weight is applied before a slot's result is rounded: unweighted, it might overflow float16.
    before = call.topk_weights if call.weight_on_input else None
    after = None if call.weight_on_input else call.topk_weights
    h = x.new_empty(call.num_slots, call.intermediate_size)
    grouped_gemm(x, call.w1, h, table, chosen.first, order, call.top_k, call.activation, before, saved)
    y = x.new_empty(call.num_slots, call.hidden_size)
    grouped_gemm(h, call.w2, y, table, chosen.second, order, slot_weights=after)
    combine(y, places, None, out)
