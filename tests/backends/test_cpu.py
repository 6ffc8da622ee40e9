"""What is particular to the CPU kernel. The operators' own tests run on each of its instruction sets too."""

import math
import multiprocessing

import pytest
import torch
from reference import BF16, FORMATS, FP8, FP16, FP32, Backend, assert_same_bits, make_case, random_weight

import moe_ops
from moe_ops.backends import cpu, plan_cache

pytestmark = pytest.mark.skipif(cpu.unavailable() is not None, reason="needs the CPU extension")

FOUR_BITS = ["int4-g32+zp", "int4-g128+zp", "int4", "mxfp4", "nvfp4"]
ODD_GROUPS = ["int4-g16+zp", "int4-g7+perm", "int4-g96+zp+fp32", "int8-g5+zp", "fp8-b5x64", "fp8-b24x20"]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def draw(format, rows, columns, dtype=BF16):
    """The weight of a linear, and its real values."""
    weight, real = random_weight(format, (1, rows, columns), dtype, torch.Generator().manual_seed(0))
    return weight, real[0].double()


def inputs(tokens, columns):
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(1))


def linear_in_few_rows(x, weight):
    return torch.cat([moe_ops.linear(rows, weight, backend="cpu") for rows in x.split(3)])


def assert_only_rounded(got, expected):
    """As close as the result's own type allows, but for a little noise."""
    noise = {BF16: 2**-11, FP16: 2**-16, FP32: 2**-18}[got.dtype] * expected.square().mean(1, keepdim=True).sqrt()
    bounds = expected.abs() * torch.finfo(got.dtype).eps / 2 + noise
    assert ((got.double() - expected).abs() / bounds).max() <= 1


@pytest.mark.parametrize("format", FORMATS + ODD_GROUPS)
def test_every_main_loop_gives_the_rounded_product(cpu_backend, format):
    """The widths end inside a tile, a panel and a step, or after an odd number of steps."""
    for dtype, rows, columns in (
        (BF16, 37, 608),
        (BF16, 150, 256),
        (BF16, 16, 45),
        (FP16, 18, 96),
        (FP32, 35, 531),
        (FP32, 3, 64),
    ):
        weight, real = draw(format, rows, columns, dtype)
        for tokens in (1, 2, 3, 4, 5, 11, 100):
            x = inputs(tokens, columns).to(dtype)
            assert_only_rounded(moe_ops.linear(x, weight, backend="cpu"), x.double() @ real.T)


