"""Every operator under `torch.func`, forward AD, dispatch modes, subclasses and a user's own kernels."""

import pytest
import torch
from moe_case import make_moe_case
from reference import FP32, Backend, assert_same_bits, make_case
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import moe_ops
from moe_ops.contract import ops

NAMES = ["fused_experts", "batched_experts", "fused_moe", "linear", "route", "grouped_mm", "combine"]


def make_function(name, device="cpu"):
    """An operator as a function of its tokens and of one more tensor, and those two."""
    whole = make_moe_case(Backend("auto", device), dtype=FP32, tokens=4, shared={"format": "int8"}, gated=True)
    case = whole.routed
    order, places, offsets = moe_ops.sort_tokens(case.ids, 4)
    counts = torch.tensor([1, 0, 1, 1], device=device)
    function, other = {
        "fused_experts": (lambda x, w: moe_ops.fused_experts(x, w, *case.arguments[2:]), case.w1),
        "batched_experts": (lambda x, w: moe_ops.batched_experts(x[:, None], w, case.w2, counts), case.w1),
        "fused_moe": (lambda x, w: whole.run(x, w1=w).out, case.w1),
        "linear": (lambda x, w: moe_ops.linear(x, w), case.w1[0]),
        "route": (lambda x, shift: moe_ops.route(x + shift, 3)[0], case.x[0]),
        "grouped_mm": (lambda x, w: moe_ops.grouped_mm(x, w, offsets, order, 2), case.w1),
        "combine": (lambda x, weights: moe_ops.combine(x, places, weights), case.weights),
    }[name]
    return function, case.x, other


def gradients(function, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(function(*leaves).square().sum(), leaves)


@pytest.mark.parametrize("name", NAMES)
def test_grad_and_vjp(device, name):
    function, x, other = make_function(name, device)
    expected = gradients(function, x, other)
    other.requires_grad_()  # as a module's parameter does, outside the transform
    assert_same_bits(torch.func.grad(lambda *t: function(*t).square().sum(), (0, 1))(x, other), expected)
    out, pull_back = torch.func.vjp(function, x, other)
    assert_same_bits(pull_back(2 * out), expected)
    jacobian = torch.func.jacrev(lambda x: function(x, other).square().flatten(1).sum(1))(x)
    torch.testing.assert_close(jacobian.sum(0), expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_vmap(device, name):
    function, x, other = make_function(name, device)
    xs, others = torch.stack([x, x.flip(1), x.flip(0)]), torch.stack([other, -other, 2 * other])
    over_tokens = torch.vmap(function, (1, None))(xs.transpose(0, 1), other)
    torch.testing.assert_close(over_tokens, torch.stack([function(x, other) for x in xs]))
    torch.testing.assert_close(torch.vmap(function)(xs, others), torch.stack(list(map(function, xs, others))))

    per_sample = torch.vmap(torch.func.grad(lambda *t: function(*t).square().sum(), 1), (0, None))(xs, other)
    expected = torch.stack([gradients(function, x, other)[1] for x in xs])
    torch.testing.assert_close(per_sample, expected, atol=1e-4, rtol=1e-4)
    _, summed = gradients(torch.vmap(function, (0, None)), xs, other)
    torch.testing.assert_close(summed, expected.sum(0), atol=1e-4, rtol=1e-4)


def test_vmap_over_single_tokens_and_over_ids():
    case = make_moe_case(Backend("auto", "cpu"), dtype=FP32)
    got, expected = torch.vmap(case.run)(case.x), case.run()
    torch.testing.assert_close(list(got), [expected.out, *(part[:, None] for part in expected[1:])])
    ids = case.routed.ids[:, None]
    assert_same_bits(torch.vmap(lambda i: moe_ops.sort_tokens(i, 4))(ids)[2][3], moe_ops.sort_tokens(ids[3], 4)[2])
    with pytest.raises(ValueError, match=r"^logits must have shape"):
        torch.vmap(lambda row: moe_ops.route(row, 2))(case.x)


@pytest.mark.parametrize("name", NAMES)
def test_forward_mode_is_refused_and_never_zero(name):
    function, x, other = make_function(name)
    for grad_mode in (torch.enable_grad, torch.no_grad):
        with grad_mode(), pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(lambda other: function(x, other), (other,), (other,))
        with grad_mode(), forward_ad.dual_level():
            assert forward_ad.unpack_dual(function(x, other)).tangent is None  # a constant is still served
            with pytest.raises(NotImplementedError, match="forward-mode"):
                function(forward_ad.make_dual(x, x), other)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(torch.func.grad(lambda x: function(x, other).sum()), (x,), (x,))


def test_the_mutating_forms_refuse_tangents():
    case = make_case(Backend("auto", "cpu"), dtype=FP32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        case.run(out=forward_ad.make_dual(case.x.clone(), case.x))


def test_a_second_derivative_is_refused():
    function, x, w = make_function("fused_experts")
    first = torch.func.grad(lambda x: function(x, w).square().sum())
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.func.grad(lambda x: first(x).sum())(x)


EXPERT = 2 * 3 * 64 * 32  # one token through one expert
SHARED_AND_ROUTER = 4 * (EXPERT + 2 * 64 * 5)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("fused_experts", 8 * EXPERT, 8 * EXPERT * 5 // 3),
        ("batched_experts", 4 * EXPERT, 4 * EXPERT * 5 // 3),
        ("fused_moe", 8 * EXPERT + SHARED_AND_ROUTER, 8 * EXPERT * 5 // 3 + SHARED_AND_ROUTER),
        ("linear", 2 * 4 * 64 * 64, 4 * 4 * 64 * 64),
        ("grouped_mm", 2 * 8 * 64 * 64, 4 * 8 * 64 * 64),
    ],
)
def test_flop_counter(name, forward, backward):
    function, x, other = make_function(name)
    with FlopCounterMode(display=False) as counter:
        function(x, other)
    assert counter.get_total_flops() == forward
    with FlopCounterMode(display=False) as counter:
        gradients(function, x, other)
    assert counter.get_total_flops() == forward + backward


@pytest.mark.parametrize("keeps", [False, True])
def test_selective_checkpointing(keeps, monkeypatch):
    function, x, w = make_function("fused_moe")
    expected, runs = gradients(function, x, w), []
    plan = moe_ops.dispatch.cached_plan
    monkeypatch.setattr(moe_ops.dispatch, "cached_plan", lambda *a, **o: runs.append(1) or plan(*a, **o))

    def contexts():
        return create_selective_checkpoint_contexts([ops._fused_experts_forward.default] * keeps)

    got = gradients(lambda *t: checkpoint(function, *t, use_reentrant=False, context_fn=contexts), x, w)
    assert_same_bits(got, expected)
    assert len(runs) == (2 if keeps else 4)  # the routed and the shared experts


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_kernel_that_a_user_registers_for_a_device_runs(mode):
    function, x, w = make_function("fused_experts")
    before = function(x, w)
    with torch.library._scoped_library("moe", "IMPL") as library, mode():
        library.impl("fused_experts", lambda x, *_, **__: torch.full_like(x, 7), "CPU")
        assert (function(x, w) == 7).all()
    assert_same_bits(function(x, w), before)


def test_a_dtensor_gets_an_error_that_names_the_operator():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        for name in ("fused_experts", "fused_moe", "linear"):
            function, x, w = make_function(name)
            with pytest.raises((RuntimeError, NotImplementedError), match=rf"(?s)moe\.{name}.*(DTensor|sharding)"):
                function(DTensor.from_local(x, mesh, [Shard(0)]), w)
    finally:
        torch.distributed.destroy_process_group()
