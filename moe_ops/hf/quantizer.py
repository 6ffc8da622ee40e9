"""The hook that transformers offers between building a model and loading it. We use it to keep the experts empty."""

from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .forward import NAME, projections
from .layout import find_experts
from .llama4 import route_llama4


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    """Marks a model whose experts are packed. `layer_bytes` is about what one layer's experts take."""

    def __init__(self, layer_bytes: int = 0, **unused: Any) -> None:
        self.quant_method, self.layer_bytes = NAME, layer_bytes  # type: ignore[assignment]


@register_quantizer(NAME)
class PackedQuantizer(HfQuantizer):
    quantization_config: PackedConfig
    is_trainable = is_compileable = True

    def is_serializable(self, *unused: Any, **also_unused: Any) -> bool:
        return True

    def validate_environment(self, *arguments: Any, **options: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this model's experts are packed by moe_ops: load it with moe_ops.hf.from_pretrained")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        """Put a buffer of the packed size in place of each layer's weights, for `device_map` to weigh and place."""
        route_llama4(model)
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        for module in find_experts(model).values():
            for projection in projections(module):
                for name in (projection, f"{projection}_bias"):
                    if hasattr(module, name):
                        delattr(module, name)
                        setattr(module, name, torch.empty(0))  # a few models initialise these from the parent
            room = torch.empty(self.quantization_config.layer_bytes, dtype=torch.uint8)
            module.register_buffer("room", room, persistent=False)
            module._is_hf_initialized = True
