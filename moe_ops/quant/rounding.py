"""Round-to-nearest quantisers, one for each kind of code. Each takes one expert, so that memory stays small."""

import torch
from torch import Tensor

from ..contract import Format, parse_format
from .clipping import choose_scale
from .layout import E2M1, normalize_mxfp4, pack_codes, stack_experts
from .weight import QuantizedWeight

FP8_MAX = 448.0
TINY = torch.finfo(torch.float32).tiny
DEFAULT_FORMATS = {"int4": "int4-g128", "int8": "int8-g128", "fp8": "fp8-b128x128-group"}
SYMMETRIC = "-sym"  # after a name, it stands for zero_point=False wherever a format is only a string

_HUGE = torch.finfo(torch.float32).max
_E2M1_MAX = E2M1[7]
# The scales that the search tries, as multiples of the one that just covers a group, which comes first. Eight of them
# come within 2% of the squared error that 32 give on Granite's experts.
_INT4_RATIOS = (1.0, 1.03, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)
_SYMMETRIC_INT4_RATIOS = (1.0, 0.94, 0.9, 0.875, 0.845, 0.815, 0.785, 0.75)  # from 7/8 down, the peak takes code -8
_NVFP4_RATIOS = (1.0, 0.92, 1.09, 1.33, 1.45, 1.58)  # around 1.5, the peak takes code 4 and leaves no gap up to 6
_MXFP4_RATIOS = (1.0, 0.5)
# e4m3 is normal down to 2^-14.8 of its largest value. A row further than this below its expert's peak would leave that.
_SHARED_GLOBAL_RANGE = 2.0**-12


@torch.no_grad()
def quantize(
    w: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    zero_point: bool | None = None,
    per_tensor: bool = False,
    input_scale: Tensor | float | None = None,
    search: bool = True,
) -> QuantizedWeight:
    """Quantise weights [experts, rows, columns].

    `format` is a kind (`int4`, `int8`, `fp8`, `mxfp4`, `nvfp4`) or a full name such as `int8-token`. Alone, the
    integers take groups of 128 and `fp8` takes 128x128 blocks; `group_size=-1` gives a scale per row instead.
    `zero_point` is on for int4, unless the name ends in `-sym`, and off for int8. `per_tensor` gives all of an expert's
    rows one FP8 scale or one NVFP4 global scale, and `input_scale` is the activation scale of `fp8-static`.
    `search` picks the clipping range of each 4-bit group for the least squared error. Without it nothing is clipped.
    """
    if not (isinstance(w, Tensor) and isinstance(format, str)):
        raise TypeError(f"w must be a Tensor and format a name, but they are {type(w).__name__} and {format!r}")
    chosen = _choose_format(format.removesuffix(SYMMETRIC), group_size, per_tensor)
    if w.dim() != 3 or not w.is_floating_point() or w.element_size() == 1 or w.numel() == 0:
        raise ValueError(f"w must be floats of shape [experts, rows, columns], but is {w.dtype} {list(w.shape)}")
    if zero_point and (not chosen.is_integer or chosen.activations or format.endswith(SYMMETRIC)):
        raise ValueError(f"zero_point has no meaning in {format}")
    if zero_point is None:
        zero_point = chosen.is_integer and chosen.bits == 4 and not format.endswith(SYMMETRIC)
    if (input_scale is not None) != (chosen.activations == "static"):
        raise ValueError(f"input_scale goes with a static format such as fp8-static, and only there; this is {chosen}")
    if input_scale is not None and not TINY <= float(input_scale) <= _HUGE:
        raise ValueError(f"input_scale must be positive and within float32's range, but is {float(input_scale)}")

    def round_expert(index: int) -> dict[str, Tensor]:
        expert = w[index]
        if not w.is_meta:
            _check_range(expert, index)
        if chosen.is_integer:
            return _round_integers(expert, chosen, zero_point, search and chosen.bits == 4)
        if chosen.is_fp8:
            return _round_fp8(expert, chosen, per_tensor)
        return _round_fp4(expert, chosen, per_tensor, search)

    stacks = stack_experts(map(round_expert, range(len(w))), len(w))
    if input_scale is not None:
        stacks["input_scale"] = torch.tensor(float(input_scale), dtype=torch.float32, device=w.device)
    return QuantizedWeight(str(chosen), w.shape[2], **stacks)


def _choose_format(name: str, group_size: int | None, per_tensor: bool) -> Format:
    format = parse_format(DEFAULT_FORMATS.get(name, name) if group_size is None and not per_tensor else name)
    if format.is_dense:
        raise ValueError("format must name a quantised format, but is 'dense'")
    has_row_scales = format.is_fp8 and not format.group_size and group_size in (None, -1)
    if per_tensor and not (has_row_scales or has_free_global_scale(format)):
        raise ValueError(f"per_tensor is for NVFP4 and for FP8 without blocks, but format is {name!r}")
    if group_size is None or group_size == (format.group_size or -1):
        return format
    if name not in DEFAULT_FORMATS or group_size < 1:
        raise ValueError(f"group_size cannot be {group_size} in {name}")
    return parse_format(f"fp8-b{group_size}x{group_size}-group" if format.is_fp8 else f"{name}-g{group_size}")


