"""What `batch_invariant=True` costs, after checking that a token keeps its bits at every token count.

python -m benchmarks.invariance --cases qwen3-30b:bf16 --tokens 1 64 4096
"""

import argparse

import torch

from moe_ops.cli import positive, timing
from moe_ops.cli.workload import Workload, parse_layer

CASES = [f"qwen3-30b:{format}" for format in ("bf16", "fp8", "int4")]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="LAYER:FORMAT")
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 7, 64, 4096])
    parser.add_argument("--backend", default="auto", choices=["auto", "triton", "ampere", "hopper"])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, back end {options.backend}")
    for case in options.cases:
        layer, _, format = case.rpartition(":")
        workload = Workload(parse_layer(layer), format, device)
        sides = [workload.implementations(backend=options.backend, batch_invariant=flag) for flag in (False, True)]
        batch, invariant = workload.batch(max(options.tokens)), sides[1][0]
        whole = invariant(*batch)
        for tokens in options.tokens:
            if not torch.equal(invariant(*(tensor[-tokens:] for tensor in batch)), whole[-tokens:]):
                raise ValueError(f"{case}: rows change their bits between {tokens} and {len(whole)} tokens")
            for calls in sides:
                timing.check(workload, calls, tokens)
            default, fixed = (timing.time_us(calls, workload.batches(tokens)) for calls in sides)
            print(f"{case:24}{tokens:6} tokens{default:10.1f} us, invariant{fixed:10.1f} us ({fixed / default:.2f}x)")


if __name__ == "__main__":
    main()
