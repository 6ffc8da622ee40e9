"""Time `CachedExperts` beside the resident layer, after checking it against a float32 reference.

    python -m benchmarks.offload --cases qwen3-30b:int4 --routing granite.pt

Decode calls run in a CUDA graph, with a given number of misses each. A batch of 2,048 tokens starts cold.
Random routing says nothing about reuse, so `--routing` replays a real model's, a token at a time. If the file does not
exist, it is first recorded from `--model` on `--text`, which needs no GPU.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import moe_ops
from moe_ops.cli import timing
from moe_ops.cli.workload import Layer, Workload, parse_layer

MISS_GBPS = 44  # the aim: a decode call takes no longer than the resident one, its misses at this rate, and OVERHEAD_US
OVERHEAD_US = 6


def median_us(run: Callable[[], object], repeats: int = 5, warm_up: bool = True) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[warm_up:])


def as_graph(run: Callable[[], object]) -> Callable[[], None]:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def link_gbps() -> float:
    host = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    return host.nbytes / median_us(lambda: device.copy_(host, non_blocking=True)) / 1e3


def resident_layers(workload: Workload) -> list[moe_ops.Experts]:
    return [moe_ops.Experts(*weights, workload.layer.activation) for weights in workload.copies]


def time_decode(workload: Workload, caches: list[moe_ops.CachedExperts]) -> None:
    """Some of a token's experts never change. The others go round more experts than fit, so they always miss."""
    layer = workload.layer
    x, weights, _ = workload.batch(1)
    for misses in sorted({0, 1, 2, layer.top_k}):
        kept = layer.top_k - misses
        others = torch.arange(kept, layer.experts, dtype=torch.int32, device="cuda")
        steps = others[: len(others) // misses * misses].view(-1, misses) if misses else others.new_empty(8, 0)
        fixed = torch.arange(kept, dtype=torch.int32, device="cuda")
        batches = [(x, weights, torch.cat([fixed, step])[None]) for step in steps for _ in caches]
        residents = resident_layers(workload)
        residents[0](*batches[0])
        resident = timing.time_us(residents, batches, repeats=3)
        for index, batch in enumerate(batches):
            caches[index % len(caches)](*batch)
        caches[0].reset_counts()
        cached = timing.time_us(caches, batches, repeats=3)
        missed = layer.top_k * caches[0].misses / (caches[0].hits + caches[0].misses)
        aim = resident + OVERHEAD_US + missed * caches[0].expert_nbytes / MISS_GBPS / 1e3
        print(f"  1 token, {missed:.0f} misses: {cached:7.1f} us, resident {resident:5.1f}, aim {aim:7.1f}", flush=True)


def time_cold_batch(workload: Workload, cached: moe_ops.CachedExperts, tokens: int, link: float) -> None:
    batch = workload.batch(tokens)

    def run() -> None:
        cached.clear()
        cached(*batch)

    cached.reset_counts()
    run()
    moved = cached.misses * cached.expert_nbytes
    eager, captured = median_us(run), median_us(as_graph(run))
    rates = [f"{us:.0f} us, {moved / us / 1e3:.1f} GB/s, {moved / us / 1e3 / link:.0%}" for us in (eager, captured)]
    print(f"  {tokens} tokens, cold: {rates[0]} of the link; in a graph {rates[1]}", flush=True)


def record_routing(name: str, text: str) -> dict[str, object]:
    """Each token's experts in each layer. Attention is causal, so one pass routes as decoding the text would."""
    import transformers

    import moe_ops.hf
    from moe_ops.hf.layout import find_experts

    model, picks = moe_ops.hf.from_pretrained(name), []
    for module in find_experts(model).values():
        module.register_forward_pre_hook(lambda module, arguments: picks.append(arguments[1]))
        experts, hidden, intermediate = module.down_proj.shape
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model(ids, use_cache=False, logits_to_keep=1)
    return {"ids": torch.stack(picks, 1).short(), "shape": [name, experts, picks[0].shape[1], hidden, intermediate]}


def replay_routing(ids: Tensor, layer: Layer, format: str) -> None:
    """`ids` is [tokens, layers, top_k]. Every layer has a cache of its own."""
    workload = Workload(layer, format, "cuda")
    x, weights, _ = workload.batch(1)
    ids = ids.to("cuda", torch.int32)
    current = ids[0].clone()
    residents = resident_layers(workload)
    print(f"{layer.name} in {format}: {ids.shape[0]} tokens through {ids.shape[1]} layers")
    for share in (None, 2, 4):
        modules = [residents[index % len(residents)] for index in range(ids.shape[1])]
        caches = [moe_ops.CachedExperts(module, layer.experts // share) for module in modules] if share else []
        step = as_graph(
            lambda held=caches or modules: [module(x, weights, current[i, None]) for i, module in enumerate(held)]
        )

        def decode(step: Callable[[], None] = step) -> None:
            for token in ids:
                current.copy_(token)
                step()

        for cached in caches:
            cached.clear()
            cached.reset_counts()
        us = median_us(decode, 1, warm_up=False) / len(ids)
        hits = sum(cached.hits for cached in caches) / ids.numel()
        print(
            f"  1/{share} cached: {hits:.1%} hits," if share else "  resident:",
            f"{us:.0f} us a token in the experts",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", default=["qwen3-30b:int4", "qwen3-30b:fp8"], metavar="LAYER:FORMAT")
    parser.add_argument("--routing", type=Path)
    parser.add_argument("--routing-formats", nargs="+", default=["bf16", "int4"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    options = parser.parse_args()
    if options.routing and not options.routing.exists():
        torch.save(record_routing(options.model, options.text.read_text()), options.routing)
    if not torch.cuda.is_available():
        parser.exit(message="timing needs a GPU\n")

    link = link_gbps()
    print(f"{torch.cuda.get_device_name()}: the link copies {link:.1f} GB/s")
    for case in options.cases:
        name, _, format = case.rpartition(":")
        workload = Workload(parse_layer(name), format, "cuda")
        capacity = max(workload.layer.experts // 4, workload.layer.top_k)
        caches = [moe_ops.CachedExperts(layer, capacity) for layer in resident_layers(workload)]
        print(f"{case}: {capacity} experts of {caches[0].expert_nbytes / 1e6:.2f} MB cached")
        for tokens in (1, 2048):
            timing.check(workload, caches, tokens)
        time_decode(workload, caches)
        time_cold_batch(workload, caches[0], 2048, link)
    if options.routing:
        routing = torch.load(options.routing)
        for format in options.routing_formats:
            replay_routing(routing["ids"], Layer(*routing["shape"]), format)


if __name__ == "__main__":
    main()
