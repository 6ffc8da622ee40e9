"""PEFT's LoRA for an experts module's weights, on `lora_experts`. `adapters.py` has PEFT build this wrapper.

Parameters, their names and their initialisation are PEFT's own, so adapter files are too.
"""

import warnings
from typing import Any

import torch
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ..contract import LoRA
from ..quant import QuantizedWeight, quantize
from ..quant.layout import expand_expert
from ..quant.slicing import join_experts
from .forward import NAME
from .layout import projections


class ParamWrapper(layer.ParamWrapper):
    """PEFT recognises the class by this name. There is one for each adapted weight, and they nest."""

    _unmerged: tuple[QuantizedWeight, ...] = ()  # in a tuple, or it would be a child module and be saved

    @property
    def _weight(self) -> Any:
        return getattr(self.get_base_layer(), self.parameter_name)

    @property
    def _is_dense(self) -> bool:
        return isinstance(self._weight, Tensor) and self._weight.element_size() > 1

    def get_param(self) -> Tensor:
        """PEFT takes the adapter's shape, dtype and device from this."""
        if self._is_dense:
            return self._weight
        experts: Any = self.get_base_layer()
        stand_in = experts.qweight.new_empty((), dtype=experts.adapter_dtype).expand(self._weight.shape)
        return stand_in.mT if experts.is_transposed else stand_in

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        """PEFT must see Llama 4 as it does without moe_ops, where nothing says that its weights are transposed."""
        if getattr(self.get_base_layer(), "hides_transposition", False) and not self._did_swap_in_out_features:
            self.in_features, self.out_features = self.out_features, self.in_features
            self._did_swap_in_out_features = True
        super().update_layer(*args, **kwargs)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        experts: Any = self.get_base_layer()
        runs_on_moe_ops = not hasattr(experts, "config") or experts.config._experts_implementation == NAME
        is_weight = self.parameter_name in projections(experts)
        if self.disable_adapters or self.merged or not (runs_on_moe_ops and is_weight):
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        if lora := self._combined(self.active_adapters):
            kwargs["loras"] = {**kwargs.get("loras", {}), self.parameter_name: lora}
        return self.base_layer(x, *args, **kwargs)

    def _lora(self, adapter: str) -> LoRA:
        """The adapter, for the weight as [experts, outputs, inputs] and in the order in which that is held."""
        experts: Any = self.get_base_layer()
        lora_a: Any = self.lora_A[adapter]
        lora_b: Any = self.lora_B[adapter]
        a = lora_a.weight.unflatten(0, (self.num_experts, -1))
        b = lora_b.weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
        if self._did_swap_in_out_features == experts.is_transposed:
            a, b = b.mT, a.mT
        if (order := getattr(experts, "intermediate_order", None)) is not None:
            order = order.to(a.device, torch.int64)
            if self.parameter_name == projections(experts)[1]:
                a = a.take_along_dim(order[:, None, :], 2)
            else:
                b = b.take_along_dim(_w1_rows(experts, order)[:, :, None], 1)
        return LoRA(a, b, self.scaling[adapter])

    def _combined(self, adapters: list[str]) -> LoRA | None:
        """Several adapters are one, of their ranks' sum."""
        loras = [self._lora(adapter) for adapter in adapters if adapter in self.lora_A]
        if len(loras) < 2:
            return loras[0] if loras else None
        return LoRA(torch.cat([lora.a * lora.scale for lora in loras], 1), torch.cat([lora.b for lora in loras], 2))

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if self._is_dense:
            return super().merge(safe_merge, adapter_names)
        if not isinstance(self._weight, QuantizedWeight):
            raise ValueError(
                "merging into FP8 experts needs them packed: load the model with moe_ops.hf.from_pretrained"
            )
        new = [adapter for adapter in check_adapters_to_merge(self, adapter_names) if adapter in self.lora_A]
        if not new:
            return
        (original,) = self._unmerged or (self._weight,)
        warnings.warn(
            f"merging a LoRA into {original.format} experts rounds them again, which changes the outputs and can lose "
            "a small update altogether. To keep it whole, leave it unmerged, or merge it into the unquantised model",
            stacklevel=2,
        )
        merged = _merge(original, self._combined(self.merged_adapters + new))
        setattr(self.get_base_layer(), self.parameter_name, merged)
        self._unmerged = (original,)
        self.merged_adapters += new

    def unmerge(self) -> None:
        """A packed weight comes back as it was. Subtracting the update would round it a third time."""
        if not self._unmerged:
            return super().unmerge()
        original = self._unmerged[0]
        is_offloaded = hasattr(original, "_hf_hook")
        setattr(
            self.get_base_layer(), self.parameter_name, original if is_offloaded else original.to(self._weight.device)
        )
        self._unmerged = ()
        self.merged_adapters.clear()


def _w1_rows(experts: Any, units: Tensor) -> Tensor:
    if not experts.has_gate:
        return units
    if experts.is_concatenated:
        return torch.cat([units, units + units.shape[1]], 1)
    return torch.stack([2 * units, 2 * units + 1], 2).flatten(1)


def _merge(weight: QuantizedWeight, lora: Any) -> QuantizedWeight:
    """One expert at a time. `quantize` refuses a result that is not finite, so every merge is a safe one."""
    record = weight.record()
    format = record.format
    dtype = torch.float16 if record.scale is not None and record.scale.dtype == torch.float16 else torch.float32
    options: dict[str, Any] = {"group_size": format.group_size or -1, "input_scale": record.input_scale}
    if format.is_integer:
        options["zero_point"] = record.zp is not None

    def merge_expert(expert: int) -> dict[str, Tensor]:
        real = expand_expert(record, expert, weight.columns)
        real.addmm_(lora.b[expert].to(real), lora.a[expert].to(real), alpha=lora.scale)
        return dict(quantize(real[None].to(dtype), weight.format, **options).named_buffers())

    count = weight.shape[0]
    return QuantizedWeight(weight.format, weight.columns, **join_experts(map(merge_expert, range(count)), count))
