"""The compiled module, and what it can do on a device."""

import functools
import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..planning import limits_to_plan_for

_PACKAGE = __name__.rsplit(".", 3)[0]

Target = Any  # `_C.Target`: a device's limits, and the planner's tuned numbers


@functools.cache
def library() -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}._C")


def why_missing() -> str | None:
    try:
        if hasattr(library(), "compiled_architecture"):
            return None
        cause = "it was built without CUDA"
    except ImportError as error:
        cause = str(error)
    record = Path(__file__).parents[2] / "_build_error.txt"
    return f"the CUDA extension is missing: {record.read_text().strip() if record.exists() else cause}"


@functools.cache
def describe(device: torch.device) -> Target | str:
    """What to plan for, or why the extension cannot run there. If it should have, that also gives one warning."""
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
                architecture = library().compiled_architecture()
        except RuntimeError as error:
            reason = f"the CUDA extension does not run on {gpu.name}: {error}"
        else:
            capability, shared_bytes = limits_to_plan_for(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
            limits = library().Device(
                capability=capability,
                architecture=min(architecture, capability),
                num_sms=gpu.multi_processor_count,
                shared_bytes=shared_bytes,
                has_hopper_kernels=capability == 90 and library().has_hopper_kernels,
            )
            return library().Target(limits)
    _warn(reason)
    return reason


def lacks_hopper_kernels(device: torch.device) -> str | None:
    target = describe(device)
    return target if isinstance(target, str) else library().lacks(library().Family.hopper, target.device)


@functools.cache
def _warn(reason: str) -> None:
    warnings.warn(f"moe_ops falls back on its slower Triton kernels, because {reason}", stacklevel=2)
