"""`route` against an oracle in plain Python."""

import math

import pytest
import torch
from reference import BF16, FP16, FP32, assert_same_bits

import moe_ops


def route_one(logits, top_k, bias=None, scoring="softmax", renormalize=True, num_groups=1, top_groups=1, scale=1.0):
    total = sum(map(math.exp, logits))
    scores = [math.exp(v) / total if scoring == "softmax" else 1 / (1 + math.exp(-v)) for v in logits]
    keys = scores if bias is None else [score + shift for score, shift in zip(scores, bias, strict=True)]
    size = len(logits) // num_groups
    groups = [range(start, start + size) for start in range(0, len(logits), size)]
    groups.sort(key=lambda group: -sum(sorted(keys[e] for e in group)[-1 if bias is None else -2 :]))
    ids = sorted((e for group in groups[:top_groups] for e in group), key=lambda e: (-keys[e], e))[:top_k]
    divisor = sum(scores[e] for e in ids) if renormalize else 1
    return [scale * scores[e] / divisor for e in ids], ids


def check(logits, top_k, bias=None, **options):
    weights, ids = moe_ops.route(logits, top_k, bias, **options)
    rows = [route_one(row, top_k, None if bias is None else bias.tolist(), **options) for row in logits.tolist()]
    assert (weights.dtype, ids.dtype) == (FP32, torch.int32)
    assert ids.tolist() == [row[1] for row in rows]
    torch.testing.assert_close(weights.cpu(), torch.tensor([row[0] for row in rows]), rtol=2e-5, atol=1e-9)


def random(backend, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(backend.device)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("has_bias", "options"),
    [
        (False, {}),
        (False, {"renormalize": False, "scale": 2.5}),
        (True, {"renormalize": False}),
        (False, {"num_groups": 5, "top_groups": 2}),
        (True, {"num_groups": 5, "top_groups": 3, "scale": 2.5}),
        (True, {"num_groups": 60, "top_groups": 7}),
    ],
)
def test_options(general_backend, scoring, has_bias, options):
    bias = 0.1 * random(general_backend, 60, seed=1) if has_bias else None
    check(random(general_backend, 7, 60), 6, bias, scoring=scoring, **options)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 8), (61, 22), (1025, 6), (4096, 8)])
def test_expert_counts(general_backend, experts, top_k):
    check(random(general_backend, 3, experts), top_k)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_logits_whose_ties_go_to_the_lower_id(general_backend, dtype):
    check(random(general_backend, 5, 60).round().to(dtype), 6)


def test_views(general_backend):
    logits = random(general_backend, 5, 121)
    check(logits[:, 1:61], 6)
    check(logits[:, 1::2], 6, logits[0, 1::2])
    check(logits[:, :60].T.contiguous().T, 6)


def test_dropped_groups_stay_out_when_every_key_is_negative(general_backend):
    bias = 0.1 * random(general_backend, 60, seed=1) - 5
    check(random(general_backend, 7, 60), 6, bias, scoring="sigmoid", num_groups=5, top_groups=1)


def test_renormalising_scores_that_underflow(general_backend):
    weights, _ = moe_ops.route(torch.full((2, 60), -200.0, device=general_backend.device), 6, scoring="sigmoid")
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 6))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_padding_rows_get_valid_routing(general_backend, scoring, is_grouped):
    options = {"scoring": scoring, "renormalize": is_grouped}
    if is_grouped:
        options |= {"bias": 0.1 * random(general_backend, 60, seed=1), "num_groups": 5, "top_groups": 3}
    clean = random(general_backend, 8, 60)
    logits = clean.clone()
    logits[0], logits[1], logits[2], logits[3] = math.nan, math.inf, -math.inf, 1e30
    logits[4, ::2], logits[5, 1:] = math.nan, -math.inf
    weights, ids = moe_ops.route(logits, 6, **options)
    assert weights.isfinite().all()
    assert all(len(set(row) & set(range(60))) == 6 for row in ids.tolist())
    assert_same_bits([weights[6:], ids[6:]], [t[6:] for t in moe_ops.route(clean, 6, **options)])


def test_no_tokens(general_backend):
    assert [t.shape for t in moe_ops.route(random(general_backend, 0, 8), 2)] == [(0, 2), (0, 2)]


@pytest.mark.gpu
def test_more_tokens_than_a_grid_axis_holds():
    logits = torch.rand(70_000, 60, device="cuda").argsort().float()
    assert_same_bits(moe_ops.route(logits, 6)[1].long(), logits.topk(6).indices)
