"""PEFT adapts parameters, and packed weights are none: it would skip them, and load the rest of an adapter.

So we refuse an adapter that aims at them, whether its config says so or only its tensors do.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from .layout import find_experts, projections
from .modules import Mixin

_EXPERT_ADAPTER = re.compile(r"(^|\.)(experts|input_linear|output_linear)\.(.+\.)?lora_")


def guard_against_adapters(model: Any) -> None:
    experts = find_experts(model).values()
    modules = [module for module in experts if not isinstance(module.down_proj, Tensor) or hasattr(module, "cached")]
    for module in modules:
        FrozenExperts.mix_into(module)
    if modules and "_load_pretrained_model" not in vars(model):
        model.register_load_state_dict_pre_hook(_check_state_dict)  # how PeftModel loads
        model._load_pretrained_model = _load_and_check  # how transformers' load_adapter does


def refuse_if_targeted(weights: Iterable[str]) -> None:
    """For a module's `named_parameters`, which is the one thing that PEFT asks of it while it looks for targets.

    Every way of adding an adapter passes there. PEFT has no hook for it, so we read its question off the stack.
    """
    caller = sys._getframe(2)
    if caller.f_code.co_name != "_inject_parameters":
        return
    names = caller.f_locals
    for weight in weights:
        key = f"{names['unwrapped_module_name']}.{weight}"
        if any(f".{key}".endswith(f".{target}") for target in names["peft_config"].target_parameters):
            raise ValueError(
                f"the PEFT adapter has a LoRA for {key}, which is packed or cached: "
                "load the model unquantised, or leave that weight out of target_parameters and target_modules"
            )


class FrozenExperts(Mixin):
    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        refuse_if_targeted(projections(self))
        return super().named_parameters(*args, **kwargs)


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
