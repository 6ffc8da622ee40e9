"""Quantising, the packed layout, and how a QuantizedWeight moves, casts, saves and loads."""

import copy
import io

import pytest
import safetensors.torch
import torch

import moe_ops
from moe_ops import QuantizedWeight, quantize
from moe_ops.quant.layout import normalize_mxfp4, pack_codes, unpack_codes
from moe_ops.quant.tokens import dequantize_tokens, quantize_tokens

# Arguments of `quantize`, the format that they give, and a bound on each row's relative error.
RECIPES = [
    ("int4", {}, "int4-g128", 0.14),
    ("int4", {"group_size": 32, "zero_point": False}, "int4-g32", 0.14),
    ("int4", {"group_size": -1}, "int4", 0.16),
    ("int8", {}, "int8-g128", 0.01),
    ("int8", {"group_size": 64, "zero_point": True}, "int8-g64", 0.01),
    ("int8-token", {}, "int8-token", 0.012),
    ("fp8", {}, "fp8-b128x128-group", 0.04),
    ("fp8-token", {}, "fp8-token", 0.04),
    ("fp8-static", {"per_tensor": True, "input_scale": 0.1}, "fp8-static", 0.04),
    ("mxfp4", {}, "mxfp4", 0.17),
    ("nvfp4", {}, "nvfp4", 0.13),
]


