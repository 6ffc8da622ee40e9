"""`moe_ops.linear` beside cuBLAS in bfloat16 and torch's int4 kernel, in microseconds, with weights from memory."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import moe_ops
from moe_ops.cli.timing import time_us

SHAPES = ["4096x2048", "2048x4096", "512x2048", "12288x4096"]
CYCLED_BYTES = 100e6  # of weights in a graph: twice an H100's L2
MAX_COPIES = 200

Call = Callable[[Tensor], Tensor]


def _copies(nbytes: int) -> range:
    return range(min(MAX_COPIES, max(4, round(CYCLED_BYTES / nbytes))))


def ours(n: int, k: int, format: str, **options: str) -> list[Call]:
    w = moe_ops.quantize(torch.randn(1, n, k, dtype=torch.bfloat16, device="cuda") / k**0.5, format)
    states = ({name: tensor.clone() for name, tensor in w.state_dict().items()} for _ in _copies(w.nbytes))
    return [moe_ops.Linear(moe_ops.QuantizedWeight.from_state_dict(state), **options) for state in states]


def cublas(n: int, k: int) -> list[Call]:
    weights = (torch.randn(n, k, dtype=torch.bfloat16, device="cuda") / k**0.5 for _ in _copies(2 * n * k))
    return [partial(torch.nn.functional.linear, weight=w) for w in weights]


def torch_int4(n: int, k: int) -> list[Call]:
    def one() -> Call:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes, 8)
        scales = torch.rand(k // 128, n, 2, dtype=torch.bfloat16, device="cuda") / k
        return lambda x: torch._weight_int4pack_mm(x, packed, 128, scales)

    return [one() for _ in _copies(n * k // 2)]


def inputs(tokens: int, k: int, count: int) -> list[tuple[Tensor]]:
    """Many tokens are bound by arithmetic, so a few calls do."""
    return [(torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda"),)] * (count if tokens <= 256 else 8)


def measure(calls: list[Call], tokens: int, k: int) -> float:
    batches = inputs(tokens, k, max(len(calls), 16))
    calls[0](*batches[0])
    return time_us(calls, batches, repeats=5)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192])
    parser.add_argument("--format", default="int4")
    options = parser.parse_args()
    print("tokens".ljust(22), *(f"{tokens:7}" for tokens in options.tokens))
    for shape in options.shapes:
        n, k = map(int, shape.split("x"))
        rivals = {"moe_ops": ours(n, k, options.format), "cuBLAS": cublas(n, k), "torch int4": torch_int4(n, k)}
        for name, calls in rivals.items():
            counts = [tokens for tokens in options.tokens if name != "torch int4" or tokens <= 16]
            print(f"{shape:11}{name:11}", *(f"{measure(calls, tokens, k):7.1f}" for tokens in counts), flush=True)


if __name__ == "__main__":
    main()
