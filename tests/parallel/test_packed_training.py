"""Frozen packed experts beside trained parameters, under DDP and FSDP2. The ranks together must match one process."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import fsdp2_load_full_state_dict
from ranks import LOOPBACK, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moe_ops

FORMATS = ("int4-g32", "fp8", "nvfp4", "mxfp4")  # between them, every dtype that a packed weight holds
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def build(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device()) / 8

    layers = []
    for format in FORMATS:
        w1, w2 = moe_ops.quantize(draw(4, 64, 32), format), moe_ops.quantize(draw(4, 32, 32), format)
        layers.append(moe_ops.MoE(draw(4, 32), moe_ops.Experts(w1, w2, w2_bias=draw(4, 32)), 2))
    return nn.Sequential(*layers)


def shard(model, device="cpu", **options):
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def check_ranks(rank, world_size, folder):
    x = torch.randn(world_size, 6, 32, generator=torch.Generator().manual_seed(0))
    wanted = train(build(0), x)(x)
    assert not torch.allclose(wanted, build(0)(x), atol=1e-3)

    # DDP starts every rank from the weights of rank 0.
    replicated = nn.parallel.DistributedDataParallel(build(rank))
    torch.testing.assert_close(train(replicated, x[rank])(x), wanted)

    # After that they stay off the wire, and without broadcast_buffers they never go on it.
    replicated.module[0].experts.w1.scale.fill_(rank)
    replicated(x)
    assert (replicated.module[0].experts.w1.scale == rank).all()
    apart = nn.parallel.DistributedDataParallel(build(rank), broadcast_buffers=False)
    apart(x)
    assert apart.module[0].experts.w1.values.equal(build(rank)[0].experts.w1.values)

    layer = moe_ops.MoE.create(8, 8, 3, 1, selection_bias=True)
    layer.update_bias(torch.tensor([[6, 0, 0], [0, 2, 4]][rank]), rate=0.5)
    assert layer.bias.tolist() == [-0.5, 0.5, 0.0]

    sharded = train(shard(build(0)), x[rank])
    with torch.no_grad():
        torch.testing.assert_close(sharded(x), wanted)

    dcp.save(get_model_state_dict(sharded), checkpoint_id=folder)
    with torch.device("meta"):
        empty = build(1)
    resumed = shard(copy.deepcopy(empty)).to_empty(device="cpu")
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    torch.testing.assert_close(resumed(x), wanted)

    # Two ways to load on rank 0 alone. Both send tensors as they are, and gloo has no FP8.
    whole = build(0)[::3]
    state = {} if rank else whole.state_dict()
    by_torch = shard(copy.deepcopy(empty)[::3]).to_empty(device="cpu")
    set_model_state_dict(by_torch, dict(state), options=FROM_RANK_0)
    accelerator = SimpleNamespace(is_main_process=rank == 0, device="cpu")
    by_accelerate = fsdp2_load_full_state_dict(accelerator, shard(empty[::3]), state)
    torch.testing.assert_close([by_torch(x), by_accelerate(x)], [whole(x)] * 2)

    mixed = shard(build(0), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    torch.testing.assert_close(mixed(x), build(0).bfloat16()(x.bfloat16()))
    train(mixed, x[rank])
    assert all(parameter.grad.full_tensor().any() for parameter in mixed.parameters())


def test_ddp_and_fsdp_match_one_process(tmp_path):
    on_ranks(2, check_ranks, str(tmp_path))


@pytest.mark.gpu
def test_ddp_and_fsdp_on_a_gpu(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    x = torch.randn(6, 32, device="cuda")
    wanted = train(build(0).cuda(), x)(x)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        sharded = shard(build(1), "cuda")
        set_model_state_dict(sharded, build(0).state_dict(), options=FROM_RANK_0)
        for model in (sharded, nn.parallel.DistributedDataParallel(build(0).cuda())):
            torch.testing.assert_close(train(model, x)(x), wanted)
    finally:
        torch.distributed.destroy_process_group()
