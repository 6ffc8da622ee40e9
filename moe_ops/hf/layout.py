"""The memory order of dense expert weights.

The CUDA kernels need a weight's inputs contiguous, but gpt-oss and Llama 4 hold theirs transposed. We can reorder such
a parameter in memory and keep its shape and values. But fused optimisers, FSDP and DDP's buckets take a parameter, its
gradient and its state as flat memory, and a checkpoint's optimiser state has the order of whoever wrote it. So a weight
is reordered only for inference, and goes back for good once it is trained.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

_owners = WeakIdKeyDictionary()  # of each weight that we may have moved, a weak reference to its module
_optimizer_hooks: list[Any] = []


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that call `experts_forward`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def lay_out(model: nn.Module) -> None:
    """Move dense expert weights to the layout of the CUDA kernels. Shapes and values stay the same.

    An eager call on a GPU does this by itself, so call it only before a first call that is compiled. Weights that are
    being trained stay as they are.
    """
    for module in find_experts(model).values():
        for name in projections(module):
            weight = getattr(module, name)
            if type(weight) is nn.Parameter:
                _owners[weight] = weakref.ref(module)
                _move(module, weight, module.is_transposed and not _is_trained(module, weight))


def settle(module: Any, weight: Tensor) -> None:
    """Give a transposed weight the order that suits the call that is about to use it."""
    if weight.requires_grad and torch.is_grad_enabled():
        _watch_optimizers()
    if torch.compiler.is_compiling() or type(weight) is not nn.Parameter or may_be_sharded():
        return
    _owners[weight] = weakref.ref(module)
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():
        module._is_in_a_graph = True
    elif _is_trained(module, weight):
        _move(module, weight, False)
    elif weight.is_cuda:  # the CPU kernels read any layout
        _move(module, weight, True)


def may_be_sharded() -> bool:
    """FSDP manages its parameters' memory, so they are left as they are wherever it could be in use."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_trained(module: Any, weight: Tensor) -> bool:
    return module.__dict__.get("_has_been_stepped", False) or (module.training and weight.requires_grad)


def _move(module: Any, weight: Tensor, transposes: bool) -> None:
    rows = weight.data.mT if transposes else weight.data
    if not rows.is_contiguous() and not weight.is_meta and not module.__dict__.get("_is_in_a_graph"):
        with torch.inference_mode(weight.is_inference()):
            weight.data = rows.contiguous().mT if transposes else rows.contiguous()


@torch.compiler.assume_constant_result  # so that a compiled model does it too, while it is traced
def _watch_optimizers() -> bool:
    """Nothing leads from a parameter to its optimiser, so from the first gradient on we look at every step."""
    if not _optimizer_hooks:
        _optimizer_hooks.append(register_optimizer_step_pre_hook(_before_step))
    return True


@torch.no_grad()
def _before_step(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
    """Put our weights back, and give a stack's gradient and state the order of the stack."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.ndim != 3 or weight.grad is None or type(weight) is not nn.Parameter:
                continue
            if weight in _owners and (module := _owners[weight]()) is not None:
                module._has_been_stepped = True
                _move(module, weight, False)
            weight.grad = _ordered_like(weight, weight.grad)
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                state[name] = _ordered_like(weight, value)


def _ordered_like(weight: Tensor, value: Any) -> Any:
    if type(value) is not Tensor or value.shape != weight.shape or value.is_sparse or value.stride() == weight.stride():
        return value
    is_swapped = (value.is_contiguous(), value.mT.is_contiguous()) == (
        weight.mT.is_contiguous(),
        weight.is_contiguous(),
    )
    return torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value) if is_swapped else value
