"""A layer's gradients from moe_ops, and from autograd through plain PyTorch in float64."""

import torch
from reference import TOLERANCES, activate, assert_rows_close, slots_by_expert


def trainable(case):
    fields = {"x": case.x, "w1": case.w1, "w2": case.w2, "weights": case.weights, **case.options}
    return {name: value for name, value in fields.items() if torch.is_tensor(value) and value.is_floating_point()}


def upstream(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)


def gradients(case, names=None):
    leaves = {name: t.detach().requires_grad_() for name, t in trainable(case).items() if not names or name in names}
    out = case.replace(**leaves).run()
    return dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), upstream(out)), strict=True))


def expected_gradients(case):
    given = {**trainable(case), "w1": case.real[0], "w2": case.real[1]}
    leaves = {name: tensor.double().requires_grad_() for name, tensor in given.items()}
    x = leaves["x"]
    out = 0 * x
    for tokens, picks, expert in slots_by_expert(case.ids, len(leaves["w1"]), case.options.get("expert_map")):
        weight = leaves["weights"][tokens, picks, None]
        before, after = (weight, 1) if case.options.get("apply_router_weight_on_input") else (1, weight)
        bias1, bias2 = (leaves[name][expert] if name in leaves else 0 for name in ("w1_bias", "w2_bias"))
        h = activate((before * x[tokens]) @ leaves["w1"][expert].T + bias1, **case.options)
        out = out.index_add(0, tokens, after * (h @ leaves["w2"][expert].T + bias2))
    found = torch.autograd.grad(out, list(leaves.values()), upstream(case.x).double(), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def assert_gradients_close(got, expected, tolerance):
    """A row is a token's or an expert's gradient. Router weights' gradients cancel, and so share one size."""
    for name, grad in got.items():
        rows = 1 if name == "weights" else len(grad)
        assert grad.shape == expected[name].shape, name
        assert_rows_close(grad.reshape(rows, -1), expected[name].reshape(rows, -1), tolerance)


def check(case, names=None, tolerance=None):
    got = gradients(case, names)
    assert_gradients_close(got, expected_gradients(case), tolerance or 3 * TOLERANCES[case.x.dtype])
    return got
