"""`sort_tokens`, `grouped_mm` and `combine`, alone and as a layer."""

import math

import pytest
import torch
from reference import BF16, ONE_OF_EACH_KIND, TOLERANCES, assert_rows_close, make_case

import moe_ops
from moe_ops.backends.triton import sorting


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (1, 1), (5, 61), (700, 7), (9, 1025)])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_sort_tokens(general_backend, tokens, experts, is_mapped):
    ids = torch.randint(-1, experts + 2, (tokens, 3), generator=torch.Generator().manual_seed(0))
    ids[1:2, 0] = 2**32
    local = [-1, *reversed(range(experts))] if is_mapped else list(range(experts))
    expert_map = torch.tensor(local, device=general_backend.device) if is_mapped else None
    order, places, offsets = moe_ops.sort_tokens(ids.to(general_backend.device), experts, expert_map)

    owners = [local[id] if 0 <= id < len(local) and local[id] >= 0 else experts for id in ids.flatten().tolist()]
    expected = sorted(range(len(owners)), key=owners.__getitem__)
    assert order.tolist() == expected
    assert places.flatten().tolist() == [expected.index(s) if e < experts else -1 for s, e in enumerate(owners)]
    assert offsets.tolist() == [sum(owner < e for owner in owners) for e in range(experts + 1)]


@pytest.mark.parametrize("block_m", [0, 16])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_sorting_in_shares_agrees_with_one_launch(monkeypatch, block_m, is_mapped):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(-1, 7, (131, 3), generator=torch.Generator().manual_seed(0)).to(device)
    ids[ids == 2] = 3
    expert_map = torch.tensor([4, -1, 2, 0, 1, 3], device=device) if is_mapped else None
    expected = sorting.sort_slots(ids, 5, expert_map, block_m)
    monkeypatch.setattr(sorting, "MAX_ONE_LAUNCH_SLOTS", 0)
    torch.testing.assert_close(sorting.sort_slots(ids, 5, expert_map, block_m), expected)


def test_grouped_mm_zeroes_rows_of_no_expert(general_backend):
    case = make_case(general_backend, tokens=9, bias=True)
    offsets = torch.tensor([0, 2, 2, 3, 7], dtype=torch.int32, device=general_backend.device)
    got = moe_ops.grouped_mm(case.x, case.w1, offsets, bias=case.options["w1_bias"])
    owners = [0, 0, 2, 3, 3, 3, 3]
    expected = (case.w1[owners].double() @ case.x[:7, :, None].double())[..., 0] + case.options["w1_bias"][owners]
    assert_rows_close(got[:7], expected, TOLERANCES[BF16])
    assert not got[7:].any()


def test_combine_skips_places_outside_y(general_backend):
    y = torch.tensor([[math.nan] * 2, [1, 2], [10, 20]], device=general_backend.device)
    places = torch.tensor([[2, 1], [-1, 1], [3, 2**31 - 1]], dtype=torch.int32, device=y.device)
    weights = torch.tensor([[0.5, 2], [math.nan, 3], [1, math.inf]], device=y.device)
    assert moe_ops.combine(y, places, weights).tolist() == [[7, 14], [3, 6], [0, 0]]


@pytest.mark.parametrize("tokens", [0, 7])
@pytest.mark.parametrize("format", ONE_OF_EACH_KIND)
def test_the_parts_make_a_layer(general_backend, format, tokens):
    case = make_case(general_backend, format, tokens=tokens, bias=True)
    case.ids[::2, 0] = -1
    order, places, offsets = moe_ops.sort_tokens(case.ids, 4)
    gate, up = moe_ops.grouped_mm(case.x, case.w1, offsets, order, 2, case.options["w1_bias"]).chunk(2, 1)
    y = moe_ops.grouped_mm(torch.nn.functional.silu(gate) * up, case.w2, offsets, bias=case.options["w2_bias"])
    case.check(moe_ops.combine(y, places, case.weights))
