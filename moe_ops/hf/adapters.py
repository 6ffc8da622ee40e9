"""Lets PEFT find the experts' weights, which it would skip when they are packed, and hands it `lora.py`'s wrapper.

An adapter that cannot be applied whole is refused, whether its config says so or only its tensors do.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..contract import FLOATS
from .layout import find_experts, projections
from .modules import Mixin

_EXPERT_ADAPTER = re.compile(r"(^|\.)(experts|input_linear|output_linear)\.(.+\.)?lora_")


def admit_adapters(model: Any) -> None:
    experts = find_experts(model).values()
    for module in experts:
        AdaptableExperts.mix_into(module)
    has_packed = any(not isinstance(module.down_proj, Tensor) or hasattr(module, "cached") for module in experts)
    if has_packed and "_load_pretrained_model" not in vars(model):
        model.register_load_state_dict_pre_hook(_check_state_dict)  # how PeftModel loads
        model._load_pretrained_model = _load_and_check  # how transformers' load_adapter does


class Injection(NamedTuple):
    config: Any
    model: Any
    targets: list[str]  # the full names of a module's targeted weights


def find_injection(weights: Iterable[str]) -> Injection | None:
    """For a module's `named_parameters`, which is the one thing that PEFT asks of it while it looks for targets.

    Every way of adding an adapter passes there. PEFT has no hook for it, so we read its question off the stack.
    """
    caller = sys._getframe(2)
    if caller.f_code.co_name != "_inject_parameters":
        return None
    names = caller.f_locals
    config = names["peft_config"]
    endings = tuple(f".{target}" for target in config.target_parameters)
    keys = [f"{names['unwrapped_module_name']}.{weight}" for weight in weights]
    targets = [key for key in keys if f".{key}".endswith(endings)]
    return Injection(config, names["model"], targets) if targets else None


def refuse(injection: Injection, problem: str, advice: str) -> NoReturn:
    raise ValueError(f"the PEFT adapter has a LoRA for {injection.targets[0]}, {problem}: {advice}")


class AdaptableExperts(Mixin):
    adapter_dtype: torch.dtype  # what PEFT would find in a dense weight

    def named_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = super().named_parameters(*args, **kwargs)
        injection = None if torch.compiler.is_compiling() else find_injection(projections(self))
        if injection is None:
            return parameters
        from .lora import ParamWrapper  # which imports PEFT

        _check_supported(self, injection)
        injection.config._register_custom_module({AdaptableExperts: ParamWrapper})
        self.adapter_dtype = next(p.dtype for p in injection.model.parameters() if p.dtype in FLOATS)
        # Wrappers nest in this order, which an adapter's keys therefore depend on. PEFT reads only the names.
        listed = dict(parameters)
        if all(name in listed for name in projections(self)):
            return iter(listed.items())
        names = [name + ending for name in projections(self) for ending in ("", "_bias")]
        in_order = {name: getattr(self, name) for name in names if getattr(self, name, None) is not None}
        return iter((in_order | listed).items())

    @property
    def qweight(self: Any) -> Tensor:
        """PEFT puts an adapter on the device of this attribute, or else on that of the first parameter."""
        device = getattr(getattr(self, "_hf_hook", None), "execution_device", None)
        return torch.empty(0, device=self.down_proj.device if device is None else device)


def _check_supported(experts: Any, injection: Injection) -> None:
    """PEFT itself refuses dropout, DoRA, a bias and the other variants."""
    if hasattr(experts, "cached"):
        refuse(injection, "which is cached", "load the model without expert_cache")
    if (init := injection.config.init_lora_weights) not in (True, False, "gaussian"):
        refuse(injection, f"which cannot take init_lora_weights={init!r}", "use True, False or 'gaussian'")
    has_act_order = getattr(getattr(experts, projections(experts)[0]), "perm", None) is not None
    if has_act_order and getattr(experts, "was_saved_packed", False):
        problem = "whose act-order was folded into its rows before it was saved, so that no other model's adapter fits"
        refuse(injection, problem, "load the model from the original checkpoint")


def _check_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    if keys := [key.removeprefix(prefix) for key in state if key.startswith(prefix) and _EXPERT_ADAPTER.search(key)]:
        _refuse(set(keys) - dict(model.named_parameters()).keys())


def _load_and_check(*args: Any, **kwargs: Any) -> Any:
    report, offloaded = PreTrainedModel._load_pretrained_model(*args, **kwargs)
    _refuse({key for key in report.unexpected_keys if _EXPERT_ADAPTER.search(key)})
    return report, offloaded


def _refuse(keys: set[str]) -> None:
    if keys:
        raise ValueError(f"the adapter holds LoRA weights for packed experts, which would be dropped: {min(keys)}")
