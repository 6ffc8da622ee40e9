"""Which back end serves a call. The choice depends on shapes, types and the device, never on tensor data."""

import importlib
import importlib.util
import math
from types import ModuleType
from typing import NamedTuple

import torch

from .. import tuning
from ..contract import ExpertsCall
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


def choose(call: ExpertsCall) -> Choice:
    if call.backend != "auto":
        if reason := _declines(call.backend, call):
            raise ValueError(f"backend '{call.backend}' declines this call: {reason}")
        return Choice(call.backend, "the call asks for it")
    if call.hidden_states.device.type != "cuda":
        return Choice("torch", f"the tensors are on {call.hidden_states.device.type}")
    if reason := streaming.declines(call):
        return Choice("triton", f"the CUDA kernels decline: {reason}")
    if (tuned := tuning.lookup(call)) and not _declines(tuned.backend, call):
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


def _declines(backend: str, call: ExpertsCall) -> str | None:
    if backend == "streaming" and call.batch_invariant:
        return "the order of its sums depends on the batch"
    return load(backend).declines(call) if backend in ("streaming", "hopper") else None


def availability() -> dict[str, str | None]:
    """For each back end, why it cannot run on the current device, or None."""
    if not torch.cuda.is_available():
        no_gpu, missing = "there is no GPU", extension.why_missing()
        no_cuda = f"{no_gpu}, and {missing}" if missing else no_gpu
        return {"torch": None, "triton": no_gpu, "streaming": no_cuda, "hopper": no_cuda}
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = extension.describe(device)
    return {
        "torch": None,
        "triton": None if importlib.util.find_spec("triton") else "Triton is not installed",
        "streaming": gpu if isinstance(gpu, str) else None,
        "hopper": hopper.lacks_kernel(device),
    }


def load(backend: str) -> ModuleType:
    """Triton is imported on first use, so that importing moe_ops does not need it."""
    known = {"torch": reference, "streaming": streaming, "hopper": hopper}
    return known.get(backend) or importlib.import_module(".triton", __package__)


def general_backend(device: torch.device) -> ModuleType:
    """The back end of `route`, `sort_tokens`, `grouped_mm` and `combine`."""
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
