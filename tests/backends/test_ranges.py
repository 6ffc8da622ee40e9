"""Scales, codes and activations at the ends of their ranges. test_property.py draws more of the kind."""

import math

import pytest
import torch
from magnitudes import exact_in_8_bits, rescale, scale_groups, with_scale_bytes_raised, with_tensors
from reference import BF16, FP8, FP16, FP32, TOLERANCES, assert_rows_close, assert_same_bits, make_case

import moe_ops
from moe_ops.backends.triton import weights as triton_weights
from moe_ops.backends.triton.tiles import Device

GROUPED_FORMATS = [
    *("int4-g128+zp+fp16", "int4-g128+signed+bf16", "int4-g32+zp+bf16", "int8-g64+signed+fp16", "int8-g64+bf16"),
    *("fp8-b128x128", "mxfp4", "nvfp4"),
]
SCHEMES = ["fp8-static", "fp8-tensor", "fp8-token", "fp8-b128x128-group", "int8-token"]


def batches(backend, format, dtype, **options):
    """The same layer for each main loop: GEMV, narrow tiles and wide ones."""
    on_gpu = backend.device == "cuda"
    sizes = {"hidden": 672, "intermediate": 160} if on_gpu else {"hidden": 288, "experts": 1, "top_k": 1}
    case = make_case(backend, format, dtype, tokens=300 if on_gpu else 3, **sizes | options)
    if backend.name == "triton":  # which compiles a kernel for each, with the same main loop
        return [case]
    return [case.first(tokens) for tokens in ((1, 12, 50, 300) if on_gpu else (1, 3))]


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("format", GROUPED_FORMATS)
def test_large_small_and_widely_spread_scales(backend, format, dtype):
    low, high = (-12, 19) if dtype == FP16 else (-90, 90)
    exponent_sets = [([0, high, low, 3], -30), ([low], 30), ([high], 16), ([0] * 4 + [high], 0)]
    is_interpreted = backend == ("triton", "cpu")
    for case in batches(backend, format, dtype):
        for exponents, w2_exponent in exponent_sets[:1] if is_interpreted else exponent_sets:
            extreme, twin, _ = rescale(case, exponents, w2_exponent)
            twin.check(extreme.run())


def test_float32_group_scales_with_float16_activations(backend):
    for case in batches(backend, "int8-g48+fp32", FP16, may_decline=True):
        extreme, twin, _ = rescale(case, [19, -12, 0], -30)
        twin.check(extreme.run())


@pytest.mark.parametrize("format", ["int4-g32+zp+bf16", "int8", "fp8-b128x128", "mxfp4", "nvfp4"])
def test_the_input_gradient_in_float16_with_weights_outside_its_range(general_backend, format):
    case = make_case(general_backend, format, FP16, tokens=6, experts=1, hidden=256)
    offsets = torch.tensor([0, 6], dtype=torch.int32, device=case.x.device)
    for exponents, grad_exponent in (([24], -14), ([-18], 12), ([12, -8], 0)):
        weight, factors = scale_groups(case.w1, exponents)
        x = torch.zeros_like(case.x).requires_grad_()
        grad = case.x[:, :64] * 2.0**grad_exponent
        (got,) = torch.autograd.grad(moe_ops.grouped_mm(x, weight, offsets), x, grad)
        expected = grad.double() @ weight.dequantize()[0].double()
        unit = factors * 2.0**grad_exponent
        assert_rows_close(got / unit, expected / unit, TOLERANCES[FP16])


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_mxfp4_scale_bytes_need_not_be_normalised(backend, dtype):
    for case in batches(backend, "mxfp4", dtype):
        for amount in (1, 2, 10, 100, -100) if backend.device == "cuda" else (2, 100, -100):
            w1, w2 = (with_scale_bytes_raised(w, amount) for w in (case.w1, case.w2))
            case.check(case.replace(w1=w1, w2=w2).run())

        # The byte 0 is 2^-127, not zero.
        w2 = with_tensors(case.w2, scale=torch.zeros_like(case.w2.scale), global_scale=case.w2.global_scale * 2.0**127)
        case.replace(w2=w2, real=(case.real[0], w2.dequantize())).check()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("format", "name", "byte"),
    [
        ("fp8", "values", 0x7F),
        ("fp8-b128x128", "values", 0xFF),
        ("nvfp4", "scale", 0x7F),
        ("nvfp4", "scale", 0xFF),
        ("mxfp4", "scale", 0xFF),
    ],
)
def test_a_nan_in_a_weight_reaches_its_output_alone(backend, format, name, byte, dtype):
    for case in batches(backend, format, dtype):
        expected = case.run()
        for row, position in ((37, -1), (0, 0), (-1, -2))[: 3 if backend.is_cuda_kernel else 1]:
            spoilt = getattr(case.w2, name).clone()
            by_row = spoilt if name == "values" else spoilt.mT
            by_row.view(torch.uint8)[:, row, position % by_row.shape[2]] = byte
            got = case.replace(w2=with_tensors(case.w2, **{name: spoilt})).run()
            assert not got[:, row].isfinite().any()
            got[:, row] = expected[:, row]
            assert_rows_close(got, expected, TOLERANCES[dtype])


