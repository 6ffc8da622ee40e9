"""`Experts`, `MoE` and `explain`."""

from types import SimpleNamespace

import pytest
import torch
from reference import FP32, Backend, assert_same_bits, make_case

import moe_ops
from moe_ops.backends.cuda import extension


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_experts_hold_everything_that_a_call_needs(device, format):
    expert_map = torch.tensor([3, -1, 0, 1], dtype=torch.int32)
    case = make_case(Backend("auto", "cpu"), format, activation="swigluoai", bias=True, expert_map=expert_map)
    other = make_case(case.backend, format, activation="swigluoai", bias=True, expert_map=expert_map * 0, seed=1)
    experts = other.module().to(device)
    experts.load_state_dict(case.module().state_dict())
    assert experts.num_experts == 4
    case.check(experts(case.x.to(device), case.weights.to(device), case.ids.to(device)).cpu())


def test_experts_refuse_a_tensor_that_they_would_lose():
    case = make_case(Backend("auto", "cpu"))
    with pytest.raises(ValueError, match=r"^w1_scale"):
        moe_ops.Experts(case.w1, case.w2, w1_scale=torch.ones(1))


@pytest.mark.parametrize("router_is_a_module", [False, True])
def test_moe_scales_the_routed_part_once_and_the_shared_part_never(device, router_is_a_module):
    torch.manual_seed(0)
    case = make_case(Backend("auto", device), dtype=FP32, tokens=6)
    router, shared = (torch.nn.Linear(64, size, bias=False, device=device) for size in (4, 64))
    bias = torch.tensor([0.0, 9, 0, 9], device=device)
    layer = moe_ops.MoE(
        router if router_is_a_module else router.weight,
        case.module(),
        2,
        shared,
        bias=bias,
        scoring="sigmoid",
        scale=2.5,
    )
    got = layer(case.x.view(2, 3, 64))
    assert got.shape == (2, 3, 64)
    scores, ids = router(case.x).sigmoid()[:, 1::2], torch.tensor([[1, 3]] * 6, device=device)
    case.replace(weights=2.5 * scores / scores.sum(1, keepdim=True), ids=ids).check(got.view(6, 64) - shared(case.x))


def test_moe_without_tokens(device):
    case = make_case(Backend("auto", device), tokens=0)
    layer = moe_ops.MoE(torch.eye(4, 64).to(case.x), case.module(), 2)
    assert layer(case.x.view(3, 0, 64)).shape == (3, 0, 64)


@pytest.mark.parametrize("tokens", [1, 300])
def test_explain_names_the_back_end_that_runs(device, tokens):
    case = make_case(Backend("auto", device), "int4-g32+zp", tokens=tokens)
    choice = moe_ops.explain(*case.arguments)
    assert choice.backend in (["cpu"] if device == "cpu" else ["triton", "streaming", "ampere", "hopper"])
    assert choice.reason in str(choice)
    assert_same_bits(case.run(), case.replace(backend=Backend(choice.backend, device)).run())


def test_a_misspelt_option_is_refused_when_the_module_is_built():
    case = make_case(Backend("auto", "cpu"))
    with pytest.raises(TypeError, match="chunksize"):
        moe_ops.Experts(case.w1, case.w2, chunksize=4)
    with pytest.raises(TypeError, match="renormalise"):
        moe_ops.MoE(torch.eye(4, 64), case.module(), 2, renormalise=False)


@pytest.mark.parametrize("scored", [3, 5])
def test_moe_refuses_a_router_for_another_number_of_experts(scored):
    case = make_case(Backend("auto", "cpu"), dtype=FP32)
    for experts in (case.module(), moe_ops.ExpertParallel(case.module())):
        with pytest.raises(ValueError, match=f"router scores {scored} experts, but experts takes the ids of 4"):
            moe_ops.MoE(torch.eye(scored, 64), experts, 2)(case.x)
    mapped = case.replace(expert_map=torch.arange(scored) - 1)
    layer = moe_ops.MoE(torch.eye(scored, 64), mapped.module(), 2)
    weights, ids = layer.route(case.x)
    mapped.replace(weights=weights, ids=ids).check(layer(case.x))


def test_a_cast_does_not_round_the_selection_bias(device):
    case, bias = make_case(Backend("auto", "cpu"), dtype=FP32), 8 + torch.tensor([0, 0.02, 0, 0.01])
    layer = moe_ops.MoE(torch.zeros(4, 64), case.module(), 2, bias=bias).to(device, torch.bfloat16)
    assert layer.route(case.x.to(device, torch.bfloat16))[1].tolist() == [[1, 3]] * 5


def test_a_missing_extension_gives_one_warning_that_says_why(monkeypatch):
    gpu = SimpleNamespace(name="H100", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(extension, "why_missing", lambda: "its build failed: no compiler")
    with pytest.warns(UserWarning, match="Triton kernels, because its build failed: no compiler") as warnings:
        reasons = [extension.describe.__wrapped__(torch.device("cuda", index)) for index in (0, 1, 0)]
    assert len(warnings) == 1
    assert reasons == ["its build failed: no compiler"] * 3
