"""Which back end serves a call. The choice depends on shapes, types and the device, never on tensor data."""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch

from ..contract import ExpertsCall
from . import cpu


class Choice(NamedTuple):
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


def choose(call: ExpertsCall) -> Choice:
    if call.backend != "auto":
        return Choice(call.backend, "the call asks for it")
    if call.hidden_states.device.type != "cuda":
        return Choice("torch", f"the tensors are on {call.hidden_states.device.type}")
    return Choice("triton", "it takes any shape")


def load(backend: str) -> ModuleType:
    """Back ends are imported on first use, so that importing moe_ops needs neither Triton nor the extension."""
    path = {"torch": "cpu", "triton": "triton"}.get(backend, f"cuda.{backend}")
    return importlib.import_module(f".{path}", __package__)


def general_backend(device: torch.device) -> ModuleType:
    """The back end of `route`, `sort_tokens`, `grouped_mm` and `combine`."""
    return load("triton") if device.type == "cuda" else cpu
