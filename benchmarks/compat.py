"""Time `compat` on weights in vLLM's layouts, beside converted ones and the recorded times of vLLM's `moe_wna16`.

python -m benchmarks.compat --layers qwen3-30b --tokens 1 64
"""

import argparse
import csv
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from moe_ops import QuantizedWeight
from moe_ops.cli import timing
from moe_ops.cli.workload import TOKENS, Implementation, Workload, parse_layer
from moe_ops.compat import vllm
from moe_ops.compat.integers import pack_fields
from moe_ops.quant.layout import unpack_codes

RECORDED = Path(__file__).parents[1] / "docs" / "h100.csv"


def as_wna16(weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.stack([pack_fields(unpack_codes(words, weight.columns), 4) for words in weight.values])
    zeros = pack_fields(weight.zp.view(torch.uint8), 4).view(torch.uint8)
    return codes.view(torch.uint8), weight.scale.mT.contiguous(), zeros.mT.contiguous()


def wna16_call(first: QuantizedWeight, second: QuantizedWeight) -> Implementation:
    w1, w1_scale, w1_zp = as_wna16(first)
    w2, w2_scale, w2_zp = as_wna16(second)
    options = {"w1_scale": w1_scale, "w2_scale": w2_scale, "w1_zp": w1_zp, "w2_zp": w2_zp}
    return lambda x, weights, ids: vllm.fused_experts(x, w1, w2, weights, ids, use_int4_w4a16=True, **options)


def marlin_call(first: QuantizedWeight, second: QuantizedWeight) -> Implementation:
    """Random codes are as good in Marlin's order, for timing."""
    w1, w2 = (weight.values.view(weight.shape[0], weight.columns // 16, -1) for weight in (first, second))
    run = partial(vllm.fused_marlin_moe, quant_type_id=vllm.scalar_type_id(4, False))
    return lambda x, weights, ids: run(x, w1, w2, None, None, first.scale, second.scale, weights, ids)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=["qwen3-30b", "deepseek-v3-tp8", "mixtral-8x7b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    rows = [row for row in csv.DictReader(RECORDED.open()) if row["implementation"] == "vllm_wna16"]
    recorded = {(row["layer"], int(row["tokens"])): row["us"] for row in rows}
    for layer in options.layers:
        workload = Workload(parse_layer(layer), "int4", "cuda" if torch.cuda.is_available() else "cpu")
        ways = {"converted": workload.implementations(), "W4A16": [wna16_call(*copy) for copy in workload.copies]}
        marlin = marlin_call(*workload.copies[0])
        for tokens in options.tokens:
            batches, cells = workload.batches(tokens), []
            for name, calls in ways.items():
                timing.check(workload, calls, tokens)
                cells.append(f"{name} {timing.time_us(calls, batches, repeats=3):8.1f}")
            marlin(*batches[0])
            cells.append(f"Marlin's layout {timing.time_us([marlin], batches[:1], repeats=1):8.1f}")
            print(f"{layer} {tokens:5} tokens, us:", *cells, f"moe_wna16 {recorded.get((layer, tokens))}", flush=True)


if __name__ == "__main__":
    main()
