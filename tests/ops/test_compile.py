"""The operators under `opcheck`, `torch.compile` and `torch.export`."""

import io

import pytest
import torch
from moe_case import make_moe_case
from reference import BF16, FORMATS, FP8, FP32, ONE_OF_EACH_KIND, Backend, assert_same_bits, make_case

import moe_ops
from moe_ops.contract import ops
from moe_ops.functional import as_list, unwrap


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A second graph for the same function fails the test."""
    torch.compiler.reset()
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        yield


def operator_arguments(case):
    options = dict(case.options)
    return (case.x, unwrap("w1", case.w1, options), unwrap("w2", case.w2, options), case.weights, case.ids), options


def opcheck(operator, arguments, options=None):
    """Its schema test compares inputs by arithmetic that FP8 lacks, so there they are compared as bytes."""
    tensors = [t for t in (*arguments, *(options or {}).values()) if torch.is_tensor(t)]
    in_fp8 = [(t, t.clone()) for t in tensors if t.dtype == FP8]
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(operator, arguments, options, test_utils=tests if in_fp8 else [*tests, "test_schema"])
    assert all(torch.equal(t.view(torch.uint8), before.view(torch.uint8)) for t, before in in_fp8)


@pytest.mark.parametrize("format", [*ONE_OF_EACH_KIND, "int4-g32+zp+perm", "fp8-static"])
def test_opcheck_fused_experts(device, format):
    opcheck(ops.fused_experts.default, *operator_arguments(make_case(Backend("auto", device), format, bias=True)))


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_opcheck_mutating_forms(device, format):
    arguments, options = operator_arguments(make_case(Backend("auto", device), format))
    opcheck(ops.fused_experts.out, arguments, {**options, "out": torch.zeros_like(arguments[0])})
    opcheck(ops.fused_experts_.default, arguments, options)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_opcheck_whole_layers(device, needs_gradients):
    case = make_moe_case(Backend("auto", device), "int4-g32+zp", shared={"format": "dense"}, gated=True)
    x, options = case.x[None].requires_grad_(needs_gradients), {}
    weights = as_list("w1", case.routed.w1, options), as_list("w2", case.routed.w2, options)
    shared = [case.shared.w1], [case.shared.w2], 2, case.options["shared_gate"]
    with torch.enable_grad():
        opcheck(ops.fused_moe.default, (x, case.router, *weights, *shared), options)
        opcheck(ops.linear.default, (x, [t[:1] for t in weights[0]], case.x[0]), {"weight_format": "int4-g32"})


def test_opcheck_parts(device):
    case = make_case(Backend("auto", device))
    order, places, offsets = moe_ops.sort_tokens(case.ids, 4)
    opcheck(ops.route.default, (case.x, 3, case.x[0].float()), {"num_groups": 4, "top_groups": 2})
    opcheck(ops.sort_tokens.default, (case.ids, 4))
    opcheck(ops.grouped_mm.default, (case.x, case.w1, offsets, order), {"top_k": 2})
    opcheck(ops.combine.default, (case.x.repeat(2, 1), places, case.weights))


@pytest.mark.parametrize("format", FORMATS)
def test_fullgraph(device, format):
    case = make_case(Backend("auto", device), format, bias=True)
    compiled = torch.compile(case.module(), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(case.x, case.weights, case.ids), case.run())


def test_no_tokens(backend):
    case = make_case(backend, tokens=0)
    compiled = torch.compile(moe_ops.fused_experts, fullgraph=True, backend="aot_eager")
    assert compiled(*case.arguments, backend=backend.name).shape == (0, 64)


def whole_layer(case):
    return moe_ops.MoE(torch.eye(case.w1.shape[0], 64).to(case.x), case.module(), top_k=2)


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_one_graph_serves_every_token_count(device, format):
    """With 8 experts: Inductor guards on the token count of a router's product that it might pad."""
    case = make_case(Backend("auto", device), format, tokens=1000, experts=8, chunk_size=300)
    layer = whole_layer(case)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (3, 2, 15, 17, 33, 257, 1000):
        x = case.x[:tokens].clone()
        assert_same_bits(compiled(x), layer(x))


class WritesItsBuffer(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.experts = case.module()
        self.register_buffer("states", torch.zeros_like(case.x))

    def forward(self, x, weights, ids):
        states = self.states[: x.shape[0]]
        states.copy_(x)
        ops.fused_experts_(states, self.experts.w1, self.experts.w2, weights, ids)
        return states


def test_in_place_on_a_buffer_under_inductor(device):
    case = make_case(Backend("auto", device), tokens=300)
    module = WritesItsBuffer(case)
    compiled = torch.compile(module, fullgraph=True)
    for tokens in (3, 2, 17, 257):
        part = case.first(tokens)
        inputs = [t.clone() for t in (part.x, part.weights, part.ids)]
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled(*inputs)
        assert_same_bits(module.states[:tokens], part.run())


def test_mutating_forms_keep_their_order_under_inductor(device):
    case = make_case(Backend("auto", device), dtype=FP32)

    def layers(x, out):
        before = x * 2
        ops.fused_experts_(x, *case.arguments[1:])
        moe_ops.fused_experts(x, *case.arguments[1:], out=out)
        moe_ops.fused_experts(out, *case.arguments[1:], out=out)
        return before + x

    got, expected = ([case.x.clone(), torch.empty_like(case.x)] for _ in range(2))
    got.append(torch.compile(layers, fullgraph=True)(*got))
    expected.append(layers(*expected))
    assert_same_bits(got, expected)


def test_the_parts_under_inductor(device):
    case = make_case(Backend("auto", device), activation="relu2")

    def layer(x, weights, ids):
        order, places, offsets = moe_ops.sort_tokens(ids, 4)
        h = moe_ops.grouped_mm(x, case.w1, offsets, order, 2).relu().square()
        return moe_ops.combine(moe_ops.grouped_mm(h, case.w2, offsets), places, weights)

    case.check(torch.compile(layer, fullgraph=True, dynamic=True)(case.x, case.weights, case.ids))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("format", ["dense", "int4-g32+zp"])
def test_export(device, format, strict):
    case = make_case(Backend("auto", device), format, BF16, tokens=9)
    layer, file = whole_layer(case), io.BytesIO()
    program = torch.export.export(
        layer, (case.x[:5].clone(),), dynamic_shapes=[{0: torch.export.Dim("tokens")}], strict=strict
    )
    assert [n.target for n in program.graph.nodes if hasattr(n.target, "_schema")] == [ops.fused_moe.default]
    torch.export.save(program, file)
    file.seek(0)
    assert_same_bits(torch.export.load(file).module()(case.x), layer(case.x))


def test_aot_inductor(device, tmp_path):
    case = make_moe_case(Backend("auto", device), "int4-g32+zp", tokens=9, routing={"scoring": "sigmoid"})
    model = torch.nn.Sequential(case.module(), moe_ops.Linear(moe_ops.quantize(case.routed.real[0][:1], "int8")))
    program = torch.export.export(model, (case.x[:5].clone(),), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    quick = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "a.pt2"), inductor_configs=quick
    )
    assert_same_bits(torch._inductor.aoti_load_package(path)(case.x), model(case.x))
