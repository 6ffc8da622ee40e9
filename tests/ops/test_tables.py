"""Every entry of the tables of formats and activations runs on every back end of the third table."""

import re
from pathlib import Path

import pytest
import reference
import torch
from reference import FP32, Backend, make_case

import moe_ops
from moe_ops.backends.choose import availability, load
from moe_ops.contract import ACTIVATIONS, BACKENDS, ENCODINGS, bind_weight, parse_format


@pytest.mark.parametrize("kind", ENCODINGS)
def test_every_format_with_every_activation(backend, kind):
    for activation in ACTIVATIONS:
        make_case(backend, kind, tokens=2, experts=2, activation=activation, swiglu_limit=0.5).check()


def test_the_other_tests_know_every_entry():
    assert set(reference.ACTIVATIONS) == set(ACTIVATIONS)
    assert {parse_format(name.split("+")[0]).kind for name in reference.FORMATS} == set(ENCODINGS)


def test_the_source_asks_for_properties_and_not_for_names():
    by_name = re.compile(r"(\.kind|activation(\.name)?) (==|!=|in|not in) [(\"](?!silu)")  # silu, as the default
    sources = Path(moe_ops.__file__).parent.rglob("*.py")
    assert [line for path in sources for line in path.read_text("utf-8").splitlines() if by_name.search(line)] == []


@pytest.mark.parametrize("name", BACKENDS)
def test_every_back_end_has_the_interface(name):
    for function in ("unavailable", "declines", "plan_experts", "declines_gemm"):
        assert callable(getattr(load(name), function))
    assert name in availability()


@pytest.mark.parametrize("format", [*reference.FORMATS[1:], "int8-g32+perm"])
def test_a_weight_survives_its_list_of_tensors(format):
    weight = make_case(Backend("auto", "cpu"), format).w1.record()
    again = bind_weight("w", weight.tensors(), str(weight.format), None)
    assert all(a is b or a == b for a, b in zip(weight, again, strict=True))


def test_an_empty_expert_map_skips_every_slot(backend):
    empty = torch.zeros(0, dtype=torch.int32, device=backend.device)
    case = make_case(backend, bias=True, expert_map=empty)
    assert not case.run().any()
    assert moe_ops.explain(*case.arguments, **case.options).backend == "torch"
    leaves = [tensor.requires_grad_() for tensor in (case.x, case.w1, case.weights, case.options["w2_bias"])]
    assert not any(grad.any() for grad in torch.autograd.grad(case.run().sum(), leaves))


def test_an_empty_expert_map_sorts_nothing(general_backend):
    ids = make_case(general_backend).ids
    _, places, offsets = moe_ops.sort_tokens(ids, 4, ids.new_zeros(0))
    assert (places == -1).all() and not offsets.any()


@pytest.mark.parametrize("how", ["plain", "gradients", "chunks", "float64", "autocast", "invariant"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_explain_names_the_back_end_that_is_planned(device, how, tokens, monkeypatch):
    dtype = {"float64": torch.float64, "autocast": FP32}.get(how, reference.BF16)
    options = {"chunk_size": 2 if how == "chunks" else 8192, "batch_invariant": how == "invariant"}
    case, planned = make_case(Backend("auto", device), dtype=dtype, tokens=tokens, **options), set()
    case.x.requires_grad_(how == "gradients")
    moe_ops.dispatch.forget_plans()
    monkeypatch.setattr(moe_ops.backends.plans, "load", lambda name: planned.add(name) or load(name))
    with torch.autocast(device, enabled=how == "autocast"):
        case.run()
        assert planned == {moe_ops.explain(*case.arguments, **case.options).backend}
