"""`warm_up`: run each kernel that a module can need, so that no later token count stalls to compile or load one."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from .nn import Experts, Linear, MoE
from .offload import CachedExperts

USUAL_TOP_KS = (1, 2, 4, 6, 8)


@torch.no_grad()
def warm_up(
    module: nn.Module, *, top_k: int | None = None, dtype: torch.dtype | None = None, max_tokens: int = 8192
) -> None:
    """Prepare every `MoE`, `Experts`, `Linear` and transformers experts module within `module` for up to `max_tokens`.

    Kernels are compiled for a `top_k` and for the activations' `dtype`, which a bare `Experts` may not tell. The
    usual values of `top_k` are then all prepared, and `dtype` is that of the parameters, or else bfloat16.
    """
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be positive, but is {max_tokens}")
    layers = list(_find_layers(module, top_k))
    if not layers:
        raise ValueError(f"module must hold experts that run on moe_ops, but this {type(module).__name__} has none")
    for layer, its_top_k in layers:
        caches = [part for part in layer.modules() if isinstance(part, CachedExperts)]  # their weights are on the host
        device = caches[0].device if caches else next(itertools.chain(layer.parameters(), layer.buffers())).device
        if device.type != "cuda":
            continue
        floats = (p.dtype for p in itertools.chain(layer.parameters(), module.parameters()) if p.element_size() > 1)
        like = torch.empty(0, dtype=dtype or next(floats, torch.bfloat16), device=device)
        if isinstance(layer, MoE):
            _run_layer(layer, like, max_tokens)
        elif isinstance(layer, Linear | nn.Linear):
            _run_tokens(layer, layer.in_features, like, max_tokens)
        elif hasattr(layer, "fused_width"):
            _run_tokens(lambda x, block=layer: block(x[None]), layer.fused_width, like, max_tokens)  # type: ignore[misc, arg-type]
        elif isinstance(layer, Experts | CachedExperts):
            for picks in [its_top_k] if its_top_k else USUAL_TOP_KS:
                _run_experts(layer, layer.w2.shape[1], picks, like, max_tokens, torch.int32, torch.float32)
        else:
            _run_transformers(layer, its_top_k, like, max_tokens)


def _find_layers(module: Any, top_k: int | None) -> Iterator[tuple[nn.Module, int | None]]:
    top_k = getattr(module, "top_k", top_k)
    is_ours_in_transformers = hasattr(module, "fused_width") or (
        isinstance(module, nn.Linear) and hasattr(module, "packed")
    )
    if isinstance(module, MoE | Experts | CachedExperts | Linear) or is_ours_in_transformers:
        yield module, top_k
    elif hasattr(module, "is_concatenated") and module.config._experts_implementation == "moe_ops":
        yield module, getattr(module.config, "num_experts_per_tok", top_k)
        return  # a cache inside it is prepared through it
    for child in module.children():
        is_shared = isinstance(module, MoE) and child is module.shared_expert
        yield from _find_layers(child, 1 if is_shared else top_k)


def _run_layer(layer: MoE, like: Tensor, max_tokens: int) -> None:
    """Of a layer that is not one operator, only the router: its experts may wait for other ranks."""
    if layer.is_fused():
        _run_tokens(layer.run, cast(Experts, layer.experts).w2.shape[1], like, max_tokens)
    elif experts := next((module for module in layer.modules() if isinstance(module, Experts | CachedExperts)), None):
        layer.route(like.new_zeros(1, experts.w2.shape[1]))


def _run_tokens(run: Callable[[Tensor], Any], hidden: int, like: Tensor, max_tokens: int) -> None:
    x = like.new_zeros(max_tokens, hidden)
    for tokens in token_counts(max_tokens):
        run(x[:tokens])


def _run_transformers(layer: Any, top_k: int | None, like: Tensor, max_tokens: int) -> None:
    """Its ids come first, as int64, and its routers differ in the type of their weights."""
    hidden = layer.down_proj.shape[2 if layer.is_transposed and isinstance(layer.down_proj, Tensor) else 1]
    for picks, weights_type in itertools.product([top_k] if top_k else USUAL_TOP_KS, {torch.float32, like.dtype}):
        _run_experts(lambda x, w, ids: layer(x, ids, w), hidden, picks, like, max_tokens, torch.int64, weights_type)


def _run_experts(
    run: Callable[..., Tensor], hidden: int, top_k: int, like: Tensor, max_tokens: int, *types: torch.dtype
) -> None:
    """Every slot is skipped, so that kernels launch but have nothing to compute."""
    x = like.new_zeros(max_tokens, hidden)
    ids, weights = (like.new_full((max_tokens, top_k), -1, dtype=dtype) for dtype in types)
    for tokens in token_counts(max_tokens):
        run(x[:tokens], weights[:tokens], ids[:tokens])


def token_counts(most: int) -> list[int]:
    """Both ends of each range that a tuning file tells apart, and steps of a quarter between for the other rules."""
    counts = {quarters * 2**power // 4 for power in range(most.bit_length()) for quarters in (4, 5, 6, 7)}
    counts |= {2**power + 1 for power in range(most.bit_length())}
    return sorted({min(count, most) for count in counts} | {most})
