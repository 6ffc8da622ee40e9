"""Which tensors of a checkpoint belong to which module of a model, by transformers' own renamings."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..checkpoints import Checkpoint, Layer, OtherLinear, find_layers, find_other_linears
from .layout import find_experts, projections

_BLOCK = re.compile(r".*(?:^|\.)\d+(?=\.)")  # a name, up to its last number
_MAX_PARAMETERS_PER_BYTE = 8  # 4-bit codes give 2, and the rest allows for tied and missing tensors
_SMALL_MODEL = 1 << 27
_CODES = ("F8", "F6", "F4", "U8", "I8")


class Matching:
    """`model` is on the meta device, and has all its parameters still."""

    def __init__(self, model: Any, checkpoint: Checkpoint, key_mapping: dict[str, str] | None = None) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._state = model.state_dict()
        self.shapes = {name: tensor.shape for name, tensor in self._state.items()}
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
        self._converters = [step for step in conversions if isinstance(step, WeightConverter)]
        self.experts = find_experts(model)
        if not self.experts:
            raise ValueError(f"{type(model).__name__} has no experts that take an experts_implementation")

    def check_size(self) -> None:
        """transformers allocates and fills whatever is missing before it reports it, however large."""
        parameters = sum(math.prod(shape) for shape in self.shapes.values())
        stored = sum(path.stat().st_size for path in self._checkpoint.weight_files())
        if parameters > max(_SMALL_MODEL, _MAX_PARAMETERS_PER_BYTE * stored):
            raise ValueError(
                f"config.json describes a model of {parameters:,} parameters, "
                f"but the weights in {self._checkpoint.source} take only {stored:,} bytes"
            )

    def layers(self, are_required: bool) -> dict[str, Layer]:
        """By the name of their module. Layers without one, such as a multi-token-prediction head's, are left out."""
        by_block: dict[str, list[str]] = {}
        for name in self.experts:
            by_block.setdefault(_block(name), []).append(name)
        prefixes: dict[str, str] = {}
        for prefix in find_layers(self._checkpoint):
            for name in self._modules_of(prefix, by_block):
                if prefixes.setdefault(name, prefix) != prefix:
                    raise ValueError(f"both {prefixes[name]} and {prefix} hold experts for {name}")
        if are_required:
            self._check_one_to_one(prefixes)
        owners = list(prefixes.values())
        return {
            name: self._open(prefixes[name], module)
            for name, module in self.experts.items()
            if name in prefixes and owners.count(prefixes[name]) == 1
        }

    def is_read_by_transformers(self, name: str, layer: Layer) -> bool:
        """Whether transformers knows an unquantised layer's names. It also takes a square stack as it lies."""
        module = self.experts[name]
        is_square = any(len({*getattr(module, projection).shape[1:]}) == 1 for projection in projections(module))
        is_known = self._parameter(min(layer.keys))[0] is not None
        return is_known and not (is_square and layer.is_swapped() != module.is_transposed)

    def other_linears(self, layers: Mapping[str, Layer]) -> Iterator[tuple[OtherLinear, str | None]]:
        """Each quantised linear that the model has, and its module's name if that can stay packed."""
        of_experts = {key for layer in layers.values() for key in layer.keys}
        keys = {key for key in self._checkpoint.keys if key not in of_experts}
        tied = {*self._model.all_tied_weights_keys, *self._model.all_tied_weights_keys.values()}
        for linear in find_other_linears(self._checkpoint, sorted(keys)):
            keys -= {*linear.keys.values()}
            parameter, is_converted = self._parameter(f"{linear.name}.weight")
            if parameter is None:
                continue
            name, _, leaf = parameter.rpartition(".")
            is_plain = leaf == "weight" and type(self._model.get_submodule(name)) is nn.Linear
            yield linear, name if is_plain and not is_converted and parameter not in tied else None
        for key in keys:
            dtype = self._checkpoint.slice(key).get_dtype()
            parameter = self._parameter(key)[0] if dtype.startswith(_CODES) else None
            if parameter is not None and self._state[parameter].is_floating_point():
                raise ValueError(
                    f"{key} holds {dtype} codes, but it is neither a linear's weight nor a routed expert's"
                )

    def _parameter(self, key: str) -> tuple[str | None, bool]:
        """The tensor of the model that transformers loads `key` into, and whether it rearranges it on the way."""
        prefix = self._model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            name, converter = rename_source_key(key, renamings, converters, prefix, self._state)
            if name in self._state:
                return name, converter is not None
        return None, False

    def _modules_of(self, prefix: str, by_block: dict[str, list[str]]) -> list[str]:
        """Writers differ on the names inside a block, so failing a module of the same name, it is the block's."""
        renamed = rename_source_key(f"{prefix}.down_proj", self._renamings, [])[0].rpartition(".")[0]
        base = f"{self._model.base_model_prefix}."
        names = [form for name in (renamed, prefix) for form in (name, base + name, name.removeprefix(base))]
        exact = [name for name in names if name in self.experts]
        return exact[:1] or next((by_block[_block(name)] for name in names if _block(name) in by_block), [])

    def _check_one_to_one(self, prefixes: dict[str, str]) -> None:
        model_name = type(self._model).__name__
        for name, module in self.experts.items():
            if f"{name}.{projections(module)[1]}" in self._model.all_tied_weights_keys:
                raise ValueError(f"{model_name} ties the experts of {name} to others, so moe_ops cannot pack them")
            if name not in prefixes:
                raise ValueError(
                    f"{self._checkpoint.source} has no tensor {name}.down_proj, by any name that moe_ops knows"
                )
            sharers = [other for other, prefix in prefixes.items() if prefix == prefixes[name]]
            if len(sharers) > 1:
                raise ValueError(
                    f"{model_name} splits {prefixes[name]} between {' and '.join(sharers)}, so moe_ops cannot pack them"
                )

    def _open(self, prefix: str, module: Any) -> Layer:
        num_experts, *sizes = module.down_proj.shape
        layer = Layer(
            self._checkpoint,
            prefix,
            module.has_gate,
            is_interleaved=None if module.is_concatenated else True,
            num_experts=num_experts,
            hidden_size=sizes[1 if module.is_transposed else 0],
            is_transposed=module.is_transposed,
        )
        for key in layer.other_keys:
            if self._parameter(key)[0] is None:
                raise ValueError(f"{key} belongs to the experts, but {type(module).__name__} has no use for it")
        return layer


def check_shape(name: str, shape: Any, shapes: Mapping[str, Any]) -> None:
    if tuple(shape) != tuple(shapes.get(name, shape)):
        raise ValueError(f"going by config.json, {name} must have shape {list(shapes[name])}, but has {list(shape)}")


def _block(name: str) -> str:
    match = _BLOCK.match(name)
    return match[0] if match else name
