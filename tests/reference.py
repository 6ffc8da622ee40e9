"""Random layers in every format, and a float64 oracle.

Real weights come from the drawn codes and scales, so the oracle shares only the packing with moe_ops.
"""

import dataclasses
import math
from typing import NamedTuple

import torch

import moe_ops
from moe_ops.contract import parse_format
from moe_ops.quant.layout import normalize_mxfp4, pack_codes

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "swigluoai", "relu2", "swiglu_clamped", "swiglu_capped"]

# After a format's name: +zp adds zero points, +perm an input order, +signed negative scales, and +bf16, +fp16 or +fp32
# sets the scales' type. With +positive, no weight is negative and a row sums to about 1, so that nothing cancels.
FAST_FORMATS = [
    *("dense", "int4-g128+zp", "int4-g64", "int4-g32+zp+fp16", "int4", "int8-g128", "int8-g32+zp+bf16", "int8"),
    *("int8-token", "fp8", "fp8-static", "fp8-tensor", "fp8-token", "fp8-b128x128-group", "mxfp4", "nvfp4"),
]
GENERAL_FORMATS = ["int4-g32+zp+perm", "int8-g48+fp32", "fp8-b32x32-group"]
FORMATS = FAST_FORMATS + GENERAL_FORMATS
ONE_OF_EACH_KIND = ["dense", "int4-g32+zp", "int8-g32", "int8-token", "fp8-b128x128-group", "mxfp4", "nvfp4"]

# An element's largest error, as a share of its row's size: about six times the noise of the roundings allowed.
TOLERANCES = {BF16: 0.025, FP16: 0.004, FP32: 1e-4, torch.float64: 1e-6}
TOLERANCES_IN_8_BITS = {"fp8": 0.22, "int8": 0.12}
FP8_SUM_TOLERANCE = 0.008  # Hopper truncates within each 128 products, which it sums in fewer bits than float32 has
WEIGHT_ONLY_BACKENDS = ("torch", "cpu", "streaming", "ampere")
FP8_TAIL = 1.5  # in a layer of 64 by 32, exact FP8 arithmetic puts single elements up to 1.4 tolerances off


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def is_cuda_kernel(self):
        return self.name in ("streaming", "ampere", "hopper")


