"""`expert_cache=`: a model's routed experts in pinned host memory, with a cache of them on the GPU for each layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch
from accelerate.utils import convert_file_size_to_int
from torch import Tensor, nn

from ..checkpoints.config import TOP_KS
from ..checkpoints.layer import Weights
from ..nn import Experts
from ..offload import CachedExperts
from ..offload.pinned import check_device
from .adapters import AdaptableExperts
from .filling import ExpertsVacancy
from .forward import expert_options
from .layout import projections

_MAX_LAYER_ON_GPU = 2**29  # bytes. Repacking is faster there, but a few layers are in flight at once


def parse_budget(expert_cache: int | str, kwargs: dict[str, Any]) -> int:
    """The budget in bytes. Without a `device_map` in `kwargs`, the rest of the model goes to the GPU."""
    try:
        budget = convert_file_size_to_int(expert_cache)
    except (ValueError, AttributeError):
        budget = -1
    if budget < 0 or isinstance(expert_cache, bool):
        raise ValueError(f"expert_cache must be a number of bytes or a size such as '8GiB', but is {expert_cache!r}")
    if kwargs.get("device_map") is None:
        kwargs["device_map"] = "cuda"
    if str(kwargs["device_map"]) != "cpu":
        check_device("cuda")
    return budget


class CachedVacancy(ExpertsVacancy):
    """Its layer goes to host memory as soon as it is read."""

    capacity: int

    @property
    def expert_nbytes(self) -> int:
        return self.nbytes // self._layer.num_experts

    @property
    def device_nbytes(self) -> int:
        return self.capacity * self.expert_nbytes

    def read(self, device: torch.device) -> Weights:
        return super().read(device if self.nbytes <= _MAX_LAYER_ON_GPU else torch.device("cpu"))

    def install(self, model: nn.Module, weights: Weights, shapes: Mapping[str, Any]) -> nn.Module:
        device = self.device
        if self.offload_hook is not None:
            raise ValueError(f"the device map offloads {self.name}: make expert_cache small enough for all else to fit")
        module: Any = super().install(model, weights, shapes)
        options = expert_options(module)
        if options is None:
            raise ValueError(f"expert_cache needs experts that run as one operator, and those of {self.name} do not")
        held = {}
        for name, own_name in _names(module).items():
            held[own_name] = _transposed(module, name, getattr(module, name))
            delattr(module, name)
        module.cached = CachedExperts(Experts(**held, **options), self.capacity, device)
        _CachedModule.mix_into(module)
        module.register_state_dict_post_hook(_use_model_names)
        return module


def share_budget(budget: int, vacancies: Sequence[Any], config: Any) -> None:
    """Every layer caches the same number of experts, which must be enough for one token."""
    text_config = config.get_text_config()
    top_k = next((value for key in TOP_KS if isinstance(value := getattr(text_config, key, None), int)), 1)
    one_in_each = sum(vacancy.expert_nbytes for vacancy in vacancies)
    if budget < top_k * one_in_each:
        raise ValueError(
            f"expert_cache is {budget:,} bytes, but needs at least {top_k * one_in_each:,}: "
            f"a token's {top_k} experts in each of {len(vacancies)} layers"
        )
    needed, available = sum(vacancy.nbytes for vacancy in vacancies), psutil.virtual_memory().available
    if needed > available:
        raise RuntimeError(
            f"expert_cache needs {needed:,} bytes of host memory to pin the experts, but {available:,} are available: "
            "free some, or quantise the experts"
        )
    for vacancy in vacancies:
        vacancy.capacity = min(budget // one_in_each, vacancy.nbytes // vacancy.expert_nbytes)


class _CachedModule(AdaptableExperts):
    """An experts module whose child `cached` holds the weights. Attributes and state dicts keep the model's names."""

    def __getattr__(self, name: str) -> Any:
        if name.endswith(("_proj", "_proj_bias")) and (own_name := _names(self).get(name)):
            return _transposed(self, name, getattr(self.cached, own_name))
        return super().__getattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name, own_name in _names(self).items():
            for key in [key for key in state_dict if f"{key}.".startswith(f"{prefix}{name}.")]:
                path = key.removeprefix(prefix)
                new_key = f"{prefix}cached.{own_name}{path.removeprefix(name)}"
                state_dict[new_key] = _transposed(self, path, state_dict.pop(key))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _use_model_names(module: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    names = {own_name: name for name, own_name in _names(module).items()}
    for key in [key for key in state_dict if key.startswith(f"{prefix}cached.")]:
        own_name, dot, rest = key.removeprefix(f"{prefix}cached.").partition(".")
        path = names[own_name] + dot + rest
        state_dict[prefix + path] = _transposed(module, path, state_dict.pop(key))


def _names(module: Any) -> dict[str, str]:
    """The name in `Experts` of each of the module's weights."""
    up, down = projections(module)
    return {up: "w1", down: "w2", f"{up}_bias": "w1_bias", f"{down}_bias": "w2_bias"}


def _transposed(module: Any, name: str, value: Any) -> Any:
    """From the module's order of a dense weight's axes to that of `Experts`, or back."""
    is_dense_weight = name in projections(module) and isinstance(value, Tensor)
    return value.mT if is_dense_weight and module.is_transposed else value
