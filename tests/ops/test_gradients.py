"""Gradients of every operator: against finite differences in float64, and against autograd through plain PyTorch."""

import math

import pytest
import torch
from gradient_oracle import assert_gradients_close, check, expected_gradients, gradients, trainable, upstream
from reference import (
    ACTIVATIONS,
    BF16,
    FORMATS,
    FP16,
    FP32,
    TOLERANCES,
    Backend,
    assert_same_bits,
    make_case,
)
from torch.autograd import gradcheck

import moe_ops

CPU = Backend("auto", "cpu")
FP64 = torch.float64


@pytest.fixture(params=["torch", "cpu", "triton", pytest.param("auto", marks=pytest.mark.gpu)])
def trainer(request):
    """On a GPU, "auto" is a CUDA forward, and on Hopper CUDA for the weights' gradients."""
    on_gpu = torch.cuda.is_available() and request.param not in ("torch", "cpu")
    return Backend(request.param, "cuda" if on_gpu else "cpu")


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck_fused_experts(activation, on_input):
    options = {"activation": activation, "swiglu_limit": 1.0, "apply_router_weight_on_input": on_input}
    case = make_case(CPU, dtype=FP64, tokens=3, experts=3, hidden=3, intermediate=2, bias=True, **options)
    case.ids[0, 0] = -1
    leaves = {name: tensor.double().requires_grad_() for name, tensor in trainable(case).items()}
    assert gradcheck(lambda *t: case.replace(**dict(zip(leaves, t, strict=True))).run(), [*leaves.values()], rtol=1e-6)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_gradcheck_route(scoring, renormalize):
    logits, bias = torch.randn(4, 8, dtype=FP64, generator=torch.Generator().manual_seed(0)).split(3)
    options = bias[0], scoring, renormalize, 4, 2, 2.5
    assert gradcheck(lambda logits: moe_ops.route(logits, 3, *options)[0], logits.clone().requires_grad_())


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_route_gradients_against_autograd(general_backend, scoring):
    logits = torch.randn(5, 12, generator=torch.Generator().manual_seed(0)).to(general_backend.device).requires_grad_()
    weights, ids = moe_ops.route(logits, 3, scoring=scoring, scale=2.5)
    scores = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids.long())
    expected = 2.5 * scores / scores.sum(1, keepdim=True)
    torch.testing.assert_close(*(torch.autograd.grad(w, logits, upstream(w)) for w in (weights, expected)))


def test_gradcheck_the_parts():
    """Nothing obliges an order or places to name each row once."""
    case = make_case(CPU, dtype=FP64, tokens=3, experts=3, hidden=3, intermediate=2, bias=True)
    x, w, bias, weights = (
        t.double().requires_grad_() for t in (case.x, case.w1, case.options["w1_bias"], case.weights)
    )
    offsets, order, places = (
        torch.tensor(v).int() for v in ([1, 2, 2, 5], [0, 4, 4, 5, 1, 2], [[2, 2], [-1, 0], [3, 2]])
    )
    assert gradcheck(lambda x, w, bias: moe_ops.grouped_mm(x, w, offsets, order, 2, bias), (x, w, bias))
    assert gradcheck(lambda x, w, bias: moe_ops.grouped_mm(x, w, offsets.clamp(max=2), bias=bias), (x, w, bias))
    assert gradcheck(lambda y, weights: moe_ops.combine(y, places, weights), (x, weights))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((FP32, {"activation": name, "swiglu_limit": 1.0}) for name in ACTIVATIONS),
        (BF16, {"interleaved": True}),
        (FP16, {"activation": "swigluoai", "interleaved": False, "chunk_size": 3}),
        (FP16, {"apply_router_weight_on_input": True}),
        (BF16, {"hidden": 61, "intermediate": 35, "top_k": 1}),
    ],
    ids=str,
)
def test_dense_gradients(trainer, dtype, options):
    check(make_case(trainer, dtype=dtype, **{"tokens": 7, "experts": 3, "bias": True, **options}))


def test_gradients_over_several_tiles(trainer):
    check(make_case(trainer, tokens=150, experts=2, hidden=288, intermediate=160, bias=True))


def test_gradients_of_an_expert_with_more_than_one_band_of_tiles(trainer):
    case = make_case(trainer, dtype=FP32, tokens=2400, experts=2, top_k=1, hidden=72, intermediate=8)
    case.ids[:, 0] = torch.arange(2400) % 20 > 0
    check(case)


def test_gradients_of_experts_wide_enough_to_gather_first(trainer):
    case = make_case(trainer, tokens=5, experts=2, hidden=16, intermediate=4096)
    case.ids[0, 0] = -1
    check(case, ["w1", "w2"])