def named_format(name: str) -> Format:
    """The format that `quantize` gives for a name alone."""
    return _choose_format(name.removesuffix(SYMMETRIC), None, False)


def has_free_global_scale(format: Format) -> bool:
    """Whether the global scale is a number of its own, and not a power of two taken out of the groups' exponents."""
    return format.is_fp4 and not format.has_exponent_scales


def _check_range(w: Tensor, index: int) -> None:
    """Every format's scales, and every kernel's sums, have at most the range of float32."""
    peak = w.abs().amax().item()
    if not peak < torch.inf:
        raise ValueError(f"w has a NaN or an infinity in expert {index}")
    if peak > _HUGE:
        raise ValueError(f"w reaches {peak:.3g} in expert {index}, which is too large: scales have float32's range")
    if 0 < peak < TINY:
        raise ValueError(
            f"w reaches only {peak:.3g} in expert {index}, which is too small: scales have float32's range"
        )


def in_groups(w: Tensor, size: int) -> Tensor:
    """[N, K] as [N, groups, size], with zeros after a short last group. A group is never longer than the row."""
    size = min(size or w.shape[1], w.shape[1])
    padding = -w.shape[1] % size
    padded = torch.nn.functional.pad(w, (0, padding)) if padding else w.contiguous()
    return padded.unflatten(1, (-1, size))


def _round_integers(w: Tensor, format: Format, zero_point: bool, search: bool) -> dict[str, Tensor]:
    high = 2 ** (format.bits - 1) - 1
    low = -high - 1
    groups = in_groups(w.float(), format.group_size)
    least = groups.amin(2).clamp(max=0)
    most = groups.amax(2).clamp(min=0)
    if zero_point:
        span = high - low
        covering = most / span - least / span  # most - least may overflow
        ratios = _INT4_RATIOS
    else:
        span = high
        covering = torch.maximum(most, -least) / span
        ratios = _SYMMETRIC_INT4_RATIOS
        if search:  # there is one more negative code than positive ones, and the scale's sign gives it to the peak
            covering = torch.where(most > -least, -covering, covering)

    dtype = torch.float32 if not format.group_size else torch.float16 if w.dtype == torch.float16 else torch.bfloat16
    scales = _cast_scale(_multiples(covering, ratios if search else (1.0,)), dtype, span)
    steps = _nonzero(scales.float())
    zeros = None
    if zero_point:  # the middle of the range takes the middle of the codes, so both ends are clipped alike
        zeros = ((low + high) / 2 - (most / steps + least / steps) / 2).round().clamp(low, high)
    best = choose_scale(groups, steps, zeros, lambda scaled: scaled.round().clamp_(low, high))

    step = steps.gather(0, best)[0, ..., None]
    codes = (groups / step).round_()
    largest = (_largest(w) / step.abs()).floor()
    codes.clamp_(-largest, largest)
    tensors = {"scale": scales.gather(0, best)[0].T}
    if zeros is not None:
        zero = zeros.gather(0, best)[0]
        codes += zero[..., None]
        tensors["zp"] = (zero.T + format.zero_point).to(torch.int8)
    codes = codes.clamp_(low, high).add_(format.zero_point).flatten(1)[:, : w.shape[1]]
    return {"values": pack_codes(codes) if format.is_packed else codes.to(torch.int8), **tensors}


def _round_fp8(w: Tensor, format: Format, per_tensor: bool) -> dict[str, Tensor]:
    groups = in_groups(w.float(), format.group_size)
    by_row = covering_scale(groups, FP8_MAX)
    if format.block_rows:
        scale = in_groups(by_row.T, format.block_rows).amax(2).T
        by_row = scale.repeat_interleave(format.block_rows, 0)[: len(w)]
    else:
        by_row = by_row.amax().expand_as(by_row) if per_tensor else by_row
        scale = by_row.T
    values = (groups / by_row[..., None]).clamp_(-FP8_MAX, FP8_MAX).flatten(1)[:, : w.shape[1]]
    return {"values": values.to(torch.float8_e4m3fn), "scale": scale}


def covering_scale(groups: Tensor, largest_code: float) -> Tensor:
    """The float32 scale that gives each group's peak the largest code. It is positive, and keeps NaN and infinity."""
    peak = groups.abs().amax(-1)
    # At the very top of the range, a quotient that is rounded up would overflow when it is multiplied back.
    peak = torch.where(peak.isinf(), peak, peak.clamp(max=_HUGE * (1 - 2**-20)))
    return peak.clamp(min=TINY) / largest_code


