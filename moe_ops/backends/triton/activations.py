"""The activation functions and their gradients, in float32. Every gate has the form g * share(g)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract import Activation
from ..alignment import dense
from .launch import launch, power_of_two

_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), since (1 + tanh(z)) / 2 is sigmoid(2 * z)
_TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


def activate_back(
    grad: Tensor, saved: Tensor, places: Tensor, weights: Tensor | None, activation: Activation, wants_h: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """See `backends/gradients.py`. `saved` is by slot, the others by place, and h is written over `grad`."""
    grad_saved, dots = torch.empty_like(saved), places.new_empty(places.shape, dtype=torch.float32)
    size = grad.shape[1]
    width = min(size & -size if size % 256 == 0 else power_of_two(size), 1024)
    tensors = grad, dense(saved), places, dense(weights), grad_saved, dots
    settings = activation.formula, activation.is_gated, wants_h, size, width
    launch(_activate_back, saved.shape[0], *tensors, *settings, num_warps=max(width // 256, 1))
    return grad_saved, grad if wants_h else None, dots


@triton.jit
def _activate_back(
    grad: tl.tensor,
    saved: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    grad_saved: tl.tensor,
    dots: tl.tensor,
    FORMULA: tl.constexpr,
    GATED: tl.constexpr,
    WANTS_H: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    place = tl.load(places + slot).to(tl.int64)
    weight = 1.0 if weights is None else tl.load(weights + slot).to(tl.float32)
    grad += place * SIZE
    saved += slot * (SIZE + GATED * SIZE)
    grad_saved += place * (SIZE + GATED * SIZE)
    total = tl.zeros((WIDTH,), tl.float32)
    for start in range(0, tl.where(place < 0, 0, SIZE), WIDTH):
        columns, turns = start + tl.arange(0, WIDTH), 2 * start + tl.arange(0, 2 * WIDTH)
        mask = columns < SIZE
        upstream = tl.load(grad + columns, mask, 0.0).to(tl.float32)
        if FORMULA.interleaved:
            gate, up = tl.load(saved + turns, turns < 2 * SIZE, 0.0).reshape(WIDTH, 2).split()
        else:
            gate = tl.load(saved + columns, mask, 0.0)
            up = tl.load(saved + SIZE + columns, mask, 0.0) if GATED else gate
        h, by_gate, by_up = differentiate(gate.to(tl.float32), up.to(tl.float32), FORMULA)
        total += upstream * h
        upstream *= weight
        if FORMULA.interleaved:
            tl.store(grad_saved + turns, tl.interleave(upstream * by_gate, upstream * by_up), turns < 2 * SIZE)
        else:
            tl.store(grad_saved + columns, upstream * by_gate, mask)
            if GATED:
                tl.store(grad_saved + SIZE + columns, upstream * by_up, mask)
        if WANTS_H:
            tl.debug_barrier()  # in a narrow row, several threads read each element
            tl.store(grad + columns, h * weight, mask)
    tl.store(dots + slot, tl.sum(total))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, FORMULA: tl.constexpr) -> tl.tensor:
    """An ungated activation ignores `up`."""
    gate, up = _clamp(gate, up, FORMULA)
    share, _ = _share(gate, FORMULA)
    result = gate * share
    if FORMULA.is_gated:
        result *= up
    return result


@triton.jit
def differentiate(gate: tl.tensor, up: tl.tensor, FORMULA: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The activation, and its derivatives by `gate` and by `up`."""
    g, u = _clamp(gate, up, FORMULA)
    share, slope = _share(g, FORMULA)
    by_up = g * share
    by_gate = share + g * slope
    result = by_up
    if FORMULA.is_gated:
        result *= u
        by_gate *= u
    if FORMULA.is_clamped:
        by_gate = tl.where(gate > FORMULA.gate_limit, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > FORMULA.limit, 0.0, by_up)
    return result, by_gate, by_up


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor, FORMULA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """By selection, because minimum and maximum would hide a NaN."""
    if FORMULA.function == "relu2":
        gate = tl.where(gate < 0, 0.0, gate)
    if FORMULA.is_clamped:
        limit: tl.constexpr = FORMULA.limit
        gate = tl.where(gate > FORMULA.gate_limit, FORMULA.gate_limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if FORMULA.up_offset != 0:
        up += FORMULA.up_offset
    return gate, up


@triton.jit
def _share(gate: tl.tensor, FORMULA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The function over its argument, and the slope of that. The compiler drops a slope that nothing uses."""
    if FORMULA.function == "silu":
        share = tl.sigmoid(gate * FORMULA.alpha)
        slope = share * (1 - share) * FORMULA.alpha
    elif FORMULA.function == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    elif FORMULA.function == "gelu_tanh":
        share = tl.sigmoid(gate * (gate * gate * _TANH_CUBIC + _TANH_LINEAR))
        slope = share * (1 - share) * (3 * _TANH_CUBIC * gate * gate + _TANH_LINEAR)
    else:
        tl.static_assert(FORMULA.function == "relu2", "unknown activation function")
        share = gate
        slope = tl.full(gate.shape, 1.0, tl.float32)
    return share, slope
