"""Checkpoints, DistributedDataParallel and the meta device leave each rank its own share, or refuse."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from layers import random_experts, random_tokens
from ranks import on_ranks
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_ops
from moe_ops import ExpertParallel, TensorParallel
from moe_ops.parallel import AllGather, AllToAll, block_placement, expert_subset, tensor_shard

EXPERTS, HIDDEN, SIZE = 7, 32, 192  # neither the experts nor the pieces of 64 divide among two ranks
SCATTERED = [[6, 0, 2], [1, 5, 3, 4]]


def whole_layer(format):
    return random_experts(format, EXPERTS, HIDDEN, SIZE)


def by_experts(whole, group=None, placement=None):
    rank, world_size = distributed.get_rank(group), distributed.get_world_size(group)
    ids = (placement or block_placement(EXPERTS, world_size))[rank]
    return ExpertParallel(expert_subset(whole, ids), group, placement=placement)


def scattered(whole, group=None):
    return by_experts(whole, group, SCATTERED)


def by_slices(whole, group=None):
    return TensorParallel(tensor_shard(whole, distributed.get_rank(group), distributed.get_world_size(group)), group)


def spoil(module):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().view(-1).view(torch.uint8).zero_()
    return module


def step(layer, optimizer, tokens):
    optimizer.zero_grad()
    layer(*tokens).square().sum().backward()
    optimizer.step()


def run_checkpoints(rank, world_size, folder):
    tokens = random_tokens(6, EXPERTS, HIDDEN)
    for make, format in itertools.product((by_experts, scattered, by_slices), ("dense", "int4")):
        path, layer = folder / f"{make.__name__}-{format}", make(whole_layer(format))
        optimizer = torch.optim.AdamW(layer.parameters(), 1e-2)
        step(layer, optimizer, tokens)
        dcp.save(dict(enumerate(get_state_dict(layer, optimizer))), checkpoint_id=path)

        restored = make(whole_layer(format))
        spoil(restored.experts)
        resumed = torch.optim.AdamW(restored.parameters(), 1e-2)
        state = dict(enumerate(get_state_dict(restored, resumed)))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(restored, resumed, model_state_dict=state[0], optim_state_dict=state[1])
        step(layer, optimizer, tokens)
        step(restored, resumed, tokens)
        torch.testing.assert_close(restored.state_dict(), layer.state_dict(), rtol=0, atol=0)

    whole = whole_layer("dense")
    alone, _ = distributed.new_subgroups(1)
    swapped = by_experts(whole, placement=block_placement(EXPERTS, 2)[::-1])
    dcp.save(by_experts(whole).state_dict(), checkpoint_id=folder / "blocks")
    spoil(swapped.experts)
    dcp.load(swapped.state_dict(), checkpoint_id=folder / "blocks")
    torch.testing.assert_close(swapped(*tokens), whole(*tokens))
    for other in (scattered(whole), by_experts(whole, alone), by_slices(whole)):
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load(other.state_dict(), checkpoint_id=folder / "blocks")
        with pytest.raises(ValueError, match="another placement or number of ranks"):
            other.load_state_dict(swapped.state_dict(), strict=False)

    for layer in (by_experts(whole), by_slices(whole)):
        released = {f"experts.{key}": tensor.clone() for key, tensor in layer.experts.state_dict().items()}
        spoil(layer.experts)
        layer.load_state_dict(released)
        torch.testing.assert_close(copy.deepcopy(layer)(*tokens), whole(*tokens))


def run_meta(rank, world_size):
    tokens = random_tokens(6, EXPERTS, HIDDEN)
    for make, format, assign in itertools.product((scattered, by_slices), ("dense", "int4", "fp8"), (False, True)):
        whole = whole_layer(format)
        skeleton = copy.deepcopy(whole).to("meta")
        with torch.device("meta"):
            layer = make(skeleton)
        if not assign:
            spoil(layer.to_empty(device="cpu").experts)
        layer.load_state_dict(make(whole).state_dict(), assign=assign)
        torch.testing.assert_close(layer(*tokens), whole(*tokens))

    mapped = expert_subset(whole, SCATTERED[rank])
    mapped.expert_map = torch.tensor([SCATTERED[rank].index(id) if id in SCATTERED[rank] else -1 for id in range(7)])
    in_blocks = ExpertParallel(copy.deepcopy(mapped).to("meta"))
    with pytest.raises(ValueError, match="the saved expert_map holds"):
        in_blocks.load_state_dict(mapped.state_dict(prefix="experts."), assign=True)


def run_disagreements(rank, world_size):
    halves, own = [[0, 1, 2], [3, 4, 5]], expert_subset(whole_layer("dense"), range(3))
    for name, values in (
        ("placement", [halves, halves[::-1]]),
        ("placement", [halves, None]),
        ("placement", [halves, [[0, 1, 2]]]),
        ("strategy", [AllGather(), AllToAll()]),
        ("strategy", [AllGather(4), AllGather(5)]),
        ("quantize", [None, "fp8-token"]),
    ):
        with pytest.raises(ValueError, match=f"{name} must be the same on all ranks"):
            ExpertParallel(own, **{name: values[rank]})
    with pytest.raises(ValueError, match="placement gives rank 1"):
        ExpertParallel(own, placement=[[0, 1, 2], [3, 4]])


def run_state(rank, world_size, folder):
    run_checkpoints(rank, world_size, folder)
    run_meta(rank, world_size)
    run_disagreements(rank, world_size)


def test_checkpoints_meta_and_disagreements(tmp_path):
    on_ranks(2, run_state, tmp_path)


def run_ddp(rank, world_size):
    pair, _ = distributed.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = distributed.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    router = torch.randn(EXPERTS, HIDDEN, generator=torch.manual_seed(0))

    def nested(whole):
        return TensorParallel(scattered(tensor_shard(whole, rank // 2, 2), pair), across)

    layouts = [  # how to split a layer, and each rank's batch
        (by_experts, [0, 1, 2, 3]),
        (lambda whole: scattered(whole, pair), [0, 1, 2, 3]),
        (lambda whole: by_slices(whole, pair), [0, 0, 1, 1]),
        (nested, [0, 1, 0, 1]),
    ]
    for (make, seeds), format in itertools.product(layouts, ("dense", "fp8")):
        batches = [random_tokens(5, EXPERTS, HIDDEN, seed=seed)[0] for seed in seeds]
        single = moe_ops.MoE(router.clone(), whole_layer(format), 2)
        layer = moe_ops.MoE(router.clone(), make(single.experts), 2)
        DistributedDataParallel(torch.nn.Sequential(layer))
        wrapped = DistributedDataParallel(torch.nn.Sequential(layer))
        wrapped(batches[rank]).square().mean().backward()
        single(torch.cat(batches)).square().mean().backward()
        for model in (wrapped, single):
            torch.optim.SGD(model.parameters(), 1.0).step()
        torch.testing.assert_close(wrapped(batches[rank]), single(batches[rank]), rtol=1e-4, atol=1e-4)

    layer = moe_ops.MoE(router, by_slices(whole_layer("dense"), pair), 2)
    assert not DistributedDataParallel(layer, process_group=across).parameters_to_ignore
    with pytest.raises(ValueError, match="must include all or just one"):
        DistributedDataParallel(moe_ops.MoE(router, by_experts(whole_layer("dense")), 2), process_group=pair)
    with pytest.raises(ValueError, match="FSDP would gather"):
        fully_shard(copy.deepcopy(layer), mesh=DeviceMesh.from_group(distributed.group.WORLD, "cpu"))
    fully_shard(layer, mesh=DeviceMesh.from_group(across, "cpu"))
    x = batches[0]
    torch.testing.assert_close(layer(x), moe_ops.MoE(router, whole_layer("dense"), 2)(x))
    with pytest.raises(ValueError, match="has nothing to do"):
        DistributedDataParallel(by_experts(whole_layer("dense")))


def test_a_step_inside_ddp_is_that_of_one_process():
    on_ranks(4, run_ddp)
