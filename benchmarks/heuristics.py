"""The measurement behind each tuned number in `csrc/plan/heuristics.h`, as CSV.

Each number is moved down and up. Of the calls whose plan then changes, a few are timed both ways, and the row gives the
one that gains most from the move and the one that loses most. A number is right if neither move gains.
"""

import argparse
import csv
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from moe_ops import _C, dispatch
from moe_ops.backends import cuda
from moe_ops.backends.cuda import launch
from moe_ops.cli.timing import time_us
from moe_ops.cli.workload import PRESETS, Workload

from . import layer, linear

EXPERTS = {
    "qwen3-30b": ["int4", "int4-g32", "fp8", "bf16"],
    "deepseek-v3-tp8": ["int4"],
    "mixtral-8x7b": ["int4", "fp8", "bf16"],
    "granite-1b": ["int4", "bf16"],
}
TOKENS = [1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8192]
WITHOUT_HOPPER = ("max_streaming_rows", "ampere_group_m")
FACTORS = (2, 4, 16)  # the first that changes a plan


class Cell(NamedTuple):
    name: str
    calls: list[Any]
    batches: list[Any]

    def plans(self) -> list[Any]:
        """Nothing is launched, unless the call goes to Triton."""
        dispatch.forget_plans()
        with mock.patch.object(launch, "bind") as bind:
            self.calls[0](*self.batches[0])
        return [_fields(call.args[0]) for call in bind.call_args_list]

    def time(self) -> float:
        dispatch.forget_plans()
        self.calls[0](*self.batches[0])
        return time_us(self.calls, self.batches, repeats=3)


def _fields(value: Any) -> Any:
    if isinstance(value, int | None) or hasattr(value, "__members__"):
        return value
    return [_fields(getattr(value, name)) for name in _properties(type(value))]


def _properties(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, property)]


def cells() -> Iterator[Cell]:
    for name, formats in EXPERTS.items():
        for format in formats:
            workload = Workload(PRESETS[name], format, "cuda")
            for tokens in TOKENS:
                yield Cell(f"{name} {format} {tokens}", workload.implementations(), workload.batches(tokens))
    for shape in linear.SHAPES:
        n, k = map(int, shape.split("x"))
        calls = linear.ours(n, k, "int4")
        for tokens in TOKENS:
            yield Cell(f"linear {shape} int4 {tokens}", calls, linear.inputs(tokens, k, max(len(calls), 16)))
    for name in layer.LAYERS:
        calls = layer.build(name, "int4")
        for tokens in (16, 32, 64, 128, 256):
            yield Cell(f"layer {name} int4 {tokens}", calls, layer.inputs(name, tokens))


def measure(target: Any, name: str, defaults: list[tuple[Cell, Any]], most_cells: int) -> Iterator[dict[str, Any]]:
    value = getattr(target.tuned, name)
    for power in (-1, 1):
        for factor in FACTORS:
            moved = type(value)(value * factor**power)
            setattr(target.tuned, name, moved)
            changed = [cell for cell, plans in defaults if cell.plans() != plans]
            if changed:
                break
        row = {"name": name, "value": f"{value:g}", "moved_to": f"{moved:g}", "plans_changed": len(changed)}
        times = []
        for cell in changed[:: len(changed) // most_cells + 1]:
            setattr(target.tuned, name, moved)
            after = cell.time()
            setattr(target.tuned, name, value)
            before = cell.time()
            times.append((after / before, cell.name, before, after))
        setattr(target.tuned, name, value)
        for label, pick in (("best", min), ("worst", max)) if times else ():
            _, cell_name, before, after = pick(times)
            row |= {f"{label}_call": cell_name, f"{label}_us": f"{before:.1f}", f"{label}_moved_us": f"{after:.1f}"}
        yield row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_properties(_C.Heuristics))
    parser.add_argument("--cells", type=int, default=5, help="the most calls to time for each move")
    options = parser.parse_args()
    target: Any = cuda.describe(torch.device("cuda", 0))
    figures = [f"{label}_{column}" for label in ("best", "worst") for column in ("call", "us", "moved_us")]
    writer = csv.DictWriter(sys.stdout, ["name", "value", "moved_to", "plans_changed", *figures], lineterminator="\n")
    writer.writeheader()
    everything = list(cells())
    defaults = [(cell, cell.plans()) for cell in everything]
    for name in options.names:
        if name not in WITHOUT_HOPPER:
            writer.writerows(measure(target, name, defaults, options.cells))
    os.environ["MOE_OPS_PLAN_AS"] = "80"
    cuda.describe.cache_clear()
    target = cuda.describe(torch.device("cuda", 0))
    defaults = [(cell, cell.plans()) for cell in everything if re.match(r"(qwen3|mixtral)\S* int4 ", cell.name)]
    for name in set(options.names) & set(WITHOUT_HOPPER):
        writer.writerows(measure(target, name, defaults, options.cells))


if __name__ == "__main__":
    main()
