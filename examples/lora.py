"""Train a LoRA on all the experts of Granite, which stay packed in 4 bits, and save it as an ordinary PEFT adapter.

    python examples/lora.py [--out FOLDER]

It needs the [hf] extra and peft, and takes the GPU if there is one.
"""

import argparse
from pathlib import Path

import peft
import torch
from torch import Tensor
from transformers import AutoTokenizer

import moe_ops.hf

TEXTS = [
    "A low-rank adapter adds two thin matrices to a weight, and leaves the weight itself as it is.",
    "The experts hold nearly all of the model's weights, so they are the ones worth keeping packed.",
]


def fine_tune(name: str | Path, batches: list[Tensor], out: Path) -> list[float]:
    """The loss before each step."""
    base = moe_ops.hf.from_pretrained(name, quantize="int4").to(batches[0].device)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for ids in batches:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {len(losses)}: {losses[-1]:.4f}", flush=True)
    model.save_pretrained(str(out))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("granite-lora"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be positive")
    if (options.out / "adapter_config.json").exists():
        parser.error(f"{options.out} already holds an adapter")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = [torch.tensor([tokenizer.encode(TEXTS[i % len(TEXTS)])], device=device) for i in range(options.steps)]
    fine_tune(options.model, batches, options.out)


if __name__ == "__main__":
    main()
