"""transformers models on moe_ops. Importing this registers `experts_implementation="moe_ops"`."""

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .exporting import export
from .forward import NAME, experts_forward
from .generation import capture
from .layout import lay_out
from .loading import from_pretrained
from .preparation import prepare
from .quantizer import MoeOpsConfig

ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)

__all__ = ["MoeOpsConfig", "capture", "export", "from_pretrained", "lay_out", "prepare"]
