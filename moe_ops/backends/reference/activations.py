"""The formula of `torch_library/activations.py`, and its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...contract import Activation, Formula

_aten = torch.ops.aten


class Function(NamedTuple):
    forward: Callable[[Tensor, float], Tensor]  # of its argument and alpha
    backward: Callable[[Tensor, Tensor, float], Tensor]  # of the result's gradient, the argument and alpha


FUNCTIONS = {
    "silu": Function(
        lambda g, alpha: functional.silu(g) if alpha == 1 else g * torch.sigmoid(alpha * g),
        lambda grad, g, alpha: _aten.silu_backward(grad, alpha * g),
    ),
    "gelu": Function(lambda g, _: functional.gelu(g), lambda grad, g, _: _aten.gelu_backward(grad, g)),
    "gelu_tanh": Function(
        lambda g, _: functional.gelu(g, approximate="tanh"),
        lambda grad, g, _: _aten.gelu_backward(grad, g, approximate="tanh"),
    ),
    "relu2": Function(lambda g, _: g.relu().square(), lambda grad, g, _: 2 * g.relu() * grad),
}


def activate(h: Tensor, activation: Activation) -> Tensor:
    formula = activation.formula
    function = FUNCTIONS[formula.function]
    if not formula.is_gated:
        return function.forward(h, formula.alpha)
    gate, up = _clamp(*_halves(h, formula), formula)
    return function.forward(gate, formula.alpha) * up


def differentiate(h: Tensor, grad: Tensor, activation: Activation) -> Tensor:
    """The gradient of `h`, from that of `activate(h)`."""
    formula = activation.formula
    function = FUNCTIONS[formula.function]
    if not formula.is_gated:
        return function.backward(grad, h, formula.alpha)
    raw_gate, raw_up = _halves(h, formula)
    gate, up = _clamp(raw_gate, raw_up, formula)
    of_gate = function.backward(grad * up, gate, formula.alpha)
    of_up = grad * function.forward(gate, formula.alpha)
    if formula.is_clamped:
        of_gate.masked_fill_(raw_gate > formula.gate_limit, 0)
        of_up.masked_fill_(raw_up.abs() > formula.limit, 0)
    return torch.stack([of_gate, of_up], 2 if formula.interleaved else 1).flatten(1)


def _halves(h: Tensor, formula: Formula) -> tuple[Tensor, Tensor]:
    gate, up = (h[..., ::2], h[..., 1::2]) if formula.interleaved else h.chunk(2, -1)
    return gate, up


def _clamp(gate: Tensor, up: Tensor, formula: Formula) -> tuple[Tensor, Tensor]:
    if formula.is_clamped:
        gate = gate.clamp(max=formula.gate_limit)
        up = up.clamp(-formula.limit, formula.limit)
    return gate, up + formula.up_offset if formula.up_offset else up
