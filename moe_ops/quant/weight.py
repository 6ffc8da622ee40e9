"""`QuantizedWeight`: a stack of experts' packed tensors that moves, saves and loads as one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..contract import Weight, check_weight, parse_format
from .layout import LAYOUT_VERSION, expand_expert
from .replicas import broadcast_once, is_one_of_ranks, watch_for_ddp

TENSORS = ("values", "scale", "zp", "global_scale", "perm", "input_scale")
_HEADER = "_extra_state"
_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class QuantizedWeight(nn.Module):
    """Quantised weights of shape [experts, rows, columns]. `moe_ops.quantize` and the checkpoint readers make them."""

    values: Tensor
    scale: Tensor
    zp: Tensor | None
    global_scale: Tensor | None
    perm: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        format: str,
        columns: int,
        values: Tensor,
        scale: Tensor,
        zp: Tensor | None = None,
        global_scale: Tensor | None = None,
        perm: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.format, self.columns = format, columns
        self._parsed_format = parse_format(format)  # here, since Dynamo warns when it traces a cached function
        for name, tensor in zip(TENSORS, (values, scale, zp, global_scale, perm, input_scale), strict=True):
            self.register_buffer(name, None if tensor is None else tensor.detach().contiguous())
        check_weight("w", self.record(), ("experts", "rows", columns), torch.float32)
        if not torch.compiler.is_compiling() and is_one_of_ranks():
            watch_for_ddp(_claim_packed_buffers)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedWeight":
        """Rebuild a weight from what `state_dict` gave, without copying its tensors."""
        for name in (_HEADER, "values", "scale"):
            if prefix + name not in state:
                raise ValueError(f"the saved weight has no tensor {prefix + name}")
        tensors = {name: state[prefix + name] for name in TENSORS if prefix + name in state}
        format, columns = _read_header(state[prefix + _HEADER])
        return cls(format, columns, **tensors)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:2], self.columns))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.buffers())

    def forward(self) -> dict[str, Any]:
        """The tensors by name. Whatever computes with them asks here, where accelerate brings back offloaded ones."""
        return dict(self._buffers)

    def record(self) -> Weight:
        return Weight(format=self._parsed_format, **self.forward())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        record = self.record()
        real = torch.empty(self.shape, dtype=dtype, device=record.values.device)
        for expert in range(len(real)):
            real[expert] = expand_expert(record, expert, self.columns, dtype)
        return real

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.shape)}"

    def get_extra_state(self) -> Tensor:
        """The header is text in a tensor, because safetensors holds nothing else."""
        header = f"{LAYOUT_VERSION} {self.format} {self.columns}".encode()
        # Loading a full state dict under FSDP2 wants all of a model's tensors on one device. Meta would lose the text.
        device = "cpu" if self.values.is_meta else self.device
        return torch.tensor(list(header), dtype=torch.uint8, device=device)

    _extra_state = property(get_extra_state)  # accelerate looks up each key of a state dict as an attribute

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing to set: `_load_from_state_dict` has matched the header."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Refuse another layout, format or set of tensors before any tensor is overwritten."""
        if prefix + _HEADER in state_dict:
            format, columns = _read_header(state_dict[prefix + _HEADER])
            if (format, columns) != (self.format, self.columns):
                raise ValueError(
                    f"{prefix}values is saved as {format} with {columns} columns, "
                    f"but this weight is {self.format} with {self.columns}"
                )
        for name in TENSORS:
            saved, own = state_dict.get(prefix + name), getattr(self, name)
            if saved is not None and (own is None or saved.dtype != own.dtype):
                held = "has none" if own is None else f"holds {own.dtype}"
                raise ValueError(f"{prefix}{name} is saved as {saved.dtype}, but this weight {held}")
            if saved is not None and name != "input_scale" and saved.shape != own.shape:
                shapes = list(saved.shape), list(own.shape)
                raise ValueError(f"{prefix}{name} is saved with shape {shapes[0]}, but this weight's is {shapes[1]}")
            if saved is None and own is not None and prefix + "values" in state_dict:
                raise ValueError(f"the saved weight has no tensor {prefix}{name}, and its values need their own")
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Casts leave integers alone, so tensors pass through as integers: they move, and keep their types."""

        def move(tensor: Tensor) -> Tensor:
            integers = tensor.view(_SAME_SIZE_INTEGER[tensor.element_size()])
            moved = fn(integers)  # only `Module.type` casts integers too
            return moved.view(tensor.dtype) if moved.dtype == integers.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def __getstate__(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        self.__dict__.update(self.from_state_dict(state).__dict__)


def _claim_packed_buffers(ddp: DistributedDataParallel, root: nn.Module) -> None:
    weights = [(prefix, module) for prefix, module in root.named_modules() if isinstance(module, QuantizedWeight)]
    broadcast_once(ddp, [name for prefix, weight in weights for name, _ in weight.named_buffers(prefix)])


def _read_header(header: Tensor) -> tuple[str, int]:
    if header.is_meta:
        raise ValueError(f"the saved weight's {_HEADER} is on the meta device, but it must keep its values")
    version, *fields = bytes(header.tolist()).decode(errors="replace").split(" ")
    if version != str(LAYOUT_VERSION):
        raise ValueError(f"the weight is saved in layout version {version}; this moe_ops reads {LAYOUT_VERSION}")
    if len(fields) != 2 or not fields[1].isdigit():
        raise ValueError(f"the saved weight's {_HEADER} is damaged: it reads {[version, *fields]}")
    return fields[0], int(fields[1])


torch.serialization.add_safe_globals([QuantizedWeight])
