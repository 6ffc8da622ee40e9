"""compressed-tensors: integers, packed or not, FP8, NVFP4 and MXFP4. Each linear follows one of the config's groups."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..contract import Format
from . import fp8
from .fp4 import read_mxfp4, read_nvfp4
from .linear import WORDS, Codes, Linear, Stored, count_groups, read_order, unpack
from .settings import Settings, first

SETTINGS = ("format", "config_groups", "sparsity_config", "transform_config", "own_group")
_GROUP_SETTINGS = ("targets", "format", "weights", "input_activations", "output_activations")
_WEIGHT_SETTINGS = (
    "type",
    "num_bits",
    "symmetric",
    "strategy",
    "group_size",
    "block_structure",
    "actorder",
    "zp_dtype",
)

_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_PLAIN = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_LAYOUTS = ("mixed-precision", *_PACKED, *_PLAIN)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_EXPERTS_CLASS = re.compile(r"\w*(Expert\w*|Mo[Ee])")


def select(settings: Settings, names: Sequence[str]) -> Settings:
    """Adds `own_group`. A module's name counts before a pattern, and a pattern before a class."""
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    if len(groups) == 1:
        return settings | {"own_group": groups[0]}
    is_expert = any("experts" in name.split(".") for name in names)
    for matches in (
        lambda target: target in names,
        lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
        lambda target: is_expert and _EXPERTS_CLASS.fullmatch(target),
        lambda target: target == "Linear",
    ):
        for group in groups:
            if any(map(matches, group["targets"])):
                return settings | {"own_group": group}
    return settings


def read(stored: Stored) -> Linear:
    settings = stored.settings
    if settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        raise stored.refusal("sparsity_config asks for a sparse layout")
    if re.search(r"'location': '(?!weight_)", str(settings.get("transform_config"))):
        raise stored.refusal("transform_config asks for activations to be rotated as the model runs")
    if "own_group" not in settings:
        raise stored.refusal("none of config_groups targets it")
    group = settings["own_group"]
    weights = group["weights"]
    inputs = group.get("input_activations") or {}
    stored.check_known(group, _GROUP_SETTINGS)
    stored.check_known(weights, _WEIGHT_SETTINGS)
    # With mixed-precision, and no format in the group, the tensors' names and types tell the layout.
    for section in (group, settings):
        stored.setting("format", _LAYOUTS, section)
    kind = stored.setting("type", ("int", "float"), weights)
    bits = stored.setting("num_bits", (8, 4), weights)
    group_size = stored.size("group_size", weights.get("group_size"))
    strategy = first(weights, "strategy", default="group" if group_size else "channel")
    strategy = stored.choice("strategy", strategy, _STRATEGIES[:3] if kind == "int" else _STRATEGIES)
    group_size = group_size if "group" in strategy else 0
    rounds_inputs = (first(inputs, "type", default="int"), inputs.get("num_bits")) == (kind, 8)

    if kind == "int":
        return _read_integers(stored, weights, bits, group_size, rounds_inputs)
    stored.setting("symmetric", (True,), weights)
    if bits == 4:
        if stored.choice("group_size", group_size, (16, 32)) == 32:
            return read_mxfp4(stored, "weight_packed", "weight_scale")
        return read_nvfp4(stored, "weight_packed", "weight_global_scale", divides=True)
    block = weights["block_structure"] if strategy == "block" else (1, group_size) if group_size else None
    if isinstance(block, str):
        block = [int(size) if size.isdigit() else size for size in block.split("x")]
    return fp8.read_tensors(stored, block, _fp8_activations(inputs) if rounds_inputs else "")


def _fp8_activations(inputs: Settings) -> str:
    if not inputs.get("dynamic"):
        return "static"
    implied = {None: "tensor", -1: "token"}.get(inputs.get("group_size"), "group")
    strategy = first(inputs, "strategy", default=implied)
    return strategy if strategy in ("tensor", "group") else "token"


def _read_integers(stored: Stored, weights: Settings, bits: int, group_size: int, rounds_inputs: bool) -> Linear:
    codes, (rows, columns) = _read_codes(stored, bits)
    groups = count_groups(columns, group_size)
    if group_size:
        scale = stored.get("weight_scale", shape=(rows, groups))
    else:
        scale = stored.per_row("weight_scale", rows=rows)[..., None]

    zp = None
    is_symmetric = weights.get("symmetric")
    if is_symmetric is not None:
        is_symmetric = stored.choice("symmetric", is_symmetric, (True, False))
    if is_symmetric is False or (is_symmetric is None and "weight_zero_point" in stored.keys):
        zp = _read_zero_points(stored, bits, rows, groups)
    elif "weight_zero_point" in stored.keys and stored.tensors["weight_zero_point"].dtype == torch.int32:
        is_middle = _read_zero_points(stored, bits, rows, groups) == (8 if bits == 4 else 0)
        stored.require("weight_zero_point", is_middle, "hold only zeros, since symmetric is true")
    is_shuffled = stored.setting("actorder", (False, "weight", "static", "group", "dynamic", True), weights)
    order = read_order(stored, "weight_g_idx", columns, group_size, is_shuffled in ("group", "dynamic", True))
    is_w8a8 = rounds_inputs and bits == 8 and not group_size and zp is None
    format = Format(f"int{bits}", group_size, activations="token" if is_w8a8 else "")
    return Linear(format, (rows, columns), codes, scale, zp, order=order)


def _read_codes(stored: Stored, bits: int) -> tuple[Codes, tuple[int, int]]:
    if "weight" in stored.keys and bits == 8:
        codes = stored.codes("weight", (torch.int8,))
    elif "weight" in stored.keys:
        values = stored.get("weight", shape=(None, None), dtypes=(torch.int8,))
        stored.require("weight", (values >= -8) & (values < 8), "hold 4-bit values")
        codes = Codes(list(values + 8))
    elif stored.is_stacked and "weight_shape" not in stored.keys:
        codes = stored.codes("weight_packed", (torch.int32,), bits)
    else:
        shapes = stored.get("weight_shape", shape=(None,), dtypes=WORDS, device="cpu")
        stored.require("weight_shape", (shapes == shapes[0]) & (shapes.shape[1] > 1), "be the same in every expert")
        rows, columns = shapes[0, -2:].tolist()
        codes = stored.codes("weight_packed", (torch.int32,), bits, (rows, count_groups(columns * bits, 32)))
        return codes, (rows, columns)
    return codes, codes.shape


def _read_zero_points(stored: Stored, bits: int, rows: int, groups: int) -> Tensor:
    """They are signed values, or words that are packed along N with the codes' offset."""
    head = stored.views("weight_zero_point", dtypes=(torch.int32, torch.int8))[0]
    if head.dtype == torch.int32:
        words = stored.get("weight_zero_point", shape=(count_groups(rows * bits, 32), groups), dtypes=WORDS)
        return unpack(words.mT, bits)[..., :rows].mT
    zeros = stored.get("weight_zero_point", shape=None if head.numel() == 1 else (rows, groups), dtypes=WORDS)
    zeros = zeros.reshape(-1, 1, 1).expand(-1, rows, groups) if head.numel() == 1 else zeros
    if bits == 8:
        return zeros
    stored.require("weight_zero_point", (zeros >= -8) & (zeros < 8), "hold 4-bit values")
    return zeros + 8
