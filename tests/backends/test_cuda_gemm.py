"""`grouped_mm` and `linear` on each family of CUDA kernels."""

import pytest
import torch
from reference import BF16, FAST_FORMATS, FP16, TOLERANCES, TOLERANCES_IN_8_BITS, assert_rows_close, random_weight

import moe_ops
from moe_ops.backends import choose
from moe_ops.contract import parse_format


@pytest.fixture(autouse=True)
def forced(cuda_backend, monkeypatch):
    """`grouped_mm` has no `backend` argument."""
    monkeypatch.setattr(choose.cuda, "choose_gemm", lambda call: (cuda_backend.name, "the test asks for it"))
    moe_ops.dispatch.forget_plans()
    yield
    moe_ops.dispatch.forget_plans()


def operands(format, dtype, tokens, experts, n, k):
    generator = torch.Generator("cuda").manual_seed(tokens)
    w, real = random_weight(format, (experts, n, k), dtype, generator)
    x, bias = (
        torch.randn(shape, generator=generator, device="cuda").to(dtype) for shape in ((tokens, k), (experts, n))
    )
    parsed = parse_format(format.partition("+")[0])
    tolerance = TOLERANCES_IN_8_BITS[parsed.kind] if parsed.activations else TOLERANCES[dtype]
    return x, w, bias, real.double(), tolerance


@pytest.mark.parametrize("format", FAST_FORMATS)
def test_grouped_mm(format):
    for dtype, tokens, n, k in ((BF16, 1, 32, 32), (FP16, 37, 288, 1056), (BF16, 2500, 544, 160)):
        x, w, bias, real, tolerance = operands(format, dtype, tokens, 37 if tokens == 37 else 5, n, k)
        ids = torch.randint(-1, len(real) - 1, (tokens, 3), device="cuda")
        order, _, offsets = moe_ops.sort_tokens(ids, len(real))
        rows, experts = x[order // 3], ids.flatten()[order]
        expected = torch.zeros(3 * tokens, n, dtype=torch.float64, device="cuda")
        for expert in range(len(real)):
            expected[experts == expert] = rows[experts == expert].double() @ real[expert].T + bias[expert]
        torch.full((1 << 22,), torch.nan, device="cuda")  # what the result's memory will hold
        gathered = moe_ops.grouped_mm(x, w, offsets, order, 3, bias)
        assert_rows_close(gathered, expected, tolerance)
        assert torch.equal(moe_ops.grouped_mm(rows, w, offsets, bias=bias), gathered)


def test_grouped_mm_stays_in_bounds_whatever_its_indices_hold():
    x, w, _, real, tolerance = operands("dense", BF16, 300, 4, 64, 64)
    offsets = torch.tensor([10, 200, -5, 100, 2**31 - 1], dtype=torch.int32, device="cuda")
    order = torch.arange(300, dtype=torch.int32, device="cuda")
    order[:10] = order.new_tensor([-1, 2**31 - 1] * 5)
    got = moe_ops.grouped_mm(x, w, offsets, order)
    assert not got[:10].any()
    assert_rows_close(got[10:100], x[10:100].double() @ real[0].T, tolerance)
    assert got.isfinite().all()


@pytest.mark.parametrize("format", FAST_FORMATS)
def test_linear(format):
    """The last two shapes are small enough, and even enough, for blocks to split K."""
    for dtype, n, k in ((BF16, 32, 32), (FP16, 288, 4128), (BF16, 9248, 1056), (FP16, 288, 4096), (BF16, 800, 2688)):
        for tokens in (1, 2, 9, 33, 130, 1500):
            x, w, bias, real, tolerance = operands(format, dtype, tokens, 1, n, k)
            assert_rows_close(moe_ops.linear(x, w, bias[0]), x.double() @ real[0].T + bias, tolerance)