def random_weight(spec, shape, dtype, generator, parts=1):
    """A weight [experts, rows, columns] whose rows have a norm near 1, and its real values."""
    name, *flags = spec.split("+")
    format, (experts, rows, columns), device = parse_format(name), shape, generator.device
    draw = {"generator": generator, "device": device}
    is_positive = "positive" in flags
    divisor = columns if is_positive else math.sqrt(columns)

    def normal():
        values = torch.randn(shape, **draw)
        return values.abs() if is_positive else values

    if format.kind == "dense":
        values = (normal() / divisor).to(dtype)
        return values, values

    row_of = torch.arange(rows, device=device)[:, None] // (format.block_rows or 1)
    group_of = torch.arange(columns, device=device) // (format.group_size or columns)
    grid = (experts, -(-rows // (format.block_rows or 1)), -(-columns // (format.group_size or columns)))
    size = (0.5 + torch.rand(grid, **draw)) / divisor
    tensors = {}
    if format.kind == "fp8":
        values = (64 * normal()).clamp(-448, 448).to(FP8)
        codes, scale = values.float(), size / 64
        step = scale
    elif format.kind in ("int4", "int8"):
        low, high = (0, 16) if format.kind == "int4" else (-128, 128)
        codes = torch.randint(low, high, shape, **draw)
        zero = torch.randint(low, high, grid, **draw) if "zp" in flags else codes.new_full(grid, (low + high) // 2)
        if is_positive:
            codes = codes.maximum(zero[:, row_of, group_of])
        elif "signed" in flags:
            size *= torch.randn(grid, **draw).sign()
        if "zp" in flags:
            tensors["zp"] = zero.mT.to(torch.int8)
        values = pack_codes(codes) if format.kind == "int4" else codes.to(torch.int8)
        codes = codes - zero[:, row_of, group_of]
        named = [type for flag, type in (("bf16", BF16), ("fp16", FP16), ("fp32", FP32)) if flag in flags]
        scale = (size * 3 / (high - low)).to(
            [*named, FP16 if dtype == FP16 else BF16][0] if format.group_size else FP32
        )
        step = scale.float()
    else:
        nibbles = torch.randint(8 if is_positive else 16, shape, **draw)
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
        values, codes = pack_codes(nibbles), levels[nibbles % 8] * (1 - 2 * (nibbles // 8))
        if format.kind == "mxfp4":
            exponents = (size / 3).log2().round()
            scale, tensors["global_scale"] = normalize_mxfp4((exponents + 127).to(torch.uint8).mT)
            scale, step = scale.mT, exponents.exp2()
        else:
            tensors["global_scale"] = (0.5 + torch.rand(experts, rows, **draw)) / (600 * divisor)
            scale = (size * 200 * divisor).to(FP8)
            step = scale.float() * tensors["global_scale"][..., None]
    real = codes * step[:, row_of, group_of]
    if "perm" in flags:
        order = torch.rand(experts, parts, columns, **draw).argsort()
        real = real.gather(2, order.argsort().repeat_interleave(rows // parts, 1))
        tensors["perm"] = order.int()
    if format.activations == "static":
        tensors["input_scale"] = 0.3 + 0.1 * torch.rand((), **draw)
    return moe_ops.QuantizedWeight(name, columns, values, scale if format.block_rows else scale.mT, **tensors), real


@dataclasses.dataclass
class Case:
    """The arguments of one call, and the real weights behind them."""

    backend: Backend
    x: torch.Tensor
    w1: object
    w2: object
    weights: torch.Tensor
    ids: torch.Tensor
    options: dict
    real: tuple
    may_decline: bool = False  # a CUDA kernel may then refuse, and the call goes to the back end that users would get
    is_exact_in_8_bits: bool = False  # quantising x changes nothing, so only the sums can be off

    @property
    def arguments(self):
        return self.x, self.w1, self.w2, self.weights, self.ids

    def replace(self, **changes):
        """A copy with other fields or options."""
        fields = {name: changes.pop(name) for name in list(changes) if name in self.__dataclass_fields__}
        return dataclasses.replace(self, options={**self.options, **changes}, **fields)

    def first(self, tokens):
        return self.replace(x=self.x[:tokens], weights=self.weights[:tokens], ids=self.ids[:tokens])

    def module(self):
        return moe_ops.Experts(self.w1, self.w2, backend=self.backend.name, **self.options).requires_grad_(False)

    def run(self, **options):
        try:
            return moe_ops.fused_experts(*self.arguments, backend=self.backend.name, **self.options, **options)
        except ValueError as error:
            if not (self.may_decline and self.backend.is_cuda_kernel and "declines" in str(error)):
                raise
        return moe_ops.fused_experts(*self.arguments, **self.options, **options)

    def tolerance(self):
        """For an element, as a share of its row's size."""
        tolerance = TOLERANCES[self.x.dtype]
        for weight, has_exact_inputs in ((self.w1, self.is_exact_in_8_bits), (self.w2, False)):
            format = parse_format(getattr(weight, "format", "dense"))
            if format.activations and (self.may_decline or self.backend.name not in WEIGHT_ONLY_BACKENDS):
                tolerance = max(tolerance, FP8_SUM_TOLERANCE if has_exact_inputs else TOLERANCES_IN_8_BITS[format.kind])
        return tolerance

    def expected(self, rows=slice(None)):
        return oracle(self.x[rows], *self.real, self.weights[rows], self.ids[rows], **self.options)

    def check(self, got=None, rows=slice(None)):
        """Compare a result, by default that of `run`, with the oracle. Returns the result."""
        got = self.run() if got is None else got
        assert (got.shape, got.dtype, got.device) == (self.x.shape, self.x.dtype, self.x.device)
        expected, sizes = self.expected(rows)
        tolerance = self.tolerance()
        tail = FP8_TAIL if tolerance == TOLERANCES_IN_8_BITS["fp8"] and min(self.w2.shape[1:]) < 128 else 1
        assert_rows_close(got[rows], expected, tolerance * tail, sizes, 0.4 / tail if self.w2.shape[2] >= 32 else None)
        return got


def make_case(
    backend,
    format="dense",
    dtype=BF16,
    *,
    tokens=5,
    experts=4,
    top_k=2,
    hidden=64,
    intermediate=32,
    w2_format=None,
    bias=False,
    seed=0,
    **options,
):
    generator = torch.Generator(backend.device).manual_seed(seed)
    draw = {"generator": generator, "device": backend.device}
    activation = options.get("activation", "silu")
    rows = intermediate if activation == "relu2" else 2 * intermediate
    has_halves = activation != "relu2" and not options.get("interleaved", activation == "swigluoai")
    w1, real1 = random_weight(format, (experts, rows, hidden), dtype, generator, parts=1 + has_halves)
    w2, real2 = random_weight(w2_format or format, (experts, hidden, intermediate), dtype, generator)
    if bias:
        options["w1_bias"] = (0.5 * torch.randn(experts, rows, **draw)).to(dtype)
        options["w2_bias"] = (0.5 * torch.randn(experts, hidden, **draw)).to(dtype)
    x = torch.randn(tokens, hidden, **draw).to(dtype)
    weights = 0.2 + torch.rand(tokens, top_k, **draw)
    ids = torch.rand(tokens, experts, **draw).argsort()[:, torch.arange(top_k) % experts].int()
    return Case(backend, x, w1, w2, weights, ids, {}, (real1, real2)).replace(**options)


def activate(h, activation="silu", interleaved=None, swiglu_alpha=1.702, swiglu_limit=7.0, **_):
    if activation == "relu2":
        return h.clamp(min=0) ** 2
    is_interleaved = activation == "swigluoai" if interleaved is None else interleaved
    gate, up = (h[..., 0::2], h[..., 1::2]) if is_interleaved else h.chunk(2, -1)
    if activation == "swigluoai":
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
        return gate / (1 + torch.exp(-swiglu_alpha * gate)) * (up + 1)
    if activation == "swiglu_clamped":
        return torch.nn.functional.silu(gate.clamp(max=swiglu_limit)) * up.clamp(-swiglu_limit, swiglu_limit)
    if activation == "swiglu_capped":
        return torch.nn.functional.silu(gate).clamp(max=swiglu_limit) * up.clamp(-swiglu_limit, swiglu_limit)
    if activation == "gelu":
        return gate / 2 * (1 + torch.erf(gate / math.sqrt(2))) * up
    if activation == "gelu_tanh":
        return gate / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
    return gate / (1 + torch.exp(-gate)) * up


def oracle(x, w1, w2, weights, ids, expert_map=None, w1_bias=None, w2_bias=None, **options):
    """The layer's result, and for each element the size of its terms before any of them cancel."""
    out = x.new_zeros(x.shape, dtype=torch.float64)
    squared_sizes = torch.zeros_like(out)
    for tokens, picks, expert in slots_by_expert(ids, len(w1), expert_map):
        first, second, rows = w1[expert].double(), w2[expert].double(), x[tokens].double()
        bias1 = first.new_zeros(len(first)) if w1_bias is None else w1_bias[expert].double()
        bias2 = second.new_zeros(len(second)) if w2_bias is None else w2_bias[expert].double()
        shares = weights[tokens, picks, None].double()
        before, after = (shares, 1) if options.get("apply_router_weight_on_input") else (1, shares)
        h = activate(before * rows @ first.T + bias1, **options)
        product = h @ second.T
        out.index_add_(0, tokens, after * (product + bias2))

        # Noise in the first GEMM reaches h even where h itself happens to be small.
        gain1, gain2 = (w.norm() / math.sqrt(len(w)) for w in (first, second))
        h_size = _rms(h)[:, None] + (gain1 * before * _rms(rows)[:, None]) ** 2 / 4
        # In a narrow layer, one large input that meets one large weight can be several times the row's usual term.
        terms = torch.maximum(gain2 * h_size, (h**2 @ second.T**2).sqrt())
        # Terms of one sign add up to far more, and a GPU rounds each pair's result before the pairs cancel.
        terms = torch.maximum(terms, product.abs() / 2)
        repeats = (ids[tokens] == ids[tokens, picks, None]).sum(1, keepdim=True)
        squared_sizes.index_add_(0, tokens, (after * (terms + _rms(bias2))) ** 2 * repeats)
    return out, squared_sizes.sqrt()


def slots_by_expert(ids, num_experts, expert_map):
    """Yields the tokens and picks of each id that leads to an expert, and that expert."""
    local = dict(enumerate(range(num_experts) if expert_map is None else expert_map.tolist()))
    for id in ids.unique().tolist():
        if 0 <= local.get(id, -1) < num_experts:
            yield *(ids == id).nonzero().T, local[id]


def assert_rows_close(got, expected, tolerance, sizes=None, most_noise=None):
    """Bound each element by its own row's size, so that one bad row cannot hide among good ones."""
    expected = expected.double()
    sizes = _rms(expected)[:, None] if sizes is None else sizes
    bounds = tolerance * (sizes + expected.abs() / 2) + torch.finfo(got.dtype).tiny
    shares = ((got.double() - expected).abs() / bounds).nan_to_num(nan=math.inf)
    if (shares > 1).any():
        row, column = divmod(shares.argmax().item(), got.shape[1])
        bad_rows = (shares > 1).any(1).nonzero().flatten().tolist()
        raise AssertionError(
            f"[{row}, {column}] is {got[row, column]:.5g}, not {expected[row, column]:.5g}: {shares.max():.3g} times "
            f"the bound. {(shares > 1).sum()} of {list(got.shape)} elements are off, in rows {bad_rows[:20]}"
        )
    if most_noise and got.numel() >= 256:
        assert _rms(shares.flatten()) < most_noise, "no element is far off, but together they are too noisy"


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def capture(function):
    """A CUDA graph of `function`, and the result that its replays write."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def _rms(values):
    return values.norm(dim=-1) / math.sqrt(values.shape[-1])
