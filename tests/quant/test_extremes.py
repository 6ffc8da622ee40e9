"""Weights and tokens at the ends of their types' ranges come back to the format's precision, or are refused."""

import pytest
import torch

from moe_ops import quantize
from moe_ops.quant.tokens import QUANTIZATIONS, dequantize_tokens, quantize_tokens

# A bound on each row's relative error, for weights that are spread evenly.
BOUNDS = {
    "int4": 0.12,
    "int4-g32": 0.12,
    "int4-sym": 0.12,
    "int8": 0.007,
    "int8-token": 0.007,
    "fp8-token": 0.04,
    "fp8-b1x128": 0.04,
    "mxfp4": 0.2,
    "nvfp4": 0.13,
}
PEAKS = {
    torch.float16: [65504.0, 3e4, 1e-3, 1e-4, 6e-5],
    torch.bfloat16: [torch.finfo(torch.bfloat16).max, 1e30, 1e-30, 1e-36],
    torch.float32: [torch.finfo(torch.float32).max, 2e38, 2.0**100 * 6.001, 1e20, 1e-20, 1e-36],
    torch.float64: [3e38, 1.0, 1e-36],
}


def rows(columns=160):
    """Centred, positive, negative, constant and zero, as float64 with a peak of 1."""
    even = torch.linspace(-1, 1, columns, dtype=torch.float64)
    even = even[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    return torch.stack([even, even.abs(), -even.abs(), even.sign(), even**0, -(even**0), 0 * even])[None]


def assert_close_rows(got, w, bound, floor=0.0):
    assert got.isfinite().all()
    error = (got.double() - w.double()).square().mean(-1).sqrt()
    assert (error <= bound * w.double().square().mean(-1).sqrt() + floor).all()


@pytest.mark.parametrize("search", [True, False])
@pytest.mark.parametrize("dtype", PEAKS)
@pytest.mark.parametrize("format", BOUNDS)
def test_every_magnitude_comes_back(format, dtype, search, device):
    w = torch.cat([rows() * peak for peak in PEAKS[dtype]]).to(device, dtype)
    got = quantize(w, format, search=search).dequantize(dtype)
    # No level lies between 6 x 2^n and the end of a type's range, so there MXFP4 can only round down.
    assert_close_rows(got, w, 0.26 if format == "mxfp4" else 1.5 * BOUNDS[format])
    assert not got[:, -1].any()


@pytest.mark.parametrize("format", BOUNDS)
def test_rows_of_one_expert_may_differ_by_any_factor(format):
    w = torch.cat([rows()[:, :3] * peak for peak in (1e38, 1e10, 1, 1e-4, 1e-20, 1e-35)], 1).float()
    assert_close_rows(quantize(w, format).dequantize(), w, BOUNDS[format])


@pytest.mark.parametrize("format", BOUNDS)
def test_subnormal_weights_are_as_exact_as_their_type(format):
    """float16 scales of these would underflow to 0."""
    w = torch.cat([rows() * peak for peak in (6e-8, 2e-7, 1e-6, 1e-5)]).half()
    assert_close_rows(quantize(w, format).dequantize(), w, 1.5 * BOUNDS[format], floor=2.0**-24)
    w = torch.cat([rows()[:, :1], *(rows() * peak for peak in (1e-38, 1e-41, 1e-45))], 1).float()
    assert_close_rows(quantize(w, format).dequantize(), w, BOUNDS[format], floor=2.0**-128)


@pytest.mark.parametrize("format", BOUNDS)
def test_an_expert_of_zeros_stays_zero(format):
    assert not quantize(torch.zeros(1, 4, 64), format).dequantize().any()


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (1e39, "too large"),
        (-1e300, "too large"),
        (1e-40, "too small"),
        (-1e-300, "too small"),
        (-torch.inf, "infinity"),
    ],
)
def test_weights_beyond_float32_are_refused(value, complaint):
    w = torch.ones(2, 4, 32, dtype=torch.float64)
    w[1] = value
    with pytest.raises(ValueError, match=f"expert 1.*{complaint}|{complaint} in expert 1"):
        quantize(w, "int4")


@pytest.mark.parametrize("input_scale", [1e-60, 1e60, torch.nan])
def test_an_input_scale_beyond_float32_is_refused(input_scale):
    with pytest.raises(ValueError, match="input_scale"):
        quantize(torch.ones(1, 4, 32), "fp8-static", input_scale=input_scale)


@pytest.mark.parametrize("dtype", PEAKS)
@pytest.mark.parametrize("scheme", QUANTIZATIONS)
def test_tokens_of_every_magnitude_come_back(scheme, dtype, device):
    x = torch.cat([rows()[0] * peak for peak in PEAKS[dtype]]).to(device, dtype)
    assert_close_rows(dequantize_tokens(*quantize_tokens(x, scheme), dtype), x, 0.04)
    assert dequantize_tokens(*quantize_tokens(x[:0], scheme), dtype).shape == (0, 160)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e39])
@pytest.mark.parametrize("scheme", QUANTIZATIONS)
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(scheme, value, device):
    x = rows()[0].to(device)
    x[1, 5] = value
    got = dequantize_tokens(*quantize_tokens(x, scheme), torch.float32)
    assert not got[1, 5].isfinite()
    assert_close_rows(got[2:], x[2:], 0.04)
