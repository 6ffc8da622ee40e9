"""moe_ops as a quantisation method of transformers, whose loader then leaves the packed weights to us."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import quant
from ..checkpoints import Checkpoint
from .filling import ROOM, Vacancy, fill
from .forward import NAME
from .layout import find_experts, projections
from .linear import PackedLinear
from .matching import check_shape
from .preparation import prepare
from .vacating import Request, vacate

_HIDDEN = "read_by_moe_ops"
_WEIGHT_FILE = re.compile(r"model(?:\.(?P<variant>.+?))??(?:-\d+-of-\d+)?\.safetensors")


@register_quantization_config(NAME)
class MoeOpsConfig(QuantizationConfigMixin):
    """A `quantization_config` that rounds a model's routed experts to `format` as they load, and runs them on moe_ops.

    In a model that is packed already, `format` is None if the experts came packed from another tool.
    """

    def __init__(self, format: str | None = "int4") -> None:
        if format is not None:
            quant.quantize(torch.empty(1, 128, 128, device="meta"), format)  # refuses a wrong name before any load
        self.quant_method = NAME  # type: ignore[assignment]
        self.format = format

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls(config_dict.get("format"))
        return (config, kwargs) if return_unused_kwargs else config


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
    _request: Request
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: MoeOpsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._request = vars(quantization_config).pop("request", None)
        self._quantize = None if self.pre_quantized else quantization_config.format
        self.pre_quantized = False  # with it, transformers leaves renamed tensors in the file's dtype
        self._weighed: dict[str, Vacancy] = {}  # by the name of its room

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
        self._request = request
        self._claim = vacate(model, request, self._quantize)
        if isinstance(options.get("device_map"), str):  # only then is it inferred from sizes
            self._weighed = {f"{vacancy.name}.{ROOM}": vacancy for vacancy in self._claim.vacancies}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), rf"\.{ROOM}$"}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _HIDDEN}

    def update_weight_conversions(self, weight_conversions: list[Any], *unused: Any) -> list[Any]:
        """Saving reverts the conversions that were used. Those of our modules count, but not of their tensors."""
        renamings = [step for step in weight_conversions if isinstance(step, WeightRenaming)]
        for prefix in self._claim.prefixes:
            rename_source_key(f"{prefix}.{ROOM}", renamings, [])
        return [_Hide(self._claim.keys), *weight_conversions] if self._request.state is None else weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._weighed[param_name].device_nbytes if param_name in self._weighed else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name, tensor in () if self._request.may_differ else model.state_dict().items():
            check_shape(name, tensor.shape, self._claim.shapes)  # with a quantizer, transformers takes any shape
        fill(model, self._claim.vacancies, self._claim.shapes)
        model.is_quantized = False  # it forbids casts and training, and packed weights allow both
        prepare(model, batch_invariant=self._request.batch_invariant)
        del self._request, self._claim  # the model keeps its quantizer, and must not keep the checkpoint with it
        self._weighed = {}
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
