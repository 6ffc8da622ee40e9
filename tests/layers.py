"""Seeded layers and tokens, which every rank of a test can build for itself."""

import torch

import moe_ops

FORMATS = ["dense", "int4", "int4-g32", "act-order", "int8", "int8-token", "fp8", "fp8-token", "fp8-static"]
FORMATS += ["mxfp4", "nvfp4"]


def random_experts(format, count, hidden, size, activation="silu", dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(0)
    rows = size if activation == "relu2" else 2 * size

    def normal(*shape):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(dtype)

    def encode(w, orders):
        if format == "dense":
            return w
        if format != "act-order":
            return moe_ops.quantize(w, format, input_scale=0.05 if format == "fp8-static" else None)
        q = moe_ops.quantize(w, "int4")
        perm = torch.rand(count, orders, w.shape[2], generator=generator).argsort().int()
        return moe_ops.QuantizedWeight(q.format, q.columns, q.values, q.scale, q.zp, perm=perm)

    w1, w2 = encode(normal(count, rows, hidden), 2), encode(normal(count, hidden, size), 1)
    return moe_ops.Experts(w1, w2, activation, w1_bias=normal(count, rows), w2_bias=normal(count, hidden), **options)


def random_tokens(tokens, count, hidden, top_k=2, seed=0, dtype=torch.float32, device="cpu"):
    """Hidden states, router weights and ids."""
    generator = torch.Generator().manual_seed(1 + seed)
    x = torch.randn(tokens, hidden, generator=generator).to(dtype)
    weights, ids = torch.rand(tokens, count, generator=generator).topk(top_k)
    return x.to(device), weights.to(device), ids.to(device)
