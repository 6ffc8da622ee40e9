"""How an implementation is checked and timed.

A time is the median for one call, from hidden states, router weights and expert ids to the summed result. On a GPU
the calls run in a CUDA graph that varies their routing and their copy of the weights, so weights come from device
memory and not from L2.
"""

import itertools
import statistics
import time
import timeit
from typing import Any

import torch

from ..tuning import device_name
from .workload import Batch, Implementation, Workload


def check(workload: Workload, calls: list[Implementation], tokens: int, routing: str = "skewed") -> float:
    """Warm up, and return the worst relative error over rows from all through two batches.

    On a GPU a graph writes the inputs just before each call, which catches a kernel that starts early and reads them.
    """
    batches = [workload.batch(tokens, seed, routing) for seed in (0, 1)]
    inputs, results = [tensor.clone() for tensor in batches[1]], []
    for call in calls:
        call(*inputs)
    if workload.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for batch in batches:
                for source, target in zip(batch, inputs, strict=True):
                    torch.mul(source, 1, out=target)  # a kernel, where copy_ would be a memcpy
                results.append(calls[0](*inputs).clone())
        graph.replay()
    else:
        results = [calls[0](*batch) for batch in batches]
    rows = torch.linspace(0, tokens - 1, min(tokens, 32)).long()
    sample = [torch.cat([a[rows], b[rows]]) for a, b in zip(*batches, strict=True)]
    return check_rows(workload, sample, torch.cat([result[rows] for result in results]), tokens)


def check_rows(workload: Workload, sample: list[torch.Tensor], got: torch.Tensor, tokens: int) -> float:
    """The worst relative error in the results for `sample`, some rows of a batch. Too large an error raises."""
    expected = workload.reference(*sample)
    error = ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()
    if not error < (0.08 if workload.format.activations else 0.025):
        raise ValueError(f"wrong result at {tokens} tokens: a row's relative error is {error:.3g}")
    return error


def time_us(calls: list[Implementation], batches: list[Batch], in_graph: bool = True, repeats: int = 11) -> float:
    def run() -> None:
        for call, batch in zip(itertools.cycle(calls), batches):
            call(*batch)

    times, on_gpu = [], batches[0][0].is_cuda
    if on_gpu and in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        for _ in range(2 + repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # queued ahead, which hides the launch cost of the timed replay
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3)
        return statistics.median(times[2:]) / len(batches)
    while len(times) < 2 or (len(times) <= repeats and sum(times) < 2e6):
        began = time.perf_counter()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) * 1e6)
    return statistics.median(times[1:]) / len(batches)


def read_bandwidth() -> float:
    """The bytes a second at which torch's threads sum a tensor in host memory that is too large for the caches."""
    memory = torch.ones(1 << 27)
    return memory.nbytes / min(timeit.repeat(memory.sum, number=1, repeat=5))


def measure(
    workload: Workload, name: str, calls: list[Implementation], tokens: int, routing: str = "skewed", **timing: Any
) -> dict[str, Any]:
    """One row of a CSV file."""
    batches = workload.batches(tokens, routing)
    us = time_us(calls, batches, **timing)
    figures = {key: float(f"{value:.5g}") for key, value in {"us": us, **workload.rates(batches, us)}.items()}
    cell = {"layer": workload.layer.name, "format": workload.name, "routing": routing, "tokens": tokens}
    return {**cell, "implementation": name, **figures, "gpu": device_name(torch.device(workload.device))}
