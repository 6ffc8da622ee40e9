"""Time `batched_experts` beside `fused_experts` on the same routing, after checking it against a float32 reference.

    python -m benchmarks.batched --cases qwen3-30b:bf16 --tokens 64 1024

Only the operator is timed: the rows are grouped beforehand, as a dispatcher delivers them. The capacity is first the
fullest expert's count, and then the number of tokens, which is the most that an expert could get. Each is timed
with `zero_padding` and without.
"""

import argparse
import itertools
import math
from functools import partial

import torch
from torch import Tensor

import moe_ops
from moe_ops.cli import timing
from moe_ops.cli.workload import Batch, Workload, parse_layer
from moe_ops.functional import AnyWeight

CASES = [f"{layer}:{format}" for layer in ("qwen3-30b", "32,8,7168,2048") for format in ("bf16", "fp8", "int4")]


def regroup(batch: Batch, experts: int, capacity: int) -> Batch:
    """The rows by expert, their counts, and each slot's row."""
    x, _, ids = batch
    _, places, offsets = moe_ops.sort_tokens(ids, experts)
    places = ids * capacity + places - offsets[ids]
    rows = x.new_full((experts * capacity, x.shape[1]), torch.nan)
    rows[places] = x[:, None]
    return rows.unflatten(0, (experts, capacity)), offsets.diff(), places


def run(w1: AnyWeight, w2: AnyWeight, rows: Tensor, counts: Tensor, places: Tensor, **options: object) -> Tensor:
    return moe_ops.batched_experts(rows, w1, w2, counts, **options)


def compare(workload: Workload, tokens: int, backend: str) -> str:
    layer, batches = workload.layer, workload.batches(tokens)[:4]
    standard = workload.implementations(backend=backend)
    standard[0](*batches[0])
    base = timing.time_us(standard, batches)
    fullest = max(int(ids.flatten().bincount().max()) for _, _, ids in batches)
    options = {"activation": layer.activation, "expected_tokens": math.ceil(tokens * layer.top_k / layer.experts)}
    sample, cells = [tensor[-4:] for tensor in batches[0]], []
    for capacity, zeros in itertools.product((fullest, tokens), (True, False)):
        calls = [partial(run, *weights, backend=backend, zero_padding=zeros, **options) for weights in workload.copies]
        grouped = [regroup(batch, layer.experts, capacity) for batch in batches]
        got = moe_ops.combine(calls[0](*grouped[0]).flatten(0, 1), grouped[0][2], batches[0][1])[-4:]
        timing.check_rows(workload, sample, got, tokens)
        us = timing.time_us(calls, grouped)
        cells.append(f"capacity {capacity:4}: {us / base:.2f}x with zeros," if zeros else f"{us / base:.2f}x without  ")
    return f"{tokens:5} tokens   standard {base:7.1f} us   {' '.join(cells)}"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="LAYER:FORMAT")
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 64, 256, 1024])
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for case in options.cases:
        layer, _, format = case.rpartition(":")
        workload = Workload(parse_layer(layer), format, device)
        print(f"{case}, back end {options.backend}, {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}")
        for tokens in options.tokens:
            print(compare(workload, tokens, options.backend), flush=True)


if __name__ == "__main__":
    main()
