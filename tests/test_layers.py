"""`Experts`, `MoE` and `explain`."""

import pytest
import torch
from reference import FP32, Backend, assert_same_bits, make_case

import moe_ops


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
    scores, ids = router(case.x).sigmoid()[:, 1::2], torch.tensor([[1, 3]] * 6)
    case.replace(weights=2.5 * scores / scores.sum(1, keepdim=True), ids=ids).check(got.view(6, 64) - shared(case.x))


def test_moe_without_tokens(device):
    case = make_case(Backend("auto", device), tokens=0)
    layer = moe_ops.MoE(torch.eye(4, 64).to(case.x), case.module(), 2)
    assert layer(case.x.view(3, 0, 64)).shape == (3, 0, 64)


@pytest.mark.parametrize("tokens", [1, 300])
def test_explain_names_the_back_end_that_runs(device, tokens):
    case = make_case(Backend("auto", device), "int4-g32+zp", tokens=tokens)
    choice = moe_ops.explain(*case.arguments)
    assert choice.backend in (["torch"] if device == "cpu" else ["triton", "streaming", "hopper"])
    assert choice.reason in str(choice)
    assert_same_bits(case.run(), case.replace(backend=Backend(choice.backend, device)).run())
