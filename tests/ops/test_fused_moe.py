"""`fused_moe` on every back end: values, the guarantees of `fused_experts`, gradients and refusals."""

import math

import pytest
import torch
from moe_case import make_moe_case
from reference import BF16, FAST_FORMATS, FP16, FP32, Backend, assert_same_bits, capture

import moe_ops

CPU = Backend("auto", "cpu")
DEEPSEEK = {"scoring": "sigmoid", "selection_bias": True, "num_groups": 4, "top_groups": 2, "scale": 2.5}
ROUTINGS = {
    "softmax": {},
    "unnormalised": {"renormalize": False, "scale": 1.5},
    "sigmoid": {"scoring": "sigmoid", "renormalize": False},
    "softmax-bias": {"selection_bias": True, "router_bias": True},
    "groups": {"num_groups": 4, "top_groups": 2},
    "deepseek": DEEPSEEK,
    "float32": DEEPSEEK | {"logits_dtype": FP32},
    "float32-router": {"logits_dtype": FP32, "router_dtype": FP32},
}
SHARED = {
    "same": {},
    "narrow": {"intermediate": 32},
    "twice": {"intermediate": 128},
    "uneven": {"intermediate": 160},
    "dense": {"format": "dense"},
    "int8-bias": {"format": "int8", "bias": True},
    "gelu": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
}
# Experts, top_k, hidden, intermediate, the shared expert's width and the routing, after real models.
MODELS = {
    "qwen3": (128, 8, 1024, 256, 0, {}),
    "qwen3-next": (512, 10, 512, 128, 128, {}),
    "qwen2": (60, 4, 512, 384, 1536, {"renormalize": False}),
    "deepseek": (256, 8, 1792, 128, 128, DEEPSEEK | {"num_groups": 8, "top_groups": 4, "logits_dtype": FP32}),
    "mixtral": (8, 2, 1024, 1792, 0, {}),
}


def small(backend, format="int4-g32+zp", **options):
    return make_moe_case(backend, format, **{"experts": 8, "intermediate": 64, "tokens": 3} | options)


def token_counts(backend):
    return (1, 4, 19, 300) if backend.device == "cuda" else (3,)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_rules(backend, routing):
    for tokens in token_counts(backend):
        small(backend, "dense", tokens=tokens, routing=ROUTINGS[routing]).check()


@pytest.mark.parametrize("shared", SHARED)
def test_shared_experts(backend, shared):
    for index, tokens in enumerate(token_counts(backend), list(SHARED).index(shared)):
        small(backend, tokens=tokens, shared=SHARED[shared], gated=index % 2).check()


@pytest.mark.gpu
@pytest.mark.parametrize("plans_as_ampere", [False, True])
@pytest.mark.parametrize("activation", ["silu", "swigluoai", "relu2"])
@pytest.mark.parametrize("format", ["int4-g128+zp", "nvfp4"])
def test_a_shared_expert_whose_blocks_split_k(plans_as_ampere, activation, format, monkeypatch, request):
    if plans_as_ampere:
        monkeypatch.setenv("MOE_OPS_PLAN_AS", "80")
    for forget in (moe_ops.backends.cuda.describe.cache_clear, moe_ops.dispatch.forget_plans):
        forget()
        request.addfinalizer(forget)
    shared = {"intermediate": 288, "activation": activation, "bias": True}
    small(Backend("auto", "cuda"), format, tokens=700, hidden=2048, shared=shared, gated=True).check()


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swigluoai", "bias": True, "routing": {"router_bias": True}},
        {"apply_router_weight_on_input": True, "top_k": 1, "shared": {}, "routing": ROUTINGS["sigmoid"]},
        {"chunk_size": 2, "shared": {}, "gated": True},
        {"dtype": FP16, "top_k": 8, "shared": {}},
        {"expert_map": [2, -1, 0, -1, 1, -1], "experts": 3, "shared": {}},
    ],
    ids=["gpt-oss", "llama4", "chunks", "every-expert", "expert-map"],
)
def test_options(backend, options):
    if "expert_map" in options:
        options = options | {"expert_map": torch.tensor(options["expert_map"], device=backend.device).int()}
    for tokens in token_counts(backend)[:3]:
        small(backend, tokens=tokens, **options).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FAST_FORMATS)
def test_formats(format):
    for tokens in (1, 5, 70):
        sizes = {"tokens": tokens, "experts": 16, "top_k": 4, "hidden": 256, "intermediate": 128}
        make_moe_case(Backend("auto", "cuda"), format, shared={}, gated=True, **sizes).check()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "int4-g128+zp", "fp8-b128x128-group"])
