"""Each kernel and format once, small enough for compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest tests/backends/test_sanitizer.py

Without the caching allocator a tensor ends where its allocation does, so a read past it shows. The oracle stays on the
CPU, where it is not instrumented.
"""

import pytest
import torch
from reference import BF16, FAST_FORMATS, FP16, TOLERANCES, Backend, assert_rows_close, make_case

import moe_ops

pytestmark = pytest.mark.gpu


def check(backend, format, dtype, tokens, **options):
    options = {"tokens": tokens, "experts": 3, "hidden": 160, "intermediate": 96} | options
    case = make_case(Backend(backend, "cpu"), format, dtype, bias=True, **options)
    case.ids[::3, 0] = torch.tensor([3, -1, 2**31 - 1] * tokens)[: len(case.ids[::3])]
    case = case.replace(expert_map=torch.tensor([2, 0, 1], dtype=torch.int32))
    got = case.module().cuda()(case.x.cuda(), case.weights.cuda(), case.ids.cuda())
    case.check(got.cpu(), rows=slice(None, None, 1 + tokens // 256))


@pytest.mark.parametrize("format", FAST_FORMATS)
def test_cuda_kernels(cuda_backend, format):
    check(cuda_backend.name, format, BF16, 1)
    check(cuda_backend.name, format, FP16, 1, intermediate=2080, top_k=8)
    check(cuda_backend.name, format, BF16, 7)
    check(cuda_backend.name, format, FP16, 19, activation="swigluoai")
    check(cuda_backend.name, format, BF16, 210)


@pytest.mark.parametrize(("format", "tokens"), [("dense", 500), ("int4", 700), ("fp8-b128x128-group", 1540)])
def test_many_tiles_for_each_block(format, tokens):
    check("auto", format, BF16, tokens, hidden=64, intermediate=8192)


@pytest.mark.parametrize("format", ["dense", "fp8-static", "int8-token", "fp8-b128x128-group"])
def test_odd_widths_with_large_batches(format):
    """Experts have enough rows for clusters, and the width cuts an FP8 block."""
    check("auto", format, BF16, 1540, hidden=96, intermediate=1056)


@pytest.mark.parametrize("format", ["dense", "int8-token", "fp8-b128x128-group"])
def test_batches(cuda_backend, format):
    case = make_case(
        Backend(cuda_backend.name, "cpu"), format, tokens=60, experts=3, top_k=1, hidden=160, intermediate=64
    )
    counts, experts = torch.tensor([3, 0, 20]), case.module().cuda()
    ids = torch.arange(3)[:, None].where(torch.arange(20) < counts[:, None], -1).view(-1, 1)
    x = case.x.view(3, 20, -1).cuda()
    got = moe_ops.batched_experts(
        x, experts.w1, experts.w2, counts.cuda(), backend=cuda_backend.name, expected_tokens=2
    )
    case.replace(ids=ids, weights=torch.ones(60, 1)).check(got.flatten(0, 1).cpu())


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp+perm", "fp8-b128x128-group"])
def test_triton(format):
    check("triton", format, BF16, 19)


@pytest.mark.parametrize(("dtype", "tokens", "experts"), [(BF16, 120, 150), (FP16, 1100, 12)], ids=str)
def test_gradients(dtype, tokens, experts):
    """There are more tiles than blocks, or several for each expert. The first experts are idle, and so are the last."""
    case = make_case(Backend("auto", "cpu"), dtype=dtype, tokens=tokens, experts=experts, hidden=160, intermediate=96)
    case.ids.remainder_(7).add_(2)[::3, 0] = -1
    found = []
    for device in ("cpu", "cuda"):
        x, w1, w2, weights = (t.detach().to(device).requires_grad_() for t in (case.x, case.w1, case.w2, case.weights))
        out = moe_ops.fused_experts(x, w1, w2, weights, case.ids.to(device))
        found.append([grad.cpu().flatten(1) for grad in torch.autograd.grad(out, [x, w1, w2], x.detach())])
    for expected, got in zip(*found, strict=True):
        assert_rows_close(got, expected.double(), 3 * TOLERANCES[dtype])


@pytest.mark.parametrize("format", ["dense", "int4-g32+zp", "fp8-token"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_grouped_mm_and_linear(format, tokens):
    case = make_case(Backend("auto", "cpu"), format, tokens=tokens, experts=5, hidden=160, intermediate=96)
    case.ids.remainder_(3).add_(1)[::3, 0] = -1
    order, _, offsets = moe_ops.sort_tokens(case.ids, 5)
    one = make_case(Backend("auto", "cpu"), format, experts=1, hidden=160, intermediate=96).w1
    found = []
    for device in ("cpu", "cuda"):
        x = case.x.to(device)
        grouped = moe_ops.grouped_mm(x, case.w1.to(device), offsets.to(device), order.to(device), top_k=2)
        found.append(torch.cat([grouped, moe_ops.linear(x, one.to(device))]).cpu())
    assert_rows_close(found[1], found[0], 0.22 if "fp8" in format else TOLERANCES[BF16])


def test_split_k(cuda_backend):
    case = make_case(Backend("auto", "cpu"), "int4-g32+zp", tokens=70, experts=1, hidden=2048, intermediate=160)
    expected = moe_ops.linear(case.x, case.w1)
    got = moe_ops.linear(case.x.cuda(), case.w1.cuda(), backend=cuda_backend.name)
    assert_rows_close(got.cpu(), expected, TOLERANCES[BF16])


def test_route():
    logits = torch.randn(5, 60, generator=torch.Generator().manual_seed(0))
    got, expected = (moe_ops.route(t, 6, num_groups=3, top_groups=2) for t in (logits.cuda(), logits))
    torch.testing.assert_close(got, expected, check_device=False)


@pytest.mark.parametrize("tokens", [1, 5, 37, 100, 140])
def test_whole_layer(cuda_backend, tokens):
    """The experts end inside a tile of the router, and the hidden size inside its second split."""
    cpu = Backend("torch", "cpu")
    routed = make_case(cpu, "int4-g32+zp", tokens=tokens, experts=21, hidden=1056)
    shared = make_case(cpu, experts=1, hidden=1056, intermediate=64, seed=1)
    router, gate = (torch.randn(22, 1056, generator=torch.Generator().manual_seed(0)) / 32).to(BF16).split([21, 1])
    got = moe_ops.fused_moe(
        *(operand.to("cuda") for operand in (routed.x, router, routed.w1, routed.w2)),
        top_k=3,
        shared_w1=shared.w1.cuda(),
        shared_w2=shared.w2.cuda(),
        shared_gate=gate.cuda(),
        num_groups=3,
        top_groups=2,
        backend=cuda_backend.name,
    )
    picks = got.topk_weights.cpu(), got.topk_ids.cpu()
    torch.testing.assert_close(picks, moe_ops.route(got.logits.cpu(), 3, num_groups=3, top_groups=2))
    x = routed.x.float()
    shared_picks = (x @ gate.float().T).sigmoid(), torch.zeros(tokens, 1, dtype=torch.int32)
    expected = moe_ops.fused_experts(x, *(real.float() for real in routed.real), *picks)
    expected += moe_ops.fused_experts(x, shared.w1.float(), shared.w2.float(), *shared_picks)
    assert_rows_close(got.out.cpu(), expected, 2 * TOLERANCES[BF16])
