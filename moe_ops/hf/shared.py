"""A shared expert's linears as arguments of `fused_moe`.

transformers holds gate and up as two linears, and the operator takes one matrix. So we move the two weights side by
side in memory. Each stays the tensor that it was, under its own name, and whatever writes to it writes to the matrix.
Scales and biases are small, and are joined in each call.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..contract import Format
from ..functional import as_list
from ..quant.weight import TENSORS
from .linear import PackedLinear
from .recognition import SharedMlp


class Joined:
    """The memory of two linears' weights as [1, 2 * rows, ...], and the tensors that are its halves."""

    def __init__(self, gate: Any, up: Any) -> None:
        first, second = self.halves = _values(gate), _values(up)
        shares_memory = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        is_joined = shares_memory and second.data_ptr() == first.data_ptr() + first.nbytes
        with torch.inference_mode(first.is_inference()):
            if not (is_joined and first.is_contiguous() and second.is_contiguous()):
                first.data, second.data = torch.stack([first.data, second.data])
            row = first.shape[2 if isinstance(gate, PackedLinear) else 1 :]
            self.values = first.data.as_strided((2 * first.numel(),), (1,)).view(1, -1, *row)

    def holds(self, gate: Any, up: Any) -> bool:
        first, second = _values(gate), _values(up)
        if first is not self.halves[0] or second is not self.halves[1]:
            return False
        if torch.compiler.is_compiling():  # which cannot see that a parameter's `data` was replaced
            return isinstance(gate, PackedLinear)
        if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
            return False
        start = self.values.data_ptr()
        return first.data_ptr() == start and second.data_ptr() == start + first.nbytes


def join(mlp: nn.Module, names: tuple[str, ...]) -> Joined | None:
    if len(names) != 2:
        return None
    linears: list[Any] = [getattr(mlp, name, None) for name in names]
    gate, up = linears
    if type(gate) is not type(up) or not isinstance(gate, nn.Linear) or (gate.bias is None) != (up.bias is None):
        return None
    if _describe(gate) != _describe(up) or _values(gate).is_meta:
        return None
    if isinstance(gate, PackedLinear):
        format = _format(gate)
        has_seam = format.block_rows and gate.out_features % format.block_rows
        if has_seam or gate.packed.input_scale is not None or gate.packed.format != up.packed.format:
            return None
    elif type(gate.weight) is not nn.Parameter:
        return None
    return Joined(gate, up)


def shared_arguments(mlp: Any, found: SharedMlp, joined: Joined | None, options: dict[str, Any]) -> Any:
    """shared_w1 and shared_w2, with the rest added to `options`. None if the module must run itself in this call."""
    first = [mlp._modules[name] for name in found.first]
    second = mlp._modules[found.second]
    if len(first) == 1:
        w1 = _as_list(first[0])
    elif joined is None or not joined.holds(*first):
        return None
    else:
        w1 = [joined.values]
        for field in TENSORS[1:] if isinstance(first[0], PackedLinear) else ():
            halves = [linear.packed._buffers[field] for linear in first]
            if halves[0] is not None:
                has_groups_first = field in ("scale", "zp") and not _format(first[0]).block_rows
                w1.append(torch.cat(halves, 2 if has_groups_first else 1))
    for name, linears in (("shared_w1", first), ("shared_w2", [second])):
        if isinstance(linears[0], PackedLinear):
            options[f"{name}_format"] = linears[0].packed.format
        if linears[0].bias is not None:
            options[f"{name}_bias"] = torch.cat([linear.bias for linear in linears])[None]
    options.update(found.options)
    return w1, _as_list(second)


def _values(linear: Any) -> Tensor:
    return linear.packed.values if isinstance(linear, PackedLinear) else linear.weight


def _format(linear: PackedLinear) -> Format:
    return linear.packed._parsed_format


def _as_list(linear: Any) -> list[Tensor]:
    return as_list("w", linear.packed, {}) if isinstance(linear, PackedLinear) else [linear.weight[None]]


def _describe(linear: nn.Module) -> list[Any]:
    tensors = [*linear.named_parameters(), *linear.named_buffers()]
    return [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors]