def fp8_linear(backend, codes, x):
    scale = torch.ones(1, 1, len(codes))
    weight = moe_ops.QuantizedWeight("fp8", codes.shape[1], codes[None].view(FP8), scale).to(backend.device)
    return moe_ops.linear(x.to(backend.device), weight, backend=backend.name).cpu()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_fp8_code_at_every_input_of_a_tile(backend, dtype):
    """A row has one code at one input, and zeros elsewhere. Only the CUDA kernels have time for all the inputs."""
    inputs = torch.arange(0, 256, 1 if backend.is_cuda_kernel else 85)
    codes = torch.zeros(256, len(inputs), 256, dtype=torch.uint8)
    codes[:, torch.arange(len(inputs)), inputs] = torch.arange(256, dtype=torch.uint8)[:, None]
    codes = codes.flatten(0, 1)
    expected = codes.amax(1).view(FP8).to(dtype)
    for tokens in (1, 12, 50) if backend.is_cuda_kernel else (1,):
        got = fp8_linear(backend, codes, torch.ones(tokens, 256, dtype=dtype))
        torch.testing.assert_close(got, expected.expand_as(got), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("small", "large"), [(0, 0), (0, 20), (0, 33), (-50, 0), (-100, -90), (-60, 120), (90, 105)])
def test_a_large_input_that_meets_zeros_leaves_the_small_ones_their_precision(backend, small, large):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(32, 1024, generator=generator).to(FP8)
    values.view(torch.uint8)[:, 5::64] = 0
    x = torch.randn(1, 1024, generator=generator) * 2.0**small
    x[:, 5::64] = 2.0**large
    x = x.to(BF16)
    got = fp8_linear(backend, values.view(torch.uint8), x)
    assert_rows_close(got.double() / 2.0**small, x.double() @ values.double().T / 2.0**small, TOLERANCES[BF16])


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("format", SCHEMES)
def test_8_bit_activations_pass_on_what_is_not_finite(backend, format, activation):
    for case in batches(backend, format, BF16, activation=activation):
        expected = case.run()
        for value in (math.nan, math.inf, -math.inf):
            x = case.x.clone()
            x[0, 133] = value
            got = case.replace(x=x).run()
            assert not got[0].isfinite().any()
            assert_same_bits(got[1:], expected[1:])


@pytest.mark.parametrize("format", SCHEMES)
def test_long_8_bit_sums_that_do_not_cancel(gpu_backend, format):
    sizes = {"tokens": 256, "experts": 2, "top_k": 1, "hidden": 7168, "intermediate": 128}
    case = make_case(gpu_backend, format + "+positive", FP16, w2_format="dense", **sizes)
    exact_in_8_bits(case.replace(x=case.x.abs())).check()


@pytest.mark.parametrize(
    ("activation", "gate"), [("silu", -9), ("silu", -14), ("silu", -40), ("swigluoai", -12), ("gelu_tanh", -4)]
)
def test_very_negative_gates_keep_their_relative_precision(backend, activation, gate):
    for case in batches(backend, "dense", BF16, activation=activation, interleaved=False):
        bias = torch.zeros(case.w1.shape[:2], dtype=FP32, device=case.x.device)
        bias[:, : case.w2.shape[2]] = gate
        bias[:, case.w2.shape[2] :] = 2
        case = case.replace(x=case.x / 8, w1_bias=bias)
        assert_rows_close(case.run(), case.expected()[0], TOLERANCES[BF16])


def test_an_empty_expert_map_skips_every_slot(backend):
    for case in batches(backend, "dense", BF16, bias=True):
        assert not case.replace(expert_map=case.ids.new_empty(0)).run().any()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_fp8_code_where_triton_cannot_name_the_type(general_backend, monkeypatch, dtype):
    monkeypatch.setattr(triton_weights, "describe_device", lambda _: Device("sm_80", 80, 163 * 1024))
    device = general_backend.device
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)
    weight = moe_ops.QuantizedWeight("fp8", 1, codes.view(1, 256, 1), torch.ones(1, 1, 256, device=device))
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
    got = moe_ops.grouped_mm(torch.ones(1, 1, dtype=dtype, device=device), weight, offsets)
    torch.testing.assert_close(got.flatten(), codes.to(dtype), rtol=0, atol=0, equal_nan=True)
