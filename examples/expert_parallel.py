"""A layer whose experts are spread over ranks, checked against the same layer in one process.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import torch
from torch import distributed, nn

import moe_ops
from moe_ops import parallel


class LoopExperts(nn.Module):
    """An experts kernel of your own needs only `supports`, `num_experts` and `compute`."""

    supports = parallel.Support(quantization=("fp8-token", "fp8-group", "int8-token"), expert_map=True, chunking=True)

    def __init__(self, w1, w2):
        super().__init__()
        self.w1, self.w2, self.num_experts = nn.Parameter(w1), nn.Parameter(w2), len(w1)

    def compute(self, work: parallel.Tokens):
        x, ids = work.dequantize(), work.local_ids()
        out = torch.zeros_like(x)
        for expert in range(self.num_experts):
            tokens, slots = torch.where(ids == expert)
            gate, up = (x[tokens] @ self.w1[expert].T).chunk(2, 1)
            y = (nn.functional.silu(gate) * up) @ self.w2[expert].T
            out = out.index_add(0, tokens, (y * work.topk_weights[tokens, slots, None]).to(x.dtype))
        return out


@torch.no_grad()
def main():
    distributed.init_process_group("gloo")
    rank, world_size = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # the same weights on every rank
    whole = moe_ops.Experts(torch.randn(7, 128, 96) / 10, torch.randn(7, 96, 64) / 8)
    own = parallel.expert_subset(whole, parallel.block_placement(7, world_size)[rank])

    torch.manual_seed(1 + rank)  # but its own tokens, and not as many
    x = torch.randn(5 + 3 * rank, 96)
    weights, ids = moe_ops.route(torch.randn(len(x), 7), top_k=2)
    expected = whole(x, weights, ids)

    for experts, strategy in (
        (own, parallel.AllToAll()),
        (own, parallel.AllGather()),
        (own, parallel.Batched(parallel.FixedAllToAll(capacity=32))),
        (LoopExperts(own.w1, own.w2), parallel.AllToAll()),
    ):
        out = moe_ops.ExpertParallel(experts, strategy=strategy)(x, weights, ids)
        torch.testing.assert_close(out, expected)
        if rank == 0:
            print(f"{type(experts).__name__} with {strategy}: off by {(out - expected).abs().max():.1e}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
