"""Tokens a second when a transformers model of Qwen3-30B-A3B's shape decodes, by experts implementation.

Weights are random. The model has a few of the 48 layers and the same share of the vocabulary, so that the experts
keep their share of the time. A step is compiled whole and replayed as a CUDA graph, except with `eager`, whose loop
reads the routing on the host. Each case compiles in a process of its own, and they are then timed one at a time.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

SHAPE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SHAPE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
LAYERS, VOCABULARY, CACHE_LENGTH = 48, 151_936, 256
REPEATS, STEPS = 5, 40


def build(layers, format, device):
    """The model on transformers' own loop, and each weight's quantised twin, whose values it holds."""
    import torch
    import transformers

    import moe_ops.hf

    torch.manual_seed(0)
    vocabulary = VOCABULARY * layers // LAYERS // 64 * 64
    config = transformers.Qwen3MoeConfig(**SHAPE, num_hidden_layers=layers, vocab_size=vocabulary)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    packed = {}
    for layer, name in itertools.product(model.model.layers if format else [], ("gate_up_proj", "down_proj")):
        weight = getattr(layer.mlp.experts, name)
        packed[layer.mlp.experts, name] = twin = moe_ops.quantize(weight, format)
        weight.copy_(twin.dequantize(weight.dtype))
    return model.eval(), packed


def prepare(case, batch, layers, device, compiles):
    """A function that decodes one token of each sequence, and its logits' relative error against the loop's."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    implementation, _, format = case.partition(":")
    model, packed = build(layers, format, device)
    config, cache = model.config, transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    ids = torch.randint(config.vocab_size, (batch, 1), device=device)
    wanted = model(ids, use_cache=False).logits.float()
    for (experts, name), twin in packed.items():
        delattr(experts, name)
        setattr(experts, name, twin)
    model.set_experts_implementation(implementation)

    def step():
        logits = model(ids, past_key_values=cache).logits
        ids.add_(logits.argmax(2) + 1).remainder_(config.vocab_size)  # random weights would repeat one token
        return logits

    run = torch.compile(step, fullgraph=True) if compiles and implementation != "eager" else step
    error = ((run() - wanted).norm(dim=2) / wanted.norm(dim=2)).median().item()
    if implementation != "eager" and device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay

    def decode(steps):
        for _ in range(steps):
            run()
        return ids.tolist()

    return decode, error


def measure(case, batch, options, barrier, lock):
    try:
        decode, error = prepare(case, batch, options.layers, options.device, options.compile)
    finally:
        barrier.wait()
    with lock:
        times = []
        for _ in range(1 + REPEATS):
            began = time.perf_counter()
            decode(options.steps)
            times.append((time.perf_counter() - began) / options.steps)
    seconds = statistics.median(times[1:])
    return f"{batch / seconds:.0f} | {seconds * 1e6:.0f} | {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    implementations = ["eager", "grouped_mm", "batched_mm", "moe_ops", "moe_ops:int4"]
    parser.add_argument("--implementations", nargs="+", default=implementations, metavar="NAME[:FORMAT]")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--layers", type=int, default=2, help="each takes 1.2 GB, in each case's process")
    parser.add_argument("--steps", type=int, default=STEPS, choices=range(1, STEPS + 1), metavar=f"1..{STEPS}")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="capture the step as it is")
    options = parser.parse_args()
    cases = list(itertools.product(options.implementations, options.batches))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = options, manager.Barrier(len(cases)), manager.Lock()
        results = [pool.submit(measure, *case, *shared) for case in cases]
    print(f"{options.layers} of {LAYERS} layers in bfloat16, {'compiled' if options.compile else 'not compiled'}\n")
    print("| Experts | Batch | Tokens a second | us a step | Logits' error |\n|---|--:|--:|--:|--:|")
    for (case, batch), result in zip(cases, results, strict=True):
        figures = f"failed: {str(result.exception())[:500]!r}" if result.exception() else result.result()
        print(f"| {case} | {batch} | {figures} |")
    raise SystemExit(any(result.exception() for result in results))


if __name__ == "__main__":
    main()
