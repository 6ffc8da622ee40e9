"""Time forward plus backward in bf16 beside `torch._grouped_mm` under Inductor, and weigh what each saves in between.

    python -m benchmarks.training --layers qwen3-30b --tokens 4096 16384

Both sides give the gradients of the hidden states, both weights and the router weights, and must agree before they are
timed. Calls are launched from Python, as in a training loop. One backward pass goes through `--depths` layers: autograd
hands each pass to another thread, a cost that a model's layers share. Each cell has a process: they compile side by
side, and then take turns on the GPU.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moe_ops
from moe_ops.cli import positive
from moe_ops.cli.bench import torch_grouped_mm
from moe_ops.cli.workload import Batch, Workload, parse_layer

from .run import LAYERS

DEEPEST = 4  # layers, each with its own routing


class Side(NamedTuple):
    """One implementation of one layer."""

    forward: Callable[..., Tensor]
    parameters: list[Tensor]


def step(layers: Sequence[Side], batches: Sequence[Batch]) -> tuple[Tensor, ...]:
    """Each layer's gradients for its own batch, with the hidden states standing in for the gradient of the result."""
    results, leaves = [], []
    for (forward, parameters), (x, weights, ids) in zip(layers, batches, strict=True):
        inputs = x.detach().requires_grad_(), weights.detach().requires_grad_()
        results.append(forward(*inputs, ids))
        leaves += [*inputs, *parameters]
    return torch.autograd.grad(results, leaves, [x for x, _, _ in batches])


def saved_bytes(forward: Callable[..., Tensor], x: Tensor, weights: Tensor, ids: Tensor) -> int:
    """What a forward pass leaves allocated, other than its result."""
    before = torch.cuda.memory_allocated()
    out = forward(x.detach().requires_grad_(), weights.detach().requires_grad_(), ids)
    return torch.cuda.memory_allocated() - before - out.nbytes


@cache
def build(layer: str, backend: str, chunk_size: int | None) -> tuple[Workload, list[list[Side]]]:
    """The layers of moe_ops, and those of PyTorch. They share their weights' memory, but not their gradients."""
    workload, ours, theirs = Workload(parse_layer(layer), "bf16", "cuda"), [], []
    options: dict[str, Any] = {"chunk_size": chunk_size} if chunk_size else {}

    def forward(w1: Tensor, w2: Tensor, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return moe_ops.fused_experts(x, w1, w2, weights, ids, workload.layer.activation, backend=backend, **options)

    for _ in range(DEEPEST):
        parameters = [w.detach().requires_grad_() for w in workload.copies[0]]
        ours.append(Side(partial(forward, *parameters), parameters))
        theirs.append(Side(torch_grouped_mm(workload.layer, *parameters), parameters))
    return workload, [ours, theirs]


def prepare(layer: str, tokens: int, backend: str, chunk_size: int | None) -> None:
    (workload, sides), results = build(layer, backend, chunk_size), []
    for layers in sides:
        gradients = step(layers[:1], [workload.batch(tokens)])
        results.append([gradient[:: max(1, len(gradient) // 3)].float() for gradient in gradients])
        del gradients
        torch.cuda.empty_cache()  # all cells share the GPU's memory
    for name, got, expected in zip(("hidden_states", "topk_weights", "w1", "w2"), *results, strict=True):
        if not (got - expected).norm() < 0.02 * expected.norm():
            raise ValueError(f"{layer} at {tokens} tokens: the two gradients of {name} disagree")


def sustained_ms(layers: list[Side], batches: list[Batch], depth: int, seconds: float) -> float:
    """A layer's mean over whole passes through the batches: at its power limit, a GPU's clock swings between bursts."""
    began, steps, passes = time.perf_counter(), 0, [torch.cuda.Event(), torch.cuda.Event()]
    while time.perf_counter() - began < seconds:
        for first in range(0, DEEPEST, depth):
            step(layers[first : first + depth], batches[first : first + depth])
        passes[0].record()
        passes.reverse()
        passes[0].synchronize()  # the host stays a pass ahead, as it does among a model's layers
        steps += DEEPEST
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began) / steps


def measure(layer: str, tokens: int, backend: str, chunk_size: int | None, depth: int, seconds: float) -> str:
    workload, sides = build(layer, backend, chunk_size)
    batches = [workload.batch(tokens, seed) for seed in range(DEEPEST)]
    # The first turn brings the GPU to its power limit.
    _, *turns = ([sustained_ms(layers, batches, depth, seconds) for layers in sides] for _ in range(4))
    ours, theirs = map(statistics.mean, zip(*turns, strict=True))
    kept, theirs_kept = (saved_bytes(layers[0].forward, *batches[0]) / 2**20 for layers in sides)
    torch.cuda.empty_cache()
    times = f"{ours:12.2f}{theirs:12.2f}{theirs / ours:9.2f}x"
    return f"{layer:18}{tokens:7}{depth:7}{times}{kept:13.0f}{theirs_kept:13.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="LAYER", help="as moe-ops bench takes them")
    parser.add_argument("--tokens", nargs="+", type=positive, default=[4096, 16384])
    parser.add_argument("--depths", nargs="+", type=int, default=[DEEPEST, 1], choices=range(1, DEEPEST + 1))
    parser.add_argument("--backend", default="auto", choices=["auto", "triton", "ampere", "hopper"])
    parser.add_argument("--chunk-size", type=positive)
    parser.add_argument("--turn", type=positive, default=400, help="milliseconds that one side runs before the other")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    cells = [(*cell, options.backend, options.chunk_size) for cell in itertools.product(options.layers, options.tokens)]
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in cells]
        for future in [process.submit(prepare, *cell) for process, cell in zip(processes, cells, strict=True)]:
            future.result()
        print(f"{torch.cuda.get_device_name()}, back end {options.backend}")
        print(f"{'layer':18} tokens  depth  moe_ops ms  PyTorch ms  speed-up  moe_ops MiB  PyTorch MiB")
        for process, cell in zip(processes, cells, strict=True):
            for depth in options.depths:
                print(process.submit(measure, *cell, depth, options.turn / 1e3).result(), flush=True)


if __name__ == "__main__":
    main()
