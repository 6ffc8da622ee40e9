"""What every launcher needs: the device's limits, and a launch on the right device."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from ..planning import limits_to_plan_for
from .tiles import Device


@functools.cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        if not triton.knobs.runtime.interpret:
            raise ValueError(
                f"backend 'triton' needs tensors on a GPU, or TRITON_INTERPRET=1, but they are on {device}"
            )
        return Device("interpreter", 90, 227 * 1024)
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device(properties.name, 0, properties.shared_memory_per_block)
    capability = 10 * properties.major + properties.minor
    return Device(properties.name, *limits_to_plan_for(capability, properties.shared_memory_per_block_optin))


def can_use_tma(*tensors: Tensor) -> bool:
    """Whether the tensor memory accelerator, which came with Hopper, can move tiles of these 16-bit tensors."""
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if tensor.element_size() != 2 or inner != 1 or 0 in outer or math.gcd(tensor.data_ptr() // 2, *outer) % 8:
            return False
    return describe_device(tensors[0].device).capability >= 90


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument. Grids have one dimension, since the others end at 65,535."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():  # the guard costs more than this test
        with torch.cuda.device_of(first):
            launch(kernel, programs, first, *arguments, **options)
    elif programs:
        kernel[(programs,)](first, *arguments, **options)


def cdiv(size: int, block: int) -> int:
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The least that holds `size`. Triton's own helpers cost microseconds when called on the host."""
    return 1 << max(size - 1, 0).bit_length()
