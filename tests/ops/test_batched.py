"""`batched_experts` against the oracle, and what it does with rows past a count."""

import pytest
import torch
from reference import BF16, FAST_FORMATS, FP16, FP32, GENERAL_FORMATS, Backend, assert_same_bits, capture, make_case

import moe_ops
from moe_ops.contract import ops
from moe_ops.parallel import Batches
from moe_ops.quant.tokens import quantize_tokens

COUNTS, CAPACITY = [3, 0, 6, 1], 6


def batched_case(backend, format="dense", dtype=BF16, counts=COUNTS, capacity=CAPACITY, **options):
    """A standard call with a token for each row, its rows by expert, and their counts."""
    case = make_case(backend, format, dtype, tokens=len(counts) * capacity, experts=len(counts), top_k=1, **options)
    ids = [[expert if row < count else -1] for expert, count in enumerate(counts) for row in range(capacity)]
    case = case.replace(ids=case.ids.new_tensor(ids), weights=torch.ones_like(case.weights))
    return case, case.x.unflatten(0, (-1, capacity)).clone(), case.ids.new_tensor(counts)


def run(case, x, counts, **options):
    return moe_ops.batched_experts(x, case.w1, case.w2, counts, backend=case.backend.name, **case.options, **options)


@pytest.mark.parametrize("format", FAST_FORMATS + GENERAL_FORMATS)
def test_every_format(device, format):
    case, x, counts = batched_case(Backend("auto", device), format, hidden=128, intermediate=128, bias=True)
    case.replace(may_decline=True).check(run(case, x, counts).flatten(0, 1))


def test_rows_past_a_count_never_reach_a_result(backend):
    case, x, counts = batched_case(backend, bias=True, activation="swigluoai")
    clean, is_past = run(case, x, counts), (case.ids < 0).view(-1, CAPACITY)
    case.check(clean.flatten(0, 1))
    assert_same_bits(run(case, x.masked_fill(is_past[..., None], torch.nan), counts), clean)
    assert not clean[is_past].any()
    for expected in (1, 4, 100):
        case.check(run(case, x, counts, expected_tokens=expected).flatten(0, 1))
    assert_same_bits(run(case, x, counts, zero_padding=False)[~is_past], clean[~is_past])


@pytest.mark.parametrize(
    ("format", "dtype"), [("dense", FP16), ("int4-g32+zp", BF16), ("fp8-b128x128-group", BF16), ("int8-token", FP16)]
)
@pytest.mark.parametrize("expected", [0, 3])
def test_experts_with_many_tiles_or_none(cuda_backend, format, dtype, expected):
    counts = [300, 0, 129, 1, *[0, 2] * 16, 33]
    case, x, counts = batched_case(cuda_backend, format, dtype, counts, 300, hidden=256, intermediate=128, bias=True)
    torch.full((1 << 22,), torch.nan, device=x.device)  # dirties the memory that the call will get
    got, is_past = run(case, x, counts, expected_tokens=expected).flatten(0, 1), case.ids[:, 0] < 0
    case.check(got, rows=~is_past)
    assert not got[is_past].any()


def test_rows_past_a_count_do_not_move_a_shared_scale(general_backend):
    case, x, counts = batched_case(general_backend, "fp8-tensor")
    is_past = (case.ids < 0).view(-1, CAPACITY, 1)
    assert_same_bits(run(case, x.masked_fill(is_past, 1e30), counts), run(case, x.masked_fill(is_past, 0), counts))


def test_counts_are_clamped_to_the_capacity(device):
    case, x, _ = batched_case(Backend("auto", device), counts=[0, 6, 6, 2])
    counts = torch.tensor([-3, 7, 2**32 + 1, 2], device=device)
    case.check(run(case, x, counts).flatten(0, 1))
    assert run(case, x[:, :0], counts).shape == (4, 0, 64)


@pytest.mark.parametrize("scheme", ["fp8-token", "fp8-group", "int8-token"])
def test_rows_that_came_quantised(device, scheme):
    case, x, counts = batched_case(Backend("auto", device), hidden=192)
    codes, scale = (tensor.unflatten(0, x.shape[:2]) for tensor in quantize_tokens(case.x, scheme))
    rounded = Batches(codes, scale, counts, BF16).dequantize()
    torch.testing.assert_close(rounded, x, rtol=0.07, atol=0.02)
    got = run(case, codes, counts, hidden_states_scale=scale, out_dtype=BF16)
    case.replace(x=rounded.flatten(0, 1)).check(got.flatten(0, 1))


def test_opcheck_and_one_graph_for_every_capacity(device):
    case, x, counts = batched_case(Backend("auto", device))
    torch.library.opcheck(ops.batched_experts.default, (x, case.w1, case.w2, counts))
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (x, x[:, :5].contiguous()):
            assert_same_bits(compiled(case, rows, counts), run(case, rows, counts))


def test_gradients_leave_out_rows_past_a_count():
    case, x, counts = batched_case(Backend("auto", "cpu"), dtype=torch.float64, hidden=4, intermediate=3)
    inputs = [tensor.requires_grad_() for tensor in (x, case.w1, case.w2)]
    assert torch.autograd.gradcheck(lambda *tensors: moe_ops.batched_experts(*tensors, counts), inputs, fast_mode=True)


@pytest.mark.gpu
def test_a_replay_follows_the_counts(gpu_backend):
    case, x, counts = batched_case(gpu_backend)
    graph, out = capture(lambda: run(case, x, counts))
    other, _, new_counts = batched_case(gpu_backend, counts=[0, 6, 2, 5])
    counts.copy_(new_counts)
    graph.replay()
    other.check(out.flatten(0, 1))


def test_bad_arguments_are_named():
    case, x, counts = batched_case(Backend("auto", "cpu"))
    for name, arguments, options in (
        ("hidden_states", (x[0], counts), {}),
        ("hidden_states", (x[:3], counts), {}),
        ("expert_num_tokens", (x, counts[:3]), {}),
        ("expert_num_tokens", (x, counts.float()), {}),
        ("expected_tokens", (x, counts), {"expected_tokens": -1}),
        ("hidden_states_scale", (x.to(torch.int8), counts), {"hidden_states_scale": torch.ones(4, 1, dtype=FP32)}),
    ):
        with pytest.raises(ValueError, match=f"^{name} must"):
            run(case, *arguments, **options)
