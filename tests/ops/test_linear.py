"""`linear` and `Linear` on every back end."""

import math

import pytest
import torch
from reference import (
    BF16,
    FORMATS,
    FP16,
    FP32,
    TOLERANCES,
    TOLERANCES_IN_8_BITS,
    Backend,
    assert_rows_close,
    assert_same_bits,
    capture,
    random_weight,
)

import moe_ops
from moe_ops.contract import ops, parse_format

CPU = Backend("auto", "cpu")


class Gemm:
    def __init__(self, backend, format, tokens=3, outputs=48, inputs=128, dtype=BF16):
        generator = torch.Generator(backend.device).manual_seed(0)
        draw = {"generator": generator, "device": backend.device}
        self.backend = backend
        self.weight, (self.real,) = random_weight(format, (1, outputs, inputs), dtype, generator)
        self.x = torch.randn(tokens, inputs, **draw).to(dtype)
        self.bias = torch.randn(outputs, **draw).to(dtype)
        parsed = parse_format(format.split("+")[0])
        self.tolerance = TOLERANCES_IN_8_BITS[parsed.kind] if parsed.activations else TOLERANCES[dtype]

    def run(self, x=None, **options):
        """A CUDA kernel may decline, and the call then goes where a user's would."""
        arguments = self.x if x is None else x, self.weight, self.bias
        try:
            return moe_ops.linear(*arguments, backend=self.backend.name, **options)
        except ValueError as error:
            if not (self.backend.is_cuda_kernel and "declines" in str(error)):
                raise
        return moe_ops.linear(*arguments, **options)

    def check(self, x=None, got=None):
        x = self.x if x is None else x
        got = self.run(x) if got is None else got
        expected = x.double() @ self.real.double().T + (0 if self.bias is None else self.bias)
        assert (got.shape, got.dtype) == (expected.shape, x.dtype)
        assert_rows_close(got.reshape(-1, len(self.real)), expected.view(-1, len(self.real)), self.tolerance)
        return got


@pytest.mark.parametrize("format", [*FORMATS, "int8-g32+perm"])
def test_formats(backend, format):
    gemm = Gemm(backend, format, 300, 256, 384) if backend.device == "cuda" else Gemm(backend, format)
    for tokens in {1, 5, 40, 300} if backend.device == "cuda" else {3}:
        gemm.check(gemm.x[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "int4-g128+zp", "int8", "fp8-b128x128-group", "mxfp4"])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 2048), (512, 2048), (2048, 4096), (96, 7168), (1000, 160)])
def test_the_shapes_of_models(format, outputs, inputs):
    gemm = Gemm(Backend("auto", "cuda"), format, 9000, outputs, inputs, FP16 if outputs == 512 else BF16)
    gemm.bias = None if inputs == 4096 else gemm.bias
    for tokens in (1, 2, 8, 9, 16, 33, 129, 1000, 9000):
        assert_same_bits(gemm.check(gemm.x[:tokens]), gemm.run(gemm.x[:tokens]))


def test_any_shape_and_stride(backend):
    gemm = Gemm(backend, "int4-g32+zp", 6, 64)
    gemm.check(gemm.x.view(2, 3, -1).transpose(0, 1))
    gemm.check(gemm.x.T.contiguous().T)
    gemm.check(gemm.x.flatten()[1:129])
    assert gemm.run(gemm.x[:0]).shape == (0, 64)
    Gemm(backend, "int4-g32", 2, 5, 41, FP32).check()


def test_rows_do_not_affect_each_other(backend):
    gemm = Gemm(backend, "int4-g32+zp", outputs=64)
    clean = gemm.run()
    gemm.x[0] = math.nan
    assert gemm.run()[0].isnan().all()
    assert_same_bits(gemm.run()[1:], clean[1:])


@pytest.mark.parametrize("format", ["dense", "int4-g128+zp", "fp8-tensor"])
def test_batch_invariant(device, format):
    tokens, dtype = (3000, BF16) if device == "cuda" else (70, FP32)
    gemm = Gemm(Backend("auto", device), format, tokens, 256, 1024, dtype)
    whole = gemm.check(got=gemm.run(batch_invariant=True))
    for count in (1, 7, 64):
        assert_same_bits(gemm.run(gemm.x[-count:], batch_invariant=True), whole[-count:])


@pytest.mark.parametrize("tokens", [1, 20, 600])
def test_a_graph_follows_its_inputs(gpu_backend, tokens):
    gemm = Gemm(gpu_backend, "int4-g128+zp", tokens, 128, 2048)
    graph, result = capture(gemm.run)
    for _ in range(3):
        gemm.x.copy_(gemm.x.roll(1, 1))
        graph.replay()
        assert_same_bits(gemm.check(got=result), gemm.run())


@pytest.mark.parametrize("tokens", [0, 6])
@pytest.mark.parametrize("format", ["dense", "int4-g32+zp+perm", "fp8-b128x128-group"])
def test_gradients(general_backend, format, tokens):
    gemm = Gemm(general_backend, format, tokens)
    x, real = gemm.x.view(2, tokens // 2, 128).requires_grad_(), gemm.real.double().requires_grad_()
    leaves = [x, gemm.bias.requires_grad_(), *([gemm.weight.requires_grad_()] if format == "dense" else [])]
    out = gemm.run(x)
    out += 1  # as an adapter would
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    expected = torch.autograd.grad(x.double() @ real.T + gemm.bias, [*leaves[:2], real], upstream.double())
    for leaf, got, wanted in zip(leaves, torch.autograd.grad(out, leaves, upstream), expected, strict=False):
        assert got.shape == leaf.shape and (got - wanted).norm() <= 0.01 * wanted.norm()


def test_the_module_saves_casts_and_follows_autocast(device):
    gemm = Gemm(Backend("auto", device), "int4-g32+zp", dtype=FP32)
    layer = moe_ops.Linear(gemm.weight, gemm.bias)
    assert (layer.in_features, layer.out_features) == (128, 48)
    assert {"bias", "weight.values", "weight.zp"} <= set(layer.state_dict())
    gemm.check(got=layer(gemm.x))
    with torch.autocast(device, BF16):
        assert_same_bits(layer(gemm.x), gemm.run(gemm.x.to(BF16)))
    assert layer.half()(gemm.x.half()).dtype == FP16


def test_a_dense_matrix():
    gemm = Gemm(CPU, "dense")
    assert_same_bits(moe_ops.Linear(gemm.weight[0], gemm.bias)(gemm.x), gemm.run())


def test_refusals():
    gemm = Gemm(CPU, "fp8")
    values, scale = gemm.weight.values, gemm.weight.scale
    for name, call in [
        ("weight", lambda: moe_ops.Linear(torch.zeros(2, 4, 4))),
        ("weight", lambda: gemm.run(gemm.x[:, :64])),
        ("x", lambda: gemm.run(gemm.x[0, 0])),
        ("x", lambda: gemm.run(gemm.x.int())),
        ("bias", lambda: moe_ops.linear(gemm.x, gemm.weight, gemm.bias[:5])),
        ("bias", lambda: moe_ops.linear(gemm.x, gemm.weight, gemm.bias[None])),
        ("weight_scale", lambda: ops.linear(gemm.x, [values], weight_format="fp8")),
        ("weight", lambda: ops.linear(gemm.x, [values, scale, scale], weight_format="fp8")),
        ("backend", lambda: moe_ops.linear(gemm.x, gemm.weight, backend="cublas")),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            call()
    with pytest.raises(RuntimeError, match=r"no gradient for weight\[1\]"):
        ops.linear(gemm.x, [values, scale.requires_grad_()], weight_format="fp8").sum().backward()
