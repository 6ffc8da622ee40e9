"""Defines operators. `torch.library.Library` is used directly because `custom_op` costs 20 us more a call."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "moe"

_library = torch.library.Library(NAMESPACE, "DEF")
ops = getattr(torch.ops, NAMESPACE)


def define(schema: str, fake: Callable[..., Any]) -> None:
    """Declare an operator with its fake, which checks the arguments and gives the results' shapes."""
    _library.define(" ".join(schema.split()), tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"{NAMESPACE}::{schema.partition('(')[0]}", fake, lib=_library)


def implement(name: str, kernel: Callable[..., Any]) -> None:
    """Register the function that computes an operator on every device."""
    _library.impl(name, kernel, "CompositeExplicitAutograd")
