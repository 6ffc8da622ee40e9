"""The streaming kernels check nothing, so their plans must fit every GPU, those that no test runs on included."""

import random

import pytest
import torch

from moe_ops.backends.cuda import records, streaming
from moe_ops.backends.cuda.extension import Device
from moe_ops.contract import bind_experts

DEVICES = [Device((7, 5), 40, 64 << 10, 75), Device((8, 6), 84, 99 << 10, 80), Device((8, 0), 108, 163 << 10, 80)]
DEVICES += [Device((9, 0), count, 227 << 10, 90) for count in (14, 132)]  # a slice of a GPU, and a whole one
FORMATS = {4: ("int4", torch.int32), 8: ("int8", torch.int8), 16: ("dense", torch.float16)}


def draw_call(rng):
    """Shapes only."""
    bits, tokens, top_k = rng.choice(list(FORMATS)), round(2 ** rng.uniform(0, 9)), rng.choice([1, 2, 6, 8, 20, 24])
    experts, hidden, inner = round(2 ** rng.uniform(0, 9)), *(32 * round(2 ** rng.uniform(0, 9)) for _ in range(2))
    name, dtype = FORMATS[bits]
    w1, w2 = (
        torch.empty(experts, rows, *((columns // 32, 4) if bits == 4 else (columns,)), dtype=dtype, device="meta")
        for rows, columns in ((2 * inner, hidden), (hidden, inner))
    )
    x, ids = (torch.empty(tokens, width, dtype=torch.float16, device="meta") for width in (hidden, top_k))
    return bind_experts(x, w1, w2, ids, ids, w1_format=name, w2_format=name)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: f"sm_{device.architecture}x{device.multiprocessors}")
def test_blocks_fit_registers_and_shared_memory(device, monkeypatch):
    monkeypatch.setattr(streaming, "device_of", lambda tensor: device)
    rng, kinds = random.Random(0), set()
    for call in (draw_call(rng) for _ in range(1500)):
        kinds.add(is_direct := streaming.is_direct(call))
        for p in (records.Projection(call, is_first, False) for is_first in (True, False)):
            if is_direct:
                span = streaming.direct_span(call, p)
                warps = -(-p.columns // span) * (1 if p.is_first else call.topk_ids.shape[1])
                assert warps <= {4: 20, 8: 24, 16: 32}[p.bits]
                assert span >= p.columns or span * p.bits % 512 == 0, "a warp must start on a unit"
            else:
                capacity = streaming.capacity_for(call)
                tiles = records.Sorted(call, capacity, records.Scratch()).sizes[1]
                strips, splits, shares, blocks, staged_steps, _ = streaming._grouped_settings(call, p, tiles)
                rings, sums = strips * splits * 2 * 2432, strips * splits * 1024 * (splits > 1)
                assert rings + sums + splits * staged_steps * 2048 // p.bits <= device.shared_bytes
                assert strips * splits <= 8 and staged_steps >= capacity
                assert 1 <= shares <= p.rows // 16, "each block must have a strip"
                assert streaming._sorts(call) or tiles <= blocks < 2**20, "each tile must have a block"
    assert kinds == {True, False}
