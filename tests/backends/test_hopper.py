"""What can go wrong in the Hopper kernels alone: 8-bit sums and codes, clusters, and the edges of an expert's rows."""

import pytest
import torch
from reference import ACTIVATIONS, BF16, FP8, FP16, TOLERANCES, Backend, assert_same_bits, make_case, oracle

import moe_ops
from moe_ops import dispatch
from moe_ops.backends.choose import load

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")]

HOPPER = Backend("hopper", "cuda")
IN_8_BITS = ["int8-token", "fp8-token", "fp8-tensor", "fp8-static", "fp8-b128x128-group", "fp8-group"]
TILE_EDGES = [0, 1, 7, 8, 9, 16, 17, 33, 63, 64, 65, 81, 97, 112, 113, 128, 129, 255, 256, 257, 511, 513]


def ids_with_counts(counts):
    ids = torch.repeat_interleave(torch.tensor(counts, device="cuda"))
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None].int()


def worst_row_error(got, expected):
    errors = (got.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf).max().item()


@pytest.mark.parametrize("mean", [0.0, 1.0])
@pytest.mark.parametrize("format", ["fp8-token", "fp8-tensor", "fp8-static"])
def test_fp8_is_summed_in_float32(format, mean):
    """The inputs are exact in FP8, so only the sums can be off. The experts' counts reach every tile width."""
    counts, hidden = [16, 48, 64, 80, 96, 112, 128], 7168
    case = make_case(HOPPER, dtype=FP16, tokens=sum(counts), experts=7, top_k=1, hidden=hidden, intermediate=128)
    x = (case.x + mean).clamp(-7, 7)
    x[:, 0] = 7
    x = ((x * 64).to(FP8).float() / 64).half()
    dense = (case.w1.float() * hidden**0.5 + mean) / (hidden if mean else hidden**0.5)
    w1 = moe_ops.quantize(dense, format, **({"input_scale": torch.tensor(1 / 64)} if "static" in format else {}))
    case = case.replace(x=x, w1=w1, ids=ids_with_counts(counts))
    expected, _ = oracle(x, w1.dequantize(), case.w2, case.weights, case.ids)
    assert worst_row_error(case.run(), expected) < 0.004


@pytest.mark.parametrize("format", IN_8_BITS)
def test_bits_do_not_depend_on_the_tile_width(format):
    case = make_case(HOPPER, format, tokens=600, experts=1, top_k=1, hidden=1056, intermediate=384)
    whole = case.run()
    for tokens in (1, 17, 33, 49, 65, 81, 97, 113, 200):
        assert_same_bits(case.first(tokens).run(), whole[:tokens])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["x", "h"])
@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("format", IN_8_BITS)
def test_quantised_activations_pass_on_nan_and_infinity(format, activation, where, value):
    """A gated h in FP8 is quantised by the GEMM's epilogue, and the rest by a kernel of their own."""
    options = {"experts": 4, "top_k": 1, "hidden": 256, "intermediate": 256, "activation": activation, "bias": True}
    case = make_case(HOPPER, format, tokens=400, **options)
    clean = case.run()
    if where == "x":
        case.x[3, 5] = value
        is_hit = torch.arange(400, device="cuda") == 3
    else:
        case.options["w1_bias"][2, -5] = abs(value) if activation == "relu2" else value
        is_hit = case.ids[:, 0] == 2
    got = case.run()
    assert not got[is_hit].isfinite().all(1).any()
    assert_same_bits(got[~is_hit], clean[~is_hit])


def test_long_int8_sums_do_not_overflow():
    hidden = 136 * 1024
    case = make_case(HOPPER, tokens=4, experts=1, top_k=1, hidden=hidden)
    w1 = moe_ops.quantize(torch.full_like(case.w1, 2**-17), "int8-token")
    case.replace(x=torch.ones_like(case.x), w1=w1, real=(w1.dequantize(), case.w2)).check()


