"""transformers models on moe_ops. Importing this registers `experts_implementation="moe_ops"`."""

from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .forward import NAME, experts_forward
from .generation import capture
from .layout import lay_out, lay_out_on_load
from .loading import from_pretrained

ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
register_module_parameter_registration_hook(lay_out_on_load)  # transformers has no hook for a finished load

__all__ = ["capture", "from_pretrained", "lay_out"]
