"""`moe-ops tune`: search Triton's tiles, then the back ends, and keep what beats the default."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import torch
from tqdm import tqdm

from .. import dispatch, tuning
from ..backends.choose import choose, load
from ..contract import ExpertsCall, bind_experts
from ..functional import unwrap
from . import timing
from .workload import Workload, parse_layer

MARGIN = 1.03  # a smaller gain may be noise
HOPELESS = 1.5  # no tile brings Triton back from this far behind another back end


@torch.no_grad()
def tune(layer: str, format: str, tokens: list[int] | None, device: str) -> None:
    shape = parse_layer(layer)
    if device != "cuda":
        raise ValueError("there is nothing to tune without a GPU")
    name = tuning.device_name(torch.device(device))
    try:
        tuning.read(name)
    except ValueError as error:
        raise ValueError(f"{error}. Remove it, or name another file in MOE_OPS_TUNING") from None
    backends, tiles = search(Workload(shape, format, device), sorted(set(tokens or (2**power for power in range(14)))))
    tuning.update(name, backends=backends, tiles=tiles)
    kept = sum(map(bool, [*backends.values(), *tiles.values()]))
    print(f"{kept} of {len(backends) + len(tiles)} choices beat the default. Wrote {tuning.path_for(name)}")


def search(workload: Workload, counts: list[int]) -> tuple[dict[str, str | None], dict[str, Any]]:
    """The winning back ends and tiles by key, with None where the default stands."""
    triton, calls = load("triton"), {tokens: _call(workload, tokens) for tokens in counts}
    backends: dict[str, str | None] = {}
    tiles: dict[str, Any] = {}
    with _untuned(workload), tqdm(total=len(counts), desc="Tuning", unit="count") as progress:
        for key, group in itertools.groupby(counts, lambda tokens: triton.tuning_key(calls[tokens])):
            times = {n: {backend: _time(workload, backend, n) for backend in tuning.BACKENDS} for n in group}
            defaults = {n: choose(calls[n]).backend for n in times}
            before = {n: times[n][defaults[n]] for n in times}
            is_close = any(by_name["triton"] < HOPELESS * min(by_name.values()) for by_name in times.values())
            candidates = triton.candidate_tiles(calls[min(times)])[1:] if is_close else []
            tiles[key] = _search_tiles(workload, key, candidates, times)
            for n, by_name in times.items():
                best = min(by_name, key=by_name.__getitem__)
                wins = by_name[best] * MARGIN < by_name[defaults[n]]
                backends[tuning.backend_key(calls[n])] = best if wins else None
                chosen = best if wins else defaults[n]
                progress.write(
                    f"{n:6} tokens: {defaults[n]:9} {before[n]:8.1f} us -> {chosen:9} {by_name[chosen]:8.1f} us"
                )
            progress.update(len(times))
    return backends, tiles


def _search_tiles(workload: Workload, key: str, candidates: list[Any], times: dict[int, dict[str, float]]) -> Any:
    """One choice serves all these token counts, so it must slow none. The winner's times go into `times`."""
    overrides, default = load("triton").tuning, {n: by_name["triton"] for n, by_name in times.items()}
    winner, to_beat = None, geometric_mean(default.values()) / MARGIN
    for candidate in tqdm(candidates, desc="Triton tiles", leave=False, disable=not candidates):
        overrides[key] = candidate
        dispatch.forget_plans()
        trial = {n: _time(workload, "triton", n) for n in times}
        if all(trial[n] < MARGIN * default[n] for n in times) and geometric_mean(trial.values()) < to_beat:
            winner, to_beat = candidate, geometric_mean(trial.values())
            for n, us in trial.items():
                times[n]["triton"] = us
    overrides.pop(key, None)
    return winner


def _time(workload: Workload, backend: str, tokens: int) -> float:
    """Infinite for a back end that declines the layer, and for a tile that the GPU has no room for."""
    from triton.runtime.errors import OutOfResources

    calls = workload.implementations(backend=backend)
    try:
        timing.check(workload, calls, tokens)
    except (ValueError, OutOfResources) as error:
        if isinstance(error, ValueError) and "declines" not in str(error):
            raise
        return math.inf
    return timing.time_us(calls, workload.batches(tokens), repeats=5)


def _call(workload: Workload, tokens: int) -> ExpertsCall:
    (w1, w2), (x, weights, ids) = workload.copies[0], workload.batch(tokens)
    options: dict[str, Any] = {"activation": workload.layer.activation}
    return bind_experts(x, unwrap("w1", w1, options), unwrap("w2", w2, options), weights, ids, **options)


@contextlib.contextmanager
def _untuned(workload: Workload) -> Iterator[None]:
    """Hide the file, so that trials compete with the defaults."""
    for entries in tuning.settings(tuning.device_name(torch.device(workload.device))):
        entries.clear()
    dispatch.forget_plans()
    try:
        yield
    finally:
        load("triton").tuning.clear()
        tuning.settings.cache_clear()
        dispatch.forget_plans()
