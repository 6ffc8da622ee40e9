"""Layers that compute what an ordinary one does, from very large and very small numbers.

A power of two moves from the activations into the weights, which changes no product. So the ordinary twin's oracle and
its tight bounds serve for both.
"""

import torch
from reference import FP8, FP16, FP32

import moe_ops
from moe_ops.contract import parse_format


def with_tensors(weight, **tensors):
    return moe_ops.QuantizedWeight(weight.format, weight.columns, **{**dict(weight.named_buffers()), **tensors})


def with_scale_bytes_raised(weight, amount):
    """The same MXFP4 weights, with `amount` of each row's exponent moved from its global scale to its groups'."""
    scale = (weight.scale.int() + amount).to(torch.uint8)
    return with_tensors(weight, scale=scale, global_scale=weight.global_scale * 2.0**-amount)


def scale_groups(weight, exponents):
    """A weight whose groups of columns are multiplied by 2^exponents in turn, as far as its format can express that.

    Returns it, and the float64 factor that each column really got.
    """
    columns, device = weight.shape[2], weight.device
    if isinstance(weight, torch.Tensor):
        exponent = min(max(exponents[0], -4), 8) if weight.dtype == FP16 else exponents[0]
        return weight * 2.0**exponent, torch.full((columns,), 2.0**exponent, dtype=torch.float64, device=device)

    format = parse_format(weight.format)
    group_size = format.group_size or columns
    # One scale for a token's 8-bit activations would lose the small ones, and act-order mixes the groups.
    has_token_scales = format.activations and (format.activations, group_size) != ("group", 128)
    shares_exponent = has_token_scales or weight.perm is not None
    exponents = torch.tensor(exponents[:1] if shares_exponent else exponents, dtype=torch.float64, device=device)
    exponents = exponents[torch.arange(columns, device=device)[::group_size] // group_size % len(exponents)]
    if weight.scale.dtype == FP16:
        exponents = exponents.clamp(-10, 16)
    by_group = exponents if format.block_rows else exponents[:, None]

    if weight.scale.dtype == torch.uint8:
        top = exponents.max().item()
        tensors = {"scale": (weight.scale + (by_group - top).clamp(min=-100)).to(torch.uint8)}
        tensors["global_scale"] = weight.global_scale * 2.0**top
        exponents = exponents.clamp(min=top - 100)
    elif weight.scale.dtype == FP8:
        top = exponents.max().item()
        tensors = {"scale": (weight.scale.float() * (by_group - top).clamp(min=-14).exp2().float()).to(FP8)}
        tensors["global_scale"] = weight.global_scale * 2.0**top
        exponents = exponents.clamp(min=top - 14)
    else:
        tensors = {"scale": (weight.scale * by_group.exp2()).to(weight.scale.dtype)}
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale * 2.0 ** -exponents[0].item()
    return with_tensors(weight, **tensors), exponents.exp2().repeat_interleave(group_size)[:columns]


def rescale(case, w1_exponents, w2_exponent=0):
    """Returns the extreme layer, its ordinary twin, and the factors by which the columns of x were divided.

    The groups of `w1` take `w1_exponents` from x, and `w2` takes `w2_exponent` from the router's weights.
    """
    w1, factors = scale_groups(case.w1, w1_exponents)
    x = (case.x / factors).to(case.x.dtype)
    extreme = case.replace(x=x, w1=w1)
    real = [_real(w1) / factors, case.real[1]]
    if w2_exponent and not case.options.get("apply_router_weight_on_input"):
        w2, w2_factors = scale_groups(case.w2, [w2_exponent])
        factor = w2_factors[0].item()
        if getattr(w2, "input_scale", None) is not None:  # its inputs are as they were
            w2 = with_tensors(w2, input_scale=case.w2.input_scale)
        extreme = extreme.replace(w2=w2, weights=case.weights.to(FP32) / factor)
        if "w2_bias" in case.options:
            extreme = extreme.replace(w2_bias=case.options["w2_bias"].to(FP32) * factor)
        real[1] = _real(w2) / factor
    return extreme, case.replace(x=(x * factors).to(x.dtype), real=tuple(real)), factors


def exact_in_8_bits(case):
    """The layer with an x that every scheme for 8-bit activations holds exactly."""
    format = parse_format(case.w1.format)
    largest, step = (127, 2.0**-4) if format.kind == "int8" else (448, 2.0**-6)
    codes = (case.x.float() / step).clamp(-largest, largest)
    codes = codes.round() if format.kind == "int8" else codes.to(FP8).float()
    codes[:, ::128] = largest
    w1 = case.w1
    if w1.input_scale is not None:
        w1 = with_tensors(w1, input_scale=torch.full_like(w1.input_scale, step))
    return case.replace(x=(codes * step).to(case.x.dtype), w1=w1, is_exact_in_8_bits=True)


def _real(weight):
    """Scaling may have rounded a subnormal scale."""
    return (weight if isinstance(weight, torch.Tensor) else weight.dequantize()).double()
