"""The activation functions, in float32. Every gate has the form g * share(g)."""

import triton
import triton.language as tl

_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since (1 + tanh(z)) / 2 is sigmoid(2 * z)
_TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An ungated activation ignores `up`."""
    if ACTIVATION.name == "relu2":
        gate = tl.where(gate < 0, 0.0, gate)
        result = gate * gate
    else:
        gate, up = _clamp(gate, up, ACTIVATION)
        result = gate * _share(gate, ACTIVATION) * up
    return result


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """By selection, because minimum and maximum would hide a NaN."""
    if ACTIVATION.name == "swigluoai":
        limit: tl.constexpr = ACTIVATION.limit
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
    return gate, up


@triton.jit
def _share(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.name == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION.name == "gelu_tanh":
        share = tl.sigmoid(gate * (gate * gate * _TANH_CUBIC + _TANH_LINEAR))
    elif ACTIVATION.name == "swigluoai":
        share = tl.sigmoid(gate * ACTIVATION.alpha)
    else:
        share = tl.sigmoid(gate)
    return share
