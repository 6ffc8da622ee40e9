"""moe_ops as a quantisation method of transformers, whose loader then leaves the packed weights to us."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import quant
from ..checkpoints import Checkpoint, OtherLinear
from .caching import CachedVacancy, share_budget
from .filling import ROOM, ExpertsVacancy, LinearVacancy, Vacancy, fill
from .forward import NAME
from .layout import find_experts, projections
from .linear import PackedLinear
from .llama4 import route_llama4
from .matching import Matching, check_shape
from .preparation import prepare

_HIDDEN = "read_by_moe_ops"
_WEIGHT_FILE = re.compile(r"model(?:\.(?P<variant>.+?))??(?:-\d+-of-\d+)?\.safetensors")


@register_quantization_config(NAME)
class MoeOpsConfig(QuantizationConfigMixin):
    """A `quantization_config` that rounds a model's routed experts to `format` as they load, and runs them on moe_ops.

    In a model that is packed already, `format` is None if the experts came packed from another tool.
    """

    def __init__(self, format: str | None = "int4", *, batch_invariant: bool = False) -> None:
        if format is not None:
            quant.quantize(torch.empty(1, 128, 128, device="meta"), format)  # refuses a wrong name before any load
        self.quant_method = NAME  # type: ignore[assignment]
        self.format = format
        self.batch_invariant = batch_invariant

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls(config_dict.get("format"), batch_invariant=config_dict.get("batch_invariant", False))
        return (config, kwargs) if return_unused_kwargs else config


@dataclass
class Request:
    """What `moe_ops.hf.from_pretrained` knows of a load, and transformers' own loader does not."""

    checkpoint: Checkpoint
    key_mapping: dict[str, str] | None = None
    may_differ: bool = False  # ignore_mismatched_sizes
    cache_budget: int | None = None  # expert_cache, in bytes
    state: dict[str, Any] = field(default_factory=dict)  # transformers loads this, once the quantizer has filled it


class _Expanded:
    """A quantised linear's weight, in the guise of a safetensors slice: it is dequantised when its turn comes."""

    def __init__(self, linear: OtherLinear) -> None:
        self._linear = linear

    def __getitem__(self, index: Any) -> Tensor:
        weight = self._linear.read("cpu")
        return (weight if isinstance(weight, Tensor) else weight.dequantize())[0][index]

    def get_dtype(self) -> str:
        return "F32"


