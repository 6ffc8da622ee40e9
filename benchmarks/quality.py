"""What quantising a model's experts saves in bytes, and how far it moves the predictions for a text.

The divergence is KL(original || quantised) of the next token, as a mean over the text's tokens. Activations are
float32 on the CPU, so that it measures the rounding of the weights alone.
"""

import argparse
from pathlib import Path

import torch
import transformers

from moe_ops import hf
from moe_ops.cli.demo import MODEL
from moe_ops.hf.layout import find_experts

FORMATS = ["int8", "fp8", "int4-g32", "int4", "nvfp4", "mxfp4"]


@torch.no_grad()
def predict(source: str, format: str | None, ids: torch.Tensor, device: str) -> tuple[torch.Tensor, int, str]:
    """The log-probabilities of each next token, the experts' bytes, and their format's full name."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = hf.from_pretrained(source, format, dtype=dtype, device_map=device)
    layers = list(find_experts(model).values())
    size = sum(2 * parameter.numel() for layer in layers for parameter in layer.parameters())
    size += sum(buffer.nbytes for layer in layers for buffer in layer.buffers())
    logits = model(ids.to(device), use_cache=False).logits[0]
    return logits.float().log_softmax(1), size, layers[0].down_proj.format if format else "bf16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a checkpoint of 16-bit weights")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--tokens", type=int, default=2048, help="the most to take from the text")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text("utf-8-sig"), return_tensors="pt").input_ids[:, : options.tokens]
    if ids.numel() == 0:
        parser.error(f"there are no tokens to take from {options.text}")

    print(f"{options.model}, {ids.numel()} tokens of {options.text.name}, on {options.device}\n")
    print("| Format | Expert bytes | Of bf16 | KL divergence | Same top token |\n|---|--:|--:|--:|--:|")
    for format in (None, *options.formats):
        got, size, name = predict(options.model, format, ids, options.device)
        if format is None:
            wanted, full_size = got, size
        divergence = (wanted.exp() * (wanted - got)).sum(1).mean()
        same = (got.argmax(1) == wanted.argmax(1)).float().mean()
        print(f"| `{name}` | {size:,} | {size / full_size:.1%} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
