"""Divides a checkpoint between transformers and us, and empties the modules whose weights we read."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..checkpoints import Checkpoint, Layer, OtherLinear
from .caching import CachedVacancy, share_budget
from .filling import ExpertsVacancy, LinearVacancy, Vacancy
from .forward import NAME
from .llama4 import route_llama4
from .matching import Matching


@dataclass
class Request:
    """What to load. transformers' own loader leaves all but the checkpoint at the default."""

    checkpoint: Checkpoint
    key_mapping: dict[str, str] | None = None
    may_differ: bool = False  # ignore_mismatched_sizes
    cache_budget: int | None = None  # expert_cache, in bytes
    batch_invariant: bool = False
    state: dict[str, Any] | None = None  # transformers loads this once we have filled it; None if it reads the files


@dataclass
class Claim:
    """Our part of a load."""

    shapes: dict[str, Any]  # of the model's tensors, before any was removed
    vacancies: list[Vacancy] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)
    prefixes: list[str] = field(default_factory=list)  # the checkpoint's names for the modules that own those keys


class _Expanded:
    """A quantised linear's weight, in the guise of a safetensors slice: it is dequantised when its turn comes."""

    def __init__(self, linear: OtherLinear) -> None:
        self._linear = linear

    def __getitem__(self, index: Any) -> Tensor:
        weight = self._linear.read("cpu")
        return (weight if isinstance(weight, Tensor) else weight.dequantize())[0][index]

    def get_dtype(self) -> str:
        return "F32"


def vacate(model: Any, request: Request, quantize: str | None) -> Claim:
    checkpoint = request.checkpoint
    route_llama4(model)
    matching = Matching(model, checkpoint, request.key_mapping)
    if not request.may_differ:
        matching.check_size()
    layers = matching.layers(are_required=True)
    _check_not_stale(checkpoint, layers)
    linears = list(matching.other_linears(layers))

    claim = Claim(matching.shapes)
    kind = ExpertsVacancy if request.cache_budget is None else CachedVacancy
    for name, layer in layers.items():
        claim.vacancies.append(kind(name, matching.experts[name], layer, quantize, model.config.dtype))
        claim.keys |= layer.keys
        claim.prefixes.append(layer.prefix)
    if request.cache_budget is not None:
        share_budget(request.cache_budget, claim.vacancies, model.config)
    for linear, module_name in linears:
        if module_name is not None:
            claim.vacancies.append(LinearVacancy(module_name, model.get_submodule(module_name), linear))
        elif request.state is not None:
            request.state[f"{linear.name}.weight"] = _Expanded(linear)
        else:
            raise ValueError(
                f"{linear.name} must be dequantised: load {checkpoint.source} with moe_ops.hf.from_pretrained"
            )
        claim.keys |= {*linear.keys.values()}
        claim.prefixes.append(linear.name)
    if request.state is not None:
        request.state |= {key: checkpoint.slice(key) for key in checkpoint.keys if key not in claim.keys}
    checkpoint.release()
    return claim


def _check_not_stale(checkpoint: Checkpoint, layers: dict[str, Layer]) -> None:
    was_quantized_by_us = checkpoint.method == NAME and checkpoint.settings.get("format")
    if was_quantized_by_us and not any(layer.is_packed_already for layer in layers.values()):
        raise ValueError(
            "config.json says that moe_ops packed the experts, but they are not packed in "
            f"{checkpoint.weight_files()[0]}: was it left there by an earlier save?"
        )
