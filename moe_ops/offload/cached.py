"""`CachedExperts`: frozen experts in pinned host memory, of which the most recently used are also on the GPU."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..contract import FLOATS, bind_weight, cached_tensors, check_tensor, ops
from ..nn import Experts
from ..quant.weight import TENSORS, QuantizedWeight
from .pinned import check_device, pin

_WEIGHTS = ("w1", "w2", "w1_bias", "w2_bias")


class _Home(NamedTuple):
    """A tensor of the module's state, and where it is registered."""

    registry: dict[str, Any]
    name: str
    tensor: Tensor


class CachedExperts(nn.Module):
    """Called like `Experts`, and with the same `state_dict`. It copies `experts`, and keeps `capacity` on `device`."""

    w1: Any
    w2: Any
    w1_bias: Tensor | None
    w2_bias: Tensor | None
    expert_map: Tensor | None

    def __init__(self, experts: Experts, capacity: int, device: torch.device | str = "cuda") -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts must be a moe_ops.Experts, but is {type(experts).__name__}")
        if operator.index(capacity) < 1:
            raise ValueError(f"capacity must be at least 1 expert, but is {capacity}")
        if any(tensor.is_meta for tensor in (*experts.parameters(), *experts.buffers())):
            raise ValueError("experts is on the meta device: load its weights before caching it")
        self.activation = experts.activation
        self.options = dict(experts.options)
        self.num_experts = experts.num_experts
        self.global_num_experts = experts.global_num_experts
        self.capacity = min(capacity, experts.num_experts)
        self._take(experts, check_device(device))
        self._watch_loads(self)

    @property
    def hits(self) -> int:
        """How often a call found an expert in the cache, counting each expert once a call. It syncs with the host."""
        return int(self._counters[1])

    @property
    def misses(self) -> int:
        """How often an expert was copied in."""
        return int(self._counters[2])

    @property
    def expert_nbytes(self) -> int:
        """What a miss moves, and what a line of the cache takes."""
        return sum(lines.nbytes for lines in self._cache) // self.capacity

    def reset_counts(self) -> None:
        self._counters[1:].zero_()

    def clear(self) -> None:
        """Empty the cache, in place, so that a captured graph follows."""
        self._table[1].zero_()
        for copy, original in self._on_device:
            copy.copy_(original)

    def forward(
        self,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        out: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if not torch.compiler.is_compiling() and self._versions != self._read_versions():
            self._follow_changes()
        options = {
            "activation": self.activation,
            "expert_map": self.expert_map,
            **self._arguments,
            **self.options,
            **options,
        }
        dtype = options.get("out_dtype") or hidden_states.dtype
        computed_in = dtype
        if out is None and torch.is_autocast_enabled(self.device.type) and options.get("hidden_states_scale") is None:
            dtype = torch.get_autocast_dtype(self.device.type)
            computed_in = self._dense_dtype or dtype  # casting the weights would copy every expert to the device
            hidden_states = hidden_states.to(computed_in)
        result = hidden_states.new_empty(hidden_states.shape, dtype=computed_in)
        state = self._cache, self._table, self._counters
        tensors = hidden_states, self._w1, self._w2, topk_weights, topk_ids, *state, result
        ops.cached_experts.default(*tensors, **options)
        if out is None:
            return result.to(dtype)
        check_tensor("out", out, result.shape, (dtype,), result.device)
        return out.copy_(result)

    def extra_repr(self) -> str:
        return f"{self.capacity} of {self.num_experts} experts on {self.device}, activation={self.activation}"

    def _take(self, source: Any, device: torch.device, dtype_of: Callable[[Tensor], torch.dtype] | None = None) -> None:
        """Copy the weights of `source` to pinned memory, and start an empty cache of them on `device`."""
        with torch.inference_mode(False), torch.no_grad():
            self.device = device
            self._homes: list[_Home] = []
            self._on_device: list[tuple[Tensor, Tensor]] = []  # copies of tensors that all experts share
            mapped = {name: self._take_weight(name, getattr(source, name), dtype_of) for name in _WEIGHTS}
            expert_map = source.expert_map
            self.register_buffer("expert_map", None if expert_map is None else expert_map.to(device, copy=True))
            if self.expert_map is not None:
                self._homes.append(_Home(self._buffers, "expert_map", self.expert_map))

            # These are plain attributes, since neither a checkpoint nor `to` has any business with them.
            self._w1 = mapped["w1"]
            self._w2 = mapped["w2"]
            self._arguments: dict[str, Any] = {}
            records = []
            for name in ("w1", "w2"):
                format = getattr(getattr(self, name), "format", "dense")
                bias = next(iter(mapped[f"{name}_bias"]), None)
                self._arguments |= {f"{name}_format": format, f"{name}_bias": bias}
                records.append(bind_weight(name, mapped[name], format, bias))
            self._dense_dtype = next((record.values.dtype for record in records if record.format.is_dense), None)
            self._cache = [tensor.new_zeros(self.capacity, *tensor.shape[1:]) for tensor in cached_tensors(*records)]
            lines = torch.arange(self.num_experts, device=device)
            self._table = torch.stack([lines.where(lines < self.capacity, -1), torch.zeros_like(lines)])
            self._counters = self._table.new_zeros(3)
            self._versions = self._read_versions()

    def _take_weight(self, name: str, weight: Any, dtype_of: Callable[[Tensor], torch.dtype] | None) -> list[Tensor]:
        """Register a pinned copy, and return its tensors as the operator takes them."""
        if weight is None:
            self.register_parameter(name, None)
            return []
        if isinstance(weight, Tensor):
            host, mapped = pin(weight.to(dtype_of(weight)) if dtype_of else weight, self.device)
            self.register_parameter(name, nn.Parameter(host, requires_grad=False))
            self._homes.append(_Home(self._parameters, name, getattr(self, name)))
            return [mapped]

        pairs = {
            field: pin(getattr(weight, field), self.device) for field in TENSORS if getattr(weight, field) is not None
        }
        packed = QuantizedWeight(weight.format, weight.columns, **{field: pair[0] for field, pair in pairs.items()})
        self.register_module(name, packed)
        self._watch_loads(packed)
        self._homes += [_Home(packed._buffers, field, getattr(packed, field)) for field in pairs]
        tensors = {field: pair[1] for field, pair in pairs.items()}
        if packed.input_scale is not None:
            tensors["input_scale"] = packed.input_scale.to(self.device, copy=True)
            self._on_device.append((tensors["input_scale"], packed.input_scale))
        return list(tensors.values())

    def _watch_loads(self, module: nn.Module) -> None:
        """The hooks hold this module weakly, so that its memory goes when the user drops it."""
        module._register_load_state_dict_pre_hook(
            functools.partial(_call_weakly, weakref.WeakMethod(self._before_load))
        )
        module.register_load_state_dict_post_hook(
            functools.partial(_call_weakly, weakref.WeakMethod(self._follow_changes))
        )

    def _before_load(self) -> None:
        self.clear()  # in case the load fails half way
        self._wait_for_reads()

    def _wait_for_reads(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _read_versions(self) -> list[int | None]:
        return [home.tensor._version if home.registry.get(home.name) is home.tensor else None for home in self._homes]

    @torch.no_grad()
    def _follow_changes(self) -> None:
        """A tensor that took the place of a pinned one, as with `assign=True`, is copied into that."""
        for home in self._homes:
            if (current := home.registry[home.name]) is not home.tensor:
                home.registry[home.name] = home.tensor
                check_tensor(home.name, current, home.tensor.shape, (home.tensor.dtype, *FLOATS), current.device)
                self._wait_for_reads()
                home.tensor.copy_(current)
        self.clear()
        self._versions = self._read_versions()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CachedExperts":
        """Moving the module moves its cache. The experts stay in host memory, where a cast applies to them."""

        def dtype_of(tensor: Tensor) -> torch.dtype:
            return fn(torch.empty(0, dtype=tensor.dtype, device=self.device)).dtype

        device = check_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device or any(dtype_of(weight) != weight.dtype for weight in self.parameters()):
            self._wait_for_reads()
            self._take(self, device, dtype_of)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy pins memory of its own, and starts with an empty cache."""
        weights = {name: getattr(self, name) for name in _WEIGHTS}
        experts = Experts(activation=self.activation, expert_map=self.expert_map, **weights, **self.options)
        return type(self), (experts, self.capacity, self.device)


def _call_weakly(reference: weakref.WeakMethod[Callable[[], None]], *_: Any) -> None:
    if (method := reference()) is not None:
        method()
