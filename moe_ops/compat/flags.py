"""From a flag for each quantisation scheme, and the tensors that go with it, to the arguments of `fused_experts`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import FLOATS, check_tensor
from ..functional import AnyWeight
from . import wna16
from .integers import describe

FLAGS = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")


class Scheme(NamedTuple):
    """What the two projections share."""

    flag: str | None  # the one that is set
    block_shape: Sequence[int] | None
    per_channel_quant: bool
    topk_ids: Tensor
    expert_map: Tensor | None


class Projection(NamedTuple):
    weight: AnyWeight
    options: dict[str, Any]  # of `fused_experts`, which describe the weight
    permutes_inputs: bool = False  # it takes hidden states that went through `wna16.permute_inputs`


def translate(
    name: str,
    w: AnyWeight,
    scale: Tensor | None,
    zp: Tensor | None,
    input_scale: Tensor | None,
    scheme: Scheme,
    interleaved: bool = False,
) -> Projection:
    """Nothing is kept between calls, so a call always sees what the caller's tensors hold."""
    flag, block_shape = scheme.flag, scheme.block_shape
    input_name = f"a{name[1:]}_scale"
    given = {f"{name}_scale": scale, f"{name}_zp": zp, input_name: input_scale, "block_shape": block_shape}

    def allow(case: str, *arguments: str) -> None:
        for argument, value in given.items():
            if value is not None and argument not in arguments:
                raise ValueError(f"{argument} cannot be honoured {case}")

    if not isinstance(w, Tensor):
        allow(f"when {name} is a QuantizedWeight", "block_shape")
        return Projection(w, {})
    if flag is None:
        allow("without use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16 or use_int4_w4a16")
        return Projection(w, {})
    if scale is None:
        raise ValueError(f"{flag} needs {name}_scale")
    if block_shape is not None and len(block_shape) != 2:
        raise ValueError(f"block_shape must have two sizes, but is {list(block_shape)}")
    if flag == "use_int4_w4a16" or (flag == "use_int8_w8a16" and w.dtype == torch.uint8):
        allow(f"with {flag}", f"{name}_scale", f"{name}_zp", "block_shape")
        return _translate_wna16(name, w, scale, zp, scheme)

    # The other schemes' codes are used as they are stored.
    if flag == "use_int8_w8a16":
        allow(f"with {flag} on signed weights", f"{name}_scale")
    else:
        allow(f"with {flag}", f"{name}_scale", input_name, "block_shape")
    if block_shape is None:
        scale = _by_row(name, scale.detach(), w, interleaved)
    elif min(block_shape) < 1:
        raise ValueError(f"block_shape must be positive with {flag}, but is {list(block_shape)}")

    options: dict[str, Any] = {}
    if flag == "use_fp8_w8a8":
        blocks = "" if block_shape is None else f"-b{block_shape[0]}x{block_shape[1]}"
        dynamic = "group" if blocks else "token" if scheme.per_channel_quant else "tensor"
        format = f"fp8{blocks}-{dynamic if input_scale is None else 'static'}"
        scale = scale.float()
        options[input_name] = input_scale
    elif block_shape is None:  # a scale for each token is finer than a static one, and takes its place
        format = "int8-token" if flag == "use_int8_w8a8" else "int8"
    else:
        format = f"int8-g{block_shape[1]}"
        scale = _by_group(name, scale.detach(), w, block_shape)
    return Projection(w, {**options, f"{name}_format": format, f"{name}_scale": scale})


def _translate_wna16(name: str, w: Tensor, scale: Tensor, zp: Tensor | None, scheme: Scheme) -> Projection:
    bits = 4 if scheme.flag == "use_int4_w4a16" else 8
    columns = wna16.check_wna16(name, w, scale, zp, bits)
    found = [0, columns // scale.shape[2]]
    if scheme.block_shape is not None and list(scheme.block_shape) != found:
        raise ValueError(f"block_shape is {list(scheme.block_shape)}, but the groups of {name}_scale make it {found}")
    in_place = name == "w1" and wna16.can_read_in_place(w, scale, bits)
    weight = wna16.read_wna16(w, scale, zp, bits, scheme.topk_ids, scheme.expert_map, in_place)
    return Projection(weight.values, describe(name, weight), in_place)


def _by_row(name: str, scale: Tensor, w: Tensor, interleaved: bool) -> Tensor:
    """Scales for each expert, for its gate and its up, or for each row, as [E, 1, N]."""
    experts, rows = w.shape[:2]
    parts = scale.numel() // experts
    counts = (1, 2, rows) if name == "w1" and rows % 2 == 0 else (1, rows)
    if scale.shape[:1] != (experts,) or parts not in counts or scale.shape[2:] not in ((), (1,)):
        raise ValueError(
            f"{name}_scale must have {' or '.join(map(str, counts))} values for each of {experts} experts, or else "
            f"needs a block_shape, but is {list(scale.shape)}"
        )
    spread = scale.float().reshape(experts, parts, 1).expand(-1, -1, rows // parts)
    return (spread.mT if interleaved else spread).reshape(experts, 1, rows).contiguous()


def _by_group(name: str, scale: Tensor, w: Tensor, block_shape: Sequence[int]) -> Tensor:
    """Scales for each block, as [E, groups, N]."""
    experts, rows, columns = w.shape
    height, width = block_shape
    grid = experts, (rows + height - 1) // height, (columns + width - 1) // width
    check_tensor(f"{name}_scale", scale, grid, FLOATS[:3], w.device)
    return scale.mT.repeat_interleave(height, 2)[..., :rows].contiguous()
