"""The compiled module, and what it can do on a device."""

import functools
import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

_PACKAGE = __name__.rsplit(".", 3)[0]


class Device(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that a block can have
    architecture: int  # of the code that it runs, such as 80, which may be older than the GPU


@functools.cache
def library() -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}._C")


def why_missing() -> str | None:
    try:
        library()
    except ImportError as error:
        record = Path(__file__).parents[2] / "_build_error.txt"
        return f"the CUDA extension is missing: {record.read_text().strip() if record.exists() else error}"
    return None


@functools.cache
def describe(device: torch.device) -> Device | str:
    """The device, or why the extension cannot run there. If it should have, that is also a warning, given once."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}"
    if torch.version.hip:
        return "the GPU is not NVIDIA's"
    gpu: Any = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) < (7, 5):
        return f"{gpu.name} is older than Turing"
    reason = why_missing()
    if reason is None:
        try:
            with torch.cuda.device(device):
                code = library().compiled_architecture()
            return Device((gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin, code)
        except RuntimeError as error:
            reason = f"the CUDA extension does not run on {gpu.name}: {error}"
    _warn(reason)
    return reason


def device_of(tensor: torch.Tensor) -> Device:
    device = describe(tensor.device)
    assert isinstance(device, Device), device
    return device


@functools.cache
def _warn(reason: str) -> None:
    warnings.warn(f"moe_ops falls back on its slower Triton kernels, because {reason}", stacklevel=2)
