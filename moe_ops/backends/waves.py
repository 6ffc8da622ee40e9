"""The plan of `cached_experts`: look the experts up, copy the missing ones, and run the layer on the cache's lines.

Only the device knows which experts a batch uses. So a batch that could use more than fit goes through in waves, each
a fixed range of expert ids, and the waves' results are added in float32. Which wave an expert is in depends on shapes
alone, so no result depends on what the cache held. While one wave computes, the next is copied on another stream:

    copy stream   look-up | copy 0 | copy 1 | copy 2 | copy 3 |
    main stream                    | GEMMs 0 |  | GEMMs 1 |  | GEMMs 2 |  | GEMMs 3 |

A back end of the cache has two steps:

    look_up(ids, table, counters, wave_size, overlaps) -> maps [waves, >= E], misses [waves, 1 + E]
        maps[w] is wave w's `expert_map` onto the lines. misses[w] is a count, and then that many experts to copy.
    copy_misses(sources, cache, map, misses), for one wave
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from ..contract import CachedCall, ExpertsCall, cached_tensors, with_tensors
from .plans import plan_experts
from .reference import cache as reference

_USUAL_WAVES = 16  # each costs about five launches


def plan_cached(planned: CachedCall) -> Callable[[CachedCall], None]:
    experts = planned.experts.num_experts
    if planned.experts.num_slots == 0:
        return _write_zeros
    backend = cache_backend(planned.table.device)
    wave_size = choose_wave_size(planned)
    overlaps = wave_size < experts and planned.capacity >= 2 * wave_size
    any_map = planned.table.new_empty(experts, dtype=torch.int32)
    compute = plan_experts(_on_lines(planned)._replace(expert_map=any_map))

    def run(call: CachedCall) -> None:
        on_lines = _on_lines(call)
        sources = cached_tensors(call.experts.w1, call.experts.w2)
        maps, misses = backend.look_up(on_lines.topk_ids, call.table, call.counters, wave_size, overlaps)

        def copy_wave(wave: int) -> None:
            backend.copy_misses(sources, call.cache, maps[wave], misses[wave])

        def compute_wave(wave: int, out: Tensor) -> None:
            compute(on_lines._replace(expert_map=maps[wave, :experts]), out)

        if len(maps) == 1:
            copy_wave(0)
            compute_wave(0, call.out)
        else:
            _run_waves(copy_wave, compute_wave, len(maps), overlaps, call.out)

    return run


def cache_backend(device: torch.device) -> ModuleType:
    return importlib.import_module(".triton.cache", __package__) if device.type == "cuda" else reference


def choose_wave_size(call: CachedCall) -> int:
    """Two waves are in the cache at once, and what they leave free can hold hits for later ones.

    An invariant call takes waves at any size, since they change the order of its sums.
    """
    experts, capacity = call.experts.num_experts, call.capacity
    if capacity == experts or (call.experts.num_slots <= capacity and not call.experts.batch_invariant):
        return experts
    for_usual_waves = (experts + _USUAL_WAVES - 1) // _USUAL_WAVES
    return max(capacity // 4, min(capacity // 2, for_usual_waves), 1)


def _on_lines(call: CachedCall) -> ExpertsCall:
    """The call with the cache for its weights and with local ids. It still needs a map from those to the lines."""
    experts = call.experts
    w1, w2 = with_tensors(experts.w1, experts.w2, call.cache)
    ids = experts.topk_ids
    if experts.expert_map is not None:
        known = experts.known_experts
        padded = torch.nn.functional.pad(experts.expert_map, (0, 1), value=-1)
        ids = padded[ids.where((ids >= 0) & (ids < known), known)].contiguous()
    # The CPU kernels add a token's terms in the order of the lines, which would show what the cache holds.
    backend = "torch" if experts.backend == "auto" and ids.is_cpu else experts.backend
    return experts._replace(w1=w1, w2=w2, topk_ids=ids, global_num_experts=-1, backend=backend)


def _run_waves(
    copy_wave: Callable[[int], None],
    compute_wave: Callable[[int, Tensor], None],
    waves: int,
    overlaps: bool,
    out: Tensor,
) -> None:
    partial = out.new_empty(out.shape)
    total = out.new_zeros(out.shape, dtype=torch.promote_types(out.dtype, torch.float32))
    if overlaps and out.is_cuda:
        main, side = torch.cuda.current_stream(out.device), _copy_stream(out.device)
        free = [main.record_event()] * 2  # for each wave, when the lines that it may overwrite are no longer read
        for wave in range(waves):
            side.wait_event(free[wave])
            with torch.cuda.stream(side):
                copy_wave(wave)
            main.wait_stream(side)
            compute_wave(wave, partial)
            free.append(main.record_event())
            total += partial
    else:
        for wave in range(waves):
            copy_wave(wave)
            compute_wave(wave, partial)
            total += partial
    out.copy_(total)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The link is the bottleneck, so its few blocks get SMs before those of a GEMM that would fill the GPU."""
    return torch.cuda.Stream(device, priority=-1)


def _write_zeros(call: CachedCall) -> None:
    call.out.zero_()
