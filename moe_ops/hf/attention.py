"""The attention of a captured decode step.

With a mask, which a static cache always needs, transformers copies the whole cache once for each query head that
shares it. That costs more than the experts, and grows with the cache's capacity.
"""

import copy
import sys
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "moe_ops_decode"
MAX_HEAD_BYTES = 512  # a split's keys and values then fit in shared memory
# Options that the mask expresses already, or that only pass through on their way to other attention functions.
_IGNORED = {"sliding_window", "is_causal", "position_ids", "use_cache", "output_attentions", "output_router_logits"}
_IGNORED |= {"output_hidden_states", "return_dict", "logits_to_keep"}


@torch.library.custom_op("moe_hf::attend", mutates_args=())
def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
    from .attention_kernels import attend  # it needs Triton

    with torch.cuda.device_of(query):
        return attend(query, keys, values, mask, sinks, scale)


@_attend.register_fake
def _(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
    return query.new_empty((query.shape[0], 1, query.shape[1], values.shape[3]))


@torch.library.custom_op("moe_hf::materialize", mutates_args=())
def _materialize(mask: Tensor) -> Tensor:
    """Inductor would otherwise compute the mask again for each layer, in a launch of its own."""
    return mask.clone(memory_format=torch.contiguous_format)


_materialize.register_fake(lambda mask: mask.new_empty(mask.shape))


def _mask(**options: Any) -> Tensor | None:
    mask = sdpa_mask(**options)
    return None if mask is None else _materialize(mask)


def use_decode_attention(model: nn.Module) -> None:
    """Switch a `stand_in` of the user's model over, by giving it configs of its own."""
    transformers.AttentionInterface.register(NAME, _attention_forward)
    transformers.AttentionMaskInterface.register(NAME, _mask)
    copies: dict[int, Any] = {}
    modules: list[Any] = [
        m for m in model.modules() if isinstance(vars(m).get("config"), transformers.PreTrainedConfig)
    ]
    for module in modules:
        original = module.config._attn_implementation
        module.config = copy.deepcopy(module.config, copies)
        module.falls_back_to_eager = original != "sdpa"  # which ignores options that the others honour
    for module in modules:
        module.config._attn_implementation_internal = NAME


def _attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    mask, scale = attention_mask, options.get("scaling")
    others = {name for name, option in options.items() if option is not None} - _IGNORED
    if (
        others <= {"scaling", "dropout", "s_aux"}
        and scale is not None
        and not options.get("dropout")
        and mask is not None
        and mask.dtype == torch.bool
        and mask.shape[1:] == (1, 1, key.shape[2])
        and query.shape[2] == 1
        and query.dtype == key.dtype == value.dtype != torch.float64
        and max(key.shape[3], value.shape[3]) * key.element_size() <= MAX_HEAD_BYTES
    ):
        return _attend(query, key, value, mask, options.get("s_aux"), scale), None
    if not module.falls_back_to_eager:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, mask, **options)
