"""Dense expert weights in the memory layout that the CUDA kernels take: inputs contiguous, on a 16-byte boundary.

gpt-oss and Llama 4 hold theirs transposed, and a mapped file aligns them to 8 bytes only. Weights move as they are
loaded, and never during a forward pass: by then an optimiser or a captured graph may depend on where they lie.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .forward import NAME, projections


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that call `experts_forward`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def lay_out(model: nn.Module) -> None:
    """Move dense expert weights to the layout of the CUDA kernels. Shapes and values stay the same.

    Loading does this by itself. Call it on a model that was built from a config or switched to moe_ops later, before
    making an optimiser or capturing a graph.
    """
    for module in find_experts(model).values():
        for name in projections(module):
            _move(getattr(module, name), module.is_transposed)


def lay_out_on_load(module: Any, name: str, weight: Tensor) -> None:
    """torch's hook for new parameters. Loading is when one takes the place of a parameter on the meta device."""
    # Every module comes here, half built, so its own __getattr__ must not run.
    if "is_concatenated" not in vars(module) or name not in projections(module):
        return
    is_loading = getattr(module._parameters.get(name), "is_meta", False)
    if is_loading and module.config._experts_implementation == NAME and not may_be_sharded():
        _move(weight, module.is_transposed)


def may_be_sharded() -> bool:
    """FSDP takes only contiguous parameters, so loading leaves them as they are wherever it could follow."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _move(weight: Any, is_transposed: bool) -> None:
    if type(weight) is nn.Parameter and not weight.is_meta:
        rows = weight.data.mT if is_transposed else weight.data
        if not rows.is_contiguous() or rows.data_ptr() % 16:
            with torch.inference_mode(weight.is_inference()):
                rows = rows.clone(memory_format=torch.contiguous_format)
                weight.data = rows.mT if is_transposed else rows
