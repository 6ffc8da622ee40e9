"""A recognised MoE block's forward: router, routed experts and shared expert as one `fused_moe`.

The block keeps its modules and their names. Each call first checks that they are still what was recognised, and that
nobody has hooked or wrapped them. Otherwise the block's own forward runs, with our experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..contract import ops
from ..functional import MoeOutput, as_list, linear, suit_chunks_to_training
from ..quant import QuantizedWeight
from .forward import NAME, expert_options, held_weight
from .layout import find_experts, may_be_sharded, projections
from .modules import Mixin, has_global_hooks, is_observed, own_class, settings
from .recognition import Recipe, recognise
from .shared import Joined, join, shared_arguments


class _Seen(NamedTuple):
    """A module as it was when its block was recognised."""

    kind: type
    settings: dict[str, Any]
    children: dict[str, "_Seen"]


class _Fusion(NamedTuple):
    recipe: Recipe
    block: _Seen  # without the experts' children, and without the shared expert
    shared: _Seen | None
    joined: Joined | None


def fuse_blocks(model: nn.Module) -> None:
    for name in find_experts(model):
        block = model.get_submodule(name.rpartition(".")[0])
        if name and (isinstance(block, FusedBlock) or _recipe(block)):
            FusedBlock.mix_into(block)
            block.fuse()  # type: ignore[operator]


class FusedBlock(Mixin):
    _fusion: _Fusion | None = None

    @property
    def fused_width(self) -> int:
        """The hidden size, for `warm_up`. A block that is no longer recognised has no such attribute."""
        return _named(self, self._fusion.recipe.router).shape[1]  # type: ignore[union-attr]

    def fuse(self) -> None:
        self._fusion = None  # so that a probe runs the block's own forward
        recipe = _recipe(self)
        if recipe is None:
            return
        block = _see(self, skipped=(recipe.experts, recipe.shared))
        block.children[recipe.experts] = _Seen(type(self._modules[recipe.experts]), {}, {})
        shared = _see(self.get_submodule(recipe.shared)) if recipe.shared and recipe.shared_mlp else None
        self._fusion = _Fusion(recipe, block, shared, None)
        self._join()

    def _join(self) -> None:
        fusion = self._fusion
        if fusion is not None and fusion.shared is not None and not may_be_sharded():
            mlp, found = self._modules[fusion.recipe.shared], fusion.recipe.shared_mlp  # type: ignore[index]
            self._fusion = fusion._replace(joined=join(mlp, found.first))  # type: ignore[arg-type, union-attr]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedBlock":
        """A move or a cast parts the shared expert's gate and up. One that changes nothing must move nothing."""
        super()._apply(fn, recurse)
        if self._fusion is not None and not self._is_joined(self._fusion):
            self._fusion = self._fusion._replace(joined=None)
            self._join()
        return self

    def _is_joined(self, fusion: Any) -> bool:
        if fusion.joined is None:
            return False
        mlp = self._modules[fusion.recipe.shared]
        linears = [getattr(mlp, name, None) for name in fusion.recipe.shared_mlp.first]
        with torch.no_grad():
            return all(isinstance(module, nn.Linear) for module in linears) and fusion.joined.holds(*linears)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fusion": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.fuse()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fusion = self._fusion
        if fusion is not None and len(args) == 1 and not kwargs:
            result = _forward(self, fusion, args[0])
            if result is not None:
                return result
        return super().forward(*args, **kwargs)


def _routed_arguments(block: Any, recipe: Recipe, dtype: torch.dtype) -> tuple[list[Any], dict[str, Any]] | None:
    """The router, w1 and w2, and their options. None if `fused_moe` cannot take them with activations of `dtype`."""
    experts = block._modules[recipe.experts]
    is_ours = not hasattr(experts, "config") or experts.config._experts_implementation == NAME
    is_on_host = "cached" in experts._modules
    options = expert_options(experts) if is_ours and not is_on_host else None
    if options is None or dtype == torch.float64:
        return None

    router = _named(block, recipe.router)
    is_mixed = router.dtype != dtype
    is_float32 = recipe.logits_are_float32.get(is_mixed)
    is_sharded = hasattr(router, "device_mesh")
    if is_sharded or is_float32 is None or (is_mixed and not (is_float32 and router.dtype == torch.float32)):
        return None
    if is_float32:
        options["logits_dtype"] = torch.float32
    for role, name in recipe.vectors.items():
        options[role] = _named(block, name).flatten()

    weights = [router]
    for name, projection in zip(("w1", "w2"), projections(experts), strict=True):
        weight = held_weight(experts, projection, name, options)
        if not isinstance(weight, QuantizedWeight) and not (isinstance(weight, Tensor) and weight.dtype == dtype):
            return None
        weights.append(as_list(name, weight, options))
    return weights, options


