"""Generate from a checkpoint that is larger than the GPU memory that the process may use.

    python -m benchmarks.offload_model FOLDER --gpu 8GiB --expert-cache 5GiB
    python -m benchmarks.offload_model FOLDER --gpu 8GiB --accelerate 5GiB

The second form offloads whole layers with accelerate, keeping that much on the GPU. Host memory is the process's
resident set, over what it was before loading. With `--wait FILE`, the timing starts once that file exists.
"""

import argparse
import resource
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import convert_file_size_to_int

import moe_ops.hf


def seconds_for(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    began = time.perf_counter()
    model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=True, top_k=0, pad_token_id=0).cpu()
    return time.perf_counter() - began


def report_speed(label: str, model: Any, prompt: torch.Tensor, tokens: int) -> None:
    """Tokens are sampled, since greedy decoding of random weights soon repeats one token, and so always hits."""
    caches = [module for module in model.modules() if isinstance(module, moe_ops.CachedExperts)]
    first = seconds_for(model, prompt, 1)
    for cached in caches:
        cached.reset_counts()
    each = (seconds_for(model, prompt, 1 + tokens) - first) / tokens
    hits, misses = sum(cached.hits for cached in caches), sum(cached.misses for cached in caches)
    hit_rate = f", {hits / (hits + misses):.0%} hits with the prompt" if caches else ""
    print(f"{label}: {1 / each:.1f} tokens a second, the first after {first:.2f} s{hit_rate}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--gpu", default="8GiB", help="the cap on torch's GPU memory")
    parser.add_argument("--expert-cache", default="5GiB")
    parser.add_argument("--accelerate", metavar="SIZE")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--wait", type=Path)
    options = parser.parse_args()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(convert_file_size_to_int(options.gpu) / total, 1.0))
    torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda"))  # CUDA's libraries belong to the interpreter
    process = psutil.Process()
    before = process.memory_info().rss

    began = time.perf_counter()
    if options.accelerate:
        limits = {0: options.accelerate, "cpu": psutil.virtual_memory().available}
        model = moe_ops.hf.from_pretrained(options.folder, device_map="auto", max_memory=limits, offload_buffers=True)
    else:
        model = moe_ops.hf.from_pretrained(options.folder, expert_cache=options.expert_cache)
    took = time.perf_counter() - began
    held, peak = process.memory_info().rss - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"loaded in {took:.1f} s; host memory {held / 1e9:.2f} GB, at most {peak / 1e9:.2f} GB", flush=True)
    caches = [module for module in model.modules() if isinstance(module, moe_ops.CachedExperts)]
    if caches:
        experts = sum(cached.num_experts * cached.expert_nbytes for cached in caches)
        print(f"the experts take {experts / 1e9:.2f} GB; {caches[0].capacity} of {caches[0].num_experts} are cached")

    prompt = torch.randint(model.config.get_text_config().vocab_size, (1, 16), device="cuda")
    seconds_for(model, prompt, 2)
    print("ready", flush=True)
    while options.wait and not options.wait.exists():
        time.sleep(0.1)
    if options.accelerate:
        report_speed("accelerate", model, prompt, max(options.tokens // 32, 2))
    else:
        report_speed("expert cache", model, prompt, max(options.tokens // 4, 2))
        moe_ops.hf.capture(model)
        seconds_for(model, prompt, 1 + options.tokens)
        report_speed("expert cache, captured", model, prompt, options.tokens)
    print(f"GPU memory: at most {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
