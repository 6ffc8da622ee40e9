"""What quantising a model's experts saves in bytes, and how far it moves the predictions for a text.

The divergence is KL(original || quantised) of the next token, as a mean over the text's tokens. Activations are
float32 on the CPU, so that it measures the rounding of the weights alone. Seconds are CPU time, of all threads.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers

from moe_ops import hf, quantize
from moe_ops.cli.demo import MODEL
from moe_ops.hf.forward import projections
from moe_ops.hf.layout import find_experts
from moe_ops.quant.rounding import named_format

FORMATS = ["int8", "fp8", "int4-g32", "int4", "int4-sym", "nvfp4", "mxfp4"]


def predict(model: transformers.PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    """The log-probabilities of each next token."""
    return model(ids.to(model.device), use_cache=False).logits[0].float().log_softmax(1)


def take_weights(model: transformers.PreTrainedModel) -> dict[tuple[torch.nn.Module, str], torch.Tensor]:
    """Remove the experts' weights from the model, and return them in the 16 bits that they were stored in."""
    weights = {}
    for module in find_experts(model).values():
        for name in projections(module):
            weight = getattr(module, name)
            weights[module, name] = (weight.mT if module.is_transposed else weight).bfloat16()
            delattr(module, name)
    return weights


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a checkpoint of bfloat16 weights")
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

    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = hf.from_pretrained(options.model, dtype=dtype, device_map=options.device)
    wanted = predict(model, ids)
    weights = take_weights(model)
    full_size = sum(weight.nbytes for weight in weights.values())

    print(f"{options.model}, {ids.numel()} tokens of {options.text.name}, on {options.device}\n")
    print("| Format | Search | Of bf16's bytes | KL divergence | Same top token | Seconds to quantise |")
    print("|---|---|--:|--:|--:|--:|")
    for format in options.formats:
        can_search = named_format(format).bits == 4
        for search in (True, False) if can_search else (False,):
            began = time.process_time()
            packed = {place: quantize(weight, format, search=search) for place, weight in weights.items()}
            seconds = time.process_time() - began
            for (module, name), weight in packed.items():
                setattr(module, name, weight)
            got = predict(model, ids)
            size = sum(weight.nbytes for weight in packed.values())
            divergence = (wanted.exp() * (wanted - got)).sum(1).mean()
            same = (got.argmax(1) == wanted.argmax(1)).float().mean()
            figures = f"{size / full_size:.1%} | {divergence:.4f} | {same:.1%} | {seconds:.0f}"
            print(f"| `{format}` | {'yes' if search else 'no'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
