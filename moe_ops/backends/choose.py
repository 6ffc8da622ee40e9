"""Which back end serves a call. The choice depends on shapes, types and the device, never on tensor data."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch

from .. import tuning
from ..contract import BACKENDS, ExpertsCall, GemmCall
from . import reference
from .cuda import extension, hopper, streaming
from .cuda.records import bits_of, tokens_per_expert

# Where there is no Hopper kernel: past this many tokens for each expert, arithmetic counts, and Triton's tiles win.
_STREAMING_TOKENS = 24


class Choice(NamedTuple):
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


def choose(call: ExpertsCall, saves: bool = False) -> Choice:
    """With `saves`, the back end must keep the pre-activations for a backward pass."""
    device = call.hidden_states.device
    if choice := _choose_by_table(call, call.dtype, device, lambda name: declines(name, call, saves)):
        return choice
    choice = _choose_on_gpu(call)
    if reason := declines(choice.backend, call, saves):
        return Choice("triton" if declines("hopper", call) else "hopper", f"{choice.backend} declines: {reason}")
    return choice


def choose_gemm(call: GemmCall) -> Choice:
    choice = _choose_by_table(call, call.x.dtype, call.x.device, lambda name: declines_gemm(name, call))
    return choice or Choice("triton", "the tensors are on a GPU")


def declines(backend: str, call: ExpertsCall, saves: bool = False) -> str | None:
    """Why a back end cannot serve a call, by its line of the table or by its own word."""
    if saves and not BACKENDS[backend].saves_preactivations:
        return "it cannot save what gradients need (use torch.no_grad(), or backend 'auto')"
    return _lacks(backend, call.hidden_states.device, call.batch_invariant) or load(backend).declines(call)


def declines_gemm(backend: str, call: GemmCall) -> str | None:
    return _lacks(backend, call.x.device, call.batch_invariant) or load(backend).declines_gemm(call)


def _lacks(backend: str, device: torch.device, batch_invariant: bool) -> str | None:
    if BACKENDS[backend].device not in (None, device.type):
        return f"the tensors are on {device.type}"
    if batch_invariant and not BACKENDS[backend].batch_invariant:
        return "the order of its sums depends on the batch"
    return None


def _choose_by_table(
    call: ExpertsCall | GemmCall, dtype: torch.dtype, device: torch.device, why_not: Callable[[str], str | None]
) -> Choice | None:
    """None leaves the choice to the GPU's heuristics."""
    if call.backend != "auto" and (reason := why_not(call.backend)):
        raise ValueError(f"backend '{call.backend}' declines this call: {reason}")
    if dtype == torch.float64:
        return Choice("torch", "float64 is computed in plain PyTorch")
    if call.backend != "auto":
        return Choice(call.backend, "the call asks for it")
    if device.type == "cuda":
        return None
    account = f"the tensors are on {device.type}"
    for name, backend in BACKENDS.items():
        if backend.default_on == device.type:
            if (reason := why_not(name)) is None:
                return Choice(name, account)
            account += f", and backend '{name}' declines: {reason}"
    return Choice("torch", account)


def _choose_on_gpu(call: ExpertsCall) -> Choice:
    if reason := streaming.declines(call):
        return Choice("triton", f"the CUDA kernels decline: {reason}")
    if (tuned := tuning.lookup(call)) and not declines(tuned.backend, call):
        return Choice(tuned.backend, f"{tuned.path} records it as the fastest")

    no_hopper = hopper.declines(call)
    if call.batch_invariant:
        return Choice("triton" if no_hopper else "hopper", "its sums do not depend on the batch")
    if no_hopper:
        if tokens_per_expert(call) <= _STREAMING_TOKENS:
            return Choice("streaming", "each expert has few tokens, so reading the weights is all the work")
        return Choice("triton", f"each expert has many tokens, and {no_hopper}")
    if not _repays_hopper(call):
        return Choice("streaming", "there is so little work that the Hopper kernel would not repay its start")
    return Choice("hopper", "there is enough work to keep its pipeline full")


def _repays_hopper(call: ExpertsCall) -> bool:
    """Near these bounds the two kernels take the same time, so neither side has a cliff."""
    tokens, multiprocessors = tokens_per_expert(call), extension.device_of(call.hidden_states).multiprocessors
    experts = call.num_experts * -math.expm1(-tokens)  # that are likely to have a token
    # Waves of tiles, in each projection.
    first, second = (experts * -(-w.values.shape[1] // hopper.TILE_ROWS) / multiprocessors for w in (call.w1, call.w2))
    if tokens > (2 if first >= 1 else 4):
        return True
    if first < 2 / 3 or streaming.is_direct(call):
        return False
    if call.batches and call.batches.capacity > streaming.capacity_for(call):
        return True  # the streaming kernel would launch blocks for all the empty room
    return (first + second) * bits_of(call.w1) >= 36  # the fewer bits, the more waves it takes to hide the last


def availability() -> dict[str, str | None]:
    """For each back end, why it cannot run on this machine and its current device, or None."""
    reasons = {}
    for name in BACKENDS:
        try:
            reasons[name] = load(name).unavailable()
        except ModuleNotFoundError as error:
            reasons[name] = f"{error.name} is not installed"
    return reasons


@functools.cache
def load(backend: str) -> ModuleType:
    """A back end is imported on first use, so that importing moe_ops needs neither Triton nor an extension."""
    return importlib.import_module(f".{BACKENDS[backend].module}", __package__)


def general_backend(device: torch.device) -> ModuleType:
    """The back end of `route`, `sort_tokens` and `combine`."""
    return load("triton") if device.type == "cuda" else reference


def backward_backend(grad: torch.Tensor, forced: str = "auto") -> ModuleType:
    """The back end of the steps in `gradients.py`."""
    if forced == "triton" and grad.dtype != torch.float64:
        return load("triton")
    if forced == "torch" or grad.dtype == torch.float64 or grad.device.type != "cuda":
        return reference
    return (
        load("triton") if hopper.lacks_kernel(grad.device) else importlib.import_module(".cuda.backward", __package__)
    )
