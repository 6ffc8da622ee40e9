"""The back-end interface over the planner, which is the same for all families of CUDA kernels."""

from typing import Any

import torch

from ...contract import ExpertsCall, GemmCall, MoeCall
from . import launch
from .extension import describe, library, why_missing
from .launch import Plan


def choose(call: ExpertsCall, saves: bool = False) -> tuple[str, str]:
    """The fastest back end on a GPU, and why."""
    return _choose(call.hidden_states.device, "ExpertsProblem", call, saves)


def choose_gemm(call: GemmCall) -> tuple[str, str]:
    return _choose(call.x.device, "GemmProblem", call)


def _choose(device: torch.device, problem: str, *arguments: Any) -> tuple[str, str]:
    if isinstance(target := describe(device), str):
        return "triton", f"the CUDA kernels decline: {target}"
    family, reason = library().choose(getattr(library(), problem)(*arguments), target)
    return family.name, reason


class Family:
    def __init__(self, name: str) -> None:
        self.name = name

    def unavailable(self) -> str | None:
        if not torch.cuda.is_available():
            return f"there is no GPU, and {missing}" if (missing := why_missing()) else "there is no GPU"
        device = torch.device("cuda", torch.cuda.current_device())
        if isinstance(target := describe(device), str):
            return target
        return library().lacks(self._family(), target.device)

    def declines(self, call: ExpertsCall) -> str | None:
        return self._declines(call.hidden_states.device, "ExpertsProblem", call)

    def declines_gemm(self, call: GemmCall) -> str | None:
        return self._declines(call.x.device, "GemmProblem", call)

    def declines_moe(self, call: MoeCall) -> str | None:
        return self._declines(call.experts.hidden_states.device, "MoeProblem", call)

    def plan_experts(self, call: ExpertsCall) -> Plan:
        return self._plan(call.hidden_states.device, "ExpertsProblem", call, launch.readable_experts)

    def plan_gemm(self, call: GemmCall) -> Plan:
        return self._plan(call.x.device, "GemmProblem", call, launch.readable_gemm)

    def plan_moe(self, call: MoeCall) -> Plan:
        return self._plan(call.experts.hidden_states.device, "MoeProblem", call, launch.readable_moe)

    def _family(self) -> Any:
        return library().Family.__members__[self.name]

    def _declines(self, device: torch.device, problem: str, call: Any) -> str | None:
        if isinstance(target := describe(device), str):
            return target
        return library().declines(self._family(), getattr(library(), problem)(call), target)

    def _plan(self, device: torch.device, problem: str, call: Any, make_readable: launch.Converter) -> Plan:
        readable = make_readable(call)
        plan = library().plan(self._family(), getattr(library(), problem)(readable), describe(device))
        return launch.bind(plan, device.index, None if readable is call else make_readable)