def weights(rows=130, columns=200, seed=0):
    """No size is a multiple of a group, and rows differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, rows, columns, generator=generator) * torch.rand(2, rows, 1, generator=generator).add(0.1)


@pytest.fixture(params=RECIPES, ids=[recipe[2] for recipe in RECIPES])
def make(request):
    name, options, *_ = request.param
    return lambda *shape, seed=0: quantize(weights(*shape, seed=seed), name, **options)


def assert_same(got, expected):
    assert (got.format, got.shape) == (expected.format, expected.shape)
    assert {n: t.dtype for n, t in got.named_buffers()} == {n: t.dtype for n, t in expected.named_buffers()}
    assert got.dequantize().cpu().equal(expected.dequantize())


@pytest.mark.parametrize("columns", [1, 31, 32, 33, 2880])
def test_codes_survive_packing(columns):
    codes = torch.randint(16, (2, 3, columns), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    words = pack_codes(codes)
    assert (words.shape, words.dtype) == ((2, 3, -(-columns // 32), 4), torch.int32)
    assert unpack_codes(words, columns).equal(codes)


def test_layout_version_1_is_frozen():
    """Users hold files with these bytes. To change them, raise LAYOUT_VERSION."""
    codes = [*range(16), *range(15, -1, -1), 5, 6]
    packed = "807f916e a25db34c c43bd52a e619f708 05000600 00000000 00000000 00000000"
    state = {
        "values": torch.frombuffer(bytearray.fromhex(packed), dtype=torch.int32).view(1, 1, 2, 4),
        "scale": torch.tensor([[[0.5], [2.0]]], dtype=torch.bfloat16),
        "zp": torch.tensor([[[3], [1]]], dtype=torch.int8),
        "_extra_state": torch.tensor(list(b"1 int4-g32 34"), dtype=torch.uint8),
    }
    weight = QuantizedWeight.from_state_dict(state)
    assert weight.dequantize().flatten().tolist() == [(code - 3) / 2 for code in codes[:32]] + [8.0, 10.0]
    assert pack_codes(torch.tensor([[codes]])).equal(state["values"])
    torch.testing.assert_close(dict(weight.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options", "format", "bound"), RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_row_is_close(name, options, format, bound, dtype, device):
    w = weights().to(device, dtype)
    q = quantize(w, name, **options)
    assert (q.format, q.shape, q.device) == (format, w.shape, w.device)
    assert ((q.dequantize() - w).norm(dim=2) / w.float().norm(dim=2)).max() < bound
    assert q.dequantize(dtype).dtype == dtype
    assert q.nbytes < w.numel() * (0.7 if "4" in name else 1.1)


@pytest.mark.parametrize(("name", "options", "format", "bound"), RECIPES)
def test_rows_of_zeros_and_extremes_stay_finite(name, options, format, bound):
    w = weights(4, 64)
    w[0, 0], w[0, 1], w[1, 0] = 0, 1e-37, 1e30
    real = quantize(w, name, **options).dequantize()
    assert real.isfinite().all() and real[0, :2].abs().max() < 1e-36
    torch.testing.assert_close(real[1, 0], w[1, 0], rtol=0.25, atol=0)


def test_zero_points_reach_both_ends():
    w = torch.stack([torch.arange(16.0), -torch.arange(16.0)]).repeat(1, 2)[None]
    q = quantize(w, "int4", group_size=32)
    assert q.zp.flatten().tolist() == [0, 15]
    assert q.dequantize().equal(w)


def test_mxfp4_is_exact_on_its_own_values():
    real = quantize(weights(), "mxfp4").dequantize()
    assert quantize(real, "mxfp4").dequantize().equal(real)


def test_normalized_mxfp4_scales_are_at_most_one():
    exponents = torch.tensor([[120, 200], [130, 190]], dtype=torch.uint8)
    scale, global_scale = normalize_mxfp4(exponents)
    assert scale.tolist() == [[117, 127], [127, 117]] and global_scale.tolist() == [2.0**3, 2.0**73]


@pytest.mark.parametrize(
    ("w", "name", "options", "complaint"),
    [
        (torch.ones(4, 32), "int4", {}, "experts, rows, columns"),
        (torch.ones(1, 4, 32, dtype=torch.int8), "int4", {}, "must be floats"),
        (torch.full((2, 4, 32), torch.nan), "int4", {}, "NaN or an infinity in expert 0"),
        (torch.ones(1, 4, 32), "int3", {}, "int3"),
        (torch.ones(1, 4, 32), "dense", {}, "dense"),
        (torch.ones(1, 4, 32), "int4", {"group_size": 0}, "group_size"),
        (torch.ones(1, 4, 32), "mxfp4", {"group_size": 64}, "group_size"),
        (torch.ones(1, 4, 32), "fp8", {"zero_point": True}, "zero_point"),
        (torch.ones(1, 4, 32), "int8", {"per_tensor": True}, "per_tensor"),
        (torch.ones(1, 4, 32), "fp8-static", {}, "input_scale"),
        (torch.ones(1, 4, 32), "fp8-static", {"input_scale": 0.0}, "input_scale"),
    ],
)
def test_bad_arguments_are_named(w, name, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        quantize(w, name, **options)


def test_arguments_of_another_type_are_named():
    w = torch.ones(1, 4, 32)
    for arguments in ((w, torch.int8), (quantize(w, "int4"), "int4")):
        with pytest.raises(TypeError, match="w must be a Tensor and format a name"):
            quantize(*arguments)


@pytest.mark.parametrize("name", ["int4", "int8-token", "fp8", "mxfp4", "nvfp4"])
def test_a_weight_on_the_meta_device_takes_a_saved_one(name):
    w = torch.linspace(-1, 1, 2 * 4 * 160).view(2, 4, 160)
    saved, empty = quantize(w, name), quantize(w.to("meta"), name)
    empty.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(empty.dequantize(), saved.dequantize())


def test_state_dict_loads_in_place(make):
    saved, weight = make(seed=1), make()
    address = weight.values.data_ptr()
    weight.load_state_dict(saved.state_dict())
    assert_same(weight, saved)
    assert weight.values.data_ptr() == address  # so a captured graph sees the new weights


def test_safetensors_round_trip(make):
    experts = moe_ops.Experts(make(128, 64), make(64, 64))
    state = safetensors.torch.load(safetensors.torch.save(experts.state_dict()))
    assert_same(QuantizedWeight.from_state_dict(state, "w2."), experts.w2)


def test_torch_load_needs_no_pickled_code(make):
    weight, file = make(), io.BytesIO()
    torch.save({"whole": weight, "state": weight.state_dict()}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same(loaded["whole"], weight)
    assert_same(QuantizedWeight.from_state_dict(loaded["state"]), weight)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"_extra_state": b"2 int4-g128 200"}, "layout version 2"),
        ({"_extra_state": b"1 int4-g128"}, "_extra_state is damaged"),
        ({"_extra_state": b"1 mxfp4 200"}, "mxfp4|w_zp"),
        ({"scale": None}, "scale"),
    ],
)
def test_foreign_state_is_refused(changes, complaint):
    weight = quantize(weights(), "int4")
    state = quantize(weights(seed=1), "int4").state_dict()
    state |= {name: value and torch.tensor(list(value), dtype=torch.uint8) for name, value in changes.items()}
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    with pytest.raises(ValueError, match=complaint):
        QuantizedWeight.from_state_dict(state)
    with pytest.raises(ValueError, match=complaint):
        weight.load_state_dict(state)
    assert_same(weight, quantize(weights(), "int4"))


def test_state_without_zero_points_is_refused():
    weight = quantize(weights(), "int4")
    with pytest.raises(ValueError, match="zp"):
        weight.load_state_dict(quantize(weights(), "int4", zero_point=False).state_dict(), strict=False)


def test_casts_change_the_biases_only(make):
    experts = moe_ops.Experts(make(128, 64), make(64, 64), w2_bias=torch.ones(2, 64))
    for cast in (
        torch.nn.Module.half,
        torch.nn.Module.double,
        lambda m: m.type(torch.half),
        lambda m: m.to(torch.half),
    ):
        assert cast(experts).w2_bias.dtype != torch.float32
        assert_same(experts.w1, make(128, 64))


def test_moves_and_copies(make, device):
    weight = make()
    moved = copy.deepcopy(weight).to(device, torch.bfloat16)
    assert {tensor.device.type for tensor in moved.buffers()} == {device}
    assert moved.values.data_ptr() != weight.values.data_ptr()
    assert_same(moved.cpu(), weight)
    assert moved.to("meta").values.is_meta


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_traces_in_one_graph(make):
    w1, w2 = make(128, 64), make(64, 64)
    x, routing = weights(3, 64)[0], moe_ops.route(weights(3, 2)[0], 2)

    def layer(x, w1, w2):
        return moe_ops.fused_experts(x, w1, w2, *routing), w2.dequantize()

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x, w1, w2), layer(x, w1, w2))


def test_a_short_last_group_is_right_under_inductor():
    q, x = quantize(weights(4, 160), "int4"), weights(4, 160)[0]

    def expand():
        return q.dequantize(), dequantize_tokens(*quantize_tokens(x, "fp8-group"), x.dtype)

    torch.testing.assert_close(torch.compile(expand, fullgraph=True)(), expand())
