"""What a call costs besides its kernels: host time at one token, scratch memory, and the first calls' stalls."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

import moe_ops
from moe_ops.cli.workload import Workload, parse_layer
from moe_ops.contract import ops
from moe_ops.functional import unwrap


def seconds(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def host_us(function: Callable[[], object]) -> float:
    """In runs short enough that the launch queue never fills, so that the GPU's speed does not count."""
    times = []
    for _ in range(30):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(50):
            function()
        times.append((time.perf_counter() - began) / 50 * 1e6)
    return statistics.median(times)


def whole_layer(workload: Workload, experts: moe_ops.Experts) -> moe_ops.MoE:
    shape = workload.layer
    router = torch.randn(shape.experts, shape.hidden, dtype=workload.dtype, device="cuda")
    return moe_ops.MoE(router, experts, shape.top_k)


def host(workload: Workload, experts: moe_ops.Experts) -> None:
    (w1, w2), (x, weights, ids) = workload.copies[0], workload.batch(1)
    options = {"activation": experts.activation, **experts.options}
    function = partial(moe_ops.fused_experts, x, w1, w2, weights, ids, **options)
    values = unwrap("w1", w1, options), unwrap("w2", w2, options)
    calls = {
        "torch.ops.moe.fused_experts": partial(ops.fused_experts.default, x, *values, weights, ids, **options),
        "moe_ops.fused_experts": function,
        "moe_ops.Experts": partial(experts, x, weights, ids),
        "with out=": partial(experts, x, weights, ids, out=torch.empty_like(x)),
        "moe_ops.MoE": partial(whole_layer(workload, experts), x),
    }
    print("  host time at one token:", ", ".join(f"{name} {host_us(call):.1f} us" for name, call in calls.items()))


def scratch(workload: Workload, experts: moe_ops.Experts) -> None:
    for tokens in (8192, 81_920):
        batch = workload.batch(tokens)
        out = torch.empty_like(batch[0])
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        experts(*batch, out=out)
        print(f"  peak scratch at {tokens} tokens: {(torch.cuda.max_memory_allocated() - before) / 2**20:.0f} MiB")


def first_calls(workload: Workload, experts: moe_ops.Experts, warms_up: bool) -> None:
    layer = whole_layer(workload, experts)
    if warms_up:
        print(f"  warm_up: {seconds(partial(moe_ops.warm_up, layer)):.2f} s")
    stalls = {n: seconds(partial(layer, workload.batch(n)[0])) for n in (1, 2, 15, 17, 33, 257, 1000, 5000)}
    print("  first call, by tokens:", ", ".join(f"{n}: {stall * 1e3:.1f} ms" for n, stall in stalls.items()))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["qwen3-30b:bf16", "qwen3-30b:int4"], metavar="LAYER:FORMAT")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--warm-up", action="store_true", help="call moe_ops.warm_up before the first calls")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:  # as on a machine that has compiled nothing
        for case in options.cases:
            layer, _, format = case.rpartition(":")
            workload = Workload(parse_layer(layer), format, "cuda")
            experts = moe_ops.Experts(*workload.copies[0], workload.layer.activation, backend=options.backend)
            print(f"{case}, back end {options.backend}, {torch.cuda.get_device_name()}")
            first_calls(workload, experts, options.warm_up)
            host(workload, experts)
            scratch(workload, experts)


if __name__ == "__main__":
    main()
