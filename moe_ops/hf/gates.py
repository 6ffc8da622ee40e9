"""Which of the operators' activations a model's gate computes. A gate is any Python, so we run it and compare."""

import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from ..backends.reference.activations import activate
from ..contract import ACTIVATIONS, Activation
from .modules import probing

WIDTH = 16  # of a probe's gate, and of its up projection

_FUNCTIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_DEFINITIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": functools.partial(nn.functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def fused_gate(module: Any) -> dict[str, Any] | None:
    """The options that make `fused_experts` compute an experts module's gate, or None if none do."""
    act_fn = getattr(module, "act_fn", None)
    function = "silu" if act_fn is nn.functional.silu else _FUNCTIONS.get(type(act_fn))
    if not module.has_gate:
        return {"activation": function} if function and function in _UNGATED else None
    if "_apply_gate" in module.__dict__:
        return None
    # The probe learns which attributes play which part. Their values are read here, where torch.compile guards them.
    gate = type(module)._apply_gate
    numbers, others = [], []
    for name in _names_read(gate):
        if name in module.__dict__:
            value = module.__dict__[name]
            if isinstance(value, int | float) and not isinstance(value, bool) and value > 0:
                numbers.append(name)
            elif value is None or isinstance(value, int | float | str):
                others.append((name, value))
    found = _recognise(gate, function, tuple(numbers), tuple(others))
    if found is None:
        return None
    options: dict[str, Any] = {"activation": found[0]}
    if found[1] is not None:
        options["interleaved"] = found[1]
    for option, name in found[2]:
        options[option] = getattr(module, name)
    return options


_UNGATED = tuple(name for name, entry in ACTIVATIONS.items() if not entry.is_gated)


@torch.compiler.assume_constant_result
def _names_read(gate: Any) -> tuple[str, ...]:
    return gate.__code__.co_names


@torch.compiler.assume_constant_result
def _recognise(gate: Any, function: str | None, numbers: Any, others: Any) -> Any:
    return _probe(gate, function, numbers, others)


@functools.cache
def _probe(gate: Any, function: str | None, numbers: Any, others: Any) -> Any:
    values = {name: 1.25 + 2.5 * index for index, name in enumerate(numbers)}  # distinct, so that each part shows
    module = types.SimpleNamespace(act_fn=_DEFINITIONS.get(function), **values, **dict(others))
    with probing():
        return match_activation(lambda h: gate(module, h), values)


def match_activation(gate: Callable[[Tensor], Tensor], numbers: dict[str, float]) -> Any:
    """For a function of [rows, 2 * WIDTH]: an activation's name, `interleaved` where that is not its default, and
    pairs of an option and the name of its value among `numbers`. None if no activation matches."""
    generator = torch.Generator().manual_seed(0)
    largest = max([1e5, *(100 * number for number in numbers.values() if math.isfinite(number))])
    magnitudes = torch.logspace(-2, math.log10(largest), 64, dtype=torch.float64)  # past every clamp
    h = torch.randn(64, 2 * WIDTH, generator=generator, dtype=torch.float64) * magnitudes[:, None]
    try:
        wanted = gate(h.clone()).double()
    except Exception:  # it reads something that a probe lacks
        return None
    for name, entry in ACTIVATIONS.items():
        taken = ["swiglu_alpha"] * entry.takes_alpha + ["swiglu_limit"] * entry.is_clamped
        layouts = (False, True) if entry.is_gated else (False,)
        for interleaved, sources in itertools.product(layouts, itertools.permutations(numbers, len(taken))):
            pairs = tuple(zip(taken, sources, strict=True))
            constants = {option.removeprefix("swiglu_"): numbers[source] for option, source in pairs}
            got = activate(h.clone(), Activation(name, interleaved, **constants))
            if got.shape == wanted.shape and got.allclose(wanted, rtol=1e-6, atol=1e-7):
                return name, None if interleaved == entry.interleaved else interleaved, pairs
    return None
