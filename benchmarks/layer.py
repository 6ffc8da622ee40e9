"""A whole layer (router, top-k, experts and shared expert) beside its routed experts alone, in microseconds."""

import argparse
from functools import partial
from typing import Any

import torch

import moe_ops
from moe_ops.cli.timing import time_us
from moe_ops.cli.workload import PRESETS, Layer, Workload

from .overheads import host_us

# The routed experts, the shared expert's width, and the routing.
LAYERS: dict[str, tuple[Layer, int, dict[str, Any]]] = {
    "qwen3-30b": (PRESETS["qwen3-30b"], 0, {}),
    "qwen3-next": (Layer("qwen3-next", 512, 10, 2048, 512), 512, {}),
    "deepseek-v3-tp8": (
        PRESETS["deepseek-v3-tp8"],
        256,
        {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5},
    ),
}


def build(name: str, format: str) -> list[moe_ops.MoE]:
    """Four layers with weights of their own, so that L2 does not hold them."""
    shape, shared_width, routing = LAYERS[name]

    def experts(shape: Layer) -> moe_ops.Experts:
        return moe_ops.Experts(*Workload(shape, format, "cuda").copies[0])

    def one() -> moe_ops.MoE:
        router = torch.randn(shape.experts, shape.hidden, dtype=torch.bfloat16, device="cuda") / shape.hidden**0.5
        shared = experts(Layer("shared", 1, 1, shape.hidden, shared_width)) if shared_width else None
        bias = torch.zeros(shape.experts, device="cuda") if routing else None
        return moe_ops.MoE(router, experts(shape), shape.top_k, shared, bias=bias, **routing)

    return [one() for _ in range(4)]


def inputs(name: str, tokens: int) -> list[tuple[torch.Tensor]]:
    return [(torch.randn(tokens, LAYERS[name][0].hidden, dtype=torch.bfloat16, device="cuda"),) for _ in range(16)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=[*LAYERS], choices=LAYERS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 1024])
    parser.add_argument("--format", default="int4")
    options = parser.parse_args()
    for name in options.layers:
        layers = build(name, options.format)
        for tokens in options.tokens:
            batches = inputs(name, tokens)
            routed = [(x, *layers[i % len(layers)].route(x)) for i, (x,) in enumerate(batches)]
            layers[0](*batches[0])
            layers[0].experts(*routed[0])
            whole = time_us(layers, batches)
            alone = time_us([layer.experts for layer in layers], routed)
            print(f"{name}, {tokens} tokens: layer {whole:.1f}, routed experts {alone:.1f}", flush=True)
        print(f"{name}: host time at one token {host_us(partial(layers[0], *inputs(name, 1)[0])):.1f}")


if __name__ == "__main__":
    main()
