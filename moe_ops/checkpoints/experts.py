"""What `Experts.from_pretrained` reads: a layer's weights, and the options that the model's config gives."""

import os
import re
from collections.abc import Sequence
from typing import Any

from ..contract import bind_activation
from .config import experts_config, experts_options, family_of
from .files import HUB_OPTIONS, Checkpoint
from .layer import Layer, Weights
from .linear import Device

_OF_THE_ROUTER = re.compile(r"\.e_score_correction_bias$")  # Laguna keeps it among the experts


def read_experts(
    source: str | os.PathLike[str],
    prefix: str,
    experts: Sequence[int] | None,
    tensor_parallel: tuple[int, int],
    device: Device,
    options: dict[str, Any],
) -> tuple[Weights, dict[str, Any]]:
    checkpoint = Checkpoint(source, **{name: options.pop(name) for name in HUB_OPTIONS if name in options})
    config = experts_config(checkpoint.config, prefix)
    options = experts_options(config, options)
    activation = bind_activation(options["activation"])
    layer = Layer(checkpoint, prefix, activation.formula.is_gated, is_interleaved=options.pop("interleaved", None))
    for key in layer.other_keys:
        if not _OF_THE_ROUTER.search(key):
            raise ValueError(
                f"{key} belongs to the experts, and Experts has no use for it: "
                "moe_ops.hf.from_pretrained runs the model's own code"
            )
    if layer.is_interleaved != activation.formula.interleaved:
        options["interleaved"] = layer.is_interleaved
    needs_bias = family_of(config).has_bias
    weights = layer.read(
        experts, tensor_parallel, interleaved=layer.is_interleaved, needs_bias=needs_bias, device=device
    )
    return weights, options
