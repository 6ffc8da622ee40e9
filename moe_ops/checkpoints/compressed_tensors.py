"""compressed-tensors: integers, packed or not, FP8, NVFP4 and MXFP4. Each linear follows one of the config's groups."""

import re
from typing import Any

import torch

from ..contract import Format
from . import fp8
from .files import first
from .fp4 import read_mxfp4, read_nvfp4
from .linear import WORDS, Codes, Linear, Stored, count_groups, read_order

_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_PLAIN = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_LAYOUTS = (*_PACKED, *_PLAIN, "mixed-precision")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


def read(stored: Stored, settings: dict[str, Any]) -> Linear:
    if first(settings, "sparsity_config", default={}).get("format", "dense") != "dense":
        raise stored.refusal("sparsity_config asks for a sparse layout")
    if re.search(r"'location': '(?!weight_)", str(settings.get("transform_config"))):
        raise stored.refusal("transform_config asks for activations to be rotated as the model runs")
    group = _find_group(stored, settings)
    # With mixed-precision, and no format in the group, the tensors' names and types tell the layout.
    for section in (group, settings):
        stored.choice("format", first(section, "format", default="mixed-precision"), _LAYOUTS)
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind = stored.choice("type", first(weights, "type", default="int"), ("int", "float"))
    bits = stored.choice("num_bits", first(weights, "num_bits", default=8), (4, 8))
    group_size = stored.size("group_size", weights.get("group_size"))
    strategy = first(weights, "strategy", default="group" if group_size else "channel")
    strategy = stored.choice("strategy", strategy, _STRATEGIES[:3] if kind == "int" else _STRATEGIES)
    group_size = group_size if "group" in strategy else 0
    rounds_inputs = (first(inputs, "type", default="int"), inputs.get("num_bits")) == (kind, 8)

    if kind == "int":
        return _read_integers(stored, weights, Format(f"int{bits}", group_size), rounds_inputs)
    stored.choice("symmetric", first(weights, "symmetric", default=True), (True,))
    if bits == 4:
        if stored.choice("group_size", group_size, (16, 32)) == 32:
            return read_mxfp4(stored, "weight_packed", "weight_scale")
        return read_nvfp4(stored, "weight_packed", "weight_global_scale", divides=True)
    block = weights["block_structure"] if strategy == "block" else (1, group_size) if group_size else None
    if isinstance(block, str):
        block = [int(size) if size.isdigit() else size for size in block.split("x")]
    return fp8.read_tensors(stored, block, _fp8_activations(inputs) if rounds_inputs else "")


def _find_group(stored: Stored, settings: dict[str, Any]) -> dict[str, Any]:
    """A module's name counts before a pattern, and a pattern before a class."""
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    names = (stored.name, *stored.aliases)
    for matches in (
        lambda target: target in names,
        lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
        lambda target: stored.aliases and target.isidentifier() and re.search("Expert|Mo[Ee]$", target),
        lambda target: target == "Linear" or len(groups) == 1,
    ):
        for group in groups:
            if any(map(matches, group["targets"])):
                return group
    raise stored.refusal("none of config_groups targets it")


def _fp8_activations(inputs: dict[str, Any]) -> str:
    if not inputs.get("dynamic"):
        return "static"
    implied = {None: "tensor", -1: "token"}.get(inputs.get("group_size"), "group")
    strategy = first(inputs, "strategy", default=implied)
    return strategy if strategy in ("tensor", "group") else "token"


def _read_integers(stored: Stored, weights: dict[str, Any], format: Format, rounds_inputs: bool) -> Linear:
    bits = int(format.kind[3:])
    offset = 8 if bits == 4 else 0  # signed values, as our codes
    if "weight" in stored.keys:
        values = stored.get("weight", shape=(None, None), dtypes=(torch.int8,))
        codes, (rows, columns) = Codes(values + offset if offset else values), values.shape
    else:
        rows, columns = stored.get("weight_shape", shape=(None,), dtypes=WORDS).tolist()[-2:]
        words = stored.get("weight_packed", shape=(rows, count_groups(columns * bits, 32)), dtypes=(torch.int32,))
        codes = Codes(words, bits)
    groups = count_groups(columns, format.group_size)
    if format.group_size:
        scale = stored.get("weight_scale", shape=(rows, groups))
    else:
        scale = stored.per_row("weight_scale", rows=rows)[:, None]

    zp = None
    if not first(weights, "symmetric", default=True):
        zeros = stored.get("weight_zero_point", dtypes=(torch.int32, torch.int8))
        if zeros.dtype == torch.int8 and zeros.numel() == 1:
            zp = (zeros + offset).reshape(1, 1).expand(rows, groups)
        elif zeros.dtype == torch.int8:
            zp = stored.get("weight_zero_point", shape=(rows, groups), dtypes=WORDS) + offset
        else:
            zeros = stored.get("weight_zero_point", shape=(count_groups(rows * bits, 32), groups), dtypes=WORDS)
            zp = Codes(zeros, bits, 0).read(range(rows), range(groups))
    elif rounds_inputs and format == Format("int8"):
        format = format._replace(activations="token")
    is_shuffled = weights.get("actorder") in ("group", "dynamic", True)
    order = read_order(stored, "weight_g_idx", columns, format.group_size, is_shuffled)
    return Linear(format, (rows, columns), codes, scale, zp, order=order)