@pytest.mark.parametrize("format", FORMATS)
def test_one_input_selects_the_exact_weight(cpu_backend, format):
    weight, real = draw(format, 20, 96)
    assert_same_bits(linear_in_few_rows(torch.eye(96, dtype=BF16), weight), real.T.to(BF16))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(cpu_backend, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1)
    factors = torch.tensor([[1], [0.3], [1.5], [2**-9]], dtype=dtype)
    expected = (x.float() * factors.float().T).to(dtype)
    torch.testing.assert_close(moe_ops.linear(x, factors, backend="cpu"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("column", [4, 21])
def test_every_fp8_code_has_its_value(cpu_backend, column):
    codes = torch.zeros(1, 256, 32, dtype=torch.uint8)
    codes[0, :, column] = torch.arange(256)
    weight = moe_ops.QuantizedWeight("fp8", 32, codes.view(FP8), torch.ones(1, 1, 256))
    got = moe_ops.linear(torch.ones(1, 32), weight, backend="cpu")
    torch.testing.assert_close(got, codes.view(FP8)[..., column].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4", "nvfp4", "int8"])
@pytest.mark.parametrize("every", [2, 32, 512])
def test_outliers_that_meet_zero_weights_cost_the_other_inputs_nothing(cpu_backend, format, every):
    dense = inputs(32, 512).flip(1)
    dense[:, ::every] = 0
    weight = moe_ops.quantize(dense[None], format)
    x = inputs(7, 512)
    x[:, ::every] *= torch.tensor([[1], [1e4], [30], [1e3], [3], [1e6], [1e20]])
    x = x.bfloat16()
    expected = x.double() @ weight.dequantize()[0].double().T
    errors = (linear_in_few_rows(x, weight) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-8.5


@pytest.mark.parametrize(("format", "width"), [("nvfp4", 16), ("mxfp4", 32), ("int4-g32", 32), ("int4-g128", 128)])
@pytest.mark.parametrize("exponent", [5, 9, 14, 105])
def test_a_faint_group_of_inputs_that_meets_large_weights_keeps_its_digits(cpu_backend, format, width, exponent):
    dense = inputs(32, 512).flip(1) * 2.0 ** -(exponent // 2)
    dense[:, -width:] *= 2.0 ** (exponent + 2)
    weight = moe_ops.quantize(dense[None], format)
    x = inputs(6, 512)
    x[:, -width:] *= 2.0**-exponent
    x = x.bfloat16()
    expected = x.double() @ weight.dequantize()[0].double().T
    errors = (linear_in_few_rows(x, weight) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2**-8.5


@pytest.mark.parametrize("format", ["dense", "int8-g32", "fp8", *FOUR_BITS])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_inputs_at_the_ends_of_the_range(cpu_backend, format, dtype):
    weight, real = draw(format, 16, 128, dtype)
    x = (inputs(6, 128) * torch.tensor([[2.0**e] for e in (-118, -60, -45, 45, 60, 123)])).to(dtype)
    assert_only_rounded(linear_in_few_rows(x, weight), x.double() @ real.T)
    assert_only_rounded(moe_ops.linear(x, weight, backend="cpu", batch_invariant=True), x.double() @ real.T)


@pytest.mark.parametrize("format", ["dense", "int8-g32", *FOUR_BITS])
@pytest.mark.parametrize("tokens", [6, 40])
def test_a_row_keeps_its_bits_whatever_the_others_hold_and_pick(cpu_backend, format, tokens):
    case = make_case(cpu_backend, format, tokens=tokens, hidden=128, intermediate=64)
    x, ids = case.x.clone(), case.ids.clone()
    x[0, 5], x[2, 9], x[4, 3] = math.nan, math.inf, 1e6
    ids[::2] = ids[1]
    got = case.replace(x=x, ids=ids).run()
    assert_same_bits(got[1::2], case.run()[1::2])
    assert got[0].isnan().all() and not got[2].isfinite().any()


@pytest.mark.parametrize(("format", "tokens"), [("int4-g32+zp", 3), ("dense", 3), ("fp8-b32x32", 700)])
def test_the_bits_are_the_same_at_any_thread_count(cpu_backend, set_threads, format, tokens):
    """With 700 tokens there are several waves, whose size does follow the thread count."""
    case = make_case(cpu_backend, format, tokens=tokens, top_k=3, hidden=544, intermediate=64)
    set_threads(1)
    expected = case.run()
    case.check(expected, rows=[0, tokens - 1])
    for threads in (2, 3):
        set_threads(threads)
        assert_same_bits(case.run(), expected)


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp+perm", "nvfp4", "int8-g48"])
def test_invariant_rows_keep_their_bits_alone(cpu_backend, format):
    case = make_case(cpu_backend, format, FP32, tokens=60, hidden=96, batch_invariant=True)
    for tokens in (1, 2, 7):
        assert_same_bits(case.first(tokens).run(), case.run()[:tokens])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("tokens", [1, 9])
def test_transposed_weights_wider_than_a_tile(cpu_backend, dtype, tokens):
    weight, real = draw("dense", 1101, 70, dtype)
    x = inputs(tokens, 70).to(dtype)
    assert_only_rounded(moe_ops.linear(x, weight.mT.contiguous().mT, backend="cpu"), x.double() @ real.T)


@pytest.mark.parametrize("format", ["int4-g32+zp", "int8-g32+zp", "mxfp4", "nvfp4", "fp8-b32x32"])
@pytest.mark.parametrize("name", ["values", "scale"])
def test_quantised_tensors_with_any_strides(cpu_backend, format, name):
    weight, real = draw(format, 48, 96)
    tensor = getattr(weight, name)
    setattr(weight, name, torch.stack([tensor, tensor], -1)[..., 1])
    x = inputs(2, 96).bfloat16()
    assert_only_rounded(moe_ops.linear(x, weight, backend="cpu"), x.double() @ real.T)


def test_a_weight_at_an_odd_address(cpu_backend):
    weight, real = draw("dense", 16, 64)
    file = bytearray(b"x" + weight.view(torch.uint8).numpy().tobytes())
    x = inputs(2, 64).bfloat16()
    mapped = torch.frombuffer(file, dtype=BF16, offset=1).view(16, 64)
    assert_only_rounded(moe_ops.linear(x, mapped, backend="cpu"), x.double() @ real.T)


def test_offsets_and_orders_that_point_outside_are_not_followed(cpu_backend):
    offsets = torch.tensor([-5, 2, 1, 2**30], dtype=torch.int32)
    order = torch.tensor([0, 2**30, -1, 3], dtype=torch.int32)
    w = torch.arange(1.0, 4).view(3, 1, 1)
    assert moe_ops.grouped_mm(torch.ones(4, 1), w, offsets, order).flatten().tolist() == [1, 0, 0, 3]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("groups", "has_bias"), [(1, False), (1, True), (4, False), (4, True), (12, True)])
def test_the_fused_router_picks_what_route_does(scoring, renormalize, groups, has_bias):
    case = make_case(Backend("cpu", "cpu"), tokens=200, experts=12)
    case.x[0], case.x[1], case.x[2] = 0, math.nan, case.x[2] * 1e4
    bias = inputs(1, 12)[0] / 8 if has_bias else None
    rule = {"scoring": scoring, "renormalize": renormalize, "num_groups": groups, "top_groups": min(groups, 3)}
    got = moe_ops.fused_moe(case.x, inputs(12, 64).bfloat16() / 8, case.w1, case.w2, 3, selection_bias=bias, **rule)
    weights, ids = moe_ops.route(got.logits, 3, bias, **rule)
    assert_same_bits(got.topk_ids, ids)
    torch.testing.assert_close(got.topk_weights, weights)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_on_threads_of_its_own(set_threads):
    set_threads(2)
    case = make_case(Backend("cpu", "cpu"), hidden=512, intermediate=128)
    expected = case.run()
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same_bits(case.run(), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_same_bits(case.run(), expected)


def test_explain_names_the_instruction_set_and_the_loops(cpu_backend):
    case = make_case(cpu_backend, "int8-g48", tokens=1, w2_format="dense")
    choice = moe_ops.explain(*case.arguments)
    assert choice.backend == "cpu" and cpu.instruction_set() in choice.reason
    assert "the scalar loop for w1 and the streaming loop for w2" in choice.reason
    assert "the blocked loop" in moe_ops.explain(*make_case(cpu_backend, tokens=50).arguments).reason


def test_an_unknown_instruction_set_is_refused(cpu_backend, monkeypatch):
    monkeypatch.setenv("MOE_OPS_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"MOE_OPS_CPU_ISA must be one of .*portable.*'mmx'"):
        make_case(cpu_backend).run()


def test_without_the_extension_the_reference_serves(monkeypatch):
    def fail():
        raise ImportError("no compiler")

    monkeypatch.setattr(cpu, "library", fail)
    monkeypatch.setattr(plan_cache, "_plans", {})
    case = make_case(Backend("auto", "cpu"))
    case.check()
    choice = moe_ops.explain(*case.arguments)
    assert choice.backend == "torch" and "no compiler" in choice.reason
