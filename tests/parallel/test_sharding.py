"""Tensor-parallel shards add up to the whole layer, and expert subsets hold exactly their experts."""

import pytest
import torch
from layers import FORMATS, random_experts, random_tokens

import moe_ops
from moe_ops.parallel import block_placement, expert_subset, shard_range, tensor_shard


def assert_shards_add_up(experts, world_size):
    count, hidden, size = experts.w2.shape
    tokens = random_tokens(9, count, hidden)
    shards = [tensor_shard(experts, rank, world_size) for rank in range(world_size)]
    assert sum(shard.w2.shape[2] for shard in shards) == size
    torch.testing.assert_close(sum(shard(*tokens) for shard in shards), experts(*tokens), rtol=1e-4, atol=1e-4)
    return shards


# 640 halves inside a group of 128; 200 ends in a short group; 40 has fewer groups than ranks in every format.
@pytest.mark.parametrize(("size", "world_size"), [(640, 2), (200, 3), (40, 7)])
@pytest.mark.parametrize("format", FORMATS)
def test_shards_add_up(format, size, world_size):
    assert_shards_add_up(random_experts(format, 3, 96, size), world_size)


@pytest.mark.parametrize("format", ["dense", "fp8", "mxfp4", "int4"])
@pytest.mark.parametrize(
    "options", [{"activation": "swigluoai"}, {"activation": "relu2"}, {"activation": "gelu", "interleaved": True}]
)
def test_shards_follow_the_order_of_gate_and_up_rows(format, options):
    assert_shards_add_up(random_experts(format, 3, 64, 320, **options), 3)


@pytest.mark.parametrize(("w1", "w2"), [("fp8", "act-order"), ("fp8", "dense"), ("mxfp4", "fp8")])
def test_projections_may_differ_in_format(w1, w2):
    assert_shards_add_up(moe_ops.Experts(random_experts(w1, 3, 64, 320).w1, random_experts(w2, 3, 64, 320).w2), 2)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("int4", [(320, "int4-g128"), (320, "int4-g64")]),
        ("fp8", [(384, "fp8-b128x128-group"), (256, "fp8-b128x128-group")]),
    ],
)
def test_shards_keep_formats_that_the_fast_kernels_take(format, expected):
    shards = assert_shards_add_up(random_experts(format, 2, 128, 640), 2)
    assert [(shard.w2.shape[2], shard.w2.format) for shard in shards] == expected
    assert {shard.w1.format for shard in shards} == {expected[0][1]}


@pytest.mark.parametrize("format", ["dense", "int4-g24", "nvfp4", "fp8-b128x128"])
def test_ranges_cover_every_column_once(format):
    for size in (8, 17, 65, 129, 640):
        for world_size in range(1, 9):
            ranges = [shard_range(size, rank, world_size, format) for rank in range(world_size)]
            assert all(ranges)
            assert [column for columns in ranges for column in columns] == list(range(size))


@pytest.mark.parametrize("format", FORMATS)
def test_subset_holds_its_experts(format):
    experts = random_experts(format, 5, 64, 32)
    x, weights, ids = random_tokens(9, 5, 64)
    expert_map = torch.tensor([-1, 1, -1, -1, 0])
    expected = experts(x, weights, ids.where(expert_map[ids] >= 0, -1))
    torch.testing.assert_close(expert_subset(experts, [4, 1])(x, weights, ids, expert_map=expert_map), expected)


@pytest.mark.parametrize("format", ["dense", "fp8-static", "act-order"])
def test_shares_keep_none_of_the_whole_layer_alive_and_stay_frozen(format):
    experts = random_experts(format, 1, 64, 128).requires_grad_(False)
    whole = {tensor.untyped_storage().data_ptr() for tensor in (*experts.parameters(), *experts.buffers())}
    for share in (tensor_shard(experts, 0, 1), tensor_shard(experts, 1, 2), expert_subset(experts, [0])):
        for tensor in (*share.parameters(), *share.buffers()):
            assert tensor.untyped_storage().data_ptr() not in whole
            assert not tensor.requires_grad


def test_block_placement_gives_the_first_ranks_the_remainder():
    assert block_placement(7, 3) == [range(3), range(3, 5), range(5, 7)]


def test_impossible_shares_are_refused():
    experts = random_experts("dense", 2, 8, 4)
    with pytest.raises(ValueError, match="rank must be"):
        tensor_shard(experts, 2, 2)
    with pytest.raises(ValueError, match="at most the intermediate size"):
        tensor_shard(experts, 0, 5)
    with pytest.raises(ValueError, match="ids must name"):
        expert_subset(experts, [-1])
    with pytest.raises(ValueError, match="the 2 experts"):
        block_placement(2, 3)
