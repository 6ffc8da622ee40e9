"""The layers, weights and routing that `moe-ops bench`, `moe-ops tune` and `benchmarks/` measure."""

import json
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from torch import Tensor

from ..backends.reference import activate
from ..checkpoints.config import EXPERT_COUNTS, TOP_KS, activation_name
from ..contract import ACTIVATIONS, Activation, Format, bind_activation, parse_format
from ..functional import AnyWeight, fused_experts
from ..quant import QuantizedWeight
from ..quant.layout import expand_expert, normalize_mxfp4
from ..quant.rounding import DEFAULT_FORMATS

Batch = tuple[Tensor, Tensor, Tensor]  # hidden states, router weights and expert ids
Implementation = Callable[[Tensor, Tensor, Tensor], Tensor]

TOKENS = [1, 4, 16, 64, 256, 1024, 8192]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Layer(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str = "silu"

    @property
    def gate(self) -> Activation:
        return bind_activation(self.activation)

    @property
    def shapes(self) -> list[tuple[int, int, int]]:
        rows = self.intermediate * (2 if self.gate.is_gated else 1)
        return [(self.experts, rows, self.hidden), (self.experts, self.hidden, self.intermediate)]


PRESETS = {
    layer.name: layer
    for layer in (
        Layer("qwen3-30b", 128, 8, 2048, 768),
        Layer("deepseek-v3-tp8", 256, 8, 7168, 256),
        Layer("mixtral-8x7b", 8, 2, 4096, 14336),
        Layer("gpt-oss-20b", 32, 4, 2880, 2880, "swigluoai"),
        Layer("granite-1b", 32, 8, 1024, 512),
    )
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CONFIG_KEYS = (
    EXPERT_COUNTS,
    TOP_KS,
    ("hidden_size",),
    ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
)


def parse_layer(text: str) -> Layer:
    """A preset, `experts,top_k,hidden,intermediate[,activation]`, or a model's Hub id, folder or config.json."""
    fields = text.split(",")
    path = Path(text).expanduser()
    if text in PRESETS:
        return PRESETS[text]
    if len(fields) in (4, 5) and all(field.strip().isdecimal() for field in fields[:4]):
        layer = Layer._make([text, *map(int, fields[:4]), *(fields[4:] or ["silu"])])
    elif path.exists():
        layer = _read_config(path / "config.json" if path.is_dir() else path)
    elif _HUB_ID.fullmatch(text) and path.suffix != ".json":
        layer = _read_config(Path(huggingface_hub.hf_hub_download(text, "config.json")))
    else:
        raise ValueError(
            f"{text!r} is not a preset ({', '.join(PRESETS)}), a file, a Hub id, or experts,top_k,hidden,intermediate"
        )
    if min(layer[1:5]) < 1 or layer.top_k > layer.experts:
        raise ValueError(f"{text} must have positive sizes, and a top_k of at most its {layer.experts} experts")
    if layer.activation not in ACTIVATIONS:
        raise ValueError(f"{text} has the activation {layer.activation!r}, which is none of {', '.join(ACTIVATIONS)}")
    return layer


def _read_config(path: Path) -> Layer:
    try:
        config = json.loads(path.read_bytes())
        config = {**config, **(config.get("text_config") or {})}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a model's configuration: {error}") from None
    sizes = []
    for keys in _CONFIG_KEYS:
        found = [config[key] for key in keys if type(config.get(key)) is int]
        if not found:
            raise ValueError(f"{path} gives no whole number for {' or '.join(keys)}")
        sizes.append(found[0])
    return Layer._make([str(config.get("model_type", path)), *sizes, activation_name(config)])


def parse_types(text: str) -> tuple[Format, torch.dtype]:
    """`bf16`, `fp16` or `fp32`; or a format as `quantize` names it, with `-row` for a scale a row, then `/fp16`."""
    if text in DTYPES:
        return parse_format("dense"), DTYPES[text]
    name, _, dtype = text.partition("/")
    if dtype not in ("", *DTYPES):
        raise ValueError(f"activations must be {', '.join(DTYPES)}, but {text} has {dtype!r}")
    return parse_format(DEFAULT_FORMATS.get(name, name.removesuffix("-row"))), DTYPES[dtype or "bf16"]


class Workload:
    """One layer in one format. A small layer has several copies of its weights, so that no cache holds them."""

    def __init__(self, layer: Layer, format: str, device: str) -> None:
        self.layer, self.name, self.device = layer, format, device
        self.format, self.dtype = parse_types(format)
        self.generator = torch.Generator(device).manual_seed(0)
        self.copies = [[self._random_weight(*shape) for shape in layer.shapes]]
        self.nbytes = sum(weight.nbytes for weight in self.copies[0])
        while device == "cuda" and len(self.copies) < min(4, round(1.2e9 / self.nbytes)):
            self.copies.append([self._random_weight(*shape) for shape in layer.shapes])

    def implementations(self, **options: Any) -> list[Implementation]:
        """moe_ops on each copy of the weights."""

        def bind(w1: AnyWeight, w2: AnyWeight) -> Implementation:
            return lambda x, weights, ids: fused_experts(x, w1, w2, weights, ids, self.layer.activation, **options)

        return [bind(*weights) for weights in self.copies]

    def batch(self, tokens: int, seed: int = 0, routing: str = "skewed") -> Batch:
        """Some experts are more popular, as in trained models. With `same`, all tokens pick the same ones."""
        generator = torch.Generator(self.device).manual_seed(seed * 100_003 + tokens)
        shapes = (tokens, self.layer.hidden), (tokens, self.layer.experts), (self.layer.experts,)
        x, logits, popularity = (torch.randn(shape, generator=generator, device=self.device) for shape in shapes)
        top = (logits + 0.3 * popularity).topk(self.layer.top_k)
        ids = top.indices[:1].repeat(tokens, 1) if routing == "same" else top.indices
        return x.to(self.dtype), top.values.softmax(-1), ids.int()

    def batches(self, tokens: int, routing: str = "skewed") -> list[Batch]:
        few, fewer = (64, 4) if self.device == "cuda" else (4, 1)  # a large batch reads more than any cache holds
        count = 16 if tokens <= few else fewer
        return [self.batch(tokens, seed, routing) for seed in range(count)]

    def reference(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The first copy's result in float32, with no rounding between the steps."""

        def project(x: Tensor, w: AnyWeight, expert: int) -> Tensor:
            return x @ (w[expert].float() if isinstance(w, Tensor) else expand_expert(w.record(), expert, w.columns)).T

        (w1, w2), out = self.copies[0], torch.zeros(x.shape, device=self.device)
        for expert in ids.unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            h = activate(project(x[tokens].float(), w1, expert), self.layer.gate)
            out.index_add_(0, tokens, project(h, w2, expert) * weights[tokens, slots, None])
        return out

    def rates(self, batches: list[Batch], us: float) -> dict[str, float]:
        """TFLOP/s, and GB/s of what must move: the weights of experts that have tokens, the input and the result."""
        x, _, ids = batches[0]
        operations = 2 * ids.numel() * sum(rows * columns for _, rows, columns in self.layer.shapes)
        touched = statistics.mean(len(batch[2].unique()) for batch in batches) / self.layer.experts
        return {"tflops": operations / us / 1e6, "gbps": (touched * self.nbytes + 2 * x.nbytes) / us / 1e3}

    def _random_weight(self, experts: int, rows: int, columns: int) -> AnyWeight:
        """Codes are drawn, not rounded from real weights, which takes no time. Rows have a norm near 1."""
        format, size = self.format, columns**-0.5
        draw: dict[str, Any] = {"generator": self.generator, "device": self.device}
        if format.is_dense:
            return torch.randn(experts, rows, columns, dtype=self.dtype, **draw).mul_(size)
        groups = math.ceil(columns / (format.group_size or columns))
        grid = (experts, math.ceil(rows / format.block_rows), groups) if format.block_rows else (experts, groups, rows)
        scale, others = 0.75 + 0.5 * torch.rand(grid, **draw), {}
        if format.is_fp8:
            normal = torch.randn(experts, rows, columns, dtype=torch.bfloat16, **draw)
            values, scale = normal.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn), scale * size / 64
        elif not format.is_packed:
            values = torch.randint(-127, 128, (experts, rows, columns), dtype=torch.int8, **draw)
        else:
            shape = (experts, rows, math.ceil(columns / 32), 16)
            values = torch.randint(256, shape, dtype=torch.uint8, **draw).view(torch.int32)
        if format.is_integer:
            scale *= size / (4.6 if format.is_packed else 74)
            scale = scale.to(self.dtype) if format.group_size else scale
        if format.is_integer and format.is_packed:
            others["zp"] = torch.randint(7, 9, grid, dtype=torch.int8, **draw)
        if format.has_exponent_scales:
            exponents = (scale > 1).to(torch.uint8) + (127 + math.floor(math.log2(size / 2.9)))
            scale, others["global_scale"] = normalize_mxfp4(exponents)
        elif format.is_fp4:
            scale = (scale * 256).to(torch.float8_e4m3fn)
            others["global_scale"] = torch.full((experts, rows), size / 2.9 / 256, device=self.device)
        if format.activations == "static":
            others["input_scale"] = torch.tensor(0.1, device=self.device)
        return QuantizedWeight(str(format), columns, values, scale, **others)