def _round_fp4(w: Tensor, format: Format, per_tensor: bool, search: bool) -> dict[str, Tensor]:
    groups = in_groups(w.float(), format.group_size)
    magnitudes = groups.abs()
    # At the very top of the range, a scale that is rounded up by one bit would cost the peak its code.
    covering = magnitudes.amax(2).clamp(max=_largest(w) * (1 - 2**-20)) / _E2M1_MAX
    if format.has_exponent_scales:
        ratios = _MXFP4_RATIOS if search else (1.0,)
        scales = (_ceil_log2(_multiples(covering, ratios)) + 127).clamp(0, 254)
        steps = torch.exp2(scales - 127.0)
    else:
        global_scale = _nvfp4_global_scale(covering, per_tensor)
        wanted = _multiples(covering / global_scale[:, None], _NVFP4_RATIOS if search else (1.0,))
        # A group far below its row's peak takes the least scale there is, rather than 0.
        scales = wanted.clamp(2**-9, FP8_MAX).to(torch.float8_e4m3fn).float()
        steps = _nonzero(scales * global_scale[:, None])
    best = choose_scale(magnitudes, steps, None, _nearest_e2m1)

    scale = scales.gather(0, best)[0].T
    if format.has_exponent_scales:
        scale, global_scale = normalize_mxfp4(scale.to(torch.uint8))
        step = torch.exp2(scale - 127.0) * global_scale
    else:
        step = scale * global_scale
        scale = scale.to(torch.float8_e4m3fn)
    step = _nonzero(step).T[..., None]
    levels = _nearest_e2m1(magnitudes / step)
    # Levels 0, 0.5, 1, 1.5, 2, 3, 4 and 6 have the codes 0 to 7: three straight pieces, each flatter than the last.
    codes = torch.minimum(torch.minimum(2 * levels, levels + 2), levels / 2 + 4).to(torch.uint8)
    codes -= (levels * step > _largest(w)).to(torch.uint8)
    codes |= groups.signbit().to(torch.uint8) << 3
    return {"values": pack_codes(codes.flatten(1)[:, : w.shape[1]]), "scale": scale, "global_scale": global_scale}


def _nvfp4_global_scale(covering: Tensor, per_tensor: bool) -> Tensor:
    """One for the expert, as checkpoints hold it. Only a row that would lose precision to that gets its own."""
    row_peak = covering.amax(1)
    peak = row_peak.amax()
    is_faint = (row_peak > 0) & (row_peak < peak * _SHARED_GLOBAL_RANGE) & (not per_tensor)
    # Half of e4m3's range is left above the peak's scale, for the search.
    scale = torch.where(is_faint, row_peak, torch.where(peak > 0, peak, 1.0)) / (FP8_MAX / 2)
    # compressed-tensors stores the reciprocal, and a number that is itself a reciprocal comes back from that exactly.
    return torch.where(scale >= TINY, scale.reciprocal().reciprocal(), scale.clamp(min=TINY * 2**-20))


def _nearest_e2m1(magnitudes: Tensor) -> Tensor:
    """Adding 2^22 times a number's power of two leaves float32 one bit for its mantissa, so the addition rounds it."""
    exponent_bits = magnitudes.clamp(1, _E2M1_MAX).view(torch.int32).bitwise_and_(0x7F800000)
    carrier = exponent_bits.view(torch.float32).mul_(2**22)
    return (magnitudes + carrier).sub_(carrier).clamp_(max=_E2M1_MAX)


def _ceil_log2(x: Tensor) -> Tensor:
    """Exact, which log2 is not just above a large power of two. 0 gives less than any float32 does."""
    mantissa, exponent = x.frexp()
    return torch.where(x > 0, exponent - (mantissa == 0.5).int(), -150)


def _multiples(scale: Tensor, ratios: tuple[float, ...]) -> Tensor:
    return torch.stack([scale * ratio for ratio in ratios])


def _cast_scale(wanted: Tensor, dtype: torch.dtype, span: int) -> Tensor:
    """The nearest scale, or the next larger where that would clip over half a code, as a subnormal or 0 does."""
    scale = wanted.to(dtype)
    size = scale.float().abs()
    clips = (wanted.abs() - size) * (2 * span) > size
    integers = torch.int32 if dtype == torch.float32 else torch.int16
    return (scale.view(integers) + clips).view(dtype)


def _nonzero(step: Tensor) -> Tensor:
    """Only a group of zeros has the step 0, and any other step gives it the same codes."""
    return step.masked_fill(step == 0, 1.0)


def _largest(w: Tensor) -> float:
    """A code whose value exceeds this would come back as an infinity in the weights' own dtype."""
    return min(torch.finfo(w.dtype).max, _HUGE)
