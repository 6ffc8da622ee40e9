"""`prepare`: what a loaded model needs beyond `experts_implementation="moe_ops"`."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..quant import QuantizedWeight
from .adapters import admit_adapters
from .blocks import fuse_blocks
from .layout import find_experts
from .linear import DenseLinear, PackedLinear, is_faster_on_the_cpu
from .norms import fuse_norms


def prepare(model: Any, batch_invariant: bool = False) -> Any:
    """Run each MoE block that is recognised as one `fused_moe`, and return `model`. `from_pretrained` calls this.

    With `batch_invariant`, MoE blocks and linears give a token the same bits in any batch.
    """
    experts = find_experts(model).values()
    if not experts:
        raise ValueError(f"{type(model).__name__} has no experts that take an experts_implementation")
    for module in model.modules():
        if isinstance(module, PackedLinear):
            module.like = module.like.to(model.dtype)
        elif type(module) is nn.Linear and (batch_invariant or is_faster_on_the_cpu(module.weight)):
            DenseLinear.mix_into(module)
        if batch_invariant and (isinstance(module, PackedLinear | DenseLinear) or hasattr(module, "is_concatenated")):
            module.batch_invariant = True
        if isinstance(module, PreTrainedModel) and any(isinstance(m, QuantizedWeight) for m in module.modules()):
            vars(module)["num_parameters"] = functools.partial(_num_parameters, _contents(module))
    admit_adapters(model)
    fuse_norms(model)
    fuse_blocks(model)
    return model


def _contents(model: nn.Module) -> nn.Module:
    """A live view of a model. The model itself would make a cycle, and `del model` would then free no memory."""
    view = nn.Module()
    vars(view).update(_modules=model._modules, _parameters=model._parameters)
    return view


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    dense = PreTrainedModel.num_parameters(model, only_trainable, exclude_embeddings)
    packed = sum(module.shape.numel() for module in model.modules() if isinstance(module, QuantizedWeight))
    return dense if only_trainable else dense + packed
