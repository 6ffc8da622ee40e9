"""What a model's MoE block computes, found by running its own code on probes.

A probe is a copy of the block with random router tensors, whose experts are cheap functions that we know. We compare
its output with that of each setting of `fused_moe` that the block's attributes suggest. Neither class names nor the
values of the real weights play a part, and a block that matches no setting keeps its own code.
"""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends import reference
from ..contract import Routing
from .gates import WIDTH, match_activation
from .modules import detached, own_class, probing, settings

TOKENS = 96
TOLERANCE = 2e-5  # of a row, in float32


class SharedMlp(NamedTuple):
    """A shared expert's linears by name, and its activation as options of `fused_moe`."""

    first: tuple[str, ...]  # gate and up, or one linear
    second: str
    options: dict[str, Any]


class Recipe(NamedTuple):
    """A block as a call of `fused_moe`. Modules and tensors are given by their names within the block."""

    experts: str
    router: str
    vectors: dict[str, str]  # router_bias and selection_bias, where there are any
    routing: dict[str, Any]
    logits_are_float32: dict[bool, bool]  # by whether the router alone is float32; missing if the block fails then
    shared: str | None
    shared_gate: str | None
    shared_mlp: SharedMlp | None  # None if the shared expert must run as the module that it is
    is_flat: bool  # the output is [tokens, hidden], whatever the input's shape
    extra: tuple[str, ...]  # the fields of MoeOutput that the block returns after its output
    results: dict[str, Any]  # the field, or fields, that each module of the router returns
    trains: bool  # training changes nothing, as jitter would


def recognise(block: nn.Module, experts: str) -> Recipe | None:
    with probing():
        try:
            return _Probe(block, experts).recipe()
        except Exception:  # the block's code is arbitrary, and may need more than a probe offers
            logging.getLogger(__name__).debug("%s keeps its own router", type(block).__name__, exc_info=True)
            return None


