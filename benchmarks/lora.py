"""What a LoRA on all experts costs in training.

    python -m benchmarks.lora layer --formats bf16 int4 --tokens 4096 16384
    python -m benchmarks.lora model

`layer` times forward plus backward beside the frozen layer, as `benchmarks.training` does. Both give the gradients of
the hidden states and the router weights. `model` takes AdamW steps on a random model of Qwen3-30B-A3B's shape, with
int4 experts and gradient checkpointing. In both, adapters are float32, and laid out as PEFT holds them.
"""

import argparse
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

import moe_ops
from moe_ops.cli import positive
from moe_ops.cli.workload import Workload, parse_layer

from .training import DEEPEST, Side, sustained_ms

QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
}


def build_sides(workload: Workload, rank: int) -> list[list[Side]]:
    """The frozen layers, and those with adapters."""
    base = workload.copies[0]
    activation = workload.layer.activation

    def frozen(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return moe_ops.fused_experts(x, *base, weights, ids, activation)

    def adapted(factors: list[Tensor], x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        loras = [
            moe_ops.LoRA(a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1), 2.0)
            for a, b in (factors[:2], factors[2:])
        ]
        return moe_ops.lora_experts(x, *base, weights, ids, *loras, activation=activation)

    shapes = []
    for experts, outputs, inputs in (weight.shape for weight in base):
        shapes += [(experts * rank, inputs), (outputs, rank * experts)]
    layers = []
    for _ in range(DEEPEST):
        factors = [(torch.randn(shape, device=base[0].device) / 50).requires_grad_() for shape in shapes]
        layers.append(Side(partial(adapted, factors), factors))
    return [[Side(frozen, [])] * DEEPEST, layers]


def time_layer(workload: Workload, sides: list[list[Side]], tokens: int, seconds: float) -> str:
    batches = [workload.batch(tokens, seed) for seed in range(DEEPEST)]
    # The first turn brings the GPU to its power limit.
    _, *turns = ([sustained_ms(layers, batches, DEEPEST, seconds) for layers in sides] for _ in range(4))
    frozen, adapted = map(statistics.mean, zip(*turns, strict=True))
    return f"{tokens:7}{frozen:11.2f}{adapted:9.2f}{adapted / frozen:7.2f}"


def build_model(layers: int, rank: int, device: str = "cuda", **sizes: int) -> Any:
    """Every layer gets its own copy of one random expert, which is quicker than quantising them all."""
    import peft
    import transformers

    from moe_ops import hf

    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **QWEN3_30B | sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="moe_ops"
        )
    for name in ("gate_up_proj", "down_proj"):
        count, rows, columns = getattr(model.model.layers[0].mlp.experts, name).shape
        one = moe_ops.quantize(torch.randn(1, rows, columns, device=device) * config.initializer_range, "int4")
        for layer in model.model.layers:
            tensors = {key: tensor.repeat_interleave(count, 0) for key, tensor in one.named_buffers()}
            delattr(layer.mlp.experts, name)
            setattr(layer.mlp.experts, name, moe_ops.QuantizedWeight(one.format, columns, **tensors))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            values = torch.empty_like(parameter, device=device)
            values = values.fill_(1) if values.dim() == 1 else values.normal_(std=config.initializer_range)
            setattr(module, name, torch.nn.Parameter(values))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    hf.prepare(model).gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    with torch.device(device):
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[], target_parameters=targets)).train()


def train_model(model: Any, tokens: int, steps: int) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"{sum(parameter.numel() for parameter in parameters):,} adapter weights in {parameters[0].dtype}")
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=parameters[0].device)
    for step in range(steps):
        began = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = f"step {step + 1}: loss {loss.item():.3f}, {time.perf_counter() - began:.3f} s"
        allocated, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        print(f"{report}, at most {allocated:.2f} GiB allocated and {reserved:.2f} GiB reserved", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    layer = modes.add_parser("layer")
    layer.add_argument("--layer", type=parse_layer, default="qwen3-30b", help="as moe-ops bench takes it")
    layer.add_argument("--formats", nargs="+", default=["bf16", "int4"])
    layer.add_argument("--tokens", nargs="+", type=positive, default=[4096, 16384])
    layer.add_argument("--rank", type=positive, default=16)
    layer.add_argument("--turn", type=positive, default=200, help="milliseconds that one side runs before the other")
    model = modes.add_parser("model")
    model.add_argument("--layers", type=positive, default=48)
    model.add_argument("--tokens", type=positive, default=1024)
    model.add_argument("--rank", type=positive, default=8)
    model.add_argument("--steps", type=positive, default=6)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(torch.cuda.get_device_name())
    if options.mode == "model":
        return train_model(build_model(options.layers, options.rank), options.tokens, options.steps)
    print(f"{'format':8} tokens  frozen ms  LoRA ms  ratio")
    for format in options.formats:
        workload = Workload(options.layer, format, "cuda")
        sides = build_sides(workload, options.rank)
        for tokens in options.tokens:
            print(f"{format:8}{time_layer(workload, sides, tokens, options.turn / 1e3)}", flush=True)


if __name__ == "__main__":
    main()
