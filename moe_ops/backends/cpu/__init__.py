"""The native CPU kernel, `moe_ops._cpu`. It takes every format, shape and stride, and reads the records itself.

`MOE_OPS_CPU_ISA` names an instruction set to use in place of the best one.
"""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from ...contract import ExpertsCall, GemmCall, MoeCall

_PACKAGE = __name__.rsplit(".", 2)[0]


@functools.cache
def library() -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}._cpu")


def unavailable() -> str | None:
    try:
        library()
    except ImportError as error:
        return f"the CPU extension is missing: {error}"
    return None


def instruction_set() -> str:
    available: list[str] = library().instruction_sets()
    name = os.environ.get("MOE_OPS_CPU_ISA") or available[0]
    if name not in available:
        raise ValueError(f"MOE_OPS_CPU_ISA must be one of {', '.join(available)} on this CPU, but is {name!r}")
    return name


def describe_machine() -> str:
    if not library().has_threads:
        return f"{instruction_set()} on 1 thread, as it was built without OpenMP"
    threads = torch.get_num_threads()
    return f"{instruction_set()} on {threads} {'thread' if threads == 1 else 'threads'}"


def describe(call: ExpertsCall) -> str:
    """What `explain` adds about a call."""
    isa = instruction_set()
    first, second = (
        library().main_loop(isa, call, call.dtype, weight, k, call.tokens_per_expert)
        for weight, k in ((call.w1, call.hidden_size), (call.w2, call.intermediate_size))
    )
    loops = f"the {first} loop" if first == second else f"the {first} loop for w1 and the {second} loop for w2"
    return f"{describe_machine()}, with {loops}"


def declines(call: ExpertsCall) -> str | None:
    return unavailable()


def declines_gemm(call: GemmCall) -> str | None:
    return unavailable()


def declines_moe(call: MoeCall) -> str | None:
    if call.router is None:
        return "it does its own routing"
    matrices = call.router, call.shared_gate
    if any(matrix is not None and matrix.dtype == torch.float64 for matrix in matrices):
        return "the router is in float64"
    return None


def plan_experts(call: ExpertsCall) -> Callable[..., None]:
    kernel = functools.partial(library().fused_experts, instruction_set(), call.tokens_per_expert)

    def run(call: ExpertsCall, out: Tensor, saved: Tensor | None = None) -> None:
        kernel(torch.get_num_threads(), call, out, saved)

    return run


def plan_gemm(call: GemmCall) -> Callable[..., None]:
    kernel = functools.partial(library().grouped_gemm, instruction_set())
    return lambda call, out: kernel(torch.get_num_threads(), call, out)


def plan_moe(call: MoeCall) -> Callable[..., None]:
    kernel = functools.partial(library().fused_moe, instruction_set(), call.experts.tokens_per_expert)
    return lambda call, out, logits: kernel(torch.get_num_threads(), call, out, logits)
