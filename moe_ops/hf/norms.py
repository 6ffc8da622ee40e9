"""transformers' RMS norms take eight launches each. These take one or two, and round at the same points."""

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from .modules import probing, settings, stand_in


class _Norm(nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps


class _RoundThenScale(_Norm):
    """As in Llama and Qwen3."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.weight * rms_norm(hidden_states, self.weight.shape, None, self.eps)


class _ScaleThenRound(_Norm):
    """As in gpt-oss."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype == self.weight.dtype:
            return rms_norm(hidden_states, self.weight.shape, self.weight, self.eps)
        return rms_norm(hidden_states.float(), self.weight.shape, self.weight.float(), self.eps).type_as(hidden_states)


class _ScaleAroundOne(_Norm):
    """As in Qwen3-Next."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        scale = 1.0 + self.weight.float()
        return rms_norm(hidden_states.float(), self.weight.shape, scale, self.eps).type_as(hidden_states)


def fuse_norms(model: nn.Module) -> None:
    """Replace each module that behaves as one of the norms above. Meant for a `stand_in` of the user's model."""
    known: dict[str, type[_Norm] | None] = {}
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            floats = [value for value in settings(module).values() if isinstance(value, float)]
            has_one_weight = list(module._parameters) == ["weight"] and getattr(module.weight, "ndim", 0) == 1
            if not has_one_weight or module._modules or module._buffers or len(floats) != 1:
                continue
            key = f"{id(type(module))} {module.weight.shape} {settings(module)}"
            if key not in known:
                known[key] = _recognise(module, floats[0])
            if norm := known[key]:
                parent._modules[name] = norm(module.weight, floats[0])  # type: ignore[arg-type]


@probing()
def _recognise(module: nn.Module, eps: float) -> type[_Norm] | None:
    """Probe in bfloat16, where the place of a rounding shows, with rows from far below `eps` to far above."""
    if type(module).forward.__code__.co_argcount != 2:  # a gated norm has a second input
        return None
    generator = torch.Generator().manual_seed(0)
    width = len(module.weight)  # type: ignore[arg-type]
    weight = torch.randn(width, generator=generator).bfloat16()
    magnitudes = torch.logspace(-5, 3, 32)[:, None]
    x = ((torch.randn(1, 32, width, generator=generator) + 1) * magnitudes).bfloat16()
    probe = stand_in(module)
    probe._parameters["weight"] = weight
    try:
        wanted = probe.forward(x)
    except Exception:  # any module with one vector comes here
        return None
    if not isinstance(wanted, Tensor) or wanted.shape != x.shape or wanted.dtype != x.dtype:
        return None
    for norm in (_RoundThenScale, _ScaleThenRound, _ScaleAroundOne):
        # Another order of summation moves a few values by one step. Another rounding moves a quarter of them.
        if (norm(weight, eps)(x) != wanted).float().mean() < 0.01:
            return norm
    return None
