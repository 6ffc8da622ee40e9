"""The measurement behind each tuned number in `csrc/plan/heuristics.h`, as CSV.

Each number is moved down and up. Of the calls whose plan then changes, a few are timed both ways, and the row gives the
one that gains most from the move and the one that loses most.
"""

import argparse
import contextlib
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
WITHOUT_HOPPER = ("max_streaming_rows", "max_streaming_rows_16_bits", "ampere_group_m")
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
        return time_us(self.calls, self.batches, repeats=2)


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
                batches = workload.batches(tokens)[: 1 if tokens > 1024 else None]
                yield Cell(f"{name} {format} {tokens}", workload.implementations(), batches)
    for shape in linear.SHAPES:
        n, k = map(int, shape.split("x"))
        calls = linear.ours(n, k, "int4")
        for tokens in TOKENS:
            yield Cell(f"linear {shape} int4 {tokens}", calls, linear.inputs(tokens, k, max(len(calls), 16)))
    for name in layer.LAYERS:
        calls = layer.build(name, "int4")
        for tokens in (16, 32, 64, 128, 256):
            yield Cell(f"layer {name} int4 {tokens}", calls, layer.inputs(name, tokens))


class Move(NamedTuple):
    name: str
    value: float
    moved: float
    changed: list[Cell]  # whose plans


@contextlib.contextmanager
def planning_with(name: str, value: float | None = None) -> Iterator[Any]:
    """The tuned numbers, with one of them replaced. A few count only on GPUs without the Hopper kernel."""
    with mock.patch.dict(os.environ, {"MOE_OPS_PLAN_AS": "80"} if name in WITHOUT_HOPPER else {}):
        cuda.describe.cache_clear()
        tuned = cuda.describe(torch.device("cuda", 0)).tuned
        if value is not None:
            setattr(tuned, name, value)
        yield tuned


def find_moves(names: list[str], cells: list[Cell]) -> Iterator[Move]:
    defaults = {}
    for name in names:
        is_portable = name in WITHOUT_HOPPER
        tried = [cell for cell in cells if not is_portable or re.match(r"(qwen3|mixtral)\S* (int4|bf16) ", cell.name)]
        with planning_with(name) as tuned:
            value = getattr(tuned, name)
            if is_portable not in defaults:
                defaults[is_portable] = {cell.name: cell.plans() for cell in tried}
        for power in (-1, 1):
            for factor in FACTORS:
                moved = type(value)(value * factor**power)
                with planning_with(name, moved):
                    changed = [cell for cell in tried if cell.plans() != defaults[is_portable][cell.name]]
                if changed:
                    break
            yield Move(name, value, moved, changed)


def measure(move: Move, most_cells: int) -> dict[str, Any]:
    name, value, moved, changed = move
    row = {"name": name, "value": f"{value:g}", "moved_to": f"{moved:g}", "plans_changed": len(changed)}
    times = []
    for cell in changed[:: len(changed) // most_cells + 1]:
        turns = []
        for number in (value, moved, moved, value):  # the clock falls as the GPU heats, so neither side goes first
            with planning_with(name, number):
                turns.append(cell.time())
        before, after = (turns[0] + turns[3]) / 2, (turns[1] + turns[2]) / 2
        times.append((after / before, cell.name, before, after))
    for label, pick in (("best", min), ("worst", max)) if times else ():
        _, cell_name, before, after = pick(times)
        row |= {f"{label}_call": cell_name, f"{label}_us": f"{before:.1f}", f"{label}_moved_us": f"{after:.1f}"}
    return row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_properties(_C.Heuristics))
    parser.add_argument("--cells", type=int, default=5, help="the most calls to time for each move")
    options = parser.parse_args()
    moves = list(find_moves(options.names, list(cells())))
    figures = [f"{label}_{column}" for label in ("best", "worst") for column in ("call", "us", "moved_us")]
    writer = csv.DictWriter(sys.stdout, ["name", "value", "moved_to", "plans_changed", *figures], lineterminator="\n")
    writer.writeheader()
    writer.writerows(measure(move, options.cells) for move in moves)


if __name__ == "__main__":
    main()
