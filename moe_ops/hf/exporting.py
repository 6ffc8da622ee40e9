"""`export`: a model with packed weights, as a compressed-tensors folder."""

import copy
import json
import os
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import logging

from ..checkpoints.writing import FolderWriter, by_block, host_copy, new_folder
from ..quant import QuantizedWeight
from .compressor import Compressor
from .layout import find_experts, projections
from .linear import PackedLinear


@torch.no_grad()
def export(model: Any, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a model from `from_pretrained` in compressed-tensors, with the codes and scales that it holds.

    `folder` must not hold a model already. The tokenizer's files are copied from where the model was loaded, unless a
    `tokenizer` or processor is given.
    """
    _check_model(model)
    modules = find_experts(model)
    experts = {_stored_name(model, f"{name}.0.w2").removesuffix(".0.w2"): module for name, module in modules.items()}
    # The name of each packed linear's weight: a `PackedLinear` holds it as `packed`, and a `Linear` as `weight`.
    taken = [
        f"{name}.{'packed' if isinstance(module, PackedLinear) else 'weight'}"
        for name, module in model.named_modules()
        if isinstance(module, PackedLinear) or isinstance(getattr(module, "weight", None), QuantizedWeight)
    ]
    linears = {_stored_name(model, name.rpartition(".")[0]): name for name in taken}
    for name, module in modules.items():
        taken += [f"{name}.{projection}{end}" for projection in projections(module) for end in ("", "_bias")]
    plain = _other_tensors(model, set(taken))

    compressor = Compressor(_config(model))
    with new_folder(folder) as writer:
        _write_side_files(writer, model, tokenizer)
        for block in logging.tqdm(by_block([*plain, *linears, *experts]), desc="Exporting", unit="shard"):
            shard = dict(compressor.plain({name: host_copy(plain[name]) for name in block if name in plain}))
            for name in block:
                if name in linears:
                    module_name = linears[name].rpartition(".")[0]
                    shard |= compressor.linear(name, module_name, model.get_submodule(linears[name]))
                elif name in experts:
                    shard |= _compress_experts(compressor, name, experts[name])
            writer.write_shard(shard)
        writer.finish(compressor.final_config())


def _check_model(model: Any) -> None:
    if isinstance(model, nn.Module) and any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("the model has adapters, which compressed-tensors cannot hold: merge or unload them first")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, but is {type(model).__name__}")
    if not any(isinstance(module, QuantizedWeight) for module in model.modules()):
        raise ValueError("the model has no packed weights: load it with moe_ops.hf.from_pretrained(..., quantize=...)")
    for name, tensor in model.state_dict().items():
        if tensor.is_meta or type(tensor) is not Tensor:
            raise ValueError(f"{name} is offloaded or sharded: load the model whole, or use `moe-ops quantize`")


def _stored_name(model: Any, module_name: str) -> str:
    """The name that the original checkpoint gives a linear."""
    (key,) = revert_weight_conversion(model, {f"{module_name}.weight": torch.empty(0)})
    return key.removesuffix(".weight")


def _other_tensors(model: Any, taken: set[str]) -> dict[str, Tensor]:
    """What `save_pretrained` would write, but for the tensors and packed weights named in `taken`."""
    state = {}
    for key, tensor in model.state_dict().items():
        owner = key.rpartition(".")[0]
        if key in taken or owner in taken or key in (model._keys_to_ignore_on_save or ()):
            continue
        if key.endswith("._extra_state") and isinstance(model.get_submodule(owner), QuantizedWeight):
            raise ValueError(f"{owner} is packed, but belongs neither to a layer's experts nor to a linear")
        state[key] = tensor
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))


def _compress_experts(compressor: Compressor, prefix: str, module: Any) -> dict[str, Tensor]:
    weights = [getattr(module, name) for name in projections(module)]
    weights = [w.mT if isinstance(w, Tensor) and module.is_transposed else w for w in weights]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in projections(module)]
    return compressor.experts(prefix, weights, biases, interleaved=not module.is_concatenated)


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    fields = json.loads(config.to_json_string())
    for section in (fields, fields.get("text_config") or {}):
        section.pop("quantization_config", None)
    return fields


def _write_side_files(writer: FolderWriter, model: Any, tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(writer.path)
    elif model.name_or_path:
        origin = {"source": model.name_or_path, "revision": getattr(model.config, "_commit_hash", None)}
        try:
            writer.copy_side_files(**getattr(model, "_origin", origin))
        except (OSError, ValueError) as error:  # the weights may exist nowhere else by now, and a tokenizer does
            warnings.warn(
                f"the export has no tokenizer, since {model.name_or_path} is out of reach: {error}", stacklevel=4
            )
    if model.can_generate():
        model.generation_config.to_json_file(writer.path / "generation_config.json")
