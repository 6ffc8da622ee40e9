"""The table of back ends: the names that an operator's `backend` takes, and what each can do.

`moe_ops/backends/__init__.py` gives the functions that a back end's module offers.
"""

from typing import NamedTuple

from .checks import check_choice


class Backend(NamedTuple):
    module: str  # within moe_ops.backends, or an object there as module:name
    device: str | None = None  # the one type of device that it runs on
    default_on: str | None = None  # the type of device on which "auto" takes it, unless it declines
    saves_preactivations: bool = True  # which a call that needs gradients asks for
    batch_invariant: bool = True
    masked_layout: bool = False  # it reads the counts of `batched_experts` itself, and needs no routing tensors
    is_tuned: bool = False  # `moe-ops tune` times it, and a tuning file may name it


BACKENDS = {
    "torch": Backend("reference"),
    "cpu": Backend("cpu", "cpu", default_on="cpu"),
    "streaming": Backend(
        "cuda:streaming", "cuda", saves_preactivations=False, batch_invariant=False, masked_layout=True, is_tuned=True
    ),
    "ampere": Backend("cuda:ampere", "cuda", masked_layout=True, is_tuned=True),
    "hopper": Backend("cuda:hopper", "cuda", masked_layout=True, is_tuned=True),
    "triton": Backend("triton", is_tuned=True),
}


def check_backend(name: str) -> None:
    check_choice("backend", name, ("auto", *BACKENDS))
