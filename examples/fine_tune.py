"""Fine-tune the last layers of Granite for a few steps, on moe_ops and then on transformers' own loop over the experts.

    python examples/fine_tune.py

It needs the [hf] extra and about 10 GB of memory, and takes the GPU if there is one.
"""

import argparse
import gc

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_ops.hf  # noqa: F401 (registers experts_implementation="moe_ops")

TEXTS = [
    "The router gives each token a score for every expert, and sends it to the few that score best.",
    "An expert is a small feed-forward network, and it sees only the tokens that were routed to it.",
    "The layer's result is the sum of the chosen experts' outputs, each weighted by the router.",
]


def fine_tune(name: str, implementation: str, batches: list[Tensor], layers: int) -> list[float]:
    """The loss before each step. Experts, routers and attention all train."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation=implementation)
    model.to(batches[0].device).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.model.layers[-layers:].requires_grad_().parameters(), lr=1e-4, fused=True)
    losses = []
    for ids in batches:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"{implementation}, step {len(losses)}: {losses[-1]:.4f}", flush=True)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--layers", type=int, default=4, help="how many of the last layers train")
    options = parser.parse_args()
    if min(options.steps, options.layers) < 1:
        parser.error("--steps and --layers must be positive")
    tokenizer, device = AutoTokenizer.from_pretrained(options.model), "cuda" if torch.cuda.is_available() else "cpu"
    batches = [torch.tensor([tokenizer.encode(TEXTS[i % len(TEXTS)])], device=device) for i in range(options.steps)]
    ours = fine_tune(options.model, "moe_ops", batches, options.layers)
    gc.collect()
    theirs = fine_tune(options.model, "eager", batches, options.layers)
    print(f"The losses differ by at most {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")


if __name__ == "__main__":
    main()
