"""AutoRound's own method. It names another method's tensors in `packing_format`, and `extra_config` has overrides."""

import re
from collections.abc import Sequence

from . import awq, gptq
from .fp4 import read_mxfp4, read_nvfp4
from .linear import Linear, Stored
from .settings import Settings, first, respell, with_dynamic

SETTINGS = ("packing_format", "extra_config", "dynamic", "bits", "group_size", "sym", "zero_point", "data_type")

# The GPTQ version, or AWQ's layout, for each packing_format.
_INTEGERS = {
    "auto_round:auto_gptq": (gptq.read, "gptq"),
    "auto_round:gptq": (gptq.read, "gptq"),
    "auto_round:gptq:exllamav2": (gptq.read, "gptq"),
    "auto_round": (gptq.read, "gptq_v2"),
    "auto_round:gptqmodel": (gptq.read, "gptq_v2"),
    "auto_round:auto_awq": (awq.read, "gemm"),
    "auto_round:awq": (awq.read, "gemm"),
}
_REGEX = re.compile(r"[*^$|()\[\]?+\\]")


def select(settings: Settings, names: Sequence[str]) -> Settings:
    """A key of `extra_config` is a module's name, a part of it or a pattern. 16 bits mark one that is not quantised."""
    settings = with_dynamic(settings, names)
    extras = settings.get("extra_config", {})
    matches = [name for name in names if name in extras]
    if not matches:
        parts = [key for key in extras if (extras[key].get("bits") or 0) < 16]
        matches = [k for k in parts if any(re.search(k, name) if _REGEX.search(k) else k in name for name in names)]
    own = settings | respell(extras[matches[0]], "extra_config") if matches else settings
    is_fp8 = own.get("bits") == 8 and str(own.get("data_type")).startswith("fp")
    return own | {"quant_method": "fp8"} if is_fp8 else own


def read(stored: Stored) -> Linear:
    settings = stored.settings
    data_type = stored.setting("data_type", ("int", "int_sym", "int_asym", "mx_fp", "mx_fp4", "nv_fp", "nv_fp4"))
    if not data_type.startswith("int"):
        stored.setting("bits", (4,))
        if data_type.startswith("mx"):
            return read_mxfp4(stored, "weight_packed", "weight_scale")
        return read_nvfp4(stored, "weight_packed", "weight_global_scale", divides=True)
    packing = first(settings, "packing_format", "backend", default="auto_round:auto_gptq")
    read_integers, layout = _INTEGERS[stored.choice("packing_format", packing, _INTEGERS)]
    stored.settings = settings | {"format": layout, "data_type": "int"}
    return read_integers(stored)