class _Hide(WeightRenaming):
    """Gives the keys that we read a name that transformers ignores. It counts as unused, so saving never reverts it."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _HIDDEN if source_key in self._keys else source_key, None


@register_quantizer(NAME)
class PackedQuantizer(HfQuantizer):
    quantization_config: MoeOpsConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: MoeOpsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._request: Request | None = vars(quantization_config).pop("request", None)
        self._quantize = None if self.pre_quantized else quantization_config.format
        self.pre_quantized = False  # with it, transformers leaves renamed tensors in the file's dtype
        self._forget_load()

    def is_serializable(self, *unused: Any, **also_unused: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("transformers cannot shard packed experts: Experts.from_pretrained reads one rank's share")
        model.config._experts_implementation = NAME
        request = self._request or Request(_open(options["checkpoint_files"]))
        checkpoint = request.checkpoint
        if self._quantize is not None and checkpoint.settings:
            raise ValueError(f"{checkpoint.source} is quantised already: load it with moe_ops.hf.from_pretrained")
        route_llama4(model)
        matching = Matching(model, checkpoint, request.key_mapping)
        if not request.may_differ:
            matching.check_size()
        layers = matching.layers(are_required=True)
        was_quantized_by_us = checkpoint.method == NAME and checkpoint.settings.get("format")
        if was_quantized_by_us and not any(layer.is_packed_already for layer in layers.values()):
            raise ValueError(
                f"config.json says that moe_ops packed the experts, but they are not packed in "
                f"{checkpoint.weight_files()[0]}: was it left there by an earlier save?"
            )
        linears = list(matching.other_linears(layers))
        self._shapes = matching.shapes
        self._may_differ = request.may_differ

        kind = ExpertsVacancy if request.cache_budget is None else CachedVacancy
        for name, layer in layers.items():
            module = matching.experts[name]
            self._vacancies.append(kind(name, module, layer, self._quantize, model.config.dtype))
            self._keys |= layer.keys
            self._prefixes.append(layer.prefix)
        if request.cache_budget is not None:
            share_budget(request.cache_budget, self._vacancies, model.config)
        for linear, name in linears:
            if name is not None:
                self._vacancies.append(LinearVacancy(name, model.get_submodule(name), linear))
            elif self._request is None:
                raise ValueError(
                    f"{linear.name} must be dequantised: load {checkpoint.source} with moe_ops.hf.from_pretrained"
                )
            else:
                request.state[f"{linear.name}.weight"] = _Expanded(linear)
            self._keys |= {*linear.keys.values()}
            self._prefixes.append(linear.name)
        if self._request is not None:
            request.state |= {key: checkpoint.slice(key) for key in checkpoint.keys if key not in self._keys}
        checkpoint.release()

        if isinstance(options.get("device_map"), str):  # only then is it inferred from sizes
            self._weighed = {f"{vacancy.name}.{ROOM}": vacancy for vacancy in self._vacancies}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), rf"\.{ROOM}$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _HIDDEN}

    def update_weight_conversions(self, weight_conversions: list[Any], *unused: Any) -> list[Any]:
        """Saving reverts the conversions that were used. Those of our modules count, but not of their tensors."""
        renamings = [step for step in weight_conversions if isinstance(step, WeightRenaming)]
        for prefix in self._prefixes:
            rename_source_key(f"{prefix}.{ROOM}", renamings, [])
        return weight_conversions if self._request else [_Hide(self._keys), *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._weighed[param_name].device_nbytes if param_name in self._weighed else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name, tensor in () if self._may_differ else model.state_dict().items():
            check_shape(name, tensor.shape, self._shapes)  # with a quantizer, transformers takes any shape
        fill(model, self._vacancies, self._shapes)
        self._request = None
        self._forget_load()
        model.is_quantized = False  # it forbids casts and training, and packed weights allow both
        prepare(model, batch_invariant=self.quantization_config.batch_invariant)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """transformers alone would skip a method that it does not know, and run with random experts.

        So each packed weight's own name holds a tensor of the wrong shape, which it refuses.
        """
        experts = [
            f"{name}.{projection}"
            for name, module in find_experts(model).items()
            for projection in projections(module)
            if not isinstance(getattr(module, projection), Tensor)
        ]
        linears = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, PackedLinear)]
        return model.state_dict() | {key: torch.zeros(1, 1, 1, dtype=model.dtype) for key in experts or linears}, {}

    def _forget_load(self) -> None:
        """The model keeps its quantizer, and must not keep the checkpoint's files with it."""
        self._vacancies: list[Vacancy] = []
        self._weighed: dict[str, Vacancy] = {}
        self._keys: set[str] = set()
        self._prefixes: list[str] = []
        self._shapes: dict[str, Any] = {}


def _open(files: list[str] | None) -> Checkpoint:
    """The checkpoint whose files transformers has fetched."""
    if not files:
        raise ValueError("moe_ops packs experts from a checkpoint's files, so a state_dict cannot be given")
    paths = [Path(file) for file in files]
    match = _WEIGHT_FILE.fullmatch(paths[0].name)
    checkpoint = Checkpoint(paths[0].parent, variant=match and match["variant"])
    if not {*checkpoint.weight_files()} <= {*paths}:
        raise ValueError(
            f"transformers would read {paths[0]}, but the folder's weights are in {checkpoint.weight_files()[0].name}: "
            "delete the older files, or use moe_ops.hf.from_pretrained"
        )
    return checkpoint
