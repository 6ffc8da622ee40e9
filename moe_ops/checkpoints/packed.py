"""Weights that moe_ops has packed and saved. They are copied as they are."""

from collections.abc import Sequence

from ..quant import QuantizedWeight
from ..quant.weight import TENSORS
from .files import Checkpoint
from .linear import Device, gather

HEADER = "_extra_state"
_OF_ALL_EXPERTS = (HEADER, "input_scale")
_OF_THE_LINEAR = ("bias", "weight")  # the second is the stand-in that stops transformers alone from loading the folder


def is_packed(keys: dict[str, str]) -> bool:
    return HEADER in keys or "values" in keys


def read_packed(
    checkpoint: Checkpoint, name: str, keys: dict[str, str], ids: Sequence[int] | None, device: Device
) -> QuantizedWeight:
    """`ids` are the experts to read, or None for all."""
    for suffix, key in keys.items():
        if suffix not in (HEADER, *TENSORS, *_OF_THE_LINEAR):
            raise ValueError(f"cannot read {name}: {key} is no part of a packed weight")
    state = {f"{name}.{suffix}": checkpoint.tensor(key) for suffix, key in keys.items() if suffix not in _OF_THE_LINEAR}
    QuantizedWeight.from_state_dict(state, f"{name}.")  # its checks read no data
    for key, tensor in state.items():
        if ids is None or key.endswith(_OF_ALL_EXPERTS):
            state[key] = tensor if key.endswith(HEADER) else tensor.to(device, copy=True)
        else:
            state[key] = gather([tensor[expert] for expert in ids], device)
    return QuantizedWeight.from_state_dict(state, f"{name}.")
