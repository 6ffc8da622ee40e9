"""The memory order of dense expert weights.

The CUDA kernels need a weight's inputs contiguous, but gpt-oss and Llama 4 hold theirs transposed. We can reorder such
a parameter in memory and keep its shape and values. But fused optimisers, FSDP and DDP's buckets take a parameter, its
gradient and its state as flat memory, and a checkpoint's optimiser state has the order of whoever wrote it. So a weight
is reordered only for inference, and goes back for good before it gets its first gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that call `experts_forward`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def lay_out(model: nn.Module, training: bool = False) -> None:
    """Move dense expert weights to the layout of the CUDA kernels, or with `training` back to transformers' own.

    Shapes and values stay the same. An eager call on a GPU does either by itself, so this is for a model whose first
    call of that kind is compiled. Weights that are being trained stay as they are.
    """
    for module in find_experts(model).values():
        vars(module).pop("_is_in_a_graph", None)
        if training:
            module._is_trained = True
        for name in projections(module):
            weight = getattr(module, name)
            if type(weight) is nn.Parameter:
                _move(weight, module.is_transposed and not training and _may_reorder(module, weight))


def settle(module: Any, weight: Tensor) -> None:
    """Give a transposed weight the order that suits the call that is about to use it."""
    needs_gradient = weight.requires_grad and torch.is_grad_enabled()
    if torch.compiler.is_compiling():
        if needs_gradient and isinstance(weight, nn.Parameter) and not weight.is_contiguous():
            _restore_outside_the_graph(module, weight)
    elif type(weight) is not nn.Parameter:
        pass
    elif needs_gradient:
        _restore(module, weight)
    elif not weight.is_cuda:  # the CPU kernels read any layout
        pass
    elif torch.cuda.is_current_stream_capturing():
        module._is_in_a_graph = True
    elif weight.is_contiguous() and _may_reorder(module, weight):
        is_held_in_place = may_be_sharded() or module.__dict__.get("_is_in_a_graph")
        if not is_held_in_place:
            _move(weight, True)


def may_be_sharded() -> bool:
    """FSDP manages its parameters' memory, so they are left as they are wherever it could be in use."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _may_reorder(module: Any, weight: Tensor) -> bool:
    is_trained = module.__dict__.get("_is_trained") or weight.grad is not None
    return not is_trained and not (module.training and weight.requires_grad)


def _restore(module: Any, weight: Tensor) -> None:
    if not weight.is_contiguous():
        if module.__dict__.get("_is_in_a_graph"):
            raise RuntimeError(
                "training needs these transposed expert weights back in transformers' layout, but a CUDA graph has "
                "captured them where they are: call moe_ops.hf.lay_out(model, training=True), and capture it again"
            )
        _move(weight, False)
    module.__dict__["_is_trained"] = True


_restore_outside_the_graph = torch.compiler.disable(
    _restore, reason="expert weights must leave their inference layout: call moe_ops.hf.lay_out(model, training=True)"
)


def _move(weight: Tensor, transposes: bool) -> None:
    rows = weight.data.mT if transposes else weight.data
    if not weight.is_meta and not rows.is_contiguous():
        with torch.inference_mode(weight.is_inference()):
            rows = rows.clone(memory_format=torch.contiguous_format)
            weight.data = rows.mT if transposes else rows
