"""Llama 4, whose layer runs every expert on every token and takes no `experts_implementation`."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from .forward import experts_forward
from .gates import fused_gate


class RoutedExperts(Llama4TextExperts):
    has_gate, has_bias, is_transposed, is_concatenated = True, False, True, True
    weights_input = True  # the router weight scales an expert's input, not its output
    hides_transposition = True  # Llama4TextExperts has no `is_transposed`, which decides the shapes of a PEFT adapter
    _apply_gate = _default_apply_gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        if fused_gate(self) is None:
            raise ValueError(f"fused_experts does not have Llama 4's activation, {self.act_fn}")
        return experts_forward(self, hidden_states, top_k_index, top_k_weights, **options)


class RoutedMoe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def route_llama4(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is Llama4TextMoe:
            module.__class__, module.experts.__class__ = RoutedMoe, RoutedExperts
