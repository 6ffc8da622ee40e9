"""Linears of a transformers model that run on `moe_ops.linear`, and still pass for `nn.Linear`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..backends import cpu
from ..functional import linear
from ..quant import QuantizedWeight
from .adapters import find_injection, refuse
from .modules import Mixin


class PackedLinear(nn.Linear):
    """An `nn.Linear` whose weight stays packed, as `packed`. PEFT wraps it like any other.

    `weight` is dequantised when it is read. Whatever could write to it, as merging an adapter does, first turns this
    module into a plain `nn.Linear`.
    """

    like: Tensor  # empty: it follows the model's casts, and so tells the dtype of `weight`
    batch_invariant = False

    def __init__(self, packed: QuantizedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        nn.Module.__init__(self)
        _, self.out_features, self.in_features = packed.shape
        self.packed = packed
        is_plain = bias is not None and not isinstance(bias, nn.Parameter)
        self.register_parameter("bias", nn.Parameter(bias) if is_plain else bias)  # type: ignore[arg-type]
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=packed.device), persistent=False)
        self._is_hf_initialized = True

    def forward(self, input: Tensor) -> Tensor:
        if self.batch_invariant:
            return linear(input, self.packed, self.bias, batch_invariant=True)
        return linear(input, self.packed, self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.dequantize() if torch.compiler.is_compiling() else _Weight(self)

    def dequantize(self) -> Tensor:
        return self.packed.dequantize(self.like.dtype)[0]

    def unpack(self, weight: nn.Parameter) -> None:
        """Become an `nn.Linear` with this weight."""
        del self.packed, self.like
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.register_parameter("weight", weight)
        if vars(self).get("batch_invariant"):
            DenseLinear.mix_into(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A dense weight, as a model with a merged adapter saves it, takes the place of the packed one."""
        if getattr(state_dict.get(f"{prefix}weight"), "shape", None) == (self.out_features, self.in_features):
            with torch.inference_mode(False):
                self.unpack(nn.Parameter(self.dequantize()))
        nn.Linear._load_from_state_dict(self, state_dict, prefix, *arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.unpack(value)
        else:
            super().__setattr__(name, value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        if injection := find_injection(("weight",)):
            refuse(injection, "which is packed", "name that linear in target_modules, not in target_parameters")
        return super().named_parameters(*args, **kwargs)


class DenseLinear(Mixin):
    """A dense linear that runs on our kernels where they are faster, or must give a row the same bits in any batch."""

    batch_invariant = False

    def forward(self: Any, input: Tensor) -> Tensor:
        weight = self.weight
        if self.batch_invariant:
            return linear(input, weight, self.bias, batch_invariant=True)
        if is_faster_on_the_cpu(weight) and input.dtype == weight.dtype and not torch.is_grad_enabled():
            return linear(input, weight, self.bias)
        return nn.functional.linear(input, weight, self.bias)


# With these instructions, PyTorch's own 16-bit GEMM is the faster one for prompts.
_HAS_16_BIT_GEMM = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
_HAS_CPU_KERNELS = cpu.unavailable() is None


def is_faster_on_the_cpu(weight: Tensor) -> bool:
    is_16_bit = type(weight) is nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16)
    return is_16_bit and weight.is_cpu and _HAS_CPU_KERNELS and not _HAS_16_BIT_GEMM


_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "requires_grad", "grad")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}


class _Weight(Tensor):
    """A packed linear's weight. It has no memory, so that asking for its dtype, device or shape costs nothing."""

    owner: PackedLinear

    def __new__(cls, owner: PackedLinear) -> "_Weight":
        shape = owner.out_features, owner.in_features
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=owner.like.dtype, device=owner.packed.device)
        weight.owner = owner
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        expanded = []

        @functools.cache
        def expand(owner: PackedLinear) -> Tensor:
            if not isinstance(owner, PackedLinear):  # unpacked since
                return owner.weight
            with torch.inference_mode(False):
                dense = nn.Parameter(owner.dequantize(), requires_grad=False)
            expanded.append((owner, dense, dense._version, dense.data_ptr()))
            return dense

        args, kwargs = tree_map_only(cls, lambda weight: expand(weight.owner), (args, kwargs or {}))
        result = func(*args, **kwargs)
        results = {t.untyped_storage().data_ptr() for t in tree_leaves(result) if isinstance(t, Tensor)}
        for owner, dense, version, address in expanded:
            is_changed = dense._version != version or dense.data_ptr() != address or dense.requires_grad
            if is_changed or address in results:  # a view can be written to later
                owner.unpack(dense)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.data, (args, kwargs or {}))
        return func(*args, **kwargs)
