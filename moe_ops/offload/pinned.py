"""Pinned host memory that kernels read directly.

It comes from the CUDA driver, because torch's pinned allocator rounds each size up to a power of two and never gives
memory back.
"""

import ctypes
import functools
import weakref

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 0x3  # CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP


def check_device(device: torch.device | str) -> torch.device:
    """The device, with its index."""
    device = torch.device(device)
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise ValueError(f"an expert cache must be on a CUDA device, but device is {device}")
    if not torch.cuda.is_available() or torch.version.hip:
        raise RuntimeError(
            "an expert cache needs an NVIDIA GPU with CUDA, but torch finds none: run the experts on the CPU"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def pin(tensor: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A contiguous copy in host memory, and the same memory as a tensor of `device`."""
    if device.type == "cpu":
        copy = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
        return copy, copy
    with torch.cuda.device(device):
        memory = _allocate(tensor.nbytes)
        views = torch.frombuffer(memory, dtype=torch.uint8), torch.as_tensor(_Mapped(memory), device=device)
    host, mapped = (view.view(tensor.dtype).view(tensor.shape).data for view in views)
    return host.copy_(tensor.detach()), mapped


class _Mapped:
    """Under unified addressing, pinned memory has the same address on the GPU."""

    def __init__(self, memory: ctypes.Array[ctypes.c_uint8]) -> None:
        self.memory = memory
        address = ctypes.addressof(memory)
        self.__cuda_array_interface__ = {
            "shape": (len(memory),),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _allocate(size: int) -> ctypes.Array[ctypes.c_uint8]:
    torch.cuda.synchronize()  # which makes the device's context current on this thread
    address = ctypes.c_void_p()
    status = _driver().cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    if status or not address.value:
        raise RuntimeError(
            f"cannot pin {size:,} more bytes of host memory (CUDA error {status}). An expert cache needs all experts "
            "in RAM that can be locked: free some, raise the container's limit or `ulimit -l`, or quantise the experts"
        )
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(memory, _driver().cuMemFreeHost, address).atexit = False  # freeing waits for the GPU's reads
    return memory


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
