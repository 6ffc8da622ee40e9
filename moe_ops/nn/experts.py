"""`Experts`: a module that holds a stack of experts' weights."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints import read_experts
from ..contract import bind_experts
from ..functional import AnyWeight, run_experts


class Experts(nn.Module):
    """A stack of experts. `options` are passed to every `fused_experts` call."""

    expert_map: Tensor | None

    def __init__(
        self,
        w1: AnyWeight,
        w2: AnyWeight,
        activation: str = "silu",
        *,
        w1_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        expert_map: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        inspect.signature(bind_experts).bind_partial(**options)  # a misspelt option fails here, not at the first call
        for name, value in options.items():
            if isinstance(value, Tensor):
                raise ValueError(f"{name} would not move or save with the module: pass a QuantizedWeight that holds it")
        self.w1, self.w2 = as_parameter(w1), as_parameter(w2)
        self.w1_bias, self.w2_bias = as_parameter(w1_bias), as_parameter(w2_bias)
        self.register_buffer("expert_map", expert_map)
        self.activation, self.options = activation, options

    @staticmethod
    def from_pretrained(
        source: str | os.PathLike[str],
        prefix: str,
        *,
        experts: Sequence[int] | None = None,
        tensor_parallel: tuple[int, int] = (0, 1),
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> "Experts":
        """Read the experts under `prefix` from a folder or a Hub id. Quantised ones stay packed.

        `experts` lists the ones to read, which become experts 0, 1, ... of the result, and `tensor_parallel` is a
        rank and a world size. `dtype` is for weights and biases that are not quantised. `options` are those of
        `Experts`, and of `hf_hub_download`, such as `revision`.
        """
        weights, options = read_experts(source, prefix, experts, tensor_parallel, device, options)
        is_dense = isinstance(weights.w1, Tensor) and isinstance(weights.w2, Tensor)
        held: dict[str, Any] = {
            name: nn.Parameter(weight.to(dtype), is_dense) if isinstance(weight, Tensor) else weight
            for name, weight in weights._asdict().items()
        }
        return Experts(**held, **options)

    @property
    def num_experts(self) -> int:
        return self.w1.shape[0]

    @property
    def global_num_experts(self) -> int:
        """How many experts the ids can name."""
        return self.num_experts if self.expert_map is None else self.expert_map.shape[0]

    def forward(self, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, **options: Any) -> Tensor:
        options = {**self.call_options(), **options}
        for name in ("w1_bias", "w2_bias", "expert_map"):
            if (tensor := held(self, name)) is not None:
                options.setdefault(name, tensor)
        return run_experts(hidden_states, held(self, "w1"), held(self, "w2"), topk_weights, topk_ids, options)

    def call_options(self) -> dict[str, Any]:
        """`options` with the activation. The default one is left out, which spares the dispatcher a string."""
        return self.options if self.activation == "silu" else {"activation": self.activation, **self.options}

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.w2.shape
        return f"experts={experts}, hidden={hidden}, intermediate={intermediate}, activation={self.activation}"


def held(module: nn.Module, name: str) -> Any:
    """`getattr`, less the microsecond that a module takes to find a parameter, a buffer or a child."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._modules:
        return module._modules[name]
    if name in module._buffers:
        return module._buffers[name]
    return getattr(module, name)


def as_parameter(value: Any) -> Any:
    return nn.Parameter(value) if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) else value