def test_block_fp8_with_a_crowded_expert_and_a_ragged_width():
    """The width makes w1 weight-only, and the count would otherwise ask for clusters."""
    counts = [*TILE_EDGES, 30_000]
    shape = {"tokens": sum(counts), "experts": len(counts), "top_k": 1, "hidden": 256, "intermediate": 2080}
    case = make_case(HOPPER, "fp8-b128x128-group", chunk_size=sum(counts), **shape).replace(ids=ids_with_counts(counts))
    first = case.check(rows=slice(None, None, 200))
    for _ in range(20):
        torch.full((1 << 27,), torch.nan, dtype=BF16, device="cuda")  # what the scratch memory will hold
        assert_same_bits(case.run(), first)


def gradients(case, grad, backend="hopper"):
    leaves = [tensor.detach().requires_grad_() for tensor in (case.x, case.w1, case.w2, case.weights)]
    out = moe_ops.fused_experts(*leaves, case.ids, backend=backend, **case.options)
    return torch.autograd.grad(out, leaves, grad)


@pytest.mark.parametrize("tokens", [1000, 1001, 9001])
def test_backward_with_idle_experts_and_skipped_pairs(tokens):
    case = make_case(HOPPER, tokens=tokens, experts=16, top_k=4, hidden=1024, intermediate=512)
    case.ids.remainder_(4).add_(5)[::7] = -1
    torch.cuda.empty_cache()  # so that the memory before a tensor is likely to be unmapped
    ours = gradients(case, case.x)
    for got, expected in zip(ours, gradients(case, case.x, "triton"), strict=True):
        assert (got - expected).float().norm() < 0.02 * expected.float().norm()
    for grad_w in ours[1:3]:
        assert not grad_w[:5].any() and not grad_w[9:].any()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("options", [*({"activation": name} for name in ACTIVATIONS), {"interleaved": True}], ids=str)
def test_gradients_at_every_tile_width(options, dtype):
    """Neither width is a whole number of tiles, and the limit is low enough to clamp."""
    counts = [*TILE_EDGES, *range(20, 256, 16), 2500]
    shape = {"tokens": sum(counts), "experts": len(counts), "top_k": 1, "hidden": 416, "intermediate": 288}
    case = make_case(HOPPER, dtype=dtype, swiglu_limit=1.0, **shape, **options).replace(ids=ids_with_counts(counts))
    leaves = [tensor.detach().requires_grad_() for tensor in (case.x, case.w1, case.w2, case.weights)]
    out = moe_ops.fused_experts(*leaves, case.ids, backend="hopper", **case.options)
    ours = torch.autograd.grad(out, leaves, case.x, retain_graph=True)
    with pytest.MonkeyPatch.context() as patch:  # the same pre-activations, so both clamp the same ones
        patch.setattr(dispatch, "backward_backend", lambda *_: load("triton"))
        expected = torch.autograd.grad(out, leaves, case.x)
    for got, wanted in zip(ours[:3], expected[:3], strict=True):
        assert worst_row_error(got.flatten(1), wanted.flatten(1)) < TOLERANCES[dtype] / 2
    assert worst_row_error(ours[3].T, expected[3].T) < TOLERANCES[dtype] / 2


def test_a_nan_stays_in_the_gradients_of_its_expert():
    shape = {"tokens": sum(TILE_EDGES), "experts": len(TILE_EDGES), "top_k": 1, "hidden": 288, "intermediate": 160}
    case = make_case(HOPPER, **shape).replace(ids=ids_with_counts(TILE_EDGES))
    clean = gradients(case, case.x)
    for parity in (0, 1):
        is_clean = case.ids[:, 0] % 2 == parity
        x = case.x.where(is_clean[:, None], torch.nan)
        grad_x, grad_w1, grad_w2, _ = gradients(case.replace(x=x), x)
        assert_same_bits(grad_x[is_clean], clean[0][is_clean])
        assert_same_bits(grad_w1[parity::2], clean[1][parity::2])
        assert_same_bits(grad_w2[parity::2], clean[2][parity::2])