class _Stub(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def _is_close(got: Any, wanted: Tensor) -> bool:
    if not isinstance(got, Tensor) or got.shape != wanted.shape:
        return False
    return bool(((got - wanted).norm(dim=-1) <= TOLERANCE * wanted.norm(dim=-1)).all())


class _Probe:
    def __init__(self, block: nn.Module, experts: str) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.block = detached(block)
        self.experts = experts
        module: Any = block.get_submodule(experts)
        shape = module.down_proj.shape
        self.num_experts = shape[0]
        self.hidden = shape[2 if module.is_transposed and isinstance(module.down_proj, Tensor) else 1]
        self.weights_input = getattr(module, "weights_input", False)
        self.table = self._random(self.num_experts, self.hidden)
        self.block._modules[experts] = _Stub(self._routed)

        children = self.block.named_children()
        mlps = [name for name, child in children if sum(isinstance(m, nn.Linear) for m in child.modules()) > 1]
        self.shared = mlps[0] if mlps else None
        if self.shared:
            self.shared_mlp = _recognise_mlp(self.block._modules[self.shared])
            self.block._modules[self.shared] = _Stub(torch.sin)

        # A bias that makes most scores negative shows whether a router masks with 0 or with minus infinity.
        self.tensors = {
            name: self._random(*t.shape) * (self.hidden**-0.5 if t.shape[-1] == self.hidden and t.ndim == 2 else 0.3)
            for name, t in _tensors(self.block).items()
            if t.numel() <= self.table.numel() and t.is_floating_point()
        }
        self.x = self._random(2, TOKENS // 2, self.hidden) * torch.linspace(0.3, 2, TOKENS // 2)[:, None]
        self.results: dict[str, Any] = {}
        for name, part in self.block.named_modules():
            if name not in ("", experts, self.shared):
                part.register_forward_hook(lambda _, args, result, name=name: self.results.update({name: result}))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.top_k = ids.shape[1]
        factors = weights.square() if self.weights_input else weights  # so that no scale can move between the two
        return (x * (factors[..., None] * self.table[ids.long()]).sum(1)).to(x.dtype)

    def _run(self, x: Tensor, tensors: dict[str, Tensor]) -> tuple[Any, ...]:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            owner = self.block.get_submodule(path)
            (owner._parameters if leaf in owner._parameters else owner._buffers)[leaf] = tensor
        result = self.block.forward(x.clone())
        return result if isinstance(result, tuple) else (result,)

    def recipe(self) -> Recipe | None:
        if (
            own_class(self.block).forward.__code__.co_argcount != 2
            or self.tensors.keys() != _tensors(self.block).keys()
        ):
            return None
        (router,) = (name for name, t in self.tensors.items() if t.shape == self.table.shape)
        gates = [name for name, t in self.tensors.items() if self.shared and t.shape == (1, self.hidden)]
        vectors = [name for name in self.tensors if name != router and name not in gates[:1]]
        if len(vectors) > 2 or any(self.tensors[name].numel() != self.num_experts for name in vectors):
            return None
        for name in vectors:
            self.tensors[name] -= 1
        out, *extra = self._run(self.x, self.tensors)
        x = self.x.flatten(0, 1)
        if out.shape not in (self.x.shape, x.shape):
            return None
        shared = x.sin() if self.shared else torch.zeros_like(x)
        if gates:
            shared *= (x @ self.tensors[gates[0]].T).sigmoid()

        product = x @ self.tensors[router].T
        for roles, routing in self._candidates(vectors):
            given = {role: self.tensors[name].flatten() for role, name in roles.items()}
            logits = product + given.get("router_bias", 0)
            weights = torch.empty(TOKENS, self.top_k)
            ids = torch.empty(TOKENS, self.top_k, dtype=torch.int32)
            reference.route(logits, given.get("selection_bias"), routing, weights, ids)
            routed = self._routed(x, ids, weights)
            ratio = ((out.view_as(x) - shared).double() * routed).sum() / routed.double().square().sum()
            scale = 1.0 if self.weights_input else self._nearest_setting(ratio.item())
            if _is_close(out.view_as(x), routed * scale + shared):
                break
        else:
            return None

        known = {"logits": logits, "topk_weights": weights * scale, "topk_ids": ids}
        extras = tuple(_field(tensor, known) for tensor in extra)
        results = {
            name: tuple(_field(item, known) for item in result) if isinstance(result, tuple) else _field(result, known)
            for name, result in self.results.items()
        }
        if None in extras or not self._is_linear(results, router, given.get("router_bias", 0)):
            return None
        return Recipe(
            experts=self.experts,
            router=router,
            vectors=roles,
            routing=_without_defaults(routing._replace(scale=scale)),
            logits_are_float32=self._precisions(results, router),
            shared=self.shared,
            shared_gate=gates[0] if gates else None,
            shared_mlp=self.shared_mlp if self.shared else None,
            is_flat=out.ndim == 2,
            extra=extras,  # type: ignore[arg-type]
            results=results,
            trains=self._trains_alike(out),
        )

    def _numbers(self) -> set[Any]:
        values = (value for part in self.block.modules() for value in settings(part).values())
        return {value for value in values if isinstance(value, int | float) and value > 0}

    def _nearest_setting(self, ratio: float) -> float:
        return float(min(self._numbers() | {1, 0.5}, key=lambda number: abs(number - ratio)))

    def _candidates(self, vectors: list[str]) -> Iterator[tuple[dict[str, str], Routing]]:
        counts = sorted(int(number) for number in self._numbers() | {1} if number % 1 == 0)
        groups = [(1, 1)] + [
            (total, kept)
            for kept, total in itertools.combinations(counts, 2)
            if self.num_experts % total == 0 and self.num_experts // total * kept >= self.top_k
        ]
        roles = itertools.permutations(("selection_bias", "router_bias"), len(vectors))
        for group, names, scoring, renormalize in itertools.product(
            groups, roles, ("softmax", "sigmoid"), (True, False)
        ):
            yield dict(zip(names, vectors, strict=True)), Routing(self.top_k, scoring, renormalize, *group, 1.0)

    def _logits(self, results: dict[str, Any]) -> list[Tensor]:
        """From the last run, those of each module that returns any, the outermost last."""
        returned = []
        for name, fields in results.items():
            if fields == "logits":
                returned.append(self.results[name])
            elif isinstance(fields, tuple) and "logits" in fields:
                returned.append(self.results[name][fields.index("logits")])
        return returned

    def _is_linear(self, results: dict[str, Any], router: str, bias: Any) -> bool:
        """Large logits show a cap, which moderate ones might hide."""
        x = self.x * 300
        self._run(x, self.tensors)
        wanted = x.flatten(0, 1) @ self.tensors[router].T + bias
        returned = self._logits(results)
        return bool(returned) and all(_is_close(logits, wanted) for logits in returned)

    def _precisions(self, results: dict[str, Any], router: str) -> dict[bool, bool]:
        """Near ties pick other experts unless we round the logits as the router does."""
        found = {}
        for router_is_float32 in (False, True):
            tensors = {name: tensor.bfloat16() for name, tensor in self.tensors.items()}
            if router_is_float32:
                tensors[router] = self.tensors[router]
            try:
                self._run(self.x[:, :2].bfloat16(), tensors)
            except RuntimeError:  # it does not mix dtypes
                continue
            logits = self._logits(results)[-1]
            found[router_is_float32] = not logits.equal(logits.bfloat16().to(logits.dtype))
        return found

    def _trains_alike(self, wanted: Tensor) -> bool:
        with torch.random.fork_rng(devices=[]):
            self.block.train()
            return self._run(self.x, self.tensors)[0].equal(wanted)


def _without_defaults(routing: Routing) -> dict[str, Any]:
    """Each argument costs an eager call host time."""
    usual = Routing(0, "softmax", True, 1, 1, 1.0)
    return {name: value for name, value in routing._asdict().items() if value != getattr(usual, name)}


def _field(value: Any, known: dict[str, Tensor]) -> str | None:
    """The field of MoeOutput that `value` is."""
    return next((field for field, wanted in known.items() if _is_close(value, wanted.float())), None)


def _recognise_mlp(mlp: nn.Module) -> SharedMlp | None:
    """Its linears become slices of the probe, so that the whole module computes just its activation."""
    names = [name for name, child in mlp.named_children() if isinstance(child, nn.Linear)]
    if len(names) not in (2, 3) or any(name.partition(".")[0] not in names for name in _tensors(mlp)):
        return None
    *first, second = names  # the order of definition, which the probe confirms
    numbers = {name: value for name, value in settings(mlp).items() if type(value) in (int, float) and value > 0}
    probe = detached(mlp)
    probe._modules[second] = _Stub(lambda h: h.flip(-1))
    for order in itertools.permutations(first):
        for index, name in enumerate(order):
            columns = slice(index * WIDTH, (index + 1) * WIDTH) if len(first) == 2 else slice(None)
            probe._modules[name] = _Stub(lambda x, columns=columns: x.flip(0)[..., columns])
        if found := match_activation(lambda h: probe.forward(h.flip(0)).flip(-1), numbers):
            activation, interleaved, pairs = found
            options = {f"shared_{option}": numbers[name] for option, name in pairs}
            return SharedMlp(
                order, second, {"shared_activation": activation, "shared_interleaved": interleaved, **options}
            )
    return None
