"""`MoE` is one operator where it can be, and otherwise calls its parts as modules."""

import pytest
import torch
from moe_case import make_moe_case
from reference import FP32, Backend, assert_same_bits
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import moe_ops


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.append(operator.name())
        return operator(*arguments, **options or {})


def make_layer(device="cpu", **options):
    routing = {"scoring": "sigmoid", "selection_bias": True, "scale": 2.5}
    shared = {"format": "int8", "intermediate": 96, "activation": "swigluoai", "swiglu_limit": 1.0, "bias": True}
    case = make_moe_case(Backend("auto", device), dtype=FP32, shared=shared, gated=True, routing=routing, **options)
    return case, case.module()


def with_linear_router(case, layer):
    del layer.router
    layer.router = nn.Linear(64, 4, device=case.x.device).requires_grad_(False)
    layer.router.weight.copy_(case.router)
    case.options["router_bias"] = layer.router.bias


@pytest.mark.parametrize("router_is_a_module", [False, True])
def test_a_plain_layer_is_one_operator(device, router_is_a_module):
    case, layer = make_layer(device)
    if router_is_a_module:
        with_linear_router(case, layer)
    with Recorder() as recorder:
        got = layer(case.x)
    assert recorder.names == ["moe::fused_moe"]
    assert_same_bits(got, case.check().out)


def test_whatever_watches_operators_sees_a_layer_that_has_run():
    case, layer = make_layer()
    expected, seen = layer(case.x), []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **options or {})

    class Subclass(torch.Tensor):
        pass

    with Mode():
        layer(case.x)
    assert torch.ops.moe.fused_moe.default in seen
    assert type(layer(case.x.as_subclass(Subclass))) is Subclass
    with torch.profiler.profile() as profile:
        layer(case.x)
    assert "moe::fused_moe" in [event.name for event in profile.events()]
    with torch.autocast("cpu"):
        assert layer(case.x).dtype == torch.bfloat16
    with pytest.raises(NotImplementedError, match="forward-mode"), forward_ad.dual_level():
        layer(forward_ad.make_dual(case.x, case.x))
    assert_same_bits(torch.vmap(layer)(case.x), expected)
    with torch.library._scoped_library("moe", "IMPL") as library:
        library.impl("fused_moe", lambda x, *_: (x * 0, x * 0, x * 0, x * 0), "CPU")
        assert not layer(case.x).any()


def test_lazily_negated_tensors_keep_their_sign():
    case, layer = make_layer()
    expected = layer(case.x)
    assert_same_bits(layer(torch._neg_view(-case.x)), expected)
    layer.bias = torch._neg_view(-layer.bias)
    assert_same_bits(layer(case.x), expected)


@pytest.mark.parametrize("how", ["hook", "pre-hook", "global", "forward", "subclass", "backward"])
@pytest.mark.parametrize("part", ["router", "experts", "shared_expert"])
def test_a_part_with_code_of_its_own_is_called(part, how):
    case, layer = make_layer()
    with_linear_router(case, layer)
    expected, module, seen = layer(case.x), getattr(layer, part), []
    plain, handle = type(module).forward, None

    def note(called, *_):
        seen.append(called)

    def forward(self, *arguments):
        note(self)
        return plain(self, *arguments)

    if how == "forward":
        module.forward = forward.__get__(module)
    elif how == "subclass":
        module.__class__ = type("Own", (type(module),), {"forward": forward})
    else:
        handle = {
            "hook": module.register_forward_hook,
            "pre-hook": module.register_forward_pre_hook,
            "backward": module.register_full_backward_hook,
            "global": nn.modules.module.register_module_forward_hook,
        }[how](note)
    try:
        got = layer(case.x.requires_grad_())
        got.sum().backward()
    finally:
        if handle:
            handle.remove()
    assert module in seen
    torch.testing.assert_close(got, expected)


def test_a_hook_added_later_reaches_a_layer_that_has_run():
    case, layer = make_layer()
    layer(case.x)
    layer.experts.register_forward_hook(lambda module, inputs, out: out * 0)
    layer.shared_expert.register_forward_hook(lambda module, inputs, out: out * 0)
    assert not layer(case.x).any()


def test_a_subclass_routes_in_its_own_way():
    class Silent(moe_ops.MoE):
        def route(self, x):
            weights, ids = super().route(x)
            return weights * 0, ids

    case, layer = make_layer()
    assert not Silent(case.router, layer.experts, 2)(case.x).any()


def test_the_gate_weights_any_shared_module():
    case, layer = make_layer()
    gate, shared = case.options["shared_gate"], nn.Linear(64, 64)
    routed = moe_ops.MoE(case.router, layer.experts, 2)(case.x)
    got = moe_ops.MoE(case.router, layer.experts, 2, shared, shared_gate=gate)(case.x)
    torch.testing.assert_close(got, routed + (case.x @ gate.T).sigmoid() * shared(case.x))


def test_route_agrees_with_the_layer_in_float32_logits():
    case = make_moe_case(Backend("auto", "cpu"), routing={"logits_dtype": FP32, "router_dtype": FP32})
    with torch.autocast("cpu"):
        torch.testing.assert_close(case.module().route(case.x), case.run()[2:])


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_a_new_layer_trains(activation):
    torch.manual_seed(0)
    layer = moe_ops.MoE.create(16, 8, 4, 2, activation=activation, shared_size=24, gate_shared=True, scale=2.0)
    layer(torch.randn(2, 5, 16)).square().sum().backward()
    assert [parameter.grad.any() for parameter in layer.parameters()] == [True] * 6


def test_refusals():
    case, layer = make_layer()
    for name, options in [
        ("shared_expert", {"shared_expert": layer.experts}),
        ("shared_gate", {"shared_gate": torch.zeros(1, 64)}),
    ]:
        with pytest.raises(ValueError, match=f"^{name}"):
            moe_ops.MoE(case.router, layer.experts, 2, **options)
