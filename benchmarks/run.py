"""Time moe_ops and its peers on one GPU, each checked against a float32 reference first.

    python -m benchmarks.run --csv times.csv
    python -m benchmarks.run --cases qwen3-30b:int4-g32/fp16 64,6,2048,1408:nvfp4 --backends streaming hopper --peers

`moe_ops/cli/timing.py` has the method. Each implementation of each case has a process. They start in waves, which
compile side by side and then take turns on the GPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from moe_ops.cli import positive, timing
from moe_ops.cli.results import OURS, Row, read_csv, write_csv
from moe_ops.cli.workload import TOKENS, Workload, parse_layer, parse_types
from moe_ops.contract import BACKENDS

from . import peers, summary

LAYERS = ("qwen3-30b", "deepseek-v3-tp8", "mixtral-8x7b")
CASES = [*(f"{layer}:{format}" for layer in LAYERS for format in ("int4", "fp8", "bf16")), "gpt-oss-20b:mxfp4"]

REST_SECONDS = 0.4  # before a kernel's first cell, which would otherwise inherit the low clock of a large one

_cells: list[tuple[int, Callable[[], Row], float]] = []  # in a job's process: what passed its check, and its error


class Job(NamedTuple):
    case: str
    peer: str | None  # None is each of our back ends

    def __str__(self) -> str:
        return f"{self.case} {self.peer or OURS}"


@torch.no_grad()
def prepare(job: Job, options: argparse.Namespace) -> list[str]:
    """Build, compile and check. Returns what went wrong."""
    layer, _, format = job.case.rpartition(":")
    workload = Workload(parse_layer(layer), format, "cuda" if torch.cuda.is_available() else "cpu")
    torch.cuda.empty_cache()  # here and below, because a whole wave shares the GPU's memory
    if job.peer:
        candidates = {job.peer: [getattr(peers, job.peer)(workload.layer, *weights) for weights in workload.copies]}
    else:
        names = {OURS if backend == "auto" else f"{OURS}:{backend}": backend for backend in options.backends}
        candidates = {name: workload.implementations(backend=backend) for name, backend in names.items()}
    torch.cuda.empty_cache()
    problems = []
    for name, calls in candidates.items():
        for routing in options.routing:
            for tokens in sorted(options.tokens, reverse=True):  # the largest first, so that no peer's workspace moves
                try:
                    error = timing.check(workload, calls, tokens, routing)
                    _cells.insert(0, (tokens, partial(timing.measure, workload, name, calls, tokens, routing), error))
                except ValueError as problem:
                    problems.append(f"{job.case} {name}: {problem}")
    workload.copies.clear()
    torch.cuda.empty_cache()
    return list(dict.fromkeys(problems))


@torch.no_grad()
def measure(fewest_tokens: int) -> list[Row]:
    rows = []
    for tokens, run, error in _cells:
        time.sleep(REST_SECONDS * (tokens == fewest_tokens))
        rows.append(run() | {"error": round(error, 4)})
    torch.cuda.empty_cache()
    return rows


def run_wave(jobs: list[Job], options: argparse.Namespace, rows: list[Row], problems: list[str]) -> list[Job]:
    """Add to `rows` and `problems`. Returns the jobs that found no memory beside the others."""
    context, crowded = multiprocessing.get_context("forkserver"), []

    def attempt(job: Job, fetch: Callable[[], list]) -> list:
        try:
            return fetch()
        except Exception as error:
            trace = str(error.__cause__ or repr(error))
            if "out of memory" in trace.replace("_", " ").lower() and len(jobs) > 1:
                crowded.append(job)
            else:
                problems.append(f"{job}: {trace[-900:]}")
            print(f"{job}: failed with {type(error).__name__}", flush=True)
            processes.pop(job).shutdown()
            return []

    with contextlib.ExitStack() as stack:
        processes = {job: stack.enter_context(ProcessPoolExecutor(1, context)) for job in jobs}
        for job, future in [(job, process.submit(prepare, job, options)) for job, process in processes.items()]:
            problems += attempt(job, future.result)
        for _ in range(options.runs):
            for job, process in list(processes.items()):
                rows += attempt(job, lambda process=process: process.submit(measure, min(options.tokens)).result())
                write_csv(rows, options.csv)
        for process in processes.values():
            process.shutdown(wait=False)  # so that they wind down side by side
    return crowded


def parse_arguments() -> tuple[argparse.Namespace, list[Job]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="LAYER:FORMAT", help="as moe-ops bench takes them")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS)
    parser.add_argument("--backends", nargs="*", default=["auto"], choices=["auto", *BACKENDS])
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="only these, or none (default: all installed)")
    parser.add_argument("--routing", nargs="+", default=["skewed"], choices=["skewed", "same"])
    parser.add_argument("--runs", type=positive, default=1, help="how often to time each cell; tables take the median")
    parser.add_argument("--against", nargs="+", type=Path, default=[], metavar="CSV", help="peers from earlier runs")
    parser.add_argument("--jobs", type=positive, default=min(13, os.cpu_count() or 1), help="processes in a wave")
    parser.add_argument("--csv", type=Path, default=Path("times.csv"))
    options, jobs = parser.parse_args(), []
    for case in dict.fromkeys(options.cases):
        layer, _, format = case.rpartition(":")
        try:
            parse_layer(layer), parse_types(format)
        except ValueError as error:
            parser.error(f"{case}: {error}")
        jobs += [Job(case, None)] if options.backends else []
        jobs += [Job(case, peer) for peer in peers.importable(format) if options.peers is None or peer in options.peers]
    if missing := set(options.peers or []) - {job.peer for job in jobs}:
        parser.error(f"not installed, or not a peer in these formats: {', '.join(sorted(missing))}")
    # A wave waits for its slowest compiler, so the slow ones go together.
    return options, sorted(jobs, key=lambda job: (job.peer in peers.SLOW_TO_COMPILE, job.peer is not None))


def main() -> None:
    options, jobs = parse_arguments()
    earlier = [row for path in options.against for row in read_csv(path) if not row["implementation"].startswith(OURS)]
    rows, problems, size = [], [], options.jobs
    write_csv(rows, options.csv)
    # Imported once, for all processes. CUDA would not survive the fork, so an import that looks for a GPU asks NVML.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["torch._dynamo", "moe_ops.cli.timing"])
    while jobs:
        crowded = []
        for end in reversed(range(len(jobs), 0, -size)):  # the last waves are the full ones
            began = time.monotonic()
            crowded += run_wave(jobs[max(0, end - size) : end], options, rows, problems)
            print(f"{end} of {len(jobs)} jobs are done; this wave took {time.monotonic() - began:.0f} s", flush=True)
        jobs, size = crowded, max(1, size // 2)
    summary.report(rows + earlier)
    if problems:
        sys.exit("\n".join(["Not measured, so ratios may be incomplete:", *problems]))


if __name__ == "__main__":
    main()
