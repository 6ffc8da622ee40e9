"""A model's weights under the names that engines read, and the config that describes them in compressed-tensors."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..checkpoints.compressing import Projection, Scheme, choose_schemes, compress
from ..checkpoints.settings import first
from ..checkpoints.writing import host_copy
from ..functional import AnyWeight
from ..quant import QuantizedWeight
from ..quant.rounding import has_free_global_scale

_USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_NAMES = ("w1", "w3", "w2")
# For compressed-tensors, transformers builds these models' experts as plain linears, which take every scheme.
_BUILT_AS_LINEARS = ("llama4", "llama4_text")
_ANY_EXPERT = r"re:.*experts\.\d+\.\w+$"
# transformers opens the file that config.json's transformers_weights names, and engines ignore that key. So the name of
# a file that does not exist stops transformers where it would run wrong experts, and only warn or not even that.
_STOP_TRANSFORMERS = "transformers-misreads-these-experts--use-moe_ops.hf.from_pretrained-or-an-engine.safetensors"


class Compressor:
    """Turns weights into tensors to save, and remembers their schemes for `final_config`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._merged_names = _merged_names(config)
        self._expert_schemes: dict[tuple[str, str], Scheme | None] = {}  # by prefix and linear; None is not quantised
        self._linear_names: dict[Scheme, list[str]] = defaultdict(list)
        self._ignored = {"lm_head"}  # which has no tensor when it is tied

    def plain(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Tensors that stay as they are. Some engines want every linear to be either a target or ignored."""
        weights = [key for key, tensor in tensors.items() if key.endswith(".weight") and tensor.dim() == 2]
        self._ignored.update(key.removesuffix(".weight") for key in weights)
        return tensors

    def linear(self, name: str, module_name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        """transformers looks for a linear's scheme under its module's name, and engines under the stored one."""
        (scheme,) = choose_schemes([Projection(name, weight, [slice(None)])])
        self._linear_names[scheme] += sorted({name, module_name})
        return self._compress(name, weight, 0, slice(None), scheme)

    def experts(
        self,
        prefix: str,
        weights: Sequence[AnyWeight],
        biases: Sequence[Tensor | None],
        *,
        interleaved: bool = False,
        first_expert: int = 0,
        stored_names: Sequence[str] = (),
    ) -> dict[str, Tensor]:
        """w1 and w2, as a linear for each expert's gate, up and down. `stored_names` are those of the source."""
        # vLLM reads Granite, which has no such names of its own, with Mixtral's loader.
        names = self._merged_names or (_MIXTRAL_NAMES if ".block_sparse_moe." in prefix else _USUAL_NAMES)
        gate, up, down = stored_names if len(stored_names) == 3 else names
        size = weights[1].shape[2]
        if weights[0].shape[1] == size:
            w1_rows = {up: slice(None)}
        elif interleaved:
            w1_rows = {gate: slice(0, None, 2), up: slice(1, None, 2)}
        else:
            w1_rows = {gate: slice(size), up: slice(size, None)}
        linears = (w1_rows, {down: slice(None)})
        packed = [
            Projection(f"{prefix}.*.{'/'.join(rows)}", weight, list(rows.values()))
            for weight, rows in zip(weights, linears, strict=True)
            if isinstance(weight, QuantizedWeight)
        ]
        schemes = iter(choose_schemes(packed) if packed else ())

        tensors: dict[str, Tensor] = {}
        for weight, bias, rows_of in zip(weights, biases, linears, strict=True):
            scheme = next(schemes) if isinstance(weight, QuantizedWeight) else None
            for linear, rows in rows_of.items():
                self._expert_schemes[prefix, linear] = scheme
                for expert in range(weight.shape[0]):
                    name = f"{prefix}.{first_expert + expert}.{linear}"
                    if isinstance(weight, Tensor):
                        tensors |= self.plain({f"{name}.weight": host_copy(weight[expert, rows])})
                    else:
                        assert scheme is not None
                        tensors |= self._compress(name, weight, expert, rows, scheme)
                    if bias is not None:
                        tensors[f"{name}.bias"] = host_copy(bias[expert, rows])
        return tensors

    def _compress(
        self, name: str, weight: QuantizedWeight, expert: int, rows: slice, scheme: Scheme
    ) -> dict[str, Tensor]:
        tensors = {key: host_copy(tensor) for key, tensor in compress(name, weight, expert, rows, scheme).items()}
        # compressed-tensors dequantises in the scales' dtype, which would round a float32 model's weights once more.
        if scheme.format.is_integer and first(self._config, "dtype", "torch_dtype") == "float32":
            tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].float()
        return tensors

    def final_config(self) -> dict[str, Any]:
        """The model's config with the schemes of all that was compressed. Warns if transformers cannot read that."""
        expert_targets = defaultdict(list)
        for (prefix, linear), scheme in self._expert_schemes.items():
            expert_targets[scheme].append(rf"re:{re.escape(prefix)}\.\d+\.{linear}$")
        if len(expert_targets) == 1:  # engines give some models' modules other prefixes
            expert_targets[next(iter(expert_targets))] = [_ANY_EXPERT]
        # transformers takes the first group that mentions experts for all of them.
        targets = [*expert_targets.items(), *self._linear_names.items()]
        groups = [scheme.config_group(names) for scheme, names in targets if scheme is not None]
        layouts = {group["format"] for group in groups}
        settings = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": sorted(self._ignored.difference(*self._linear_names.values())),
        }
        config = {**self._config, "quantization_config": settings}
        config.pop("transformers_weights", None)
        if config.get("model_type") in _BUILT_AS_LINEARS:
            return config

        misread = self._misread_by_transformers(list(expert_targets))
        if misread:
            config["transformers_weights"] = _STOP_TRANSFORMERS
        if obstacle := misread or _rejected_by_transformers(list(expert_targets)):
            warnings.warn(
                f"transformers cannot read {obstacle} from compressed-tensors. "
                "Open this folder with moe_ops.hf.from_pretrained, or with a serving engine.",
                stacklevel=3,
            )
        return config

    def _misread_by_transformers(self, schemes: list[Scheme | None]) -> str | None:
        """It dequantises experts only as it merges them into a stack, by one scheme, and knows few of the tensors."""
        if not self._merged_names:
            return f"the experts of {self._config.get('model_type')}"
        if len(schemes) > 1 or schemes[0] is None:
            return "experts that are not all in one format"
        if has_free_global_scale(schemes[0].format):
            return f"{schemes[0].format} experts"
        return None


def _rejected_by_transformers(schemes: list[Scheme | None]) -> str | None:
    """Here it raises an error by itself, so a later release that reads these is not stopped."""
    if any(scheme and scheme.has_zero_points for scheme in schemes):
        return "experts with zero points (int4-sym has none)"
    if any(scheme and scheme.format.block_rows for scheme in schemes):
        return "experts with FP8 blocks (fp8-token has none)"
    if any(scheme and scheme.layout == "int-quantized" for scheme in schemes):
        return "int8-token experts"
    return None


def _merged_names(config: Mapping[str, Any]) -> tuple[str, str, str] | None:
    """The names of the linears that transformers merges into this model's stacks. Some models are stored as stacks."""
    text_config = config.get("text_config") or {}
    for key in (*(config.get("architectures") or ()), config.get("model_type"), text_config.get("model_type")):
        for step in get_checkpoint_conversion_mapping(key) or ():
            for names in (_USUAL_NAMES, _MIXTRAL_NAMES):
                ending = f"experts.*.{names[-1]}.weight"
                if isinstance(step, WeightConverter) and any(p.endswith(ending) for p in step.source_patterns):
                    return names
    return None
