"""Converts a weight once. The result lives as long as the memory that it was made from, and follows its updates."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class _Entry:
    result: Any  # a tensor or a module, which shares no memory with its sources and so does not keep them alive
    versions: list[int] | None
    watchers: list[weakref.ref[Any]] = field(default_factory=list)


_entries: dict[tuple[Any, ...], _Entry] = {}


def refresh() -> None:
    """Convert every weight again at its next use. Torch does not record writes to `.data` or to inference tensors."""
    for entry in list(_entries.values()):
        entry.versions = None


@torch._disable_dynamo  # torch.compiler.disable would import the compiler with this module
def converted(convert: Callable[..., Any], *arguments: Any) -> Any:
    """`convert(*arguments)`. Tensors are known by their memory, because `weight.data` is a new object every time."""
    tensors = [value for value in arguments if isinstance(value, Tensor) and value.numel()]
    key = (convert, *map(_identify, arguments))
    versions = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
    entry = _entries.get(key)
    if entry is not None and entry.versions == versions:
        return entry.result
    if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("these weights have yet to be converted: make this call once before capturing a graph")
    with torch.inference_mode(False), torch.no_grad():
        result = convert(*arguments)
        if entry is None:
            watchers = [weakref.ref(t.untyped_storage(), lambda _: _entries.pop(key, None)) for t in tensors]
            entry = _entries[key] = _Entry(result, versions, watchers)
        elif isinstance(result, Tensor):  # in place, because a captured graph holds the addresses
            entry.result.copy_(result)
        else:
            entry.result.load_state_dict(result.state_dict())
    if tensors and tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()  # the next call may come on another stream
    entry.versions = versions
    return entry.result


def _identify(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device
    return value
