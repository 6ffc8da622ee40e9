"""Time moe_ops and its peers on one GPU, each checked against a float32 reference first.

    python -m benchmarks.run --csv times.csv
    python -m benchmarks.run --cases qwen3-30b:int4-g32/fp16 64,6,2048,1408:nvfp4 --backends streaming hopper --peers

`moe_ops/cli/timing.py` has the method. Processes compile side by side; a lock gives each the GPU while it is timed.
"""

import argparse
import fcntl
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from moe_ops.cli import timing
from moe_ops.cli.results import OURS, Row, read_csv, write_csv
from moe_ops.cli.workload import TOKENS, Workload, parse_layer, parse_types

from . import peers, summary

CASES = [
    *(
        f"{layer}:{format}"
        for layer in ("qwen3-30b", "deepseek-v3-tp8", "mixtral-8x7b")
        for format in ("int4", "fp8", "bf16")
    ),
    "gpt-oss-20b:mxfp4",
]
LOCK = Path(tempfile.gettempdir()) / "moe-measure.lock"


@torch.no_grad()
def measure(case: str, peer: str | None, options: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """One peer, or else each of our back ends. Returns the rows and what went wrong."""
    layer, _, format = case.rpartition(":")
    checked, problems = [], []
    with LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        workload = Workload(parse_layer(layer), format, "cuda" if torch.cuda.is_available() else "cpu")
        if peer:
            candidates = {peer: [getattr(peers, peer)(workload.layer, *weights) for weights in workload.copies]}
        else:
            names = {OURS if backend == "auto" else f"{OURS}:{backend}": backend for backend in options.backends}
            candidates = {name: workload.implementations(backend=backend) for name, backend in names.items()}
        for tokens in sorted(options.tokens, reverse=True):  # the largest first, so that no peer's workspace moves
            for routing in options.routing:
                for name, calls in candidates.items():
                    try:
                        checked.append((name, tokens, routing, timing.check(workload, calls, tokens, routing)))
                    except ValueError as error:
                        problems.append(f"{case} {name}: {error}")
        torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        rows = [
            timing.measure(workload, name, candidates[name], tokens, routing) | {"error": round(error, 4)}
            for name, tokens, routing, error in sorted(checked)
        ]
    return rows, list(dict.fromkeys(problems))


def in_own_process(case: str, peer: str | None, options: argparse.Namespace) -> tuple[list[Row], list[str]]:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            return process.submit(measure, case, peer, options).result()
    except Exception as error:
        return [], [f"{case} {peer or OURS}: {str(error.__cause__ or traceback.format_exc())[-700:]}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="LAYER:FORMAT", help="as moe-ops bench takes them")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--backends", nargs="*", default=["auto"], choices=["auto", "triton", "streaming", "hopper"])
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="only these, or none (default: all installed)")
    parser.add_argument("--routing", nargs="+", default=["skewed"], choices=["skewed", "same"])
    parser.add_argument("--against", nargs="+", type=Path, default=[], metavar="CSV", help="peers from earlier runs")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1))
    parser.add_argument("--csv", type=Path, default=Path("times.csv"))
    options = parser.parse_args()

    jobs = []
    for case in options.cases:
        layer, _, format = case.rpartition(":")
        try:
            parse_layer(layer), parse_types(format)
        except ValueError as error:
            parser.error(f"{case}: {error}")
        jobs += [(case, peer) for peer in peers.importable(format) if options.peers is None or peer in options.peers]
        jobs += [(case, None)] if options.backends else []
    if missing := set(options.peers or []) - {peer for _, peer in jobs}:
        parser.error(f"not installed, or not a peer in these formats: {', '.join(sorted(missing))}")
    earlier = [row for path in options.against for row in read_csv(path) if not row["implementation"].startswith(OURS)]

    multiprocessing.set_forkserver_preload(["torch", "moe_ops.cli.timing"])  # imported once, for all processes
    rows, problems = [], []
    with ThreadPoolExecutor(options.jobs) as pool:
        for new_rows, new_problems in pool.map(lambda job: in_own_process(*job, options), jobs):
            rows += new_rows
            problems += new_problems
            write_csv(rows, options.csv)
    summary.report(rows + earlier)
    if problems:
        sys.exit("\n".join(["Not measured, so ratios may be incomplete:", *problems]))


if __name__ == "__main__":
    main()
