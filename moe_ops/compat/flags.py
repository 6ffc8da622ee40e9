"""From a flag for each quantisation scheme, and the tensors that go with it, to one projection's format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..contract import FLOATS, check_optional, check_tensor
from ..functional import AnyWeight
from ..quant import QuantizedWeight
from .cache import converted
from .integers import integer_weight, unpack_fields


def from_wna16(
    w: Tensor, scale: Tensor, zp: Tensor | None = None, num_bits: int = 4, name: str = "w"
) -> QuantizedWeight:
    """One projection in vLLM's W4A16 or W8A16 layout, in that of moe_ops. Zero points are packed along N."""
    if num_bits not in (4, 8):
        raise ValueError(f"num_bits must be 4 or 8, but is {num_bits}")
    check_tensor(name, w, ("experts", "outputs", "inputs * bits / 8"), (torch.uint8,), w.device)
    (experts, rows), columns = w.shape[:2], w.shape[2] * 8 // num_bits
    check_tensor(f"{name}_scale", scale, (experts, rows, "groups"), FLOATS[:3], w.device)
    groups = scale.shape[2]
    if not groups or columns % groups:
        raise ValueError(f"{name}_scale has {groups} groups, which do not divide the {columns} inputs of {name}")
    check_optional(f"{name}_zp", zp, (experts, rows * num_bits // 8, groups), (torch.uint8,), w.device)
    zp = None if zp is None else unpack_fields(zp.mT, num_bits)
    return integer_weight(num_bits, columns, lambda expert: unpack_fields(w[expert], num_bits), scale.mT, zp)


def translate(
    name: str,
    w: AnyWeight,
    scale: Tensor | None,
    zp: Tensor | None,
    input_scale: Tensor | None,
    flag: str | None,
    block_shape: Sequence[int] | None,
    per_channel_quant: bool,
) -> tuple[AnyWeight, dict[str, Any]]:
    """The weight for `fused_experts`, and the options that describe it. `flag` is the one that is set, if any."""
    input_name = f"a{name[1:]}_scale"
    given = {f"{name}_scale": scale, f"{name}_zp": zp, input_name: input_scale, "block_shape": block_shape}

    def allow(case: str, *arguments: str) -> None:
        for argument, value in given.items():
            if value is not None and argument not in arguments:
                raise ValueError(f"{argument} cannot be honoured {case}")

    if not isinstance(w, Tensor):
        allow(f"when {name} is a QuantizedWeight", "block_shape")
        return w, {}
    if flag is None:
        allow("without use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16 or use_int4_w4a16")
        return w, {}
    if scale is None:
        raise ValueError(f"{flag} needs {name}_scale")
    if block_shape is not None and len(block_shape) != 2:
        raise ValueError(f"block_shape must have two sizes, but is {list(block_shape)}")

    if flag == "use_int4_w4a16" or (flag == "use_int8_w8a16" and w.dtype == torch.uint8):
        allow(f"with {flag}", f"{name}_scale", f"{name}_zp", "block_shape")
        weight = converted(from_wna16, w, scale, zp, 4 if flag == "use_int4_w4a16" else 8, name)
        found = [0, weight.columns // scale.shape[2]]
        if block_shape is not None and list(block_shape) != found:
            raise ValueError(f"block_shape is {list(block_shape)}, but the groups of {name}_scale make it {found}")
        return weight, {}

    # The other schemes' codes are used as they are stored.
    if flag == "use_fp8_w8a8":
        allow(f"with {flag}", f"{name}_scale", input_name, "block_shape")
        blocks = "" if block_shape is None else f"-b{block_shape[0]}x{block_shape[1]}"
        dynamic = "group" if blocks else "token" if per_channel_quant else "tensor"
        format = f"fp8{blocks}-{dynamic if input_scale is None else 'static'}"
    else:
        allow(f"with {flag} on signed weights", f"{name}_scale")
        format = "int8-token" if flag == "use_int8_w8a8" else "int8"
    if block_shape is not None:
        scale = scale.float()
    elif torch.compiler.is_compiling():  # too small to be worth a break in the graph
        scale = _by_row(scale, w.shape[0], w.shape[1], name)
    else:
        scale = converted(_by_row, scale, w.shape[0], w.shape[1], name)
    return w, {f"{name}_format": format, f"{name}_scale": scale, input_name: input_scale}


def _by_row(scale: Tensor, experts: int, rows: int, name: str) -> Tensor:
    """Scales for each expert, for its gate and its up, or for each row, as [E, 1, N]."""
    parts = scale.numel() // experts
    if scale.shape[:1] != (experts,) or parts not in (1, 2, rows) or scale.shape[2:] not in ((), (1,)):
        raise ValueError(
            f"{name}_scale must have 1, 2 or {rows} values for each of {experts} experts, or else needs a "
            f"block_shape, but is {list(scale.shape)}"
        )
    return scale.float().reshape(experts, 1, parts).repeat_interleave(rows // parts, 2)
