"""The table of activations. Each is one case of a formula, which is all that the back ends know:

    gated:    function(min(gate, gate_limit)) * (clamp(up, -limit, limit) + up_offset)
    ungated:  function(up)

The functions are `silu`, which is g * sigmoid(alpha * g), `gelu`, `gelu_tanh` and `relu2`.
"""

import functools
import math
from typing import NamedTuple

from .checks import check_choice

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


class Definition(NamedTuple):
    function: str
    is_gated: bool = True
    is_clamped: bool = False  # at the call's swiglu_limit
    caps_result: bool = False  # the limit is on silu(gate), where otherwise it is on the gate
    takes_alpha: bool = False  # the call's swiglu_alpha, where otherwise alpha is 1
    up_offset: float = 0.0
    interleaved: bool = False  # unless the call says


ACTIVATIONS = {
    "silu": Definition("silu"),
    "gelu": Definition("gelu"),
    "gelu_tanh": Definition("gelu_tanh"),
    "swigluoai": Definition("silu", is_clamped=True, takes_alpha=True, up_offset=1.0, interleaved=True),
    "swiglu_clamped": Definition("silu", is_clamped=True),
    "swiglu_capped": Definition("silu", is_clamped=True, caps_result=True),
    "relu2": Definition("relu2", is_gated=False),
}


class Formula(NamedTuple):
    """A definition with a call's constants. It holds plain values only, so that a Triton kernel can take it."""

    function: str
    is_gated: bool
    interleaved: bool
    alpha: float
    is_clamped: bool
    gate_limit: float  # both limits are infinite unless it is clamped
    limit: float
    up_offset: float


class Activation(NamedTuple):
    """An activation as a call names it."""

    name: str = "silu"
    interleaved: bool = False  # w1's rows alternate gate and up, where otherwise all gate rows come first
    alpha: float = SWIGLU_ALPHA
    limit: float = SWIGLU_LIMIT

    @property
    def is_gated(self) -> bool:
        return ACTIVATIONS[self.name].is_gated

    @property
    def formula(self) -> Formula:
        entry = ACTIVATIONS[self.name]
        alpha = self.alpha if entry.takes_alpha else 1.0
        limit = self.limit if entry.is_clamped else math.inf
        return Formula(
            function=entry.function,
            is_gated=entry.is_gated,
            interleaved=self.interleaved,
            alpha=alpha,
            is_clamped=entry.is_clamped,
            gate_limit=_inverse_silu(limit) if entry.caps_result else limit,
            limit=limit,
            up_offset=entry.up_offset,
        )


def _inverse_silu(value: float) -> float:
    """SiLU rises wherever it is positive, so to cap it at `value` is to clamp the gate here."""
    gate = value
    for _ in range(40):  # each step leaves at most 1 / e of the error
        gate = value * (1 + math.exp(-gate))
    return gate


@functools.lru_cache(256)
def bind_activation(
    name: str,
    interleaved: bool | None = None,
    alpha: float = SWIGLU_ALPHA,
    limit: float = SWIGLU_LIMIT,
    prefix: str = "",
) -> Activation:
    """Checks an operator's arguments, whose names start with `prefix`."""
    check_choice(f"{prefix}activation", name, ACTIVATIONS)
    entry = ACTIVATIONS[name]
    if interleaved and not entry.is_gated:
        raise ValueError(f"{prefix}interleaved needs a gated activation, which {name} is not")
    if entry.is_clamped and not limit >= 0:
        raise ValueError(f"{prefix}swiglu_limit must not be negative or NaN, but is {limit}")
    return Activation(name, entry.interleaved if interleaved is None else interleaved, float(alpha), float(limit))