@pytest.mark.parametrize("hidden", [296, 295], ids=["copied in bulk", "unaligned"])
def test_one_experts_nan_stays_out_of_its_neighbours_gradients(trainer, hidden):
    """A step of the sum over an expert's rows runs on into the next expert's."""
    case = make_case(trainer, tokens=9, experts=3, top_k=1, hidden=hidden, intermediate=136)
    case.ids[:, 0] = torch.arange(9) % 3
    clean = check(case)
    case.x[1] = math.nan
    got = gradients(case, ["w1", "w2"])
    assert_same_bits(*([grads[name][::2] for name in got] for grads in (got, clean)))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "int4-g128+zp"])
@pytest.mark.parametrize("tokens", [20, 100, 3000])
def test_gradients_at_each_tile_height(format, tokens):
    check(make_case(Backend("auto", "cuda"), format, tokens=tokens, hidden=2304, intermediate=1280, chunk_size=2000))


@pytest.mark.parametrize("format", [*FORMATS[1:], "fp8-b128x128"])
def test_frozen_quantised_weights_pass_gradients_on(trainer, format):
    dtype = FP16 if len(format) % 2 else BF16
    case = make_case(trainer, format, dtype, tokens=3, experts=2, hidden=160, intermediate=96)
    rounds_inputs = trainer.name not in ("torch", "cpu") and format.endswith(("-static", "-tensor", "-token", "-group"))
    assert list(check(case, tolerance=0.25 if rounds_inputs else None)) == ["x", "weights"]


@pytest.mark.parametrize("on_input", [False, True])
def test_each_gradient_alone(trainer, on_input):
    case = make_case(trainer, tokens=3, experts=2, bias=True, apply_router_weight_on_input=on_input)
    for name, grad in gradients(case).items():
        assert_same_bits(gradients(case, [name]), {name: grad})


def test_transposed_weights_and_an_expanded_gradient(trainer):
    case = make_case(trainer)
    w1, w2 = (w.mT.contiguous().mT.requires_grad_() for w in case.real)
    check(case.replace(w1=w1, w2=w2))
    out = case.replace(w1=w1).run()
    assert_same_bits(*(torch.autograd.grad(y, w1, torch.ones_like(y), True) for y in (out.sum(), out)))


@pytest.mark.parametrize("on_input", [False, True])
def test_idle_experts_and_skipped_slots_get_exact_zeros(trainer, on_input):
    expert_map = torch.tensor([2, -1, 0, 1], device=trainer.device)
    case = make_case(trainer, tokens=6, bias=True, expert_map=expert_map, apply_router_weight_on_input=on_input)
    case.ids[0], case.ids[1, 0] = -1, 2**31 - 1
    clean = check(case)
    is_skipped = ~torch.isin(case.ids, case.ids.new_tensor([0, 2, 3]))
    case.x[0], case.weights[is_skipped], case.w1[3], case.w2[3] = (math.nan,) * 4
    dirty = [torch.full((2**size,), math.nan, device=trainer.device) for size in range(6, 18) for _ in range(4)]
    del dirty
    assert_same_bits(gradients(case), clean)
    assert not clean["x"][0].any() and not clean["weights"][is_skipped].any()
    assert not any(clean[name][3].any() for name in ("w1", "w2", "w1_bias", "w2_bias"))


def test_no_tokens(trainer):
    case = make_case(trainer, tokens=0, bias=True)
    assert_same_bits(gradients(case), {name: torch.zeros_like(t) for name, t in trainable(case).items()})


@pytest.mark.parametrize(("format", "tokens"), [("dense", 0), ("dense", 40), ("int4-g32+zp+perm", 5)])
def test_gradients_of_the_parts(general_backend, format, tokens):
    case = make_case(general_backend, format, FP16, tokens=tokens, bias=True)
    case.ids[::2, 0] = -1
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in trainable(case).items()}
    order, places, offsets = moe_ops.sort_tokens(case.ids, 4)
    gate, up = moe_ops.grouped_mm(leaves["x"], leaves.get("w1", case.w1), offsets, order, 2, leaves["w1_bias"]).chunk(
        2, 1
    )
    h = torch.nn.functional.silu(gate) * up
    y = moe_ops.grouped_mm(h, leaves.get("w2", case.w2), offsets, bias=leaves["w2_bias"])
    moe_ops.combine(y, places, leaves["weights"]).backward(upstream(case.x))
    got = {name: leaf.grad for name, leaf in leaves.items()}
    if tokens:
        assert_gradients_close(got, expected_gradients(case), 3 * TOLERANCES[FP16])
    else:
        assert not any(grad.any() for grad in got.values())