@pytest.mark.parametrize("model", MODELS)
def test_the_shapes_of_models(model, format):
    experts, top_k, hidden, intermediate, width, routing = MODELS[model]
    sizes = {"tokens": 3000, "experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate}
    shared = {"intermediate": width} if width else None
    case = make_moe_case(
        Backend("auto", "cuda"), format, shared=shared, gated=bool(width) and "qwen" in model, routing=routing, **sizes
    )
    whole = case.routed
    for tokens in (1, 2, 3, 8, 17, 64, 65, 500, 3000):
        case.routed = whole.first(tokens)
        assert_same_bits(case.check(), case.run())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_rows_do_not_affect_each_other(backend, value):
    for tokens in token_counts(backend):
        case = small(backend, tokens=tokens + 1, shared={}, gated=True, routing=DEEPSEEK)
        clean, x = case.run(), case.x.clone()
        x[0] = value
        got = case.run(x)
        assert_same_bits([part[1:] for part in got], [part[1:] for part in clean])
        assert got.out[0].isnan().all() and got.topk_weights.isfinite().all()
        assert len(set(got.topk_ids[0].tolist()) & set(range(8))) == 2


def test_any_shape_and_stride(backend):
    case = small(backend, "dense", tokens=6, shared={}, gated=True)
    case.router = case.router.T.contiguous().T
    spaced = torch.stack([case.x, case.x], 2)[..., 0]
    got = case.run(spaced.unflatten(0, (2, 3)))
    assert got.out.shape == (2, 3, 64) and got.out.is_contiguous()
    case.check(got._replace(out=got.out.flatten(0, 1)))
    assert [list(part.shape) for part in case.run(case.x[0])] == [[64], [1, 8], [1, 2], [1, 2]]
    assert [list(part.shape) for part in case.run(case.x[:0])] == [[0, 64], [0, 8], [0, 2], [0, 2]]


def test_sizes_that_no_fast_kernel_takes(device):
    sizes = {"hidden": 50, "intermediate": 24, "experts": 7, "shared": {"intermediate": 10}}
    make_moe_case(Backend("auto", device), "int8", gated=True, **sizes).check()


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_batch_invariant_covers_the_router_and_holds_with_gradients(device, format):
    tokens, dtype = (2000, BF16) if device == "cuda" else (37, FP32)
    options = {"tokens": tokens, "hidden": 256, "shared": {}, "gated": True, "routing": DEEPSEEK}
    case = small(Backend("auto", device), format, dtype=dtype, batch_invariant=True, **options)
    trained = case.check(case.run(case.x.clone().requires_grad_()))
    for count in (1, 7, 33, tokens):
        assert_same_bits(list(case.run(case.x[-count:])), [part[-count:].detach() for part in trained])


@pytest.mark.parametrize("tokens", [1, 6, 200])
def test_a_graph_follows_new_tokens_and_a_new_router(gpu_backend, tokens):
    """A host sync would fail the capture."""
    case = small(gpu_backend, tokens=tokens, shared={}, gated=True, routing=DEEPSEEK)
    graph, results = capture(case.run)
    for _ in range(3):
        case.x.copy_(case.x.roll(1, 1))
        case.router.copy_(case.router.roll(1, 0))
        graph.replay()
        assert_same_bits(case.check(results), case.run())


@pytest.mark.parametrize("routing", ["softmax-bias", "deepseek"])
def test_gradients_of_every_result(routing):
    sizes = {"hidden": 4, "intermediate": 3, "tokens": 3, "bias": True, "shared": {"bias": True}, "gated": True}
    case = small(CPU, "dense", dtype=torch.float64, routing=ROUTINGS[routing], **sizes)
    arguments = {"hidden_states": case.x, **case.arguments()}
    names = [name for name, value in arguments.items() if torch.is_tensor(value) and name != "selection_bias"]

    def function(*tensors):
        return moe_ops.fused_moe(**arguments | dict(zip(names, tensors, strict=True)))[:3]

    assert torch.autograd.gradcheck(function, [arguments[name].requires_grad_() for name in names], fast_mode=True)


def test_an_auxiliary_loss_reaches_the_router_through_packed_experts(device):
    case = small(Backend("auto", device), shared={}, gated=True)
    case.router.requires_grad_()
    got = case.check()
    (grad,) = torch.autograd.grad(got.logits.float().logsumexp(1).sum(), case.router)
    torch.testing.assert_close(grad.float(), got.logits.float().softmax(1).T @ case.x.float(), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("logits_dtype", [None, FP32])
def test_autocast(device, logits_dtype):
    case = small(Backend("auto", device), "dense", dtype=FP32, shared={"format": "int4-g32+fp32"}, gated=True)
    with torch.autocast(device, BF16):
        got = case.run(logits_dtype=logits_dtype)
    names = ["w1", "w2", "shared_gate", *["router"] * (logits_dtype is None)]
    lowered = {name: case.arguments()[name].to(BF16) for name in names}
    assert_same_bits(got, case.run(case.x.to(BF16), logits_dtype=logits_dtype, **lowered))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("router", {"router": torch.zeros(7, 64, dtype=BF16)}),
        ("router", {"router": torch.zeros(8, 32, dtype=BF16)}),
        ("router", {"router": torch.zeros(8, 64)}),
        ("router_bias", {"router_bias": torch.zeros(7)}),
        ("selection_bias", {"selection_bias": torch.zeros(8, 1)}),
        ("logits_dtype", {"logits_dtype": FP16}),
        ("top_k", {"top_k": -1}),
        ("top_k", {"top_k": 9}),
        ("num_groups", {"num_groups": 3}),
        ("shared_w1", {"shared_w1": torch.zeros(2, 128, 64, dtype=BF16)}),
        ("shared_w2", {"shared_w2": None}),
        ("shared_w2", {"shared_activation": "relu2"}),
        ("shared_activation", {"shared_activation": "swish"}),
        ("shared_gate", {"shared_gate": torch.zeros(64, dtype=BF16)}),
        ("shared_gate", {"shared_w1": None, "shared_w2": None}),
    ],
)
def test_the_error_names_the_argument(name, changes):
    case = small(CPU, shared={}, gated=True)
    case.run()
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        case.run(**changes)
