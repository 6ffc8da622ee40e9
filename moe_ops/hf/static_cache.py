"""The memory in which a captured step keeps keys, values and recurrent states, behind the caller's `DynamicCache`.

generate() goes on holding its own cache. After each step, that cache's tensors become views of this memory, of the
shapes that they would have had. Whatever replaces them, as beam search does, is copied in before the next step.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticLayer,
)

# The name of a model's cache among its arguments and outputs, which transformers has changed since 5.17.
_ARGUMENTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"


class _StaticLayer(StaticLayer):
    """One step's view of a layer. All layers share one position, which spares each of them three launches."""

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        self.keys = keys
        self.values = values
        self.position = position
        self.is_initialized = True
        self.is_updated = False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.is_updated = True
        return self.keys.index_copy_(2, self.position, key_states), self.values.index_copy_(
            2, self.position, value_states
        )

    def get_seq_length(self) -> Any:
        return self.position[0] + 1 if self.is_updated else self.position[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class _KeysAndValues:
    """Position p lies in row p. A sliding window is left to the mask, so that a step has the same shapes throughout."""

    def __init__(self, layer: Any, capacity: int) -> None:
        self.keys, self.values = (t.new_zeros(*t.shape[:2], capacity, t.shape[3]) for t in (layer.keys, layer.values))
        for tensor in (self.keys, self.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        self.lent: tuple[Tensor | None, Tensor | None] = None, None

    def load(self, layer: Any, length: int) -> None:
        if layer.keys is not self.lent[0] or layer.values is not self.lent[1]:
            first = length - layer.keys.shape[2]
            self.keys[:, :, first:length] = layer.keys
            self.values[:, :, first:length] = layer.values

    def lend(self, layer: Any, length: int) -> None:
        first = 0
        if layer.is_sliding:
            layer.cumulative_length = length
            first = max(length - layer.sliding_window + 1, 0)
        self.lent = self.keys[:, :, first:length], self.values[:, :, first:length]
        layer.keys, layer.values = self.lent

    def release(self, layer: Any) -> None:
        layer.keys = layer.keys.clone()
        layer.values = layer.values.clone()

    def tensors(self) -> list[Tensor]:
        return [self.keys, self.values]

    def for_step(self, position: Tensor) -> Any:
        return _StaticLayer(self.keys, self.values, position)


class _States:
    """The states of a convolution or of linear attention, which transformers updates in place already."""

    def __init__(self, layer: Any, capacity: int) -> None:
        self.layer = copy.deepcopy(layer)

    def load(self, layer: Any, length: int) -> None:
        for (holder, key), state in zip(_places(layer), self.tensors(), strict=True):
            if holder[key] is not state:
                state.copy_(holder[key])

    def lend(self, layer: Any, length: int) -> None:
        for (holder, key), state in zip(_places(layer), self.tensors(), strict=True):
            holder[key] = state

    def release(self, layer: Any) -> None:
        for holder, key in _places(layer):
            holder[key] = holder[key].clone()

    def tensors(self) -> list[Tensor]:
        return [holder[key] for holder, key in _places(self.layer)]

    def for_step(self, position: Tensor) -> Any:
        return self.layer


def _places(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Where a layer keeps tensors: in attributes, and in dictionaries by the state's index."""
    holders = [vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))]
    return [(holder, key) for holder in holders for key, value in holder.items() if isinstance(value, Tensor)]


_HOLDERS: dict[type, Any] = {
    DynamicLayer: _KeysAndValues,
    DynamicSlidingWindowLayer: _KeysAndValues,
    LinearAttentionLayer: _States,
}


def can_mirror(cache: Any) -> bool:
    """Whether `cache` is filled, and holds only what `StaticMemory` knows."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    if any(type(layer) not in _HOLDERS or getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    lengths = {layer.get_seq_length() for layer in cache.layers if isinstance(layer, DynamicLayer)}
    return len(lengths) == 1 and 0 not in lengths


def length_of(cache: Any) -> int:
    """Asked of an attention layer: a recurrent one would answer with a tensor on the device."""
    return next(layer for layer in cache.layers if isinstance(layer, DynamicLayer)).get_seq_length()


class StaticMemory:
    def __init__(self, cache: Any, capacity: int, device: torch.device) -> None:
        self.holders = [_HOLDERS[type(layer)](layer, capacity) for layer in cache.layers]
        self.position = torch.zeros(1, dtype=torch.long, device=device)

    def load(self, cache: Any, length: int) -> None:
        self.position.fill_(length)
        for holder, layer in zip(self.holders, cache.layers, strict=True):
            holder.load(layer, length)

    def lend(self, cache: Any, length: int) -> None:
        for holder, layer in zip(self.holders, cache.layers, strict=True):
            holder.lend(layer, length)

    def release(self, cache: Any) -> None:
        """Give `cache` tensors of its own again, which no later step overwrites."""
        for holder, layer in zip(self.holders, cache.layers, strict=True):
            holder.release(layer)

    def tensors(self) -> list[Tensor]:
        return [tensor for holder in self.holders for tensor in holder.tensors()]

    def for_step(self) -> Cache:
        return Cache(layers=[holder.for_step(self.position) for holder in self.holders])
