"""Round-to-nearest quantisers, one for each kind of code. Each takes one expert, so that memory stays small."""

import torch
from torch import Tensor

from ..contract import Format, parse_format
from .layout import E2M1, normalize_mxfp4, pack_codes, stack_experts
from .weight import QuantizedWeight

FP8_MAX = 448.0
TINY = torch.finfo(torch.float32).tiny
DEFAULT_FORMATS = {"int4": "int4-g128", "int8": "int8-g128", "fp8": "fp8-b128x128-group"}


@torch.no_grad()
def quantize(
    w: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    zero_point: bool | None = None,
    per_tensor: bool = False,
    input_scale: Tensor | float | None = None,
) -> QuantizedWeight:
    """Quantise weights [experts, rows, columns].

    `format` is a kind (`int4`, `int8`, `fp8`, `mxfp4`, `nvfp4`) or a full name such as `int8-token`. Alone, the
    integers take groups of 128 and `fp8` takes 128x128 blocks; `group_size=-1` gives a scale per row instead.
    `zero_point` is on for int4 and off for int8. `per_tensor` gives an expert's FP8 rows one scale, and
    `input_scale` is the activation scale of `fp8-static`.
    """
    if not (isinstance(w, Tensor) and isinstance(format, str)):
        raise TypeError(f"w must be a Tensor and format a name, but they are {type(w).__name__} and {format!r}")
    chosen = _choose_format(format, group_size, per_tensor)
    if w.dim() != 3 or not w.is_floating_point() or w.element_size() == 1 or w.numel() == 0:
        raise ValueError(f"w must be floats of shape [experts, rows, columns], but is {w.dtype} {list(w.shape)}")
    if zero_point and (chosen.kind not in ("int4", "int8") or chosen.activations):
        raise ValueError(f"zero_point has no meaning in {chosen}")
    if (input_scale is not None) != (chosen.activations == "static"):
        raise ValueError(f"input_scale goes with a static format such as fp8-static, and only there; this is {chosen}")
    if input_scale is not None and not 0 < float(input_scale) < torch.inf:
        raise ValueError(f"input_scale must be positive and finite, but is {float(input_scale)}")

    def round_expert(index: int) -> dict[str, Tensor]:
        if not (w.is_meta or w[index].isfinite().all()):
            raise ValueError(f"w has a NaN or an infinity in expert {index}")
        if chosen.kind in ("int4", "int8"):
            return _round_integers(w[index], chosen, chosen.kind == "int4" if zero_point is None else zero_point)
        real = w[index].float()
        return _round_fp8(real, chosen, per_tensor) if chosen.kind == "fp8" else _round_fp4(real, chosen)

    stacks = stack_experts(map(round_expert, range(len(w))), len(w))
    if input_scale is not None:
        stacks["input_scale"] = torch.tensor(float(input_scale), dtype=torch.float32, device=w.device)
    return QuantizedWeight(str(chosen), w.shape[2], **stacks)


def _choose_format(name: str, group_size: int | None, per_tensor: bool) -> Format:
    format = parse_format(DEFAULT_FORMATS.get(name, name) if group_size is None and not per_tensor else name)
    if format.kind == "dense":
        raise ValueError("format must name a quantised format, but is 'dense'")
    if per_tensor and (format.kind != "fp8" or format.group_size or group_size not in (None, -1)):
        raise ValueError(f"per_tensor is for FP8 without blocks, but format is {name!r}")
    if group_size is None or group_size == (format.group_size or -1):
        return format
    if name not in DEFAULT_FORMATS or group_size < 1:
        raise ValueError(f"group_size cannot be {group_size} in {name}")
    return parse_format(f"fp8-b{group_size}x{group_size}-group" if name == "fp8" else f"{name}-g{group_size}")


def in_groups(w: Tensor, size: int) -> Tensor:
    """[N, K] as [N, groups, size], with zeros after a short last group."""
    size = size or w.shape[1]
    return torch.nn.functional.pad(w, (0, -w.shape[1] % size)).unflatten(1, (-1, size))


def _round_integers(w: Tensor, format: Format, zero_point: bool) -> dict[str, Tensor]:
    low, high = (-8, 7) if format.kind == "int4" else (-128, 127)
    groups = in_groups(w.float(), format.group_size)
    least, most = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = (most - least) / (high - low) if zero_point else torch.maximum(most, -least) / high
    dtype = torch.float32 if not format.group_size else torch.float16 if w.dtype == torch.float16 else torch.bfloat16
    scale = step.to(dtype)
    step = scale.float().clamp(min=TINY)
    zero = (low - least / step).round().clamp(low, high) if zero_point else torch.zeros_like(step)
    codes = ((groups / step).round() + zero).clamp(low, high).flatten(1)[:, : w.shape[1]]
    if format.kind == "int4":
        tensors, zero = {"values": pack_codes(codes + 8)}, zero + 8
    else:
        tensors = {"values": codes.to(torch.int8)}
    tensors["scale"] = scale[..., 0].T
    if zero_point:
        tensors["zp"] = zero[..., 0].T.to(torch.int8)
    return tensors


def _round_fp8(w: Tensor, format: Format, per_tensor: bool) -> dict[str, Tensor]:
    groups = in_groups(w, format.group_size)
    by_row = (groups.abs().amax(2) / FP8_MAX).clamp(min=TINY)
    if format.block_rows:
        scale = in_groups(by_row.T, format.block_rows).amax(2).T
        by_row = scale.repeat_interleave(format.block_rows, 0)[: len(w)]
    else:
        by_row = by_row.amax().expand_as(by_row) if per_tensor else by_row
        scale = by_row.T
    values = (groups / by_row[..., None]).clamp(-FP8_MAX, FP8_MAX).flatten(1)[:, : w.shape[1]]
    return {"values": values.to(torch.float8_e4m3fn), "scale": scale}


def _round_fp4(w: Tensor, format: Format) -> dict[str, Tensor]:
    groups = in_groups(w, format.group_size)
    wanted = groups.abs().amax(2).T / E2M1[7]
    if format.kind == "mxfp4":
        exponents = (wanted.log2().ceil() + 127).clamp(1, 254)
        scale, global_scale = normalize_mxfp4(exponents.to(torch.uint8))
        step = torch.exp2(exponents - 127)
    else:
        global_scale = (wanted.amax(0) / FP8_MAX).clamp(min=TINY)
        scale = (wanted / global_scale).clamp(max=FP8_MAX).to(torch.float8_e4m3fn)
        step = (scale.float() * global_scale).clamp(min=TINY)
    scaled = (groups / step.T[..., None]).flatten(1)[:, : w.shape[1]]
    levels = torch.tensor(E2M1[:8], device=w.device)
    codes = torch.bucketize(scaled.abs().contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return {"values": pack_codes(codes + 8 * (scaled < 0)), "scale": scale, "global_scale": global_scale}
