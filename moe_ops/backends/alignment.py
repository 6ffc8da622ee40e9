"""The one layout in which GPU kernels read and write rows: contiguous, and aligned for vectors of 16 bytes."""

from typing import Any

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def dense(tensor: Any) -> Any:
    """A tensor in that layout, copied if need be, or None. Triton would compile a kernel again for each other one."""
    return tensor if tensor is None or is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
