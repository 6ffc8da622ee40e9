"""transformers' RMS norms take eight launches each. These take one or two, and round at the same points."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from .modules import Mixin, detached, own_class, probing, settings


class FusedNorm(Mixin):
    """For eager inference. Inductor does better with the module's own code, which it fuses with its neighbours."""

    _eps_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or kwargs:
            return super().forward(*args, **kwargs)
        x = args[0]
        weight = self._parameters.get("weight")
        is_plain = type(x) is Tensor and type(weight) is nn.Parameter and x.shape[-1:] == weight.shape
        if not is_plain or torch._C._is_any_autocast_enabled():
            return super().forward(x)
        return self.normalize(x, weight, self.__dict__[self._eps_name])

    @staticmethod
    def normalize(x: Tensor, weight: Any, eps: float) -> Tensor:
        raise NotImplementedError


class _RoundThenScale(FusedNorm):
    """As in Llama and Qwen3."""

    @staticmethod
    def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return weight * rms_norm(x, weight.shape, None, eps)


class _ScaleThenRound(FusedNorm):
    """As in gpt-oss."""

    @staticmethod
    def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype == weight.dtype:
            return rms_norm(x, weight.shape, weight, eps)
        return rms_norm(x.float(), weight.shape, weight.float(), eps).type_as(x)


class _ScaleAroundOne(FusedNorm):
    """As in Qwen3-Next."""

    @staticmethod
    def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x.float(), weight.shape, 1.0 + weight.float(), eps).type_as(x)


def fuse_norms(model: nn.Module) -> None:
    """Speed up each module that behaves as one of the norms above."""
    known: dict[str, type[FusedNorm] | None] = {}
    modules: list[Any] = [module for module in model.modules() if not isinstance(module, FusedNorm | nn.RMSNorm)]
    for module in modules:
        has_one_weight = list(module._parameters) == ["weight"] and getattr(module.weight, "ndim", 0) == 1
        if not has_one_weight or module._modules or module._buffers:
            continue
        floats = [name for name, value in settings(module).items() if isinstance(value, float)]
        key = f"{id(type(module))} {module.weight.shape} {settings(module)}"
        if key not in known:
            known[key] = _recognise(module, getattr(module, floats[0])) if len(floats) == 1 else None
        if norm := known[key]:
            norm.mix_into(module)
            module._eps_name = floats[0]


@probing()
def _recognise(module: Any, eps: float) -> type[FusedNorm] | None:
    """Probe in bfloat16, where the place of a rounding shows, with rows from far below `eps` to far above."""
    if own_class(module).forward.__code__.co_argcount != 2:  # a gated norm has a second input
        return None
    generator = torch.Generator().manual_seed(0)
    width = len(module.weight)
    weight = torch.randn(width, generator=generator).bfloat16()
    magnitudes = torch.logspace(-5, 3, 32)[:, None]
    x = ((torch.randn(1, 32, width, generator=generator) + 1) * magnitudes).bfloat16()
    probe = detached(module)
    probe._parameters["weight"] = weight
    try:
        wanted = probe.forward(x)
    except Exception:  # any module with one vector comes here
        return None
    if not isinstance(wanted, Tensor) or wanted.shape != x.shape or wanted.dtype != x.dtype:
        return None
    for norm in (_RoundThenScale, _ScaleThenRound, _ScaleAroundOne):
        # Another order of summation moves a few values by one step. Another rounding moves a quarter of them.
        if (norm.normalize(x, weight, eps) != wanted).float().mean() < 0.01:
            return norm
    return None