def _forward(block: Any, fusion: _Fusion, x: Tensor) -> Any:
    """None if this call is not one that the recipe covers."""
    recipe = fusion.recipe
    if (block.training and not recipe.trains) or torch.is_autocast_enabled(x.device.type) or has_global_hooks():
        return None
    routed = _routed_arguments(block, recipe, x.dtype) if _is_unchanged(block, fusion.block) else None
    if routed is None:
        return None
    weights, options = routed

    mlp = block._modules[recipe.shared] if recipe.shared else None
    gate = _named(block, recipe.shared_gate) if recipe.shared_gate else None
    shared = None
    if fusion.shared is not None and not is_observed(mlp) and _is_unchanged(mlp, fusion.shared):  # type: ignore[arg-type]
        shared = shared_arguments(mlp, recipe.shared_mlp, fusion.joined, options)  # type: ignore[arg-type]
    if shared is not None and gate is not None:
        options["shared_gate"] = gate
    suit_chunks_to_training(x, options)
    result = MoeOutput(*ops.fused_moe.default(x, *weights, *shared or ([], []), **recipe.routing, **options))

    out = result.out
    if mlp is not None and shared is None:
        out = out + _run_shared(mlp, gate, x, options.get("batch_invariant", False))
    _record(block, recipe, x, result)
    out = out.flatten(0, -2) if recipe.is_flat else out
    return (out, *(getattr(result, field).to(x.dtype) for field in recipe.extra)) if recipe.extra else out


def _run_shared(mlp: nn.Module, gate: Tensor | None, x: Tensor, batch_invariant: bool) -> Tensor:
    rows = x.flatten(0, -2)
    out = mlp(rows)
    if gate is not None:
        logits = linear(rows, gate, batch_invariant=True) if batch_invariant else nn.functional.linear(rows, gate)
        out = logits.sigmoid() * out
    return out.view(x.shape)


def _record(block: nn.Module, recipe: Recipe, x: Tensor, result: MoeOutput) -> None:
    """Hand transformers' recorders what the router would have returned, for `output_router_logits`."""
    for name, fields in recipe.results.items():
        module = _named(block, name)
        for hook in module._forward_hooks.values():
            if isinstance(fields, tuple):
                hook(module, (x,), tuple(field and getattr(result, field) for field in fields))
            elif fields is not None:
                hook(module, (x,), getattr(result, fields))


def _named(module: Any, name: str) -> Any:
    for part in name.split("."):
        module = getattr(module, part)
    return module


def _see(module: nn.Module, skipped: tuple[str | None, ...] = ()) -> _Seen:
    children = {name: _see(child) for name, child in module.named_children() if name not in skipped}
    return _Seen(type(module), settings(module), children)


def _is_unchanged(module: Any, seen: _Seen) -> bool:
    attributes = module.__dict__
    for name, value in seen.settings.items():
        if attributes.get(name) != value:
            return False
    for name, child_seen in seen.children.items():
        child: Any = module._modules.get(name)
        has_same_kind = type(child) is child_seen.kind
        if not has_same_kind or is_observed(child) or not _is_unchanged(child, child_seen):
            return False
    return True


_recipes: dict[str, Recipe | None] = {}


def _recipe(block: nn.Module) -> Recipe | None:
    """A model's layers are alike, so that one probe serves them all."""
    names = [name for name, child in block.named_children() if hasattr(child, "is_concatenated")]
    if len(names) != 1:
        return None
    facts = [
        (
            name,
            id(own_class(module)),
            {key: value for key, value in settings(module).items() if key != "layer_idx"},
            {key: getattr(tensor, "shape", None) for key, tensor in (module._parameters | module._buffers).items()},
        )
        for name, module in block.named_modules()
    ]
    key = repr(facts)
    if key not in _recipes:
        _recipes[key] = recognise(block, names[0])
    return _recipes[key]
