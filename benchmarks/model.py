"""What a user gets from a 4-bit AWQ checkpoint of Qwen3-30B-A3B's shape: load time, memory and tokens a second.

The weights are random, and are written to a temporary folder first (17 GB for all 48 layers). With fewer layers, the
vocabulary shrinks in proportion. A rate is the time that 100 more tokens add to a generate() call, so it includes the
loop's own work on the host and leaves out the prompt.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import moe_ops.hf

SHAPE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
SHAPE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
TINY = {"hidden_size": 256, "num_attention_heads": 4, "num_experts": 8, "moe_intermediate_size": 128, "vocab_size": 128}
LAYERS, VOCABULARY, GROUP = 48, 151_936, 128
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
WAYS = {
    "eager": "As loaded",
    "static": '`cache_implementation="static"`',
    "capture": "`capture(model)`",
    "compile": "`capture(model, compile=True)`",
}


def random_awq(name, outputs, inputs, device):
    """Uniform codes around zero points of 7 or 8, scaled so that a product keeps its input's size."""

    def words(rows):
        return torch.randint(256, (rows, outputs // 2), dtype=torch.uint8, device=device).view(torch.int32).cpu()

    scales = torch.full((inputs // GROUP, outputs), (21 * inputs) ** -0.5, dtype=torch.float16)
    zeros = (words(inputs // GROUP) & 0x11111111) + 0x77777777
    return {f"{name}.qweight": words(inputs), f"{name}.qzeros": zeros, f"{name}.scales": scales}


def random_tensors(name, shape, device):
    """The checkpoint's tensors for one of the model's parameters."""
    if name.endswith(("gate_up_proj", "down_proj")):
        prefix, _, projection = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        linears = (f"{prefix}.{expert}.{part}" for expert in range(shape[0]) for part in parts)
        sizes = shape[1] // len(parts), shape[2]
        return {key: tensor for linear in linears for key, tensor in random_awq(linear, *sizes, device).items()}
    if name.endswith("_proj.weight"):
        return random_awq(name.removesuffix(".weight"), *shape, device)
    weight = torch.ones(shape) if len(shape) == 1 else torch.randn(shape, device=device) * shape[1] ** -0.5
    return {name: weight.to("cpu", torch.float16)}


def write_checkpoint(folder, config, device):
    """A file for each layer. Returns their bytes."""
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    shards, files = {}, {}
    for name, parameter in model.named_parameters():
        shard = name.split(".")[2] if name.startswith("model.layers.") else "rest"
        shards.setdefault(f"model-{shard}.safetensors", {})[name] = parameter.shape
    for file, shapes in shards.items():
        tensors = {}
        for name, shape in shapes.items():
            tensors |= random_tensors(name, shape, device)
        save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    fields = {"quantization_config": AWQ | {"modules_to_not_convert": ["mlp.gate"]}, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | fields))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(path.stat().st_size for path in folder.iterdir())


def load(layers, device, tiny=False):
    sizes = SHAPE | {"num_hidden_layers": layers, "vocab_size": VOCABULARY * layers // LAYERS // 64 * 64}
    config = transformers.Qwen3MoeConfig(**sizes | (TINY if tiny else {}))
    with tempfile.TemporaryDirectory() as folder:
        stored = write_checkpoint(Path(folder), config, device)
        began = time.perf_counter()
        model = moe_ops.hf.from_pretrained(folder, device_map=device)
        model.lm_head.weight[0, 0].item()  # waits for the device
        seconds = time.perf_counter() - began
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"{layers} layers: {stored / 1e9:.2f} GB on disk load as {held / 1e9:.2f} GB in {seconds:.1f} s", flush=True)
    return model


def measure(model, batch, repeats, **options):
    """The seconds of the first call, and those of a decode step."""
    prompt = torch.randint(1, model.config.vocab_size, (batch, 16), device=model.device)

    def generate(tokens):
        began = time.perf_counter()
        model.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0, **options).tolist()
        return time.perf_counter() - began

    first = generate(110)
    return first, statistics.median((generate(110) - generate(10)) / 100 for _ in range(repeats))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small layers, for a dry run")
    options = parser.parse_args()
    model = load(options.layers, options.device, options.tiny)
    print("\n| generate() | Batch | Tokens a second | ms a step | First call, s |\n|---|--:|--:|--:|--:|")
    for way in sorted(options.ways, key=list(WAYS).index):
        if way in ("capture", "compile"):
            moe_ops.hf.capture(model, compile=way == "compile")
        cache = {"cache_implementation": "static"} if way == "static" else {}
        for batch in options.batches:
            first, step = measure(model, batch, 1 if way == "eager" else 3, **cache)
            print(f"| {WAYS[way]} | {batch} | {batch / step:.0f} | {step * 1e3:.2f} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
