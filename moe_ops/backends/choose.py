"""Which back end serves a call. The choice depends on shapes, types and the device, never on tensor data."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .. import tuning
from ..contract import BACKENDS, ExpertsCall, GemmCall
from . import cuda, reference
from .cuda.extension import lacks_hopper_kernels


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
    if (tuned := tuning.lookup(call)) and not declines(tuned.backend, call, saves):
        return Choice(tuned.backend, f"{tuned.path} records it as the fastest")
    return Choice(*cuda.choose(call, saves))


def choose_gemm(call: GemmCall) -> Choice:
    choice = _choose_by_table(call, call.x.dtype, call.x.device, lambda name: declines_gemm(name, call))
    return choice or Choice(*cuda.choose_gemm(call))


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
def load_module(path: str) -> ModuleType:
    """A module of this package. `import_module` alone would cost microseconds on every call."""
    return importlib.import_module(f".{path}", __package__)


@functools.cache
def load(backend: str) -> Any:
    """A back end is imported on first use, so that importing moe_ops needs neither Triton nor an extension."""
    path, _, member = BACKENDS[backend].module.partition(":")
    module = load_module(path)
    return getattr(module, member) if member else module


def general_backend(device: torch.device) -> ModuleType:
    """The back end of `route`, `sort_tokens` and `combine`."""
    return load("triton") if device.type == "cuda" else reference


def backward_backend(grad: torch.Tensor, forced: str = "auto") -> ModuleType:
    """The back end of the steps in `gradients.py`."""
    if forced == "triton" and grad.dtype != torch.float64:
        return load("triton")
    if forced == "torch" or grad.dtype == torch.float64 or grad.device.type != "cuda":
        return reference
    return load("triton") if lacks_hopper_kernels(grad.device) else load_module("cuda.backward")
